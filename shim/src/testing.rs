//! What the unit tests of memory and of compute share.

use crate::driver::fake::{CARD_BYTES, uuid};
use crate::gpu::Gpu;
use gpufrac_driver::cuda::CUdevice;
use gpufrac_policy::{Bytes, Declaration, Source, TenantKey, TenantName};
use gpufrac_settings::Layer;
use gpufrac_table::{Folder, Member};
use std::path::Path;

/// Joins a table in `dir`, with no helper thread. `settings` are words such as `MEMORY=1G`.
pub fn join(dir: &Path, device: CUdevice, settings: &str) -> &'static Gpu {
    let (uuid, card, folder) = (uuid(device), Bytes(CARD_BYTES), Folder::locate(Some(dir)));
    let lines: Vec<_> = settings.split_whitespace().map(|word| format!("GPUFRAC_{word}")).collect();
    let layer = Layer::from_file(&lines.join("\n")).unwrap();
    let limits = layer.limits_on(gpufrac_policy::Gpu { uuid, index: None }, Source::Environment);
    let (name, uid) = (TenantName::lossy("test"), gpufrac_table::current_uid());
    let process = Declaration::new(TenantKey::named(uid, &name), name, uid, std::process::id());
    let declaration = Declaration { limits: limits.unwrap(), ..process };
    let member = Member::join(&folder, uuid, card, declaration).unwrap();
    let (id, helper) = (uuid.to_string(), Box::leak(Box::default()));
    Box::leak(Box::new(Gpu {
        device,
        uuid,
        id,
        card,
        is_under_mps: false,
        folder,
        member,
        helper,
        is_watched: false.into(),
        swap: Default::default(),
    }))
}
