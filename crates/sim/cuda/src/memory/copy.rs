//! The copy and memset functions: checking their arguments, and deciding which of them block.

use super::transfer::{Place, Side, Source, Transfer};
use crate::device::MAX_PITCH_BYTES;
use crate::prelude::*;
use crate::stream::Kind;
use crate::work::Work;
use End::{Any, Array, Device};

/// One end of a copy as the caller gives it.
#[derive(Clone, Copy)]
enum End {
    Device(CUdeviceptr),
    /// A host address, or either kind where the driver is to tell.
    Any(u64),
    /// An array and an offset into its first row.
    Array(ArrayId, usize),
}

/// An end with its corner and pitches, for copies of several rows.
struct Window {
    end: End,
    corner: [usize; 3],
    row_pitch: usize,
    slice_rows: usize,
}

fn side(driver: &Driver, window: &Window, extent: [u64; 3]) -> Result<Side> {
    let base = match window.end {
        End::Device(base) | End::Any(base) => base,
        End::Array(array, offset) => {
            return array_side(driver, array, offset, window.corner, extent);
        }
    };
    let row_pitch = window.row_pitch as u64;
    let slice_pitch = row_pitch.saturating_mul(window.slice_rows as u64);
    let mut side = Side { address: base, row_pitch, slice_pitch, place: Place::Pageable };
    if extent.contains(&0) {
        return Ok(side);
    }
    let [x, y, z] = window.corner.map(|offset| offset as u64);
    let rows_fit = (x.saturating_add(extent[0])..=MAX_PITCH_BYTES.into()).contains(&row_pitch);
    let slices_fit = y.saturating_add(extent[1]) <= window.slice_rows as u64;
    require(base != 0 && (extent[1] == 1 || rows_fit), INVALID_VALUE)?;
    require(extent[2] == 1 || slices_fit, INVALID_VALUE)?;
    let offset = side.span([x, y.saturating_add(1), z.saturating_add(1)]);
    side.address = base.checked_add(offset).ok_or(INVALID_VALUE)?;
    let span = side.span(extent);
    if driver.memory.find(base).is_some() {
        let on_device = driver.memory.check_range(side.address, span)?.device.is_some();
        side.place = if on_device { Place::Device } else { Place::Pinned };
    } else if let Some(left_bytes) = driver.graph_block_bytes(side.address) {
        require(span <= left_bytes, INVALID_VALUE)?;
        side.place = Place::Device;
    } else {
        require(matches!(window.end, End::Any(_)), INVALID_VALUE)?;
    }
    Ok(side)
}

fn array_side(
    driver: &Driver,
    array: ArrayId,
    offset: usize,
    corner: [usize; 3],
    extent: [u64; 3],
) -> Result<Side> {
    let (start, shape) = driver.memory.arrays.contents(array)?;
    let (whole, mut corner) = (shape.extent(), corner.map(|offset| offset as u64));
    corner[0] = corner[0].saturating_add(offset as u64);
    require(
        (0..3).all(|axis| corner[axis].saturating_add(extent[axis]) <= whole[axis]),
        INVALID_VALUE,
    )?;
    let (row_pitch, slice_pitch) = (whole[0], whole[0] * whole[1]);
    let address = start + corner[0] + corner[1] * row_pitch + corner[2] * slice_pitch;
    Ok(Side { address, row_pitch, slice_pitch, place: Place::Device })
}

fn describe(driver: &Driver, to: &Window, from: &Window, extent: [usize; 3]) -> Result<Transfer> {
    let extent = extent.map(|size| size as u64);
    Ok(Transfer {
        to: side(driver, to, extent)?,
        from: Source::Memory(side(driver, from, extent)?),
        extent,
    })
}

fn flat(end: End) -> Window {
    Window { end, corner: [0; 3], row_pitch: 0, slice_rows: 0 }
}

fn end(
    kind: CUmemorytype,
    host: *const c_void,
    device: CUdeviceptr,
    array: CUarray,
) -> Result<End> {
    match kind {
        CU_MEMORYTYPE_HOST => Ok(End::Any(host as u64)),
        CU_MEMORYTYPE_DEVICE => Ok(End::Device(device)),
        CU_MEMORYTYPE_ARRAY => Ok(End::Array(Ptr::opaque(array), 0)),
        CU_MEMORYTYPE_UNIFIED => Ok(End::Any(device)),
        _ => Err(INVALID_VALUE),
    }
}

pub fn describe_3d(driver: &Driver, copy: &CUDA_MEMCPY3D) -> Result<Transfer> {
    let to = Window {
        end: end(copy.dstMemoryType, copy.dstHost, copy.dstDevice, copy.dstArray)?,
        corner: [copy.dstXInBytes, copy.dstY, copy.dstZ],
        row_pitch: copy.dstPitch,
        slice_rows: copy.dstHeight,
    };
    let from = Window {
        end: end(copy.srcMemoryType, copy.srcHost, copy.srcDevice, copy.srcArray)?,
        corner: [copy.srcXInBytes, copy.srcY, copy.srcZ],
        row_pitch: copy.srcPitch,
        slice_rows: copy.srcHeight,
    };
    describe(driver, &to, &from, [copy.WidthInBytes, copy.Height, copy.Depth])
}

