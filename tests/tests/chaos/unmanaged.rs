//! A process with no shim, which takes and frees memory beside the tenants.

use gpufrac_tests::shell::numbers;
use gpufrac_tests::{Process, Rig};

const OUT_OF_MEMORY: u64 = 2;
const INJECTED: u64 = 999;

pub struct Unmanaged(Process);

/// The shell's number for a block that it holds.
pub struct Piece(u64);

impl Unmanaged {
    pub fn start(rig: &Rig) -> Self {
        let mut this =
            Self(Process::start(&mut rig.bare(rig.compile("memory_shell", &["-lcuda"]))));
        this.ask("cuInit 0");
        let context = this.ask("cuDevicePrimaryCtxRetain [0] 0")[1];
        assert_eq!(this.ask(&format!("cuCtxSetCurrent {context}")), [0]);
        this
    }

    /// A call that failed by injection had no effect, so it is made again.
    fn ask(&mut self, command: &str) -> Vec<u64> {
        let mut answers = std::iter::repeat_with(|| numbers(&self.0.ask(command)));
        answers.find(|answer| answer[0] != INJECTED).unwrap()
    }

    /// `None` if the card is too full.
    pub fn take(&mut self, bytes: u64) -> Option<Piece> {
        let answer = self.ask(&format!("take plain {bytes}"));
        assert!(matches!(answer[0], 0 | OUT_OF_MEMORY), "{answer:?}");
        (answer[0] == 0).then_some(Piece(answer[1]))
    }

    pub fn give(&mut self, Piece(number): Piece) {
        assert_eq!(self.ask(&format!("give {number}")), [0]);
    }
}
