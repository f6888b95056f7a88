//! Arrays and mipmaps. They come from the same heap as `cuMemAlloc`, unless they are sparse or
//! their mapping is deferred: then they take nothing, and keep what is mapped into them alive.

use super::shape::{ARRAY_ALIGNMENT, Shape, total_bytes};
use super::vmm::Physical;
use super::{Kind, Region};
use crate::prelude::*;

/// An array, or all the levels of a mipmap.
struct Texture {
    context: ContextId,
    levels: Vec<Shape>,
    storage: Storage,
}

enum Storage {
    Heap(CUdeviceptr),
    /// What is mapped, by the part of the array that it backs.
    Mapped {
        scratch: Region,
        tiles: BTreeMap<[u32; 5], Arc<Physical>>,
    },
}

/// An array handle is a texture of its own, or one level of a mipmap's.
struct View {
    texture: MipmapId,
    level: usize,
    is_level: bool,
}

pub struct Arrays {
    textures: Table<CUmipmappedArray_st, Texture>,
    views: Table<CUarray_st, View>,
}

impl Arrays {
    pub fn new() -> Self {
        Self { textures: Table::new(INVALID_HANDLE), views: Table::new(INVALID_HANDLE) }
    }

    pub fn forget_context(&mut self, context: ContextId) {
        self.textures.retain(|texture| texture.context != context);
        self.views.retain(|view| self.textures.find(view.texture).is_some());
    }

    /// Where an array's contents lie, row after row, and its shape.
    pub fn contents(&self, id: ArrayId) -> Result<(CUdeviceptr, Shape)> {
        let view = self.views.get(id)?;
        let texture = self.textures.get(view.texture)?;
        let start = match &texture.storage {
            Storage::Heap(address) => *address,
            Storage::Mapped { scratch, .. } => scratch.address(),
        };
        let offset: u64 = texture.levels[..view.level].iter().map(Shape::padded_bytes).sum();
        Ok((start + offset, texture.levels[view.level]))
    }

    fn level(&mut self, texture: MipmapId, level: usize) -> Result<ArrayId> {
        require(level < self.textures.get(texture)?.levels.len(), INVALID_VALUE)?;
        let known =
            self.views.ids_where(|view| view.texture == texture && view.level == level).pop();
        Ok(known.unwrap_or_else(|| self.views.insert(View { texture, level, is_level: true })))
    }

    fn requirements(&self, id: MipmapId) -> Result<CUDA_ARRAY_MEMORY_REQUIREMENTS> {
        let levels = &self.textures.get(id)?.levels;
        require(levels[0].descriptor.Flags & CUDA_ARRAY3D_DEFERRED_MAPPING != 0, INVALID_VALUE)?;
        let (size, alignment) = (total_bytes(levels).try_into()?, ARRAY_ALIGNMENT.try_into()?);
        Ok(CUDA_ARRAY_MEMORY_REQUIREMENTS { size, alignment, reserved: [0; 4] })
    }
}

fn create_texture(
    driver: &mut Driver,
    descriptor: CUDA_ARRAY3D_DESCRIPTOR,
    levels: u32,
) -> Result<MipmapId> {
    let context = driver.current()?;
    driver.check_unsafe_call()?;
    let levels = Shape::new(descriptor)?.levels(levels);
    let bytes = total_bytes(&levels);
    let storage = match descriptor.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING) {
        0 => Storage::Heap(driver.allocate(context, Kind::Array, bytes)?),
        _ => Storage::Mapped { scratch: Region::new(bytes)?, tiles: BTreeMap::new() },
    };
    Ok(driver.memory.arrays.textures.insert(Texture { context, levels, storage }))
}

fn create_array(out: Ptr<CUarray>, descriptor: CUDA_ARRAY3D_DESCRIPTOR) -> Result {
    let mut driver = lock()?;
    out.required()?;
    let texture = create_texture(&mut driver, descriptor, 1)?;
    Ok(out.write(
        driver.memory.arrays.views.insert(View { texture, level: 0, is_level: false }).raw(),
    )?)
}

fn destroy_texture(id: MipmapId) -> Result {
    let mut driver = lock()?;
    driver.check_unsafe_call()?;
    let context = driver.memory.arrays.textures.get(id)?.context;
    driver.drain_context(context)?;
    driver.memory.arrays.views.retain(|view| view.texture != id);
    if let Storage::Heap(address) = driver.memory.arrays.textures.remove(id)?.storage {
        driver.release(address);
    }
    Ok(())
}

/// The texture of an array that isn't a mipmap's level.
fn own_texture(id: ArrayId) -> Result<MipmapId> {
    let driver = lock()?;
    let view = driver.memory.arrays.views.get(id)?;
    require(!view.is_level, INVALID_VALUE).map(|()| view.texture)
}

