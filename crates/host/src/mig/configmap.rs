//! Finding layouts among Kubernetes objects, where the GPU Operator keeps them.

use super::explain::join;
use super::yaml::{Node, NodeError, Value};

/// One key of a ConfigMap's `data`.
pub struct Key<'a> {
    configmap: String,
    key: String,
    pub text: &'a str,
}

impl Key<'_> {
    /// Tells its configs from another key's of the same name.
    pub fn prefix(&self) -> String {
        format!("{}/{}", self.configmap, self.key)
    }

    pub fn describe(&self) -> String {
        format!("key {} of ConfigMap {:?}", self.key, self.configmap)
    }

    /// Other keys may hold anything, such as a script or notes.
    pub fn is_layout(&self) -> bool {
        let is_key = |(at, word): (usize, &str)| {
            let before = self.text[..at].trim_end_matches(['"', '\'', ' ', '\u{feff}']);
            let after = self.text[at + word.len()..].trim_start_matches(['"', '\'', ' ']);
            (before.is_empty() || before.ends_with(['\n', '{', ','])) && after.starts_with(':')
        };
        // Either will do, so that a slip in one is reported and hides no layout.
        ["mig-configs", "mig-enabled"].iter().any(|word| self.text.match_indices(word).any(is_key))
    }
}

pub fn is_object(document: &Node) -> bool {
    document.get("kind").is_some() && document.get("mig-configs").is_none()
}

/// The keys of a ConfigMap, or of those in a list. Other kinds of object have none.
pub fn keys(object: &Node) -> Result<Vec<Key<'_>>, NodeError> {
    let kind = object.get("kind").and_then(Node::text);
    if let Some(Value::List(items)) = object.get("items").map(|items| &items.value) {
        let keys: Vec<_> = items.iter().map(keys).collect::<Result<_, _>>()?;
        return Ok(keys.into_iter().flatten().collect());
    }
    // The API leaves the kind out of the items of a ConfigMapList.
    let data = object.get("data").filter(|_| matches!(kind, None | Some("ConfigMap")));
    let Some(data) = data.filter(|data| !matches!(data.value, Value::Null)) else {
        return Ok(Vec::new());
    };
    let name = object.get("metadata").and_then(|it| it.get("name")).map(Node::shown);
    let mut keys = Vec::new();
    for (key, value) in data.pairs("a ConfigMap's data must be a mapping such as config.yaml: |")? {
        if matches!(value.value, Value::Mapping(_) | Value::List(_)) {
            let message = format!("a ConfigMap holds text, so put | after `{}:`", key.shown());
            return Err(key.error(message));
        }
        let (configmap, text) =
            (name.clone().unwrap_or_default(), value.text().unwrap_or_default());
        keys.push(Key { configmap, key: key.shown(), text });
    }
    Ok(keys)
}

/// Why a file of objects with these keys has no layout.
pub fn why_no_layout(keys: &[Key]) -> String {
    const MAX_SHOWN: usize = 5;
    if keys.is_empty() {
        return "it has Kubernetes objects, but no ConfigMap with data".into();
    }
    let looked = join(keys.iter().take(MAX_SHOWN).map(Key::describe), ", ");
    let more = if keys.len() > MAX_SHOWN { " or the others" } else { "" };
    format!("there is no layout, with its mig-configs, in {looked}{more}")
}
