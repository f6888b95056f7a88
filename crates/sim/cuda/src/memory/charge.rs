//! Bytes taken from a card, which go back when dropped.

use crate::prelude::*;

pub struct Charge {
    /// Absent for host memory, which is counted but costs no card anything.
    gpu: Option<usize>,
    bytes: u64,
    listed: bool,
}

impl Charge {
    pub fn listed(gpu: Option<usize>) -> Self {
        Self { gpu, bytes: 0, listed: true }
    }

    /// Memory that NVML's per-process figure leaves out.
    pub fn unlisted(gpu: usize) -> Self {
        Self { gpu: Some(gpu), bytes: 0, listed: false }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Nothing changes if the card can't give what is missing.
    pub fn resize(&mut self, bytes: u64) -> Result {
        match self.gpu {
            Some(gpu) if bytes > self.bytes => {
                require(client().take(gpu, bytes - self.bytes, self.listed), OUT_OF_MEMORY)?;
            }
            Some(gpu) if bytes < self.bytes => {
                client().give_back(gpu, self.bytes - bytes, self.listed)
            }
            _ => {}
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0).ok();
    }
}