fn describe_2d(driver: &Driver, copy: &CUDA_MEMCPY2D) -> Result<Transfer> {
    let to = Window {
        corner: [copy.dstXInBytes, copy.dstY, 0],
        row_pitch: copy.dstPitch,
        ..flat(end(copy.dstMemoryType, copy.dstHost, copy.dstDevice, copy.dstArray)?)
    };
    let from = Window {
        corner: [copy.srcXInBytes, copy.srcY, 0],
        row_pitch: copy.srcPitch,
        ..flat(end(copy.srcMemoryType, copy.srcHost, copy.srcDevice, copy.srcArray)?)
    };
    describe(driver, &to, &from, [copy.WidthInBytes, copy.Height, 1])
}

pub fn describe_fill(driver: &Driver, fill: &CUDA_MEMSET_NODE_PARAMS) -> Result<Transfer> {
    let size = u64::from(fill.elementSize);
    require([1, 2, 4].contains(&size) && fill.dst.is_multiple_of(size), INVALID_VALUE)?;
    require(fill.height <= 1 || (fill.pitch as u64).is_multiple_of(size), INVALID_VALUE)?;
    let extent = [size.saturating_mul(fill.width as u64), fill.height as u64, 1];
    let to =
        side(driver, &Window { row_pitch: fill.pitch, ..flat(End::Device(fill.dst)) }, extent)?;
    Ok(Transfer { to, from: Source::Fill(fill.value, size.try_into()?), extent })
}

/// Runs a transfer in `stream`, or for a synchronous function in the default stream.
fn run(stream: Option<StreamId>, describe: impl FnOnce(&Driver) -> Result<Transfer>) -> Result {
    let mut driver = lock()?;
    let id = driver.usable_stream(stream.unwrap_or(Ptr::NULL))?;
    let transfer = describe(&driver)?;
    if stream.is_none() {
        driver.forbid_capture_on(id)?;
    }
    if transfer.extent.contains(&0) {
        return Ok(());
    }
    let blocks = match transfer.places() {
        (Place::Device, Place::Device) => false,
        (_, Place::Pageable) => true,
        // Pageable memory may be reused on return, so data that moves late has to be waited for.
        (Place::Pageable, _) => stream.is_none() || driver.has_host_steps(),
        _ => stream.is_none(),
    } && !driver.is_capturing(id)?;
    driver.enqueue(id, Work::Transfer(transfer))?;
    if blocks { driver.drain_stream(id) } else { Ok(()) }
}

fn copy(to: End, from: End, bytes: usize, stream: Option<StreamId>) -> Result {
    run(stream, |driver| describe(driver, &flat(to), &flat(from), [bytes, 1, 1]))
}

/// Each of a batch's hints applies from its start up to the next one's, and they must cover it.
fn check_hints(hints: &[CUmemcpyAttributes], starts: &[usize], count: usize) -> Result {
    let orders = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM..=CU_MEMCPY_SRC_ACCESS_ORDER_ANY;
    require(hints.iter().all(|hint| orders.contains(&hint.srcAccessOrder)), INVALID_VALUE)?;
    let are_rising = starts.iter().chain([&count]).is_sorted_by(|earlier, later| earlier < later);
    require(starts.first() == Some(&0) && are_rising, INVALID_VALUE)
}

fn copy_batch(
    to: Ptr<u64>,
    from: Ptr<u64>,
    sizes: Ptr<usize>,
    count: usize,
    stream: StreamId,
) -> Result {
    let id = lock()?.usable_stream(stream)?;
    require(lock()?.streams.get(id)?.kind != Kind::Legacy, INVALID_VALUE)?;
    (0..count).try_for_each(|nth| {
        copy(
            End::Any(to.at(nth).read()?),
            End::Any(from.at(nth).read()?),
            sizes.at(nth).read()?,
            Some(stream),
        )
    })
}

fn fill<T: Into<u32>>(
    dst: CUdeviceptr,
    value: T,
    [width, height, pitch]: [usize; 3],
    stream: Option<StreamId>,
) -> Result {
    let (value, size) = (value.into(), size_of::<T>().try_into()?);
    let fill = CUDA_MEMSET_NODE_PARAMS { dst, pitch, value, elementSize: size, width, height };
    run(stream, |driver| describe_fill(driver, &fill))
}

