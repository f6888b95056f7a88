//! Kubernetes quantities, in the canonical form that the API server gives them.

use anyhow::{Context, Result};
use gpufrac_policy::{Bytes, Share};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

const BILLION: u128 = 1_000_000_000;

/// A canonical quantity is a whole number and a suffix, and is never finer than a billionth.
fn billionths(quantity: &Quantity) -> Option<u128> {
    let text = &quantity.0;
    let (number, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let place = |suffixes: &[&str]| (0..).zip(suffixes).find(|it| *it.1 == suffix).map(|it| it.0);
    let unit = if let Some(place) = place(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        1000u128.pow(place)
    } else if let Some(place) = place(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        BILLION << (10 * (place + 1))
    } else {
        10u128.checked_pow(9u32.checked_add_signed(suffix.strip_prefix('e')?.parse().ok()?)?)?
    };
    number.parse::<u128>().ok()?.checked_mul(unit)
}

pub fn bytes(quantity: &Quantity) -> Result<Bytes> {
    let bytes = billionths(quantity).and_then(|it| (it / BILLION).try_into().ok());
    bytes.map(Bytes).with_context(|| format!("{:?} is no amount of memory", quantity.0))
}

pub fn share(quantity: &Quantity) -> Result<Share> {
    let part = billionths(quantity).filter(|it| *it <= BILLION).and_then(|it| it.try_into().ok());
    part.map(Share::from_billionths)
        .with_context(|| format!("{:?} is no part of a GPU's time", quantity.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_canonical_form_is_read_exactly() {
        let read = |text: &str| bytes(&Quantity(text.into())).ok().map(|bytes| bytes.0);
        assert_eq!(read("15Gi"), Some(15 << 30));
        assert_eq!(read("81078Mi"), Some(81078 << 20));
        assert_eq!(read("4G"), Some(4_000_000_000));
        assert_eq!(read("12e6"), Some(12_000_000));
        assert_eq!(read("4000317440"), Some(4_000_317_440));
        for bad in ["", "Gi", "-1", "4GB", "16Ei", "1e99", "1e-10"] {
            assert_eq!(read(bad), None, "{bad}");
        }

        let read = |text: &str| share(&Quantity(text.into())).ok().map(Share::billionths);
        assert_eq!(read("200m"), Some(200_000_000));
        assert_eq!(read("200e-3"), Some(200_000_000));
        assert_eq!(read("333333333n"), Some(333_333_333));
        assert_eq!((read("0"), read("1"), read("1001m")), (Some(0), Some(1_000_000_000), None));
    }

    proptest::proptest! {
        #[test]
        fn any_quantity_is_read_as_floating_point_would_or_refused(
            number in proptest::string::string_regex("[0-9]{1,42}").unwrap(),
            suffix in proptest::string::string_regex("|[numkMGTPE]|[KMGTPE]i|e[-+]?[0-9]{1,11}|.{1,2}").unwrap(),
        ) {
            let quantity = Quantity(format!("{number}{suffix}"));
            let (bytes, share) = (bytes(&quantity), share(&quantity));
            if let Ok(wanted) = quantity.0.parse::<f64>() {
                assert!(bytes.is_err() || (bytes.unwrap().0 as f64 - wanted).abs() <= 1.0 + wanted / 1e9);
                assert!(share.is_err() || (share.unwrap().as_f64() - wanted).abs() < 1e-9);
            }
        }
    }
}
