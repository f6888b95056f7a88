//! A load that repeats a trace's [`Program`]. Like any load, it is an ordinary driver-API program.

mod pacer;
mod passes;
mod player;
mod resources;

use super::device::{self, Device};
use super::protocol::{Ready, Request};
use super::serve::reply;
use anyhow::{Context, Result, anyhow};
use gpufrac_trace::Program;
use passes::Passes;
use player::Player;
use resources::Resources;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};
use std::path::PathBuf;
use std::{fs, io};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replay {
    /// A file with the program as JSON.
    pub program: PathBuf,
}

impl Replay {
    /// Sets up, then answers requests until stdin closes.
    pub(super) fn run(self) -> Result<()> {
        let json = fs::read(&self.program).context("can't read the program")?;
        let program: &Program = Box::leak(Box::new(serde_json::from_slice(&json)?));
        drop(json);
        let device: &Device = Box::leak(Box::new(Device::open(0)?));
        let passes: &Passes = Box::leak(Box::new(Passes::new()?));
        let mut player = Some(Player::new(program, Resources::new(program)?, passes));
        reply(Ok(to_value(Ready { gpu_name: device.name()?, memory: device::memory()? })?))?;
        for line in io::stdin().lines() {
            reply(match serde_json::from_str(&line?).context("not a request")? {
                Request::Go => {
                    player.take().map_or(Ok(()), |it| it.start(device)).map(|()| Value::Null)
                }
                Request::Passes => Ok(to_value(passes.take_finished()?)?),
                other => Err(anyhow!("a replay doesn't answer {other:?}")),
            })?;
        }
        Ok(())
    }
}
