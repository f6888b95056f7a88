//! Arrays and mipmaps. Only an array with deferred mapping tells its size, so a twin of that kind
//! is asked first. Whatever the card loses beyond that answer is caught as hidden memory.

use super::ledger::{Charge, Listing};
use super::making::{Making, making};
use super::map::Map;
use super::records::ContextId;
use super::vmm::Tiles;
use super::{
    PAGE_BYTES, Pass, SMALL_BYTES, admission, calls, card, contexts, hidden, limited, lock,
    round_up,
};
use crate::Status;
use crate::driver::answered;
use crate::gpu::Gpu;
use crate::session::Session;
use gpufrac_driver::cuda::*;
use std::ffi::c_uint;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

hooks! {
    cuda::[cuArrayCreate_v2](found: *mut CUarray, shape: *const CUDA_ARRAY_DESCRIPTOR) => |call| {
        let shape = shape.as_ref().map(|it| Shape::new([it.Width, it.Height, 0], it.Format, it.NumChannels, 0));
        making(call, found, |session, it| create(session, it, shape))
    };
    cuda::[cuArrayCreate](found: *mut CUarray, shape: *const CUDA_ARRAY_DESCRIPTOR_v1) => |call| {
        let shape = shape.as_ref().map(|it| {
            Shape::new([it.Width as usize, it.Height as usize, 0], it.Format, it.NumChannels, 0)
        });
        making(call, found, |session, it| create(session, it, shape))
    };
    cuda::[cuArray3DCreate_v2](found: *mut CUarray, shape: *const CUDA_ARRAY3D_DESCRIPTOR) => |call| {
        let shape = shape.as_ref().map(|&descriptor| Shape { descriptor, levels: None });
        making(call, found, |session, it| create(session, it, shape))
    };
    cuda::[cuArray3DCreate](found: *mut CUarray, shape: *const CUDA_ARRAY3D_DESCRIPTOR_v1) => |call| {
        let shape = shape.as_ref().map(|it| {
            let sides = [it.Width as usize, it.Height as usize, it.Depth as usize];
            Shape::new(sides, it.Format, it.NumChannels, it.Flags)
        });
        making(call, found, |session, it| create(session, it, shape))
    };
    cuda::[cuMipmappedArrayCreate](
        found: *mut CUmipmappedArray, shape: *const CUDA_ARRAY3D_DESCRIPTOR, levels: c_uint,
    ) => |call| {
        let shape = shape.as_ref().map(|&descriptor| Shape { descriptor, levels: Some(levels) });
        making(call, found, |session, it| create(session, it, shape))
    };
    cuda::[cuArrayDestroy](array: CUarray)
        => |call| limited(call, |session| destroy(session, array as u64, &|| call.pass()));
    cuda::[cuMipmappedArrayDestroy](mipmap: CUmipmappedArray)
        => |call| limited(call, |session| destroy(session, mipmap as u64, &|| call.pass()));
}

struct Shape {
    descriptor: CUDA_ARRAY3D_DESCRIPTOR,
    /// `None` unless it is a mipmap.
    levels: Option<c_uint>,
}

impl Shape {
    #[allow(non_snake_case)]
    fn new(
        [Width, Height, Depth]: [usize; 3],
        Format: CUarray_format,
        NumChannels: c_uint,
        Flags: c_uint,
    ) -> Self {
        let descriptor =
            CUDA_ARRAY3D_DESCRIPTOR { Width, Height, Depth, Format, NumChannels, Flags };
        Self { descriptor, levels: None }
    }

    /// Zero if its memory is mapped in later, or if the driver won't say.
    fn bytes(&self, device: CUdevice) -> Status<u64> {
        if self.descriptor.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING) != 0 {
            return Ok(0);
        }
        let flags = self.descriptor.Flags | CUDA_ARRAY3D_DEFERRED_MAPPING;
        let twin = CUDA_ARRAY3D_DESCRIPTOR { Flags: flags, ..self.descriptor };
        let mut needs = CUDA_ARRAY_MEMORY_REQUIREMENTS::default();
        let (mut array, mut mipmap) = (null_mut(), null_mut());
        // SAFETY: each call gets pointers to locals, or the handle that the one before it made.
        answered(calls::relaxed(|| unsafe {
            if let Some(levels) = self.levels {
                ask!(cuMipmappedArrayCreate(&raw mut mipmap, &raw const twin, levels))?;
                let asked =
                    ask!(cuMipmappedArrayGetMemoryRequirements(&raw mut needs, mipmap, device));
                _ = self.destroy(mipmap as u64);
                asked
            } else {
                ask!(cuArray3DCreate_v2(&raw mut array, &raw const twin))?;
                let asked = ask!(cuArrayGetMemoryRequirements(&raw mut needs, array, device));
                _ = self.destroy(array as u64);
                asked
            }
        }))?;
        Ok(round_up(needs.size as u64, needs.alignment.max(1) as u64))
    }

    /// # Safety
    /// `handle` is a live array of this shape that nobody else will use.
    unsafe fn destroy(&self, handle: u64) -> Status {
        // SAFETY: the caller's promise.
        calls::relaxed(|| unsafe {
            match self.levels {
                Some(_) => real!(cuda::cuMipmappedArrayDestroy(handle as CUmipmappedArray)),
                None => real!(cuda::cuArrayDestroy(handle as CUarray)),
            }
        })
    }
}

/// Memory that holds one large array, or several small ones. Arrays have no address, so the
/// packing of small ones is a model: each goes into the first page with room.
struct Extent {
    id: u64,
    context: ContextId,
    charge: Charge,
    filled_bytes: u64,
}

