//! Telling which of the processes that NVML lists belong to tenants.

use super::{GpuStatus, ProcessStatus, UnmanagedProcess};
use crate::nvml::GpuProcess;
use crate::process_tree::inner_pid;
use gpufrac_policy::swap::Residence;
use gpufrac_policy::{TenantName, printable};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

/// What the shim's own children call themselves.
const SHIM_CHILD: &str = "gpufrac-swap";

/// So that a snapshot asks the directory service once for each user.
#[derive(Default)]
pub struct Logins(HashMap<u32, String>);

impl Logins {
    pub fn of(&mut self, uid: u32) -> String {
        self.0.entry(uid).or_insert_with(|| login(uid)).clone()
    }
}

/// Fills in commands and users, which takes reads of `/proc` for each process.
pub fn add_names(gpu: &mut GpuStatus, logins: &mut Logins, every_command_line: bool) {
    let mut user = |uid| logins.of(uid);
    for tenant in &mut gpu.tenants {
        let mut largest_first: Vec<_> = tenant.processes.iter_mut().collect();
        largest_first.sort_by_key(|process| Reverse(process.used_bytes));
        for process in largest_first {
            process.command_line = process.local_pid.and_then(command_line);
            if process.command_line.is_some() && !every_command_line {
                break;
            }
        }
    }
    for process in gpu.tenants.iter_mut().flat_map(|tenant| &mut tenant.processes) {
        process.command = process.local_pid.and_then(command);
        process.user = Some(user(process.uid));
    }
    for process in gpu.unmanaged.iter_mut().flatten() {
        process.command = command(process.pid);
        process.command_line = command_line(process.pid);
        let found = fs::metadata(format!("/proc/{}", process.pid));
        process.user = found.ok().map(|found| user(found.uid()));
    }
}

/// The number, for a user who has no login. Safe to print.
pub fn login(uid: u32) -> String {
    let login = |user: uzers::User| TenantName::lossy(&user.name().to_string_lossy()).to_string();
    uzers::get_user_by_uid(uid).map_or(uid.to_string(), login)
}

/// Safe to print. `procfs` has the name only as part of files that take longer to read.
pub fn command(pid: u32) -> Option<String> {
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(TenantName::lossy(&String::from_utf8_lossy(&name)).to_string())
}

/// Its first 4 KiB, safe to print. The reader asks the kernel itself, so `hidepid` hides it as usual.
pub fn command_line(pid: u32) -> Option<Vec<String>> {
    const MAX_BYTES: usize = 4096;
    let mut bytes = [0; MAX_BYTES];
    let length = fs::File::open(format!("/proc/{pid}/cmdline")).ok()?.read(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes[..length]);
    let text = Some(text.trim_end_matches('\0')).filter(|text| !text.is_empty())?;
    Some(text.split('\0').map(printable).collect())
}

/// Gives tenants' processes in containers their local PIDs, and lists the rest as unmanaged.
pub fn attribute(gpu: &mut GpuStatus, mut listed: Vec<GpuProcess>) {
    let mut members: Vec<_> = gpu.tenants.iter_mut().flat_map(|t| &mut t.processes).collect();
    // A trial's child is counted with the process that started it.
    if members.iter().any(|member| member.residence() == Residence::OnTrial) {
        listed.retain(|process| command(process.pid).is_none_or(|name| name != SHIM_CHILD));
    }
    let mut unmanaged = Vec::new();
    for GpuProcess { pid, used } in listed {
        if let Some(known) = members.iter().position(|member| member.local_pid == Some(pid)) {
            members.swap_remove(known);
            continue;
        }
        let contained = inner_pid(pid).and_then(|inner| {
            members.iter().position(|member| member.local_pid.is_none() && member.pid == inner)
        });
        if let Some(contained) = contained {
            members.swap_remove(contained).local_pid = Some(pid);
        } else {
            let used_bytes = used.map(|used| used.0);
            unmanaged.push(UnmanagedProcess { pid, used_bytes, ..<_>::default() });
        }
    }
    // A tenant's process that has memory on the card is on NVML's list under some PID.
    let is_listed = |it: &ProcessStatus| {
        it.used_bytes > 0 && matches!(it.residence(), Residence::Resident | Residence::OnTrial)
    };
    gpu.unmanaged_is_uncertain = !unmanaged.is_empty() && members.iter().any(|it| is_listed(it));
    gpu.unmanaged = Some(unmanaged);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::TenantStatus;
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    #[test]
    fn a_tenant_in_a_container_is_known_by_its_inner_pid() {
        // `/proc` is still the outer namespace's, so the shell can read its outer PID there.
        let script = "read -r pid _ </proc/self/stat; echo $pid; read -r _";
        let mut unshare = Command::new("unshare");
        unshare.args(["-rpf", "sh", "-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let Ok(mut container) = unshare.spawn() else { return eprintln!("skipped: no unshare") };
        let line = BufReader::new(container.stdout.take().unwrap()).lines().next();
        if let Some(outer_pid) = line.map(|line| line.unwrap().parse().unwrap()) {
            let processes = vec![ProcessStatus { pid: 1, used_bytes: 1, ..<_>::default() }];
            let tenants = vec![TenantStatus { processes, ..<_>::default() }];
            let mut gpu = GpuStatus { tenants, ..<_>::default() };
            let listed = [std::process::id(), outer_pid].map(|pid| GpuProcess { pid, used: None });
            attribute(&mut gpu, listed.into());
            assert_eq!(gpu.tenants[0].processes[0].local_pid, Some(outer_pid));
            let unmanaged: Vec<_> = gpu.unmanaged.unwrap().iter().map(|other| other.pid).collect();
            assert_eq!((unmanaged, gpu.unmanaged_is_uncertain), (vec![std::process::id()], false));
        } else {
            eprintln!("skipped: no PID namespace");
        }
        container.wait().unwrap();
    }
}
