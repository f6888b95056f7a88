//! Telling which of the processes that NVML lists belong to tenants.

use super::{GpuStatus, UnmanagedProcess};
use crate::nvml::Listed;
use gpufrac_policy::TenantName;
use std::fs;

/// Safe to print.
pub fn command(pid: u32) -> Option<String> {
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(TenantName::lossy(&String::from_utf8_lossy(&name)).to_string())
}

/// The PID that a process in a container knows itself by. `None` for one in our own namespace.
fn inner_pid(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let pids = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
    pids.split_whitespace().skip(1).last()?.parse().ok()
}

/// Gives tenants' processes in containers their local PIDs, and lists the rest as unmanaged.
pub fn match_up(gpu: &mut GpuStatus, listed: Vec<Listed>) {
    let mut members: Vec<_> = gpu.tenants.iter_mut().flat_map(|t| &mut t.processes).collect();
    let mut unmanaged = Vec::new();
    for Listed { pid, used } in listed {
        if let Some(known) = members.iter().position(|member| member.local_pid == Some(pid)) {
            members.swap_remove(known);
            continue;
        }
        let contained = inner_pid(pid).and_then(|inner| {
            members.iter().position(|member| member.local_pid.is_none() && member.pid == inner)
        });
        if let Some(contained) = contained {
            let member = members.swap_remove(contained);
            (member.local_pid, member.command) = (Some(pid), command(pid));
        } else {
            let used_bytes = used.map(|used| used.0);
            unmanaged.push(UnmanagedProcess { pid, command: command(pid), used_bytes });
        }
    }
    // A tenant's process that holds memory is on NVML's list under some PID.
    gpu.unmanaged_is_uncertain =
        !unmanaged.is_empty() && members.iter().any(|member| member.used_bytes > 0);
    gpu.unmanaged = Some(unmanaged);
}
