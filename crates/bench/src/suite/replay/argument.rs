//! One value of `--trace`.

use clap::builder::{OsStringValueParser, TypedValueParser};
use gpufrac_policy::Share;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq)]
pub struct TraceArgument {
    pub file: PathBuf,
    pub share: Share,
}

impl TraceArgument {
    pub fn parser() -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().try_map(Self::parse)
    }

    /// The share follows the last `=`, so a file's name may have others.
    fn parse(text: OsString) -> Result<Self, String> {
        let no_share = || "expected FILE=SHARE, such as job.json=0.3".to_owned();
        let mut parts = text.as_bytes().rsplitn(2, |&byte| byte == b'=');
        let (share, file) = parts.next().zip(parts.next()).ok_or_else(no_share)?;
        match String::from_utf8_lossy(share).parse() {
            _ if file.is_empty() => Err(no_share()),
            Ok(share) => Ok(Self { file: OsStr::from_bytes(file).into(), share }),
            Err(_) if Path::new(&text).exists() => Err(no_share()),
            Err(expected) => Err(format!("after the last =, {expected}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_follows_the_last_equals_sign() {
        let parsed = TraceArgument::parse("lr=0.1 run.json=20%".into()).unwrap();
        assert_eq!((parsed.file.to_str(), parsed.share.as_f64()), (Some("lr=0.1 run.json"), 0.2));
        for text in ["a.json", "=0.2", "a.json=", "a.json=0", "a.json=1.5", "a.json=0,2"] {
            assert!(TraceArgument::parse(text.into()).is_err(), "{text}");
        }
    }
}
