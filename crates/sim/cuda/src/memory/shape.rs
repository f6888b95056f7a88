//! How much memory an array of a given shape takes.

use crate::prelude::*;

pub const ARRAY_ALIGNMENT: u64 = 64 << 10;
/// Arrays are stored in tiles of this width, and of 8 to 128 rows.
const TILE_ROW_BYTES: u64 = 64;
const MAX_EXTENT: [usize; 3] = [131_072, 65_536, 16_384];

#[derive(Clone, Copy)]
pub struct Shape {
    pub descriptor: CUDA_ARRAY3D_DESCRIPTOR,
    element_bits: u64,
}

/// Whether the flags suit the sides. With layers or faces, the depth counts those.
fn check_kind(descriptor: CUDA_ARRAY3D_DESCRIPTOR) -> Result {
    let CUDA_ARRAY3D_DESCRIPTOR {
        Width: width, Height: height, Depth: depth, Flags: flags, ..
    } = descriptor;
    check_flags(flags, 2 * CUDA_ARRAY3D_VIDEO_ENCODE_DECODE - 1)?;
    let has = |flag: u32| flags & flag != 0;
    let suits = match (has(CUDA_ARRAY3D_CUBEMAP), has(CUDA_ARRAY3D_LAYERED)) {
        (true, true) => width == height && depth > 0 && depth.is_multiple_of(6),
        (true, false) => width == height && depth == 6,
        (false, true) => depth > 0,
        (false, false) => height > 0 || depth == 0,
    };
    let may_gather = height > 0 && depth == 0;
    require(suits && (may_gather || !has(CUDA_ARRAY3D_TEXTURE_GATHER)), INVALID_VALUE)
}

impl Shape {
    pub fn new(descriptor: CUDA_ARRAY3D_DESCRIPTOR) -> Result<Self> {
        let extent = [descriptor.Width, descriptor.Height, descriptor.Depth];
        require(
            extent[0] > 0 && (0..3).all(|axis| extent[axis] <= MAX_EXTENT[axis]),
            INVALID_VALUE,
        )?;
        check_kind(descriptor)?;
        let channels = u64::from(descriptor.NumChannels);
        require([1, 2, 3, 4].contains(&channels), INVALID_VALUE)?;
        let channel_bits = match descriptor.Format {
            CU_AD_FORMAT_UNSIGNED_INT8 | CU_AD_FORMAT_SIGNED_INT8 => 8,
            CU_AD_FORMAT_UNORM_INT8X1..=CU_AD_FORMAT_UNORM_INT8X4 => 8,
            CU_AD_FORMAT_SNORM_INT8X1..=CU_AD_FORMAT_SNORM_INT8X4 => 8,
            CU_AD_FORMAT_UNSIGNED_INT16 | CU_AD_FORMAT_SIGNED_INT16 | CU_AD_FORMAT_HALF => 16,
            CU_AD_FORMAT_UNORM_INT16X1..=CU_AD_FORMAT_UNORM_INT16X4 => 16,
            CU_AD_FORMAT_SNORM_INT16X1..=CU_AD_FORMAT_SNORM_INT16X4 => 16,
            CU_AD_FORMAT_UNSIGNED_INT32 | CU_AD_FORMAT_SIGNED_INT32 | CU_AD_FORMAT_FLOAT => 32,
            CU_AD_FORMAT_BC1_UNORM
            | CU_AD_FORMAT_BC1_UNORM_SRGB
            | CU_AD_FORMAT_BC4_UNORM
            | CU_AD_FORMAT_BC4_SNORM => {
                return Ok(Self { descriptor, element_bits: 4 });
            }
            CU_AD_FORMAT_BC2_UNORM..=CU_AD_FORMAT_BC7_UNORM_SRGB => {
                return Ok(Self { descriptor, element_bits: 8 });
            }
            _ => return Err(INVALID_VALUE),
        };
        require(channels != 3, INVALID_VALUE)?;
        Ok(Self { descriptor, element_bits: channel_bits * channels })
    }

    /// Bytes in a row, rows in a slice, and slices, with no padding.
    pub fn extent(&self) -> [u64; 3] {
        let [width, height, depth] =
            [self.descriptor.Width, self.descriptor.Height, self.descriptor.Depth]
                .map(|size| size.max(1) as u64);
        [(width * self.element_bits).div_ceil(8), height, depth]
    }

    pub fn padded_bytes(&self) -> u64 {
        let [row_bytes, rows, slices] = self.extent();
        let tile_rows = rows.next_power_of_two().clamp(8, 128);
        row_bytes.next_multiple_of(TILE_ROW_BYTES) * rows.next_multiple_of(tile_rows) * slices
    }

    /// The shapes of a mipmap's levels. Each halves the last, except across layers and faces.
    pub fn levels(self, asked: u32) -> Vec<Self> {
        let halve = |size: usize| (size / 2).max(size.min(1));
        let smaller = |shape: &Self| {
            let mut next = *shape;
            let has_layers =
                next.descriptor.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP) != 0;
            let CUDA_ARRAY3D_DESCRIPTOR { Width: width, Height: height, Depth: depth, .. } =
                &mut next.descriptor;
            let halved: Vec<_> =
                [width, height].into_iter().chain(Some(depth).filter(|_| !has_layers)).collect();
            let can_shrink = halved.iter().any(|size| **size > 1);
            halved.into_iter().for_each(|size| *size = halve(*size));
            can_shrink.then_some(next)
        };
        std::iter::successors(Some(self), smaller).take(asked.max(1) as usize).collect()
    }
}

pub fn total_bytes(levels: &[Shape]) -> u64 {
    levels.iter().map(Shape::padded_bytes).sum::<u64>().next_multiple_of(ARRAY_ALIGNMENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floats(side: usize) -> Shape {
        let square = CUDA_ARRAY3D_DESCRIPTOR { Width: side, Height: side, ..Default::default() };
        Shape::new(CUDA_ARRAY3D_DESCRIPTOR { Format: CU_AD_FORMAT_FLOAT, NumChannels: 1, ..square })
            .unwrap()
    }

    #[test]
    fn sizes_are_those_of_the_h100() {
        let kib = [10, 1000, 1025, 5000].map(|side| total_bytes(&[floats(side)]) >> 10);
        assert_eq!(kib, [64, 4032, 4736, 100_160]);
    }

    #[test]
    fn levels_halve_down_to_one_element() {
        let widths: Vec<_> =
            floats(10).levels(99).iter().map(|level| level.descriptor.Width).collect();
        assert_eq!(widths, [10, 5, 2, 1]);
        assert_eq!(floats(10).levels(0).len(), 1);
    }
}
