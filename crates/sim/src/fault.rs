//! Failures that a test injects into driver calls.

use crate::sync::Word;

/// A way for calls to fail, in every process of the machine. A failed call has no other effect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The next `count` calls of a CUDA or NVML function return `code`.
    ///
    /// `cuMemAlloc` names all its versions and per-thread twins; `cuMemAlloc_v2` only that one's.
    Calls { function: String, code: u32, count: u64 },
    /// After `passed` calls of any NVML functions, the next one returns `code`.
    NvmlCall { passed: u64, code: u32 },
    /// One in `one_in` of the calls that allocate device memory returns out-of-memory. With the
    /// same seed and order of calls, the same ones fail.
    RandomAllocations { seed: u64, one_in: u64 },
}

impl Fault {
    pub fn calls(function: &str, code: u32, count: u64) -> Self {
        Self::Calls { function: function.to_owned(), code, count }
    }
}

const OUT_OF_MEMORY: u32 = 2;
const RULES: usize = 32;
const ALLOCATING: &[&str] = &[
    "cuArray3DCreate",
    "cuArrayCreate",
    "cuMemAlloc",
    "cuMemAllocAsync",
    "cuMemAllocFromPoolAsync",
    "cuMemAllocManaged",
    "cuMemAllocPitch",
    "cuMemCreate",
    "cuMipmappedArrayCreate",
];

#[repr(C)]
struct Rule {
    name_hash: Word,
    code: Word,
    calls_left: Word,
}

#[repr(C)]
pub(crate) struct Faults {
    /// Read by every call without the lock, so that a healthy machine pays one load.
    armed: Word,
    one_in: Word,
    /// Counts down to the NVML call that fails. Zero if none is to.
    nvml_calls_left: Word,
    nvml_code: Word,
    random_state: Word,
    rules: [Rule; RULES],
}

impl Faults {
    pub fn is_armed(&self) -> bool {
        self.armed.get() != 0
    }

    pub fn add(&self, fault: &Fault) {
        match fault {
            Fault::Calls { function, code, count } => {
                let rule = self.rules.iter().find(|rule| rule.calls_left.get() == 0);
                let rule = rule.unwrap_or_else(|| panic!("more than {RULES} faults are pending"));
                rule.name_hash.set(hash(function));
                rule.code.set(u64::from(*code));
                rule.calls_left.set(*count);
            }
            Fault::NvmlCall { passed, code } => {
                self.nvml_code.set(u64::from(*code));
                self.nvml_calls_left.set(passed + 1);
            }
            Fault::RandomAllocations { seed, one_in } => {
                self.random_state.set(*seed);
                self.one_in.set(*one_in);
            }
        }
        self.rearm();
    }

    pub fn clear(&self) {
        self.one_in.set(0);
        self.nvml_calls_left.set(0);
        self.rules.iter().for_each(|rule| rule.calls_left.set(0));
        self.rearm();
    }

    /// The code that this call of `export` must fail with, if any.
    pub fn take(&self, export: &str) -> Option<u32> {
        if export.starts_with("nvml") && self.nvml_calls_left.get() > 0 {
            self.nvml_calls_left.sub(1);
            if self.nvml_calls_left.get() == 0 {
                self.rearm();
                return Some(self.nvml_code.small());
            }
        }
        let base = export.split('_').next().unwrap_or(export);
        let names = [export, export.split("_pt").next().unwrap_or(export), base].map(hash);
        let applies =
            |rule: &&Rule| rule.calls_left.get() > 0 && names.contains(&rule.name_hash.get());
        if let Some(rule) = self.rules.iter().find(applies) {
            rule.calls_left.sub(1);
            self.rearm();
            return rule.code.get().try_into().ok();
        }
        let one_in = self.one_in.get();
        if one_in == 0 || !ALLOCATING.contains(&base) {
            return None;
        }
        self.random_state.set(self.random_state.get().wrapping_add(1));
        scramble(self.random_state.get()).is_multiple_of(one_in).then_some(OUT_OF_MEMORY)
    }

    fn rearm(&self) {
        let pending = self.rules.iter().any(|rule| rule.calls_left.get() > 0);
        self.armed
            .set(u64::from(pending || self.one_in.get() > 0 || self.nvml_calls_left.get() > 0));
    }
}

/// Spreads consecutive numbers evenly over all 64 bits.
pub(crate) fn scramble(mut value: u64) -> u64 {
    for _ in 0..3 {
        value = (value ^ (value >> 31)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }
    value ^ (value >> 32)
}

fn hash(name: &str) -> u64 {
    name.bytes().fold(0, |hash, byte| scramble(hash ^ u64::from(byte)))
}