fn requirements(id: MipmapId) -> Result<CUDA_ARRAY_MEMORY_REQUIREMENTS> {
    lock()?.memory.arrays.requirements(id)
}

/// `device` is the stream's.
fn map_part(part: &CUarrayMapInfo, device: CUdevice) -> Result {
    require(Some(part.deviceBitMask) == 1_u32.checked_shl(device.try_into()?), INVALID_VALUE)?;
    check_flags(part.flags | part.reserved[0] | part.reserved[1], 0)?;
    // SAFETY: the variants of these unions are plain numbers and handles.
    let (resource, handle, at) =
        unsafe { (part.resource.mipmap, part.memHandle.memHandle, part.subresource.sparseLevel) };
    let id = Ptr::opaque(resource);
    let id = if part.resourceType == CU_RESOURCE_TYPE_ARRAY { own_texture(id.cast())? } else { id };
    let memory = &mut lock()?.memory;
    let texture = memory.arrays.textures.get_mut(id)?;
    let Storage::Mapped { tiles, .. } = &mut texture.storage else { return Err(INVALID_VALUE) };
    let place = match part.subresourceType {
        _ if texture.levels[0].descriptor.Flags & CUDA_ARRAY3D_SPARSE == 0 => [0; 5],
        CU_ARRAY_SPARSE_SUBRESOURCE_TYPE_SPARSE_LEVEL => {
            [at.level, at.layer, at.offsetX, at.offsetY, at.offsetZ]
        }
        _ => [u32::MAX, at.level, 0, 0, 0],
    };
    match part.memOperationType {
        CU_MEM_OPERATION_TYPE_MAP => {
            let physical = memory.vmm.physical(handle)?;
            require(physical.is_tile_pool && part.offset < physical.bytes, INVALID_VALUE)?;
            tiles.insert(place, physical)
        }
        CU_MEM_OPERATION_TYPE_UNMAP if handle == 0 => tiles.remove(&place),
        _ => return Err(INVALID_VALUE),
    };
    Ok(())
}

/// A 3D descriptor from any version of a 2D or 3D one.
macro_rules! widen {
    ($from:expr) => {
        widen!($from, 0, 0)
    };
    (3D $from:expr) => {
        widen!($from, $from.Depth as usize, $from.Flags)
    };
    ($from:expr, $depth:expr, $flags:expr) => {
        CUDA_ARRAY3D_DESCRIPTOR {
            Width: $from.Width as usize,
            Height: $from.Height as usize,
            Depth: $depth,
            Format: $from.Format,
            NumChannels: $from.NumChannels,
            Flags: $flags,
        }
    };
}

fn descriptor(id: ArrayId) -> Result<CUDA_ARRAY3D_DESCRIPTOR> {
    Ok(lock()?.memory.arrays.contents(id)?.1.descriptor)
}

exports! {
    cuArrayCreate | cuArrayCreate_v2(out, shape) => create_array(out, widen!(shape.read()?));
    cuArray3DCreate | cuArray3DCreate_v2(out, shape) => create_array(out, widen!(3D shape.read()?));
    cuArrayDestroy(array) => destroy_texture(own_texture(array)?);
    cuArray3DGetDescriptor_v2(out, array) => out.write(descriptor(array)?);
    cuArrayGetDescriptor_v2(out, array) => {
        let CUDA_ARRAY3D_DESCRIPTOR { Width, Height, Format, NumChannels, .. } = descriptor(array)?;
        out.write(CUDA_ARRAY_DESCRIPTOR { Width, Height, Format, NumChannels })
    };
    cuArrayGetMemoryRequirements(out, array, _device) =>
        out.write(requirements(own_texture(array)?)?);
    cuMipmappedArrayCreate(out, shape, levels) =>
        out.required()?.write(create_texture(&mut *lock()?, shape.read()?, levels)?.raw());
    cuMipmappedArrayDestroy(mipmap) => destroy_texture(mipmap);
    cuMipmappedArrayGetLevel(out, mipmap, level) =>
        out.write(lock()?.memory.arrays.level(mipmap, level as usize)?.raw());
    cuMipmappedArrayGetMemoryRequirements(out, mipmap, _device) => out.write(requirements(mipmap)?);
    cuMemMapArrayAsync | cuMemMapArrayAsync_ptsz(parts, count, stream) => {
        let stream = lock()?.usable_stream(stream)?;
        let device = lock()?.context_of(stream)?.device;
        parts.read_all(count as usize)?.iter().try_for_each(|part| map_part(part, device))
    };
}
