//! Amounts of memory and parts of a GPU, and the ways people write them.

mod memory;
mod share;

pub use memory::{Bytes, Memory};
pub use share::{Compute, Share};

use std::fmt;

/// A value was refused. Holds the forms that would have been accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expected(pub &'static str);

impl fmt::Display for Expected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "expected {}", self.0)
    }
}

impl std::error::Error for Expected {}

/// An unsigned decimal as numerator and denominator, so that `0.1` is exact.
fn decimal(text: &str) -> Option<(u128, u128)> {
    /// Further places are below every unit here, and would overflow the products.
    const PLACES: usize = 12;
    let text = text.trim();
    let (whole, places) = text.split_once('.').unwrap_or((text, ""));
    if !whole.bytes().chain(places.bytes()).all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let places = &places[..places.len().min(PLACES)];
    let numerator = format!("{whole}{places}").parse().ok()?;
    Some((numerator, 10u128.pow(u32::try_from(places.len()).ok()?)))
}
