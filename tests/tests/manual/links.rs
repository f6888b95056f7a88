use super::*;
use pulldown_cmark::{Tag, TagEnd};

/// As GitHub makes them from headings.
fn anchors(page: &Path) -> Vec<String> {
    let (mut anchors, mut heading) = (Vec::new(), String::new());
    for event in parse(page) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(text) | Event::Code(text) => heading += &text,
            Event::End(TagEnd::Heading(_)) => {
                heading.retain(|letter| letter.is_alphanumeric() || " -_".contains(letter));
                anchors.push(heading.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    target.exists() && (anchor.is_empty() || anchors(&target).iter().any(|it| it == anchor))
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut links = Vec::new();
    for page in files("md") {
        // Others, such as a report of gpu-check's, aren't ours.
        let is_named =
            ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(|it| page.ends_with(it));
        if !is_named.contains(&true) && !page.starts_with(repository().join("docs")) {
            continue;
        }
        for event in parse(&page) {
            if let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event {
                links.push((page.clone(), dest_url));
            }
        }
    }
    links.retain(|(_, link)| !link.contains("://"));
    assert!(links.len() > 50, "{links:?}");
    links.retain(|(page, link)| !resolves(page, link));
    assert!(links.is_empty(), "{links:#?}");
}
