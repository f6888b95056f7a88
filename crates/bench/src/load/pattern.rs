//! Known bytes in blocks of device memory, which show whether the blocks have kept their contents.

use super::device::Block;
use super::driver::Failure;

/// How much of each block it covers. The simulator moves no data in a much longer copy.
pub const PATTERN_BYTES: usize = 8 << 20;
/// A prime, so that a page in the wrong place shows.
const PERIOD: u8 = 251;

/// No two blocks have the same.
fn pattern_of(block: &Block) -> Vec<u8> {
    let period: Vec<u8> = block.address.to_le_bytes().into_iter().chain(8..PERIOD).collect();
    let mut pattern = period.repeat(PATTERN_BYTES.div_ceil(period.len()));
    pattern.truncate(block.bytes.min(PATTERN_BYTES));
    pattern
}

pub fn write(blocks: &[Block]) -> Result<(), Failure> {
    blocks.iter().try_for_each(|block| {
        let pattern = pattern_of(block);
        // SAFETY: the block is at least as long as its pattern.
        unsafe { cuda!(cuMemcpyHtoD_v2(block.address, pattern.as_ptr().cast(), pattern.len())) }
    })
}

pub fn is_intact(blocks: &[Block]) -> Result<bool, Failure> {
    for block in blocks {
        let pattern = pattern_of(block);
        let mut found = vec![0_u8; pattern.len()];
        // SAFETY: the block is at least as long as `found`.
        unsafe { cuda!(cuMemcpyDtoH_v2(found.as_mut_ptr().cast(), block.address, found.len())) }?;
        if found != pattern {
            return Ok(false);
        }
    }
    Ok(true)
}
