//! NVML's errors, in the driver's own words.

use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings::{NvmlLib, nvmlReturn_t};
use std::ffi::CStr;
use std::sync::OnceLock;

/// Describes errors once it has started. [`NvmlError`] has no words for the newer codes, such as
/// MIG's "Insufficient Resources".
pub(super) static FIRST_LIBRARY: OnceLock<&NvmlLib> = OnceLock::new();

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text} (NVML error {code})")]
pub struct Error {
    code: nvmlReturn_t,
    text: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(super) fn missing_function(name: &str) -> Self {
        let text = format!("the driver is too old to have {name}");
        Self { code: NvmlError::FunctionNotFound.into(), text }
    }

    pub fn is(&self, kind: NvmlError) -> bool {
        self.code == nvmlReturn_t::from(kind)
    }
}

impl From<NvmlError> for Error {
    fn from(error: NvmlError) -> Self {
        if let NvmlError::FailedToLoadSymbol(why) = &error {
            // The loader's message ends with the symbol's name.
            return Self::missing_function(why.rsplit(' ').next().unwrap_or(why));
        }
        let (text, code) = (error.to_string(), error.into());
        let describe = FIRST_LIBRARY.get().and_then(|lib| lib.nvmlErrorString.as_ref().ok());
        // SAFETY: it takes any code, and gives null or a static string.
        let own = describe.and_then(|it| unsafe { it(code).as_ref().map(|it| CStr::from_ptr(it)) });
        Self { code, text: own.map_or(text, |own| own.to_string_lossy().into()) }
    }
}

/// `None` in place of an error of one of these `kinds`.
pub fn none_if<T>(
    kinds: impl IntoIterator<Item = NvmlError>,
    outcome: std::result::Result<T, impl Into<Error>>,
) -> Result<Option<T>> {
    outcome.map(Some).or_else(|error| {
        let error = error.into();
        kinds.into_iter().any(|kind| error.is(kind)).then_some(None).ok_or(error)
    })
}
