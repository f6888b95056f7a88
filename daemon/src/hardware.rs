//! Setting up the cards themselves: MIG layouts and power limits, which no reboot keeps.

use crate::log;
use anyhow::{Context, Result};
use gpufrac_host::mig::{self, LayoutConfig, OnLostGrant};
use gpufrac_host::{Nvml, power};
use gpufrac_table::Folder;
use std::path::Path;

/// The config's `[mig]` and `[power]` tables.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hardware {
    pub layout: Option<LayoutConfig>,
    pub power: Option<power::Setting>,
}

impl Hardware {
    /// What [`Self::apply`] would do, a line for each step, and whether it would change the MIG
    /// layout. Fails if the cards can't take it.
    pub fn check(&self, nvml: &Nvml, state_dir: &Path) -> Result<(Vec<String>, bool)> {
        let (mut lines, mut changes_layout) = (Vec::new(), false);
        if let Some(setting) = &self.power {
            let planned = setting.plan(&power::survey(nvml)?).context("[power]")?;
            lines.extend(planned.iter().map(ToString::to_string));
        }
        if let Some(layout) = &self.layout {
            let mut gpus = mig::survey(nvml)?;
            gpufrac_store::stored_granted(state_dir)?.annotate(&mut gpus);
            for change in layout.plan(&gpus, false).context("[mig]")? {
                changes_layout |= !change.steps().is_empty();
                lines.extend(change.lines());
                let obstacles = change.blockers().into_iter().chain(change.stranded());
                lines.extend(obstacles.map(|line| format!("blocked: {line}")));
            }
        }
        Ok((lines, changes_layout))
    }

    /// What can't be done now is logged, since tenants need their daemon all the same.
    pub fn apply(&self, nvml: &Nvml, folder: &Folder, state_dir: &Path) {
        // The layout first: a change of mode may reset a card, and its power limit with it.
        if let Err(error) = self.apply_layout(nvml, folder, state_dir) {
            format!("the config's MIG layout is not in force: {error:#}").lines().for_each(log);
        }
        if let Err(error) = self.apply_power(nvml) {
            log(format_args!("the config's power limits are not in force: {error:#}"));
        }
    }

    fn apply_layout(&self, nvml: &Nvml, folder: &Folder, state_dir: &Path) -> Result<()> {
        let Some(layout) = &self.layout else { return Ok(()) };
        let granted = gpufrac_store::stored_granted(state_dir)?;
        let plan = |gpus: &[_]| layout.plan(gpus, false);
        mig::reconfigure(nvml, folder, &granted, OnLostGrant::Refuse, plan)?.iter().for_each(log);
        Ok(())
    }

    fn apply_power(&self, nvml: &Nvml) -> Result<()> {
        let Some(setting) = &self.power else { return Ok(()) };
        let changes = setting.plan(&power::survey(nvml)?)?;
        power::apply(nvml, &changes)?;
        changes.iter().for_each(log);
        Ok(())
    }
}
