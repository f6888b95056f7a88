//! What can be asked of, or set on, a function or a library's kernel.

use super::image::Entry;
use crate::device::{
    DEFAULT_SHARED_BYTES, MAX_BLOCK_THREADS, MAX_BLOCKS_PER_MULTIPROCESSOR, MAX_SHARED_BYTES,
};
use crate::prelude::*;
use gpufrac_sim::card;

const MAX_PARAMETER_BYTES: usize = 4096;

pub struct Function {
    pub context: ContextId,
    pub entry: Arc<Entry>,
    pub set_up: SetUp,
    module: ModuleId,
    attributes: Attributes,
}

/// What `cuLaunch` and `cuLaunchGrid` are told beforehand.
#[derive(Clone)]
pub struct SetUp {
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub parameters: Vec<u8>,
}

type Attributes = BTreeMap<CUfunction_attribute, i32>;

impl Function {
    pub fn new(context: ContextId, module: ModuleId, entry: Arc<Entry>) -> Self {
        let set_up = SetUp { block: [1; 3], shared_bytes: 0, parameters: Vec::new() };
        Self { context, entry, set_up, module, attributes: Attributes::new() }
    }
}

/// Functions and kernels answer the same questions.
fn about<K, T>(id: Ptr<K>, answer: impl FnOnce(&Entry, &mut Attributes) -> T) -> Result<T> {
    let code = &mut lock()?.code;
    if let Some(function) = code.functions.find_mut(id.cast()) {
        return Ok(answer(&function.entry, &mut function.attributes));
    }
    let kernel = code.kernels.get_mut(id.cast())?;
    Ok(answer(&kernel.entry, &mut kernel.attributes))
}

fn attribute<K>(id: Ptr<K>, attribute: CUfunction_attribute) -> Result<i32> {
    about(id, |entry, set| match attribute {
        _ if set.contains_key(&attribute) => Ok(set[&attribute]),
        CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => Ok(MAX_BLOCK_THREADS.try_into()?),
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => Ok(DEFAULT_SHARED_BYTES.try_into()?),
        CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES => Ok(entry.local_bytes.try_into()?),
        CU_FUNC_ATTRIBUTE_NUM_REGS => Ok(32),
        CU_FUNC_ATTRIBUTE_PTX_VERSION | CU_FUNC_ATTRIBUTE_BINARY_VERSION => {
            let (major, minor) = spec().model.compute_capability;
            Ok(10 * major + minor)
        }
        _ if attribute < CU_FUNC_ATTRIBUTE_MAX => Ok(0),
        _ => Err(INVALID_VALUE),
    })?
}

fn set_attribute<K>(id: Ptr<K>, attribute: CUfunction_attribute, value: i32) -> Result {
    let settable = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES..CU_FUNC_ATTRIBUTE_MAX;
    require(settable.contains(&attribute), INVALID_VALUE)?;
    let is_allowed = match attribute {
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => {
            u32::try_from(value)? <= MAX_SHARED_BYTES
        }
        _ => attribute != CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET,
    };
    require(is_allowed, INVALID_VALUE)?;
    about(id, |_, set| set.insert(attribute, value)).map(drop)
}

fn get_parameter<K>(id: Ptr<K>, index: usize, offset: Ptr<usize>, size: Ptr<usize>) -> Result {
    let span = about(id, |entry, _| entry.parameters.get(index).cloned())?.ok_or(INVALID_VALUE)?;
    size.offer(span.len());
    Ok(offset.write(span.start)?)
}

/// How many blocks of a launch fit on one multiprocessor.
pub fn resident_blocks(threads: u32, shared_bytes: usize) -> u32 {
    let by_threads = card::THREADS_PER_MULTIPROCESSOR / threads.max(1).next_multiple_of(32);
    let by_memory = MAX_SHARED_BYTES / u32::try_from(shared_bytes.max(1)).unwrap_or(u32::MAX);
    by_threads.min(by_memory).min(MAX_BLOCKS_PER_MULTIPROCESSOR)
}

fn occupancy(function: FunctionId, threads: i32, shared_bytes: usize) -> Result<i32> {
    let threads = threads.try_into()?;
    Ok(about(function, |_, _| resident_blocks(threads, shared_bytes))?.try_into()?)
}

