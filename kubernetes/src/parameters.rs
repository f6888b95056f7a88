//! What a claim or its class may set besides the amounts.

use crate::names::DRIVER;
use anyhow::{Context, Result, bail, ensure};
use gpufrac_api::Text;
use gpufrac_policy::{Memory, Priority, Share, printable};
use k8s_openapi::api::resource::v1::DeviceAllocationConfiguration;
use serde::Deserialize;

const KEYS: &str = "computeLimit, priority, swap and quota";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Parameters {
    pub compute_limit: Option<Share>,
    pub priority: Option<Priority>,
    pub swap: Option<bool>,
    /// A swappable claim's memory on each GPU, in place of the capacity that it consumes.
    pub quota: Option<Memory>,
}

impl Parameters {
    /// `configs` has the class's entries before the claim's, and a later value wins.
    pub fn of_request(configs: &[DeviceAllocationConfiguration], request: &str) -> Result<Self> {
        // One of a request's alternatives is `REQUEST/ALTERNATIVE`, and answers to both names.
        let is_meant = |name: &String| name == request || request.split('/').next() == Some(name);
        let mut parameters = Self::default();
        for config in configs {
            let names = config.requests.as_deref().unwrap_or_default();
            let Some(opaque) = config.opaque.as_ref().filter(|it| it.driver == DRIVER) else {
                continue;
            };
            if names.is_empty() || names.iter().any(is_meant) {
                let owner = if config.source == "FromClass" { "DeviceClass" } else { "claim" };
                (parameters.read(&opaque.parameters.0))
                    .with_context(|| format!("bad parameters in the {owner}"))?;
            }
        }
        ensure!(
            parameters.quota.is_none() || parameters.swap == Some(true),
            "bad parameters in the claim: quota needs swap: true; a fixed claim's memory goes under \
             capacity.requests"
        );
        Ok(parameters)
    }

    fn read(&mut self, json: &serde_json::Value) -> Result<()> {
        for (key, value) in json.as_object().with_context(|| format!("expected a map of {KEYS}"))? {
            let culprit = || format!("{key} is {:.40}", printable(&value.to_string()));
            match key.as_str() {
                "computeLimit" => {
                    self.compute_limit = Some(Text::deserialize(value).with_context(culprit)?.0);
                }
                "priority" => {
                    self.priority = Some(Text::deserialize(value).with_context(culprit)?.0);
                }
                "swap" => {
                    let swap = value.as_bool().context("expected true or false");
                    self.swap = Some(swap.with_context(culprit)?);
                }
                "quota" => self.quota = Some(Text::deserialize(value).with_context(culprit)?.0),
                _ => bail!(
                    "unknown key {:.40}; there are {KEYS}, and memory and compute go under \
                     capacity.requests",
                    format!("{key:?}")
                ),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    proptest::proptest! {
        #[test]
        fn a_parameter_is_in_force_or_refused_in_one_short_line(
            key in proptest::string::string_regex("computeLimit|priority|swap|quota|(?s).{0,300}").unwrap(),
            value in proptest::string::string_regex("[0-9.%/]{0,4}|high|(?s).{0,300}").unwrap(),
        ) {
            let mut parameters = Parameters::default();
            match parameters.read(&json!({ key: value })).map_err(|error| format!("{error:#}")) {
                Ok(()) => assert_ne!(parameters, Parameters::default()),
                Err(error) => assert!(error.chars().count() < 200 && printable(&error) == error, "{error:?}"),
            }
        }
    }
}
