//! A replay's report as text for people.

use super::job::HOG_KERNEL_NS;
use super::report::{OF_NO_SHIM, OF_SHARE, Report, RunReport, Speed, TenantReport};
use crate::suite::report::{STDERR_LINES, Verdict, printable};
use gpufrac_text::{Table, left};
use gpufrac_trace::{MAX_EVENTS, Omissions};
use std::fmt;
use std::path::Path;

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let names = names(&self.tenants);
        for (at, (tenant, name)) in self.tenants.iter().zip(&names).enumerate() {
            if self.tenants[..at].iter().all(|earlier| earlier.trace != tenant.trace) {
                describe(out, tenant, name)?;
            }
        }
        let place = crate::suite::place(self.gpu.as_deref());
        writeln!(out, "\nSpeed against running alone, on {}:", printable(&place))?;
        let mut heading = ["tenant", "share", "needs", "promise"].map(String::from).to_vec();
        heading.extend(self.tenants[0].results.iter().map(|it| printable(&it.contender)));
        let rows = self.tenants.iter().zip(names).map(|(tenant, name)| {
            let figures = [tenant.share, tenant.needs, tenant.promise].map(|it| format!("{it:.3}"));
            [name].into_iter().chain(figures).chain(tenant.results.iter().map(cell)).collect()
        });
        let columns = Vec::from_iter(heading.iter().map(|title| left(title)));
        writeln!(out, "{}", Table::new(&columns, 2, rows).lines("  ").join("\n"))?;
        writeln!(
            out,
            "\nneeds: the part of the GPU's time that it uses alone.\n\
             promise: {OF_SHARE} × its share. If it needs less than its share, also {OF_NO_SHIM} ×\n\
             its speed with no shim."
        )?;
        for RunReport { contender, error, stderr } in &self.runs {
            for line in error.iter().chain(stderr.iter().take(STDERR_LINES)) {
                writeln!(out, "{}: {}", printable(contender), printable(line))?;
            }
        }
        Ok(())
    }
}

/// Each file's own name, or its whole path if two are called the same.
fn names(tenants: &[TenantReport]) -> Vec<String> {
    let traces = || tenants.iter().filter_map(|tenant| tenant.trace.as_deref());
    let short = |trace| Path::new(trace).file_name().and_then(|it| it.to_str()).unwrap_or(trace);
    let name = |trace| match traces().any(|other| other != trace && short(other) == short(trace)) {
        true => printable(trace),
        false => printable(short(trace)),
    };
    tenants.iter().map(|tenant| tenant.trace.as_deref().map_or("(hog)".into(), name)).collect()
}

fn describe(out: &mut fmt::Formatter, tenant: &TenantReport, name: &str) -> fmt::Result {
    if tenant.trace.is_none() {
        let ms = HOG_KERNEL_NS / 1_000_000;
        writeln!(out, "{name}\n  Takes the rest, and always has {ms} ms kernels waiting.")?;
        return writeln!(out, "  --no-hog leaves it out.");
    }
    let [recorded_ms, alone_ms] = [tenant.recorded_s, tenant.alone_s].map(|s| s * 1e3);
    let kernels = counted(tenant.kernels as u64, "kernel", "kernels");
    writeln!(
        out,
        "{name}\n  {kernels}, in {recorded_ms:.2} ms as recorded and {alone_ms:.2} ms replayed alone."
    )?;
    let Omissions { is_cut, is_truncated, collectives, launched_earlier, other_gpus } =
        tenant.omissions;
    if is_cut {
        writeln!(out, "  The trace is long, so only its first {MAX_EVENTS} events are replayed.")?;
    }
    if is_truncated {
        writeln!(out, "  The file breaks off, so only what came before that is replayed.")?;
    }
    let left_out = [
        (collectives, "collective", "collectives"),
        (launched_earlier, "launch from before the trace", "launches from before the trace"),
        (other_gpus, "less busy GPU", "less busy GPUs"),
    ];
    let left_out = left_out.into_iter().filter(|&(count, ..)| count > 0);
    let left_out: Vec<_> = left_out.map(|(count, one, many)| counted(count, one, many)).collect();
    if left_out.is_empty() { Ok(()) } else { writeln!(out, "  Left out: {}.", left_out.join(", ")) }
}

fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn cell(result: &Speed) -> String {
    match result.speed {
        Some(speed) if result.verdict == Verdict::Met => format!("{speed:.3} met"),
        Some(speed) => format!("{speed:.3} MISSED"),
        None => "FAILED".into(),
    }
}
