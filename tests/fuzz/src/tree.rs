//! The value of `GPUFRAC_TREE`, and any name that an environment may hold.

use crate::check::{self, GPU};
use gpufrac_policy::{Declaration, Grants, MAX_SUBTENANTS, TenantKey, TenantName};
use gpufrac_settings::{BadSetting, Layer, Settings, Tree};

pub fn run(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for (name, value) in text.split_whitespace().filter_map(|word| word.split_once('=')) {
        BadSetting::misspelt(name, value).into_iter().for_each(check::error);
    }
    let Some(tree) = Tree::decode(&text) else { return };
    assert_eq!(Tree::decode(&tree.to_string()).as_ref(), Some(&tree));
    let settings = Settings::new(Layer::default(), tree, |_| None);
    let Ok(settings) = settings.map_err(check::error) else { return };
    let process = Declaration::new(TenantKey(1), TenantName::lossy("a"), 0, 1);
    if let Ok(process) = settings.declare(process, (GPU, None), &Grants::default()) {
        assert!(process.subtenants.len() <= MAX_SUBTENANTS);
        // No level's amounts are passed over.
        let mut all = process.subtenants.iter().map(|it| it.limits).chain([process.limits]);
        assert_eq!(all.any(|it| it.has_amount()), settings.limits_on(GPU).unwrap().has_amount());
    }
}