exports! {
    cuMemcpy | cuMemcpy_ptds(to, from, bytes) => copy(Any(to), Any(from), bytes, None);
    cuMemcpyAsync | cuMemcpyAsync_ptsz(to, from, bytes, stream) =>
        copy(Any(to), Any(from), bytes, Some(stream));
    cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds(to, from, bytes) =>
        copy(Device(to), Any(from.address()), bytes, None);
    cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz(to, from, bytes, stream) =>
        copy(Device(to), Any(from.address()), bytes, Some(stream));
    cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds(to, from, bytes) =>
        copy(Any(to.address()), Device(from), bytes, None);
    cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz(to, from, bytes, stream) =>
        copy(Any(to.address()), Device(from), bytes, Some(stream));
    cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds(to, from, bytes) =>
        copy(Device(to), Device(from), bytes, None);
    cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz(to, from, bytes, stream) =>
        copy(Device(to), Device(from), bytes, Some(stream));
    cuMemcpyPeer | cuMemcpyPeer_ptds(to, _to_context, from, _from_context, bytes) =>
        copy(Device(to), Device(from), bytes, None);
    cuMemcpyPeerAsync
    | cuMemcpyPeerAsync_ptsz(to, _to_context, from, _from_context, bytes, stream) =>
        copy(Device(to), Device(from), bytes, Some(stream));
    cuMemcpyHtoA_v2 | cuMemcpyHtoA_v2_ptds(to, at, from, bytes) =>
        copy(Array(to, at), Any(from.address()), bytes, None);
    cuMemcpyHtoAAsync_v2 | cuMemcpyHtoAAsync_v2_ptsz(to, at, from, bytes, stream) =>
        copy(Array(to, at), Any(from.address()), bytes, Some(stream));
    cuMemcpyAtoH_v2 | cuMemcpyAtoH_v2_ptds(to, from, at, bytes) =>
        copy(Any(to.address()), Array(from, at), bytes, None);
    cuMemcpyAtoHAsync_v2 | cuMemcpyAtoHAsync_v2_ptsz(to, from, at, bytes, stream) =>
        copy(Any(to.address()), Array(from, at), bytes, Some(stream));
    cuMemcpyDtoA_v2 | cuMemcpyDtoA_v2_ptds(to, at, from, bytes) =>
        copy(Array(to, at), Device(from), bytes, None);
    cuMemcpyAtoD_v2 | cuMemcpyAtoD_v2_ptds(to, from, at, bytes) =>
        copy(Device(to), Array(from, at), bytes, None);
    cuMemcpyAtoA_v2 | cuMemcpyAtoA_v2_ptds(to, to_at, from, from_at, bytes) =>
        copy(Array(to, to_at), Array(from, from_at), bytes, None);
    cuMemcpyBatchAsync
    | cuMemcpyBatchAsync_ptsz(
        to, from, sizes, count, hints, starts, hint_count, failed, stream
    ) => {
        failed.offer(usize::MAX);
        check_hints(&hints.read_all(hint_count)?, &starts.read_all(hint_count)?, count)?;
        copy_batch(to, from, sizes, count, stream)
    };
    cuMemcpyBatchAsync_v2
    | cuMemcpyBatchAsync_v2_ptsz(to, from, sizes, count, hints, starts, hint_count, stream) => {
        check_hints(&hints.read_all(hint_count)?, &starts.read_all(hint_count)?, count)?;
        copy_batch(to, from, sizes, count, stream)
    };
    cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds | cuMemcpy2DUnaligned_v2
    | cuMemcpy2DUnaligned_v2_ptds(copy) =>
        run(None, |driver| describe_2d(driver, &copy.read()?));
    cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz(copy, stream) =>
        run(Some(stream), |driver| describe_2d(driver, &copy.read()?));
    cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds(copy) =>
        run(None, |driver| describe_3d(driver, &copy.read()?));
    cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz(copy, stream) =>
        run(Some(stream), |driver| describe_3d(driver, &copy.read()?));
    cuMemsetD8_v2 | cuMemsetD8_v2_ptds | cuMemsetD16_v2 | cuMemsetD16_v2_ptds | cuMemsetD32_v2
    | cuMemsetD32_v2_ptds(to, value, count) => fill(to, value, [count, 1, 0], None);
    cuMemsetD8Async | cuMemsetD8Async_ptsz | cuMemsetD16Async | cuMemsetD16Async_ptsz
    | cuMemsetD32Async
    | cuMemsetD32Async_ptsz(to, value, count, stream) =>
        fill(to, value, [count, 1, 0], Some(stream));
    cuMemsetD2D8_v2 | cuMemsetD2D8_v2_ptds | cuMemsetD2D16_v2 | cuMemsetD2D16_v2_ptds
    | cuMemsetD2D32_v2
    | cuMemsetD2D32_v2_ptds(to, pitch, value, width, height) =>
        fill(to, value, [width, height, pitch], None);
    cuMemsetD2D8Async | cuMemsetD2D8Async_ptsz | cuMemsetD2D16Async | cuMemsetD2D16Async_ptsz
    | cuMemsetD2D32Async
    | cuMemsetD2D32Async_ptsz(to, pitch, value, width, height, stream) =>
        fill(to, value, [width, height, pitch], Some(stream));
}
