//! TOML values as text, for the parsers of the `GPUFRAC_*` variables.

use gpufrac_policy::{GpuSelector, PerGpu};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::str::FromStr;
use toml::Spanned;
use toml::de::DeValue;

/// Makes text of all but tables and `gpu`'s list. A value of a type that no key takes becomes empty
/// text, so that its key's parser answers with the forms that it does take.
pub fn to_text(key: &str, value: &mut DeValue) {
    let text = match value {
        DeValue::String(_) => return,
        DeValue::Table(table) => {
            return table.iter_mut().for_each(|(key, it)| to_text(key.get_ref(), it.get_mut()));
        }
        DeValue::Array(items) if key == "gpu" => {
            return items.iter_mut().for_each(|item| to_text("", item.get_mut()));
        }
        DeValue::Integer(number) => {
            i128::from_str_radix(number.as_str(), number.radix()).ok().map(|n| n.to_string())
        }
        DeValue::Float(number) => number.as_str().parse::<f64>().ok().map(|n| n.to_string()),
        DeValue::Boolean(value) if key == "swap" => Some(value.to_string()),
        _ => None,
    };
    *value = DeValue::String(text.unwrap_or_default().into());
}

/// A `T`, read from text. `[0, 1]` reads as `"0,1"`, and if `PER_GPU`, `{ 0 = "4G", 1 = 0.5 }` as
/// `"0=4G,1=0.5"`. Each item is first read as an `I`, so that an error has the item's own line.
pub struct Parsed<T, I = T, const PER_GPU: bool = false>(pub T, String, PhantomData<I>);

pub type Amounts<T> = Parsed<PerGpu<T>, T, true>;

struct Join<T, I, const PER_GPU: bool>(PhantomData<(T, I)>);

impl<'de, T: FromStr<Err: Display>, I: FromStr<Err: Display>, const PER_GPU: bool> Deserialize<'de>
    for Parsed<T, I, PER_GPU>
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Join(PhantomData))
    }
}

impl<'de, T: FromStr<Err: Display>, I: FromStr<Err: Display>, const PER_GPU: bool> Visitor<'de>
    for Join<T, I, PER_GPU>
{
    type Value = Parsed<T, I, PER_GPU>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("text or a number")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Parsed(text.parse().map_err(E::custom)?, text.into(), PhantomData))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(Parsed::<I>(_, text, _)) = list.next_element()? {
            items.push(text);
        }
        self.visit_str(&items.join(","))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Self::Value, A::Error> {
        let mut items = std::collections::BTreeMap::new();
        while PER_GPU && let Some(gpu) = table.next_key::<Spanned<Parsed<GpuSelector>>>()? {
            let Parsed::<I>(_, text, _) = table.next_value()?;
            items.insert(gpu.span().start, format!("{}={text}", gpu.get_ref().0));
        }
        self.visit_str(&Vec::from_iter(items.into_values()).join(","))
    }
}
