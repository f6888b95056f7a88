//! Layout files, in nvidia-mig-parted's format, on their own or inside Kubernetes ConfigMaps.

use super::entry::Entry;
use super::explain::join;
use super::yaml::{Node, NodeError, Source, Value};
use super::{LayoutConfig, configmap};
use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Read;

const MAX_FILE_BYTES: usize = 1 << 20;

/// The configs of every layout in a file.
#[derive(Clone, Debug)]
pub struct LayoutFile(Vec<Found>);

#[derive(Clone, Debug)]
struct Found {
    /// The document or ConfigMap key that has it.
    prefix: String,
    /// `None` if `mig-configs` is a bare list.
    name: Option<String>,
    config: LayoutConfig,
}

impl LayoutFile {
    pub fn read(file: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= MAX_FILE_BYTES, "a layout file may be 1 MiB at most");
        let text = str::from_utf8(&bytes).context("save it as UTF-8")?;
        let source = Source { text: text.trim_start_matches('\u{feff}'), within: None };
        let documents = source.read(&Cell::new(MAX_FILE_BYTES))?;
        ensure!(
            !documents.is_empty(),
            "it is empty; `gpufrac mig export` prints a file to start from"
        );

        let (mut file, mut keys) = (Self(Vec::new()), Vec::new());
        for (number, document) in (1..).zip(&documents) {
            let outcome = match configmap::is_object(document) {
                true => configmap::keys(document).map(|found| keys.extend(found)),
                false => file.add(&format!("document-{number}"), document),
            };
            outcome.map_err(|error| source.explain(error))?;
        }
        // If a file has nothing else, its one key must be meant as a layout.
        let is_only = keys.len() == 1 && file.0.is_empty();
        let budget = Cell::new(MAX_FILE_BYTES);
        for key in keys.iter().filter(|key| is_only || key.is_layout()) {
            let text = key.text.trim_start_matches('\u{feff}');
            let value = Source { text, within: Some(source.text) };
            for document in value.read(&budget).with_context(|| key.describe())? {
                let added = file.add(&key.prefix(), &document);
                added.map_err(|error| value.explain(error).context(key.describe()))?;
            }
        }
        ensure!(!file.0.is_empty(), configmap::why_no_layout(&keys));
        Ok(file)
    }

    fn add(&mut self, prefix: &str, document: &Node) -> Result<(), NodeError> {
        const NOT_A_CONFIG: &str = "a config must be a list of entries that each start with `- `";
        let [version, configs] = document.fields("a layout", ["version", "mig-configs"])?;
        let version = version.ok_or_else(|| document.error("a layout needs version: v1"))?;
        if version.text() != Some("v1") {
            return Err(version.error("unknown version, expected `v1`"));
        }
        let no_configs =
            |node: &Node| node.error("a layout needs mig-configs, with a config below it");
        let configs = configs.ok_or_else(|| no_configs(document))?;
        let named: Vec<_> = match configs.value {
            Value::List(_) => vec![(None, configs)],
            _ => (configs.pairs("mig-configs must be a mapping from names to lists of entries")?)
                .iter()
                .map(|(name, config)| (name.text(), config))
                .collect(),
        };
        if named.is_empty() {
            return Err(no_configs(configs));
        }
        for (name, node) in named {
            let entries = match &node.value {
                Value::List(entries) if !entries.is_empty() => entries,
                _ => return Err(node.error(NOT_A_CONFIG)),
            };
            let config = LayoutConfig(entries.iter().map(Entry::read).collect::<Result<_, _>>()?);
            self.0.push(Found { prefix: prefix.into(), name: name.map(String::from), config });
        }
        Ok(())
    }

    /// The name may be left out where there is one config. Where two layouts have different configs
    /// of one name, it needs its prefix.
    pub fn select(&self, name: Option<&str>) -> Result<LayoutConfig> {
        let is_bare = matches!(self.0[..], [Found { name: None, .. }]);
        let is_wanted = |found: &&Found| {
            name.is_none_or(|name| {
                is_bare || found.short_name() == name || found.full_name() == name
            })
        };
        let wanted: Vec<_> = self.0.iter().filter(is_wanted).collect();
        let is_alike = |a: &Found, b: &Found| (&a.name, &a.config) == (&b.name, &b.config);
        match (&wanted[..], name) {
            ([first, rest @ ..], _) if rest.iter().all(|other| is_alike(first, other)) => {
                Ok(first.config.clone())
            }
            ([], Some(name)) => bail!("it has no config {name:?}, only {}", names(&self.0)),
            (_, None) => bail!("it has several configs, so choose one of {}", names(&self.0)),
            (_, Some(name)) => {
                let names = wanted.iter().map(|it| it.full_name().escape_debug().to_string());
                bail!("it has several configs {name:?}, so choose one of {}", join(names, ", "))
            }
        }
    }
}

impl Found {
    fn short_name(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.prefix)
    }

    fn full_name(&self) -> String {
        join([&self.prefix].into_iter().chain(&self.name), "/")
    }
}

fn names(configs: &[Found]) -> String {
    let names: std::collections::BTreeSet<_> = configs.iter().map(Found::short_name).collect();
    join(names.into_iter().map(str::escape_debug), ", ")
}

impl LayoutConfig {
    /// A file that holds this config under `name`.
    pub fn to_file(&self, name: &str, is_json: bool) -> Result<String> {
        #[derive(Serialize)]
        #[serde(rename_all = "kebab-case")]
        struct Document<'a> {
            version: &'a str,
            mig_configs: BTreeMap<&'a str, &'a [Entry]>,
        }
        let document = Document { version: "v1", mig_configs: [(name, &self.0[..])].into() };
        Ok(match is_json {
            true => serde_json::to_string_pretty(&document)? + "\n",
            false => serde_norway::to_string(&document)?,
        })
    }
}
