//! What each tenant of a GPU is due, given the grants and what processes declare.

use gpufrac_policy::*;
use gpufrac_settings::Layer;

const GPU: GpuUuid = GpuUuid([1; 16]);
const CARD: Bytes = Bytes(10 << 30);

fn limits(words: &str, source: Source) -> Limits {
    let lines: Vec<_> = words.split_whitespace().map(|word| format!("GPUFRAC_{word}")).collect();
    let layer = Layer::from_file(&lines.join("\n")).unwrap();
    layer.limits_on(Gpu { uuid: GPU, index: None }, source).unwrap()
}

fn process(owner_uid: u32, name: &str, words: &str) -> Declaration {
    let name = TenantName::lossy(name);
    let limits = limits(words, Source::Environment);
    let key = TenantKey::named(owner_uid, &name);
    let process = Declaration::new(key, name, owner_uid, 7);
    Declaration { is_named: true, limits, is_present: true, ..process }
}

fn grants(name: &str, words: &str) -> Grants {
    let limits = limits(words, Source::Grant);
    let grant = Grant { name: TenantName::lossy(name), gpu: GPU, owner_uid: None, limits };
    Grants { entries: vec![grant], ..Grants::default() }
}

fn roster(grants: &Grants, processes: &[Declaration]) -> Roster {
    Roster::new(GPU, CARD, grants, processes.iter().enumerate())
}

fn entitled(roster: &Roster) -> Vec<f64> {
    roster.tenants.iter().map(|tenant| tenant.entitled.as_f64()).collect()
}

#[test]
fn tenants_without_a_share_divide_the_rest() {
    let processes = [process(1, "a", "COMPUTE=0.2"), process(1, "b", ""), process(1, "c", "")];
    assert_eq!(entitled(&roster(&Grants::default(), &processes)), [0.2, 0.4, 0.4]);
}

#[test]
fn nobody_starves_when_nothing_is_left() {
    let processes = [process(1, "b", "COMPUTE=0.5"), process(1, "c", "")];
    assert_eq!(entitled(&roster(&grants("a", "COMPUTE=1"), &processes)), [1.0, 0.005, 0.005]);
}

#[test]
fn self_declared_tenants_divide_what_grants_leave() {
    let processes = [process(1, "b", "FRACTION=0.9"), process(1, "c", "FRACTION=0.3")];
    let roster = roster(&grants("a", "FRACTION=0.6"), &processes);
    assert_eq!(entitled(&roster), [0.6, 0.3, 0.1]);
    assert!(roster.shares_are_weights);
    assert_eq!(roster.ungranted_memory, Some(Bytes(4 << 30)));
    let quotas: Vec<_> = roster.tenants.iter().map(|tenant| tenant.quota.0 >> 30).collect();
    assert_eq!(quotas, [6, 4, 3]);
}

#[test]
fn the_strictest_member_sets_the_tenant() {
    let processes = [
        process(1, "a", "MEMORY=4G COMPUTE=0.2 PRIORITY=high MODE=observe"),
        process(1, "a", "MEMORY=2G COMPUTE=0.5"),
        process(2, "a", "MEMORY=1G"),
    ];
    let roster = roster(&Grants::default(), &processes);
    let tenant = roster.tenant_of(0).unwrap();
    assert_eq!(tenant.members, [0, 1]);
    assert_eq!((tenant.quota, tenant.entitled.as_f64()), (Bytes(2 << 30), 0.2));
    assert_eq!((tenant.limits.priority(), tenant.limits.mode()), (Priority::Normal, Mode::Enforce));
}

#[test]
fn a_grant_covers_every_user_who_names_it_and_cannot_be_raised() {
    let processes = [process(1, "a", "FRACTION=1 MODE=observe"), process(2, "a", "")];
    let grants = Grants { reserve: Bytes(2 << 30), ..grants("a", "FRACTION=0.5") };
    let roster = roster(&grants, &processes);
    assert_eq!(entitled(&roster), [0.5]);
    assert_eq!(roster.tenants[0].quota, Bytes(4 << 30));
    assert!(grants.leave_out(&processes[0], GpuUuid([2; 16])));
    assert!(!grants.leave_out(&process(1, "b", ""), GpuUuid([2; 16])));
}

#[test]
fn a_quota_never_exceeds_the_card() {
    let roster = roster(&Grants::default(), &[process(1, "a", "MEMORY=1T")]);
    assert_eq!(roster.tenants[0].quota, CARD);
}

#[test]
fn a_slurm_job_with_a_whole_gpu_is_only_observed_unless_shards_are_on_it_too() {
    let (mut all, job) = (grants("slurm:1", ""), [process(1, "slurm:1", "MODE=observe")]);
    let seen = |all: &Grants| {
        let tenant = roster(all, &job).tenants.remove(0);
        (tenant.limits.mode(), tenant.quota)
    };
    assert_eq!(seen(&all), (Mode::Observe, CARD));
    assert!(!all.leave_out(&job[0], GpuUuid([2; 16])));
    all.entries.extend(grants("slurm:2", "FRACTION=0.3").entries);
    assert_eq!(seen(&all), (Mode::Enforce, Bytes(7 << 30)));
}
