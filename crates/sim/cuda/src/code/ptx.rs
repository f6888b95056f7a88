//! Reads the declarations in PTX text. Instructions are skipped, not checked.

use super::image::{Entry, Image};
use crate::prelude::*;

/// A variable's declaration, such as `.global .align 4 .b8 table[256]`.
struct Variable<'a> {
    name: &'a str,
    bytes: u64,
    alignment: u64,
}

pub fn parse(text: &str) -> Result<Image> {
    let bare = without_comments(text);
    require(bare.contains(".version"), INVALID_IMAGE)?;
    let mut image = Image { code_bytes: text.len() as u64, ..Image::default() };
    let mut rest = bare.as_str();
    while let Some(end) = rest.find([';', '{']) {
        let (header, tail) = rest.split_at(end);
        let (body, after) = split_block(tail).ok_or(INVALID_PTX)?;
        rest = after;
        let has = |directive| header.split_whitespace().any(|word| word == directive);
        if has(".extern") || has(".func") {
            continue;
        }
        if let Some((_, signature)) = header.split_once(".entry") {
            image.entries.push(Arc::new(entry(signature, body)?));
        } else if let Some(at) = header.find(".global").or(header.find(".const")) {
            let global = variable(&header[at..])?;
            image.globals.push((global.name.to_owned(), global.bytes));
        }
    }
    Ok(image)
}

fn without_comments(text: &str) -> String {
    let lines = text.lines().map(|line| line.split("//").next().unwrap_or_default());
    let text = lines.collect::<Vec<_>>().join("\n");
    let mut pieces = text.split("/*");
    let first = pieces.next();
    let later = pieces.filter_map(|piece| Some(piece.split_once("*/")?.1));
    first.into_iter().chain(later).collect::<Vec<_>>().join(" ")
}

/// Splits text that starts with `;` or `{` into that block's contents and what follows it.
fn split_block(text: &str) -> Option<(&str, &str)> {
    let mut depth = 0;
    let end = text.find(|character| {
        depth += i32::from(character == '{') - i32::from(character == '}');
        depth == 0
    })?;
    Some((text.get(1..end).unwrap_or_default(), &text[end + 1..]))
}

fn entry(signature: &str, body: &str) -> Result<Entry> {
    let (name, list) = signature.split_once('(').unwrap_or((signature, ""));
    let mut entry = Entry::named(name.split_whitespace().next().ok_or(INVALID_PTX)?);
    let list = list.split(')').next().unwrap_or_default();
    let mut end: u64 = 0;
    for declaration in list.split(',').filter(|declaration| !declaration.trim().is_empty()) {
        let parameter = variable(declaration)?;
        let start = end.checked_next_multiple_of(parameter.alignment).ok_or(INVALID_PTX)?;
        end = start.checked_add(parameter.bytes).ok_or(INVALID_PTX)?;
        entry.parameters.push(start.try_into()?..end.try_into()?);
    }
    for statement in body.split([';', '{', '}']) {
        if statement.split_whitespace().next() == Some(".local") {
            entry.local_bytes = entry.local_bytes.saturating_add(variable(statement)?.bytes);
        }
    }
    Ok(entry)
}

fn variable(declaration: &str) -> Result<Variable<'_>> {
    let declaration = declaration.split('=').next().unwrap_or_default();
    let mut parts = declaration.split('[');
    let words: Vec<&str> = parts.next().unwrap_or_default().split_whitespace().collect();
    let number_after = |word: &str, prefixes: &[&str]| {
        prefixes.iter().find_map(|prefix| word.strip_prefix(prefix)?.parse::<u64>().ok())
    };
    let bits = words.iter().find_map(|word| number_after(word, &[".b", ".u", ".s", ".f"]));
    let lanes = words.iter().find_map(|word| number_after(word, &[".v"]));
    let element_bytes = (bits.unwrap_or(64) / 8).saturating_mul(lanes.unwrap_or(1));
    let lengths =
        parts.map(|length| length.trim().trim_end_matches(']').trim().parse().unwrap_or(1));
    // After `.ptr`, an alignment is that of what the pointer points to.
    let stated = words
        .iter()
        .take_while(|&&word| word != ".ptr")
        .skip_while(|&&word| word != ".align")
        .nth(1);
    Ok(Variable {
        name: words.last().ok_or(INVALID_PTX)?,
        bytes: lengths.fold(element_bytes, u64::saturating_mul),
        alignment: stated.and_then(|number| number.parse().ok()).unwrap_or(element_bytes),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::code::image::Behaviour;

    #[test]
    fn finds_kernels_globals_and_local_memory() {
        let image = parse(
            ".version 7.0 .target sm_50 // .global .b8 commented[9];
             .global .align 4 .b8 table[1024] = {1, 2};
             .visible .global .u32 counter; /* .entry hidden() {} */
             .extern .func (.param .b32 result) vprintf(.param .b64 format);
             .visible .entry gpufrac_spin_deep(.param .u32 n, .param .u64 .ptr .align 1 p) {
                 .local .align 8 .b8 depot[4096];
                 { ld.global.u32 %r1, [counter]; st.local.u32 [depot], %r1; }
             }
             .entry other { ret; }",
        )
        .unwrap();
        assert_eq!(image.globals, [("table".into(), 1024), ("counter".into(), 4)]);
        assert_eq!(image.entry_names(), ["gpufrac_spin_deep", "other"]);
        let deep = &image.entries[0];
        assert_eq!((deep.behaviour, deep.local_bytes), (Behaviour::Spin, 4096));
        assert_eq!(deep.parameters, [0..4, 8..16]);
    }

    #[test]
    fn refuses_what_is_not_ptx() {
        assert_eq!(parse("hello").err(), Some(INVALID_IMAGE));
        assert_eq!(parse(".version 7.0 .entry open() { ret;").err(), Some(INVALID_PTX));
    }

    proptest::proptest! {
        #[test]
        fn any_run_of_ptxs_words_is_read_or_refused(
            text in proptest::string::string_regex(r"\.version (\.entry k|\.global|\.local|\.param|\.align|\.ptr|\.[bv][0-9]{1,20}|[0-9]{1,20}|\[[0-9]{0,20}\]|[ (){};,=é\n]| |/\*|\*/|//){0,60}").unwrap(),
        ) {
            for entry in parse(&text).iter().flat_map(|image| &image.entries) {
                assert!(entry.parameters.is_sorted_by(|one, next| one.end <= next.start));
            }
        }
    }
}
