//! Saying who has the room that a process wants.

use crate::gpu::Gpu;
use gpufrac_policy::Bytes;
use gpufrac_policy::swap::{Card, Process, Residence};
use std::cmp::Reverse;

const MAX_NAMED: usize = 4;
/// Less than this is the driver's own.
const MIN_UNMANAGED: Bytes = Bytes::mib(64);

/// The largest holders, each with why it can't make way now. With `awaited`, only those members.
pub fn holders(gpu: &Gpu, awaited: Option<&[usize]>) -> String {
    gpu.member.with_card(|card, own| {
        let is_awaited = |it: &&Process| awaited.is_none_or(|all| all.contains(&it.member));
        let mut holders = Vec::new();
        for (index, tenant) in card.roster.tenants.iter().enumerate() {
            let members = card.processes.iter().filter(|it| it.tenant == index).filter(is_awaited);
            let (held, kept) =
                (members.clone().map(Process::on_card).sum(), card.set_aside(tenant));
            let (bytes, what) = match members.max_by_key(|it| it.on_card()) {
                _ if tenant.members.contains(&own) => continue,
                _ if awaited.is_none() && kept > held => (kept, format!("has {kept} set aside")),
                Some(largest) => (
                    held,
                    format!("holds {held} and {}", state_of(card, largest, awaited.is_some())),
                ),
                None => continue,
            };
            holders.push((bytes, format!("tenant {} {what}", tenant.name)));
        }
        if awaited.is_none() && card.unmanaged >= MIN_UNMANAGED {
            let line = format!("processes outside gpufrac hold {}", card.unmanaged);
            holders.push((card.unmanaged, line));
        }
        holders.retain(|(bytes, _)| bytes.0 > 0);
        holders.sort_unstable_by_key(|&(bytes, _)| Reverse(bytes));
        let named: Vec<_> = holders.into_iter().take(MAX_NAMED).map(|(_, line)| line).collect();
        if named.is_empty() {
            "`gpufrac status` shows who holds the card".into()
        } else {
            named.join("; ")
        }
    })
}

fn state_of(card: &Card, process: &Process, is_awaited: bool) -> String {
    match (process.status.obstacle, process.status.residence) {
        _ if !card.tenant_of(process).limits.is_swappable() => "isn't swappable".into(),
        _ if !process.is_responsive => "is stopped".into(),
        (_, Residence::SwappingOut) => "is being swapped out".into(),
        (_, Residence::SwappingIn) => "is being swapped in".into(),
        (Some(obstacle), _) => format!("stays resident because {obstacle}"),
        (None, _) if is_awaited => "is having its turn".into(),
        (None, _) => "could make way, but that wouldn't be enough".into(),
    }
}

/// One line about a wait that has gone on for `waited_ms`. `awaited` is `None` if no swap can end it.
pub fn waiting(gpu: &Gpu, goal: Bytes, waited_ms: u64, awaited: Option<&[usize]>) -> String {
    format!(
        "tenant {} has waited {} s for room for {goal} on {}, and goes on waiting: {}",
        gpu.member.roster_snapshot().tenant().name,
        waited_ms / 1000,
        gpu.id,
        holders(gpu, awaited),
    )
}
