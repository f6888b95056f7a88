//! What a job like one that has run should ask Slurm for.

use crate::sizing::{COMPUTE_MARGIN, memory_for};
use gpufrac_policy::mig::Model;
use gpufrac_policy::{Bytes, Share};
use serde::Serialize;

/// What a job needs of a GPU or MIG device like the one that it ran on.
pub struct Need {
    memory: Bytes,
    /// With its margin, so it may be above 1.
    share: f64,
}

/// The least that has room for its memory, and the least that also guarantees its GPU time.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Sizes<T> {
    pub fits: T,
    pub keeps_speed: Option<T>,
}

impl Need {
    /// `refused` is what it would have held, had what it `had` not been too little.
    pub fn new(had: Bytes, peak: Bytes, refused: Option<Bytes>, share: f64) -> Self {
        let memory = match refused {
            Some(wanted) => memory_for(wanted.max(peak)).max(had.saturating_add(Bytes(1))),
            // A framework that takes all that it sees would otherwise be told to grow every time.
            None => memory_for(peak).min(had),
        };
        Self { memory, share: share * COMPUTE_MARGIN / 100.0 }
    }

    /// Enough on whichever of `devices` Slurm chooses, given the memory and the shards of each. `None`
    /// if no number is.
    pub fn shards(&self, devices: &[(Bytes, u32)]) -> Option<Sizes<u32>> {
        let most = devices.iter().map(|(_, of)| *of).max()?;
        let least = |share: f64| {
            (1..=most).find(|count| {
                devices.iter().filter(|(_, of)| of >= count).all(|(memory, of)| {
                    let part = Share::ratio((*count).into(), (*of).into());
                    part.of(memory.0) >= self.memory.0 && part.as_f64() >= share
                })
            })
        };
        Some(Sizes { fits: least(0.0)?, keeps_speed: least(self.share.min(1.0)) })
    }

    /// `device` is the part of the card's compute that the job's device has.
    pub fn profile(&self, model: &Model, device: Share) -> Option<Sizes<String>> {
        let smallest = |share| Some(model.smallest_profile(self.memory, share)?.to_string());
        let share = format!("{:.6}", self.share * device.as_f64()).parse().ok();
        let share = share.unwrap_or(if self.share > 0.5 { Share::WHOLE } else { Share::NONE });
        Some(Sizes { fits: smallest(Share::NONE)?, keeps_speed: smallest(share) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn need(had: u64, peak: u64, refused: Option<u64>, share: f64) -> Need {
        let gib = |count: u64| Bytes(count << 30);
        Need::new(gib(had), gib(peak), refused.map(gib), share)
    }

    #[test]
    fn shards_cover_the_memory_and_then_the_time() {
        let cases = [
            (need(80, 7, None, 0.05), Some((1, 1))),
            (need(80, 8, None, 0.3), Some((2, 4))),
            (need(24, 1, None, 0.95), Some((1, 10))),
            (need(24, 24, None, 0.0), Some((3, 3))),
            (need(24, 2, Some(40), 0.0), Some((6, 6))),
            (need(24, 2, Some(3), 0.0), Some((4, 4))),
            (need(24, 2, Some(90), 0.0), None),
        ];
        for (need, wanted) in cases {
            assert_eq!(
                need.shards(&[(Bytes(80 << 30), 10)]).map(|it| (it.fits, it.keeps_speed.unwrap())),
                wanted
            );
        }
    }

    #[test]
    fn the_count_is_enough_on_any_gpu_that_slurm_may_choose() {
        let fits = |peak, devices: &[(u64, u32)]| {
            let devices = Vec::from_iter(devices.iter().map(|(gib, of)| (Bytes(gib << 30), *of)));
            need(80, peak, None, 0.0).shards(&devices).map(|it| it.fits)
        };
        assert_eq!(fits(10, &[(80, 4), (80, 8)]), Some(2));
        assert_eq!(fits(10, &[(10, 2), (80, 4)]), Some(3));
        assert_eq!(fits(10, &[]), None);
    }

    #[test]
    fn a_share_of_a_mig_device_is_a_smaller_share_of_the_card() {
        let model = Model::named("H100-80").unwrap();
        let on = |device: &str, share| {
            let sizes = need(80, 5, None, share).profile(model, device.parse().unwrap()).unwrap();
            format!("{} {}", sizes.fits, sizes.keeps_speed.unwrap())
        };
        assert_eq!(on("1", 0.0), "1g.10gb 1g.10gb");
        assert_eq!(on("1", 0.3), "1g.10gb 3g.40gb");
        assert_eq!(on("3/7", 0.45), "1g.10gb 2g.20gb");
        assert_eq!(on("1", 1.0), "1g.10gb 7g.80gb");
    }
}