struct Array {
    gpu: &'static Gpu,
    context: ContextId,
    is_sparse: bool,
    /// Its extent, and its size there.
    place: Option<(u64, u64)>,
    /// The card lost more to it than `place` says.
    has_surplus: bool,
}

#[derive(Default)]
pub struct Arrays {
    arrays: Map<Array>,
    /// In order of `id`.
    extents: Vec<Extent>,
    last_id: u64,
}

impl Arrays {
    fn share_a_page(&mut self, context: ContextId, bytes: u64) -> Option<u64> {
        let has_room = |extent: &&mut Extent| {
            extent.context == context && extent.filled_bytes + bytes <= PAGE_BYTES
        };
        let page = self.extents.iter_mut().filter(|_| bytes <= SMALL_BYTES).find(has_room)?;
        page.filled_bytes += bytes;
        Some(page.id)
    }

    fn add_extent(&mut self, context: ContextId, charge: Charge, bytes: u64) -> u64 {
        self.last_id += 1;
        self.extents.push(Extent { id: self.last_id, context, charge, filled_bytes: bytes });
        self.last_id
    }

    /// Returns the extent's charge if that emptied it.
    fn vacate(&mut self, place: Option<(u64, u64)>) -> Option<Charge> {
        let (id, bytes) = place?;
        let index = self.extents.binary_search_by_key(&id, |extent| extent.id).ok()?;
        self.extents[index].filled_bytes -= bytes;
        (self.extents[index].filled_bytes == 0).then(|| self.extents.remove(index).charge)
    }
}

/// Pays for `bytes`, and returns where they are and how many are filled.
fn find_place(
    session: &'static Session,
    gpu: &'static Gpu,
    context: ContextId,
    bytes: u64,
) -> Status<Option<(u64, u64)>> {
    let arrays = &session.memory.arrays;
    // One of unknown size may be small too.
    gpu.ledger.has_small_arrays.fetch_or(bytes <= SMALL_BYTES, Relaxed);
    if bytes == 0 {
        return Ok(None);
    }
    let (mut charge, extent_bytes) =
        (Charge::empty(gpu, Listing::Listed), round_up(bytes, PAGE_BYTES));
    // A tenant that is over its quota gets nothing, even in a page that it has paid for.
    if charge.try_add(0).is_ok()
        && let Some(page) = lock(arrays).share_a_page(context, bytes)
    {
        return Ok(Some((page, bytes)));
    }
    admission::admit(session, &mut charge, extent_bytes, bytes)?;
    let filled_bytes = if bytes > SMALL_BYTES { charge.bytes() } else { bytes };
    Ok(Some((lock(arrays).add_extent(context, charge, filled_bytes), filled_bytes)))
}

fn create(session: &'static Session, making: &Making, shape: Option<Shape>) -> Status {
    let (Some(shape), Some(gpu)) = (shape, calls::current_gpu(session)?) else {
        return making.call.pass();
    };
    let arrays = &session.memory.arrays;
    let context = contexts::current(session, gpu).0;
    let is_sparse = shape.descriptor.Flags & CUDA_ARRAY3D_SPARSE != 0;
    let (bytes, mut handle) = (shape.bytes(gpu.device)?, 0);
    let growth = hidden::watch(session, gpu, || {
        let place = find_place(session, gpu, context, bytes)?;
        let _busy = session.memory.activity.begin();
        handle = making.pass().inspect_err(|&error| {
            drop(lock(arrays).vacate(place));
            card::report_here(session, error);
        })?;
        let mut arrays = lock(arrays);
        let array = Array { gpu, context, is_sparse, place, has_surplus: false };
        let stale = arrays.arrays.insert(handle, array);
        drop(arrays.vacate(stale.and_then(|stale| stale.place)));
        Ok(())
    })?;
    if let Some(array) = lock(arrays).arrays.get_mut(&handle) {
        array.has_surplus = growth.bytes > 0;
    }
    let verdict = growth.ratify(session, gpu);
    contexts::keep_estimate(session, handle, growth.estimate);
    // SAFETY: the array is ours, since the program is told that it got none.
    verdict.inspect_err(|_| _ = destroy(session, handle, &|| unsafe { shape.destroy(handle) }))
}

fn destroy(session: &'static Session, handle: u64, pass: Pass) -> Status {
    let arrays = &session.memory.arrays;
    let Some(array) = lock(arrays).arrays.remove(&handle) else { return pass() };
    let busy = session.memory.activity.begin();
    let tiles = Tiles::take(session, handle);
    if let Err(error) = contexts::drop_estimates(session, handle, pass) {
        tiles.put_back(session, handle);
        lock(arrays).arrays.insert(handle, array);
        return Err(error);
    }
    let is_small = array.place.is_none_or(|(_, bytes)| bytes <= SMALL_BYTES);
    let emptied = lock(arrays).vacate(array.place);
    emptied.filter(|_| is_small).into_iter().for_each(hidden::release_page);
    drop((tiles, busy));
    let hidden = &array.gpu.ledger.hidden;
    if array.has_surplus {
        hidden::give_back(session, array.gpu);
    } else if is_small {
        // The driver may have packed it otherwise than the model did, and so freed more or less.
        hidden.mark_shrunk();
        hidden.mark_stale();
    }
    Ok(())
}

pub fn is_sparse(session: &'static Session, handle: u64) -> bool {
    lock(&session.memory.arrays).arrays.get(&handle).is_some_and(|array| array.is_sparse)
}

pub fn forget_context(session: &'static Session, context: ContextId) {
    let mut arrays = lock(&session.memory.arrays);
    arrays.extents.retain(|extent| extent.context != context);
    let gone: Vec<_> = arrays.arrays.extract_if(|_, array| array.context == context).collect();
    drop(arrays);
    gone.into_iter().for_each(|(handle, _)| drop(Tiles::take(session, handle)));
}
