//! What a job has of each of its GPUs, from `scontrol --details show job`.
//!
//! That has a line for each set of nodes, such as `Nodes=g[1-2] CPU_IDs=0 Mem=0 GRES=shard:3(IDX:0)`.
//! From Slurm 23.11, shards are given for every device instead: `shard:3(3/10,0/10)`.
//!
//! The job's name and comment are printed there too, and may have line breaks. So its user can add
//! lines like that one, but can't take it away. The least that any line gives is what counts.

use crate::hostlist;
use std::collections::BTreeMap;

/// On one device. Some sites make a shard of each MiB.
const MAX_SHARDS: u32 = 1 << 20;

/// The shards that a job has on a device, and how many that device has. `None` for the whole GPU.
pub type Shards = Option<(u32, u32)>;

/// What the job has of each of the node's devices, by number. `totals` is how many shards each has.
/// `known` are devices that it is known to have. `None` if no line gives it those.
pub fn parts_in(
    text: &str,
    node: &str,
    known: &[usize],
    totals: &[u32],
) -> Option<BTreeMap<usize, Shards>> {
    let on_line = |line: &str| {
        let (nodes, rest) = line.trim_start().strip_prefix("Nodes=")?.split_once(" CPU_IDs=")?;
        let gres = rest.split_once(" GRES=")?.1;
        let parts = (0..totals.len()).filter_map(|it| Some((it, part(gres, it, totals)?)));
        let parts: BTreeMap<_, _> = parts.collect();
        known.iter().all(|number| parts.contains_key(number)).then_some(())?;
        hostlist::expand(nodes)?.iter().any(|name| name == node).then_some(parts)
    };
    let size = |part: &Shards| part.map_or(2.0, |(count, of)| f64::from(count) / f64::from(of));
    let least = |a: BTreeMap<_, _>, b: BTreeMap<_, _>| {
        let lesser = |a, b| std::cmp::min_by(a, b, |a, b| size(a).total_cmp(&size(b)));
        a.into_iter().filter_map(|(at, a)| Some((at, lesser(a, *b.get(&at)?)))).collect()
    };
    text.lines().filter_map(on_line).reduce(least)
}

/// `gres` is such as `gpu:a100:2(IDX:0-1),nic(CNT:1)`. `None` if it has nothing of that device.
fn part(gres: &str, number: usize, totals: &[u32]) -> Option<Shards> {
    let mut entries = gres.trim_end().split_terminator(')').filter_map(|entry| {
        let (name, detail) = entry.trim_start_matches(',').rsplit_once('(')?;
        Some((name.split(':').next()?, name.rsplit(':').next()?.parse::<u32>().ok()?, detail))
    });
    let has_device = |numbers: &&str| {
        let is_in = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some((first.parse().ok()?..=last.parse().ok()?).contains(&number))
        };
        numbers.split(',').any(|range| is_in(range) == Some(true))
    };
    let shards = |(_, count, detail): (&str, u32, &str)| {
        let (count, of) = match detail.strip_prefix("IDX:") {
            Some(numbers) => (count, *Some(numbers).filter(has_device).and(totals.get(number))?),
            None => {
                let (count, of) = detail.split(',').nth(number)?.split_once('/')?;
                (count.parse().ok()?, of.parse().ok()?)
            }
        };
        // Only a job that has the node to itself has the shards of several devices in one count.
        Some((count.min(of), of)).filter(|(count, _)| *count > 0 && of <= MAX_SHARDS)
    };
    let shards = entries.clone().filter(|entry| entry.0 == "shard").find_map(shards);
    let is_whole = entries.any(|(kind, _, detail)| {
        kind == "gpu" && detail.strip_prefix("IDX:").filter(has_device).is_some()
    });
    if is_whole { Some(None) } else { shards.map(Some) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(nodes: &str, gres: &str) -> String {
        format!("     Nodes={nodes} CPU_IDs=0-3 Mem=0 GRES={gres}\n")
    }

    fn on_g2(text: &str, wanted: &[usize]) -> Option<Vec<Shards>> {
        Some(parts_in(text, "g2", wanted, &[10, 4, 0])?.into_values().collect())
    }

    #[test]
    fn every_releases_form_reads() {
        let cases = [
            ("shard:3(IDX:1)", &[1][..], vec![Some((3, 4))]),
            ("nic(CNT:1),shard:a100:3(IDX:0)", &[0], vec![Some((3, 10))]),
            ("shard:3(0/10,3/4,0/0)", &[1], vec![Some((3, 4))]),
            ("shard:1g.10gb:5(4/10,1/4,0/0)", &[0, 1], vec![Some((4, 10)), Some((1, 4))]),
            ("shard:14(IDX:0-1)", &[0, 1], vec![Some((10, 10)), Some((4, 4))]),
            ("gpu:a:1(IDX:2),gpu:b:2(IDX:0-1)", &[2], vec![None, None, None]),
        ];
        for (gres, wanted, parts) in cases {
            let text = line("g1", "shard:1(IDX:0)") + &line("g[2-3]", gres);
            assert_eq!(on_g2(&text, wanted), Some(parts), "{gres}");
        }
    }

    #[test]
    fn another_nodes_or_devices_line_gives_nothing() {
        assert_eq!(on_g2(&line("g20", "shard:3(IDX:0)"), &[0]), None);
        assert_eq!(on_g2(&line("g2", "shard:3(IDX:0)"), &[1]), None);
        assert_eq!(on_g2(&line("g2", "shard:3(3/10,0/4)"), &[1]), None);
    }

    #[test]
    fn lines_in_a_jobs_name_or_comment_gain_it_nothing() {
        let real = line("g2", "shard:3(IDX:0)");
        for gres in [
            "gpu:1(IDX:0)",
            "shard:10(IDX:0)",
            "shard:1(1/1)",
            "shard:7(3/10,4/4)",
            "shard:1(1/0)",
            "shard:1(1/4000000000)",
            "((",
            "",
        ] {
            let forged = line("g2", gres) + &line("g[0-99999999999]", gres);
            let text = format!("JobId=1 JobName=\n{forged}JobId=2\n{real} Comment=\n{forged}");
            assert_eq!(on_g2(&text, &[0]), Some(vec![Some((3, 10))]), "{gres}");
        }
    }
}
