//! The daemon's config, and its admission on two cards.

use crate::check;
use gpufrac_daemon::{Config, admit};
use gpufrac_host::Card;
use gpufrac_policy::placement::{Amount, swappable_quota};
use gpufrac_policy::{Bytes, GpuUuid, Share, swap};

const CARD: Bytes = Bytes(10 << 30);

pub fn run(input: &[u8]) {
    // That key names a file to read, which has a target of its own.
    let Some(text) = str::from_utf8(input).ok().filter(|text| !text.contains("layout")) else {
        return;
    };
    let Ok(config) = Config::parse(text).map_err(check::error) else { return };
    let cards = [0, 1].map(card);
    let Ok(grants) = admit(&config, &cards).map_err(check::error) else { return };
    for tenant in &config.tenants {
        assert!(grants.entries.iter().any(|grant| grant.name == tenant.name), "it was dropped");
    }
    for grant in &grants.entries {
        assert!(grant.limits.has_amount());
        check::amounts(&grant.limits);
    }
    let usable = CARD.saturating_sub(grants.reserve);
    for card in cards {
        let here = grants.entries.iter().filter(|it| it.gpu == card.uuid && it.user().is_none());
        let amounts = here.clone().map(|grant| Amount::of(&grant.limits, usable));
        let time: u64 = amounts.clone().map(|amount| u64::from(amount.compute.billionths())).sum();
        assert!(time <= Share::WHOLE.billionths().into());
        let fixed: Bytes = amounts.map(|amount| amount.memory).sum();
        assert!(fixed <= usable);
        let left = usable.saturating_sub(fixed);
        for quota in here.filter_map(|grant| swappable_quota(&grant.limits, usable, left)) {
            assert!(quota.saturating_add(swap::MARGIN) <= left);
        }
    }
}

fn card(index: u8) -> Card {
    let uuid = GpuUuid([index; 16]);
    Card {
        index: index.into(),
        mig_number: None,
        gpu_instance: None,
        uuid,
        id: uuid.to_string(),
        name: "NVIDIA A30".into(),
        memory: Some(CARD),
    }
}