fn suggest_shape(
    grid: Ptr<i32>,
    block: Ptr<i32>,
    function: FunctionId,
    shared_bytes: usize,
    limit: i32,
) -> Result {
    let most = MAX_BLOCK_THREADS.try_into()?;
    let threads = if limit > 0 { limit.min(most) } else { most };
    grid.write(
        occupancy(function, threads, shared_bytes)?
            * i32::try_from(crate::device::multiprocessors())?,
    )?;
    Ok(block.write(threads)?)
}

fn set_up(id: FunctionId, change: impl FnOnce(&mut SetUp)) -> Result {
    change(&mut lock()?.code.functions.get_mut(id)?.set_up);
    Ok(())
}

fn set_parameter(id: FunctionId, offset: i32, bytes: &[u8]) -> Result {
    let offset = usize::try_from(offset)?;
    let end = offset + bytes.len();
    require(end <= MAX_PARAMETER_BYTES, INVALID_VALUE)?;
    set_up(id, |set| {
        set.parameters.resize(set.parameters.len().max(end), 0);
        set.parameters[offset..end].copy_from_slice(bytes);
    })
}

fn set_parameter_size(id: FunctionId, bytes: usize) -> Result {
    require(bytes <= MAX_PARAMETER_BYTES, INVALID_VALUE)?;
    set_up(id, |set| set.parameters.resize(bytes, 0))
}

exports! {
    cuFuncGetAttribute(out, which, function) => {
        // Only launches are documented to take a kernel's handle for a function's.
        lock()?.code.functions.get(function)?;
        out.write(attribute(function, which)?)
    };
    cuKernelGetAttribute(out, which, kernel, _device) => out.write(attribute(kernel, which)?);
    cuFuncSetAttribute(function, which, value) => set_attribute(function, which, value);
    cuKernelSetAttribute(which, value, kernel, _device) => set_attribute(kernel, which, value);
    cuFuncGetName | cuKernelGetName(out, function) =>
        out.write(about(function, |entry, _| entry.name.as_ptr())?);
    cuFuncGetParamInfo | cuKernelGetParamInfo(function, index, offset, size) =>
        get_parameter(function, index, offset, size);
    cuFuncGetParamCount | cuKernelGetParamCount(function, out) =>
        out.write(about(function, |entry, _| entry.parameters.len())?);
    cuFuncGetModule(out, function) => out.write(lock()?.code.functions.get(function)?.module.raw());
    // A module is loaded whole, and cache settings are only hints.
    cuFuncIsLoaded(out, function) =>
        out.write(about(function, |_, _| CU_FUNCTION_LOADING_STATE_LOADED)?);
    cuFuncLoad(function) => about(function, |_, _| ());
    cuFuncSetCacheConfig | cuFuncSetSharedMemConfig(function, _config) =>
        about(function, |_, _| ());
    cuKernelSetCacheConfig(kernel, _config, _device) => about(kernel, |_, _| ());
    cuOccupancyMaxActiveBlocksPerMultiprocessor(out, function, threads, shared_bytes) =>
        out.write(occupancy(function, threads, shared_bytes)?);
    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        out, function, threads, shared_bytes, _flags
    ) =>
        out.write(occupancy(function, threads, shared_bytes)?);
    cuOccupancyMaxPotentialBlockSize(grid, block, function, _sizer, shared_bytes, limit) =>
        suggest_shape(grid, block, function, shared_bytes, limit);
    cuOccupancyMaxPotentialBlockSizeWithFlags(
        grid, block, function, _sizer, shared_bytes, limit, _flags
    ) =>
        suggest_shape(grid, block, function, shared_bytes, limit);
    cuFuncSetBlockShape(function, x, y, z) => {
        let block = [x.try_into()?, y.try_into()?, z.try_into()?];
        set_up(function, |set| set.block = block)
    };
    cuFuncSetSharedSize(function, bytes) => set_up(function, |set| set.shared_bytes = bytes);
    cuParamSetSize(function, bytes) => set_parameter_size(function, bytes as usize);
    cuParamSeti | cuParamSetf(function, offset, value) =>
        set_parameter(function, offset, &value.to_ne_bytes());
    cuParamSetv(function, offset, value, bytes) =>
        set_parameter(function, offset, &value.cast().read_all(bytes as usize)?);
}
