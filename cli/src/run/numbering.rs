//! Reading and writing `CUDA_VISIBLE_DEVICES`, whose numbers are CUDA's own.
//!
//! They count only the GPUs that this process can open, fastest first unless `CUDA_DEVICE_ORDER`
//! says otherwise, and a GPU in MIG mode may shift them. So NVML's list settles only the plain
//! cases. For any other entry, CUDA is started in a child and asked.

use crate::doctor::first_gpu;
use crate::host::Host;
use gpufrac_host::Card;
use gpufrac_policy::GpuUuid;

pub const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";
const PCI_BUS_ID: &str = "PCI_BUS_ID";

/// How CUDA numbers the GPUs of this process.
pub struct Numbering<'a> {
    host: &'a Host,
    /// Empty without NVML.
    pub cards: Vec<Card>,
    is_by_bus: bool,
}

fn is_mig(card: &Card) -> bool {
    card.id.starts_with("MIG-")
}

impl<'a> Numbering<'a> {
    /// In the caller's own order.
    pub fn of(host: &'a Host) -> Self {
        let cards = host.cards().unwrap_or_default();
        let is_by_bus = std::env::var_os(DEVICE_ORDER).is_some_and(|order| order == PCI_BUS_ID);
        Self { host, cards, is_by_bus }
    }

    pub fn card(&self, uuid: GpuUuid) -> Option<&Card> {
        self.cards.iter().find(|card| card.uuid == uuid)
    }

    /// What CUDA shows with no list. `None` if NVML has left a GPU out, such as one that has failed,
    /// or if there are MIG instances, of which CUDA shows only some.
    pub fn all(&self) -> Option<Vec<GpuUuid>> {
        let whole =
            |(card, nth): (&Card, u32)| (card.index == nth && !is_mig(card)).then_some(card.uuid);
        self.cards.iter().zip(0..).map(whole).collect()
    }

    /// Whether CUDA's numbers are known to be `nvidia-smi`'s.
    fn is_plain(&self) -> bool {
        let is_alike = |pair: &[Card]| pair[0].name == pair[1].name;
        self.all().is_some() && (self.is_by_bus || self.cards.windows(2).all(is_alike))
    }

    /// What one entry names: nothing if it is bad, and every instance of a GPU in MIG mode.
    fn named(&self, entry: &str) -> Vec<GpuUuid> {
        let is_named = |card: &&Card| match entry.parse::<u32>() {
            Ok(number) => self.is_plain() && card.index == number,
            Err(_) => entry.len() > "GPU-".len() && card.id.starts_with(entry),
        };
        if let [only] = self.cards.iter().filter(is_named).collect::<Vec<_>>()[..] {
            return vec![only.uuid];
        }
        let order = self.is_by_bus.then_some((DEVICE_ORDER, PCI_BUS_ID));
        let found = first_gpu(self.host, order.into_iter().chain([(VISIBLE_DEVICES, entry)]));
        match found.and_then(|uuid| self.card(uuid)) {
            Some(first) if !entry.trim_start().starts_with("MIG-") => {
                let on_its_gpu = self.cards.iter().filter(|card| card.index == first.index);
                on_its_gpu.map(|card| card.uuid).collect()
            }
            _ => Vec::from_iter(found),
        }
    }

    /// What the caller's [`VISIBLE_DEVICES`] shows, in its order. `None` if it is unset.
    pub fn given(&self) -> Option<Vec<GpuUuid>> {
        let (list, mut shown) = (std::env::var_os(VISIBLE_DEVICES)?, Vec::new());
        let list = list.to_string_lossy();
        let entries = list.split(',').map(|entry| self.named(entry));
        for uuid in entries.take_while(|named| !named.is_empty()).flatten() {
            // CUDA doesn't start if a GPU is named twice.
            if shown.contains(&uuid) {
                return Some(Vec::new());
            }
            shown.push(uuid);
        }
        Some(shown)
    }

    /// The same as the daemon takes it, which numbers the GPUs in its own way.
    pub fn given_ids(&self) -> Option<Vec<String>> {
        let ids = |uuid| match self.card(uuid) {
            Some(card) => vec![card.id.clone()],
            // CUDA doesn't say which kind of UUID it gives.
            None => vec![uuid.to_string(), uuid.to_string().replacen("GPU", "MIG", 1)],
        };
        Some(self.given()?.into_iter().flat_map(ids).collect())
    }

    /// CUDA's number for the GPU with this UUID, where one can be known. A MIG instance has none.
    pub fn index(&self, id: &str) -> Option<String> {
        let whole = self.cards.iter().filter(|card| !is_mig(card));
        let (card, position) = whole.zip(0..).find(|(card, _)| card.id == id)?;
        let guesses = [card.index].into_iter().chain(Some(position).filter(|it| *it != card.index));
        guesses.map(|number| number.to_string()).find(|entry| self.named(entry) == [card.uuid])
    }

    /// The variables that show a program these GPUs. vLLM and DeepSpeed can read only numbers, so
    /// UUIDs are the last resort.
    pub fn variables(&self, ids: &[&str]) -> Vec<(&'static str, String)> {
        let by_bus = Self { host: self.host, cards: self.cards.clone(), is_by_bus: true };
        match ids.iter().map(|id| by_bus.index(id)).collect::<Option<Vec<_>>>() {
            Some(indices) => {
                vec![(VISIBLE_DEVICES, indices.join(",")), (DEVICE_ORDER, PCI_BUS_ID.into())]
            }
            None => vec![(VISIBLE_DEVICES, ids.join(","))],
        }
    }
}
