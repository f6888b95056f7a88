//! Adding up the record. The JSON form is public.

use super::jobs::{self, Job};
use super::range::Range;
use super::slurm::{self, Account, SlurmJob};
use super::waste::{self, Idle, Oversized};
use super::{GIB_HOUR, HOUR};
use gpufrac_host::snapshot::login;
use gpufrac_host::users::shared_groups_of;
use gpufrac_policy::TenantName;
use gpufrac_store::usage::History;
use serde::Serialize;
use std::collections::BTreeMap;

const VERSION: u32 = 1;
/// No Unix group's name has a space.
const NO_GROUP: &str = "(no group)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum By {
    User,
    Group,
    Account,
    Job,
}

/// Times are in milliseconds since the Unix epoch.
#[derive(Debug, Serialize)]
pub struct Report {
    version: u32,
    #[serde(skip)]
    pub by: By,
    /// What was asked for.
    #[serde(flatten)]
    pub range: Range,
    /// From the first to the last moment in that range at which a tenant was seen.
    pub from_ms: Option<u64>,
    pub to_ms: Option<u64>,
    /// How far back the record reaches.
    pub record_begins_ms: Option<u64>,
    /// The heaviest first.
    pub users: Vec<User>,
    /// The same. Only with `--by group`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub groups: Option<Vec<Group>>,
    /// The same. Only with `--by account`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accounts: Option<Vec<Account>>,
    /// Those that held the most GPU-hours come first.
    pub slurm_jobs: Vec<SlurmJob>,
    /// Of all users, each counted once.
    pub total: Totals,
    /// The costliest first.
    pub idle: Vec<Idle>,
    /// The part of `total.held_gib_hours` of which it isn't known whether it was idle.
    pub unmetered_gib_hours: f64,
    /// The most wasteful first.
    pub oversized: Vec<Oversized>,
    pub skipped_lines: usize,
}

#[derive(Debug, Default, Serialize)]
pub struct Totals {
    /// A tenant that came back counts again, and one on several GPUs counts once.
    pub jobs: usize,
    pub gpu_hours: f64,
    pub held_gpu_hours: f64,
    pub gib_hours: f64,
    pub held_gib_hours: f64,
    /// `None` if it isn't known for any of the jobs.
    pub idle_gib_hours: Option<f64>,
    /// Of one tenant on one GPU.
    pub peak_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct User {
    pub uid: u32,
    pub name: String,
    #[serde(flatten)]
    pub totals: Totals,
}

/// All that its members used, whichever other groups they are in.
#[derive(Debug, Serialize)]
pub struct Group {
    pub name: String,
    /// Those of its members who are in the report.
    pub users: Vec<String>,
    /// How many of them count for another group too.
    pub users_in_other_groups: usize,
    #[serde(flatten)]
    pub totals: Totals,
}

impl Report {
    pub fn new(history: History, range: Range, by: By) -> Self {
        let inside = history.intervals.into_iter().filter_map(|it| jobs::clip(it, range));
        let intervals: Vec<_> = inside.collect();
        let unmetered = intervals.iter().filter(|interval| interval.idle_seconds.is_none());
        let unmetered_gib_hours =
            unmetered.fold(0.0, |sum, it| sum + it.held_byte_seconds / GIB_HOUR);
        let from_ms = intervals.iter().map(|interval| interval.first_seen_ms).min();
        let to_ms = intervals.iter().map(|interval| interval.last_seen_ms).max();

        let jobs = jobs::join(intervals);
        let (mut users, mut idle, mut oversized) = (Vec::new(), Vec::new(), Vec::new());
        for jobs in jobs.chunk_by(|a, b| a.uid == b.uid) {
            let (uid, name) = (jobs[0].uid, login(jobs[0].uid));
            idle.extend(waste::idle(jobs, &name));
            oversized.extend(waste::oversized(jobs, &name));
            let totals = jobs.iter().map(Totals::of).fold(Totals::default(), |a, b| a.plus(&b));
            users.push(User { uid, name, totals });
        }
        users.sort_by(|a, b| b.totals.gpu_hours.total_cmp(&a.totals.gpu_hours));
        idle.sort_by(|a, b| b.gib_hours.total_cmp(&a.gib_hours));
        oversized.sort_by(|a, b| b.waste().total_cmp(&a.waste()));
        Self {
            version: VERSION,
            by,
            range,
            from_ms,
            to_ms,
            record_begins_ms: history.begins_ms,
            groups: (by == By::Group).then(|| groups(&users)),
            accounts: (by == By::Account).then(|| slurm::accounts(&jobs)),
            slurm_jobs: slurm::jobs(&jobs),
            total: Totals::of_users(&users),
            users,
            idle,
            unmetered_gib_hours,
            oversized,
            skipped_lines: history.skipped_lines,
        }
    }
}

fn groups(users: &[User]) -> Vec<Group> {
    let mut members: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for user in users {
        let mut names = shared_groups_of(user.uid);
        if names.is_empty() {
            names.insert(NO_GROUP.into());
        }
        let is_in_several = names.len() > 1;
        for name in names {
            members.entry(name).or_default().push((user, is_in_several));
        }
    }
    let group = |(name, members): (String, Vec<(&User, bool)>)| Group {
        name: TenantName::lossy(&name).to_string(),
        users: members.iter().map(|(user, _)| user.name.clone()).collect(),
        users_in_other_groups: members.iter().filter(|(_, is_in_several)| *is_in_several).count(),
        totals: Totals::of_users(members.iter().map(|(user, _)| *user)),
    };
    let mut groups: Vec<_> = members.into_iter().map(group).collect();
    groups.sort_by(|a, b| b.totals.gpu_hours.total_cmp(&a.totals.gpu_hours));
    groups
}

impl Totals {
    pub(super) fn of(job: &Job) -> Self {
        let stays = job.stays.iter().map(|stay| Self {
            jobs: 0,
            gpu_hours: stay.gpu_seconds / HOUR,
            held_gpu_hours: stay.share_seconds / HOUR,
            gib_hours: stay.used_byte_seconds / GIB_HOUR,
            held_gib_hours: stay.held_byte_seconds / GIB_HOUR,
            idle_gib_hours: stay.idle_seconds.map(|_| stay.idle_byte_seconds / GIB_HOUR),
            peak_bytes: stay.peak_bytes,
        });
        stays.fold(Self { jobs: 1, ..Self::default() }, |sum, stay| sum.plus(&stay))
    }

    fn of_users<'a>(users: impl IntoIterator<Item = &'a User>) -> Self {
        users.into_iter().fold(Self::default(), |sum, user| sum.plus(&user.totals))
    }

    pub(super) fn plus(self, other: &Self) -> Self {
        let idle = self.idle_gib_hours.into_iter().chain(other.idle_gib_hours);
        Self {
            jobs: self.jobs + other.jobs,
            gpu_hours: self.gpu_hours + other.gpu_hours,
            held_gpu_hours: self.held_gpu_hours + other.held_gpu_hours,
            gib_hours: self.gib_hours + other.gib_hours,
            held_gib_hours: self.held_gib_hours + other.held_gib_hours,
            idle_gib_hours: idle.reduce(|a, b| a + b),
            peak_bytes: self.peak_bytes.max(other.peak_bytes),
        }
    }

    /// In the order of the columns.
    pub fn hours(&self) -> [Option<f64>; 5] {
        [
            Some(self.gpu_hours),
            Some(self.held_gpu_hours),
            Some(self.gib_hours),
            Some(self.held_gib_hours),
            self.idle_gib_hours,
        ]
    }
}
