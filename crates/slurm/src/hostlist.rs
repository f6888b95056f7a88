//! Slurm's way of listing names: `gpu[01-03,07],login`.

/// A job's comment can pose as a list, so its length is bounded.
const MAX_NAMES: usize = 65_536;

/// `None` if it is malformed or too long.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let (mut names, mut depth) = (Vec::new(), 0);
    let ends_entry = |character| {
        depth += i32::from(character == '[') - i32::from(character == ']');
        character == ',' && depth == 0
    };
    for entry in list.split(ends_entry) {
        names.extend(expand_entry(entry, MAX_NAMES.checked_sub(names.len())?)?);
    }
    Some(names)
}

fn expand_entry(entry: &str, max: usize) -> Option<Vec<String>> {
    let mut pieces = entry.split('[');
    let mut names = vec![pieces.next()?.to_owned()];
    for piece in pieces {
        let (ranges, suffix) = piece.split_once(']')?;
        let mut longer = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            // Leading zeros set the width.
            let width = first.len();
            for number in first.parse::<u64>().ok()?..=last.parse().ok()? {
                longer.extend(names.iter().map(|name| format!("{name}{number:0width$}{suffix}")));
                (longer.len() <= max).then_some(())?;
            }
        }
        names = Some(longer).filter(|names| !names.is_empty())?;
    }
    Some(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_width_and_may_be_several() {
        let names = expand("g[09-10,7],login,r[1-2]n[0-1]x").unwrap().join(" ");
        assert_eq!(names, "g09 g10 g7 login r1n0x r2n0x r1n1x r2n1x");
    }

    #[test]
    fn what_is_malformed_or_huge_is_refused() {
        for list in ["g[1", "g[a]", "g[2-1]", "g[0-99999999999999]", "g[0-999]n[0-999]"] {
            assert_eq!(expand(list), None, "{list}");
        }
    }
}
