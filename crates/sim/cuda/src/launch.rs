//! Kernel launches. A kernel runs no code: its name and parameters give its length.

use crate::code::image::{Behaviour, Entry};
use crate::device::{MAX_BLOCK, MAX_BLOCK_THREADS, MAX_GRID, MAX_SHARED_BYTES};
use crate::prelude::*;
use crate::stream::is_default;
use crate::work::Work;
use gpufrac_sim::clock;

/// A kernel with its parameters read, ready for a queue or a graph.
#[derive(Clone)]
pub struct Launch {
    pub command: Command,
    pub local_bytes: u64,
    /// Parameters that point into managed memory, which the kernel is taken to touch.
    pub managed: Vec<CUdeviceptr>,
    pub origin: Origin,
}

/// What a graph's node tells of the request that made it.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub function: u64,
    pub context: u64,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
}

/// What the caller says about a launch, whichever function it uses.
pub struct Request<'a> {
    pub function: FunctionId,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub parameters: Parameters<'a>,
}

pub enum Parameters<'a> {
    /// An array with a pointer to each.
    Listed(Ptr<*mut c_void>),
    /// Side by side, as the kernel sees them.
    Packed(&'a [u8]),
}

impl Parameters<'_> {
    /// # Safety
    /// The arguments must be as `cuLaunchKernel` takes them, and outlive the result.
    pub unsafe fn from_raw(listed: *mut *mut c_void, extra: *mut *mut c_void) -> Result<Self> {
        // SAFETY: by the caller's promise.
        let (listed, extra) = unsafe { (Ptr::new(listed), Ptr::new(extra)) };
        if extra.is_null() {
            return Ok(Self::Listed(listed));
        }
        require(listed.is_null(), INVALID_VALUE)?;
        let (mut buffer, mut size) = (Ptr::NULL, 0);
        for pair in (0..).step_by(2).map(|index| extra.at(index)) {
            match u32::try_from(pair.follow()?.address())? {
                CU_LAUNCH_PARAM_END_AS_INT => break,
                CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT => buffer = pair.at(1).follow()?,
                CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT => size = pair.at(1).follow()?.cast().read()?,
                _ => return Err(INVALID_VALUE),
            }
        }
        if size == 0 {
            return Ok(Self::Packed(&[]));
        }
        // SAFETY: the caller has passed a buffer of this size.
        Ok(Self::Packed(unsafe {
            std::slice::from_raw_parts(buffer.required()?.cast().raw(), size)
        }))
    }

    /// The 64-bit parameter at `index`.
    fn word(&self, entry: &Entry, index: usize) -> Result<u64> {
        match self {
            Self::Listed(listed) => Ok(listed.at(index).follow()?.cast().read()?),
            Self::Packed(bytes) => {
                let offset = entry.parameters.get(index).map_or(8 * index, |span| span.start);
                let word = bytes.get(offset..).and_then(<[u8]>::first_chunk);
                Ok(u64::from_ne_bytes(*word.ok_or(INVALID_VALUE)?))
            }
        }
    }
}

/// A [`Request`] from any of the structs that describe a launch, which share their field names.
macro_rules! request {
    ($from:expr, $function:expr, $parameters:expr) => {
        $crate::launch::Request {
            function: $function,
            grid: [$from.gridDimX, $from.gridDimY, $from.gridDimZ],
            block: [$from.blockDimX, $from.blockDimY, $from.blockDimZ],
            shared_bytes: $from.sharedMemBytes,
            parameters: $parameters,
        }
    };
}
pub(crate) use request;

impl Request<'_> {
    fn check_shape(&self) -> Result {
        let fits = |size: [u32; 3], most: [u32; 3]| {
            (0..3).all(|axis| (1..=most[axis]).contains(&size[axis]))
        };
        require(fits(self.grid, MAX_GRID) && fits(self.block, MAX_BLOCK), INVALID_VALUE)?;
        require(self.block.iter().product::<u32>() <= MAX_BLOCK_THREADS, INVALID_VALUE)?;
        require(self.shared_bytes <= MAX_SHARED_BYTES, INVALID_VALUE)
    }
}

impl Driver {
    pub fn prepare(&mut self, context: ContextId, request: &Request) -> Result<Launch> {
        request.check_shape()?;
        let function = self.function_in(context, request.function)?;
        let entry = &self.code.functions.get(function)?.entry;
        let word = |index| request.parameters.word(entry, index);
        let command = match entry.behaviour {
            Behaviour::Spin => Command::Kernel { ns: word(0)?, count: 1 },
            Behaviour::Rendezvous => {
                Command::Rendezvous { id: word(0)?, parties: word(1)?, ns: word(2)? }
            }
            Behaviour::Fault => Command::Fault,
            Behaviour::Other => {
                Command::Kernel { ns: client().timing().default_kernel_ns, count: 1 }
            }
        };
        let mut managed = Vec::new();
        if self.memory.has_had_managed {
            let words = entry.parameters.iter().enumerate().filter(|(_, span)| span.len() == 8);
            managed.extend(words.filter_map(|(index, _)| word(index).ok()));
            managed.retain(|&address| self.memory.is_managed(address));
        }
        let Request { grid, block, shared_bytes, .. } = *request;
        let (function, context) = (function.address(), context.address());
        let origin = Origin { function, context, grid, block, shared_bytes };
        Ok(Launch { command, local_bytes: entry.local_bytes, managed, origin })
    }
}

impl Locked {
    pub fn submit_kernel(&mut self, stream: StreamId, launch: &Launch) -> Result {
        if launch.local_bytes > 0 {
            self.context_of(stream)?.grow_stack(launch.local_bytes)?;
        }
        for &address in &launch.managed {
            self.touch_whole(address);
        }
        self.submit(stream, launch.command).map(drop)
    }
}

fn launch(stream: StreamId, request: &Request) -> Result {
    clock::spend(spec().timing.launch_cpu_ns);
    let mut driver = lock()?;
    let stream = driver.usable_stream(stream)?;
    let context = driver.streams.get(stream)?.context;
    let launch = driver.prepare(context, request)?;
    driver.enqueue(stream, Work::Kernel(launch))
}

/// All blocks of a cooperative launch have to be on the GPU at once.
fn launch_cooperative(stream: StreamId, request: &Request) -> Result {
    request.check_shape()?;
    let blocks: u64 = request.grid.iter().map(|&size| u64::from(size)).product();
    let threads = request.block.iter().product();
    let resident = crate::code::function::resident_blocks(threads, request.shared_bytes as usize);
    let fits = blocks <= u64::from(resident * crate::device::multiprocessors());
    require(fits, Error(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE))?;
    launch(stream, request)
}

fn parameters<'a>(listed: Ptr<*mut c_void>, extra: Ptr<*mut c_void>) -> Result<Parameters<'a>> {
    // SAFETY: these are an export's own arguments, and are used before it returns.
    unsafe { Parameters::from_raw(listed.raw(), extra.raw()) }
}

fn launch_ex(config: CUlaunchConfig, function: FunctionId, parameters: Parameters) -> Result {
    launch(Ptr::opaque(config.hStream), &request!(config, function, parameters))
}

/// The launches have one shape, and each has a stream that was created on a device of its own.
fn check_alike(launches: &[CUDA_LAUNCH_PARAMS]) -> Result {
    let shape = |each: &CUDA_LAUNCH_PARAMS| {
        let Request { grid, block, shared_bytes, .. } =
            request!(each, Ptr::NULL, Parameters::Packed(&[]));
        (grid, block, shared_bytes)
    };
    let (mut driver, mut devices) = (lock()?, Vec::new());
    for each in launches {
        let stream = Ptr::opaque(each.hStream);
        require(!is_default(stream) && shape(each) == shape(&launches[0]), INVALID_VALUE)?;
        let device = driver.context_of(stream)?.device;
        require(!devices.contains(&device), INVALID_VALUE)?;
        devices.push(device);
    }
    Ok(())
}

fn launch_on_several(launches: Ptr<CUDA_LAUNCH_PARAMS>, count: usize, flags: u32) -> Result {
    require((1..=lock()?.devices.len()).contains(&count), INVALID_VALUE)?;
    let launches = &launches.read_all(count)?;
    let streams: Vec<StreamId> = launches.iter().map(|each| Ptr::opaque(each.hStream)).collect();
    check_flags(
        flags,
        CUDA_COOPERATIVE_LAUNCH_MULTI_DEVICE_NO_PRE_LAUNCH_SYNC
            | CUDA_COOPERATIVE_LAUNCH_MULTI_DEVICE_NO_POST_LAUNCH_SYNC,
    )?;
    check_alike(launches)?;
    if flags & CUDA_COOPERATIVE_LAUNCH_MULTI_DEVICE_NO_PRE_LAUNCH_SYNC == 0 {
        join_streams(&streams)?;
    }
    for (each, &stream) in launches.iter().zip(&streams) {
        // SAFETY: the caller's list holds parameters as `cuLaunchKernel` takes them.
        let parameters = unsafe { Parameters::from_raw(each.kernelParams, std::ptr::null_mut()) }?;
        launch_cooperative(stream, &request!(each, Ptr::opaque(each.function), parameters))?;
    }
    if flags & CUDA_COOPERATIVE_LAUNCH_MULTI_DEVICE_NO_POST_LAUNCH_SYNC == 0 {
        join_streams(&streams)?;
    }
    Ok(())
}

/// Makes each stream wait for what the others have been given so far.
fn join_streams(streams: &[StreamId]) -> Result {
    let mut driver = lock()?;
    let mut tails = Vec::new();
    for &stream in streams {
        driver.forbid_capture_on(stream)?;
        tails.extend(driver.streams.get(stream)?.tail());
    }
    for (&stream, &tail) in
        streams.iter().flat_map(|stream| tails.iter().map(move |tail| (stream, tail)))
    {
        driver.submit(stream, Command::Wait(tail))?;
    }
    Ok(())
}

/// The oldest launch functions take the block and the parameters from earlier calls.
fn launch_as_set(function: FunctionId, width: i32, height: i32, stream: StreamId) -> Result {
    let set = lock()?.code.functions.get(function)?.set_up.clone();
    let grid = [width.try_into()?, height.try_into()?, 1];
    let parameters = Parameters::Packed(&set.parameters);
    launch(
        stream,
        &Request { function, grid, block: set.block, shared_bytes: set.shared_bytes, parameters },
    )
}

exports! {
    cuLaunchKernel
    | cuLaunchKernel_ptsz(
        function, gx, gy, gz, bx, by, bz, shared_bytes, stream, listed, extra
    ) => {
        let (grid, block, parameters) = ([gx, gy, gz], [bx, by, bz], parameters(listed, extra)?);
        launch(stream, &Request { function, grid, block, shared_bytes, parameters })
    };
    cuLaunchCooperativeKernel
    | cuLaunchCooperativeKernel_ptsz(
        function, gx, gy, gz, bx, by, bz, shared_bytes, stream, listed
    ) => {
        let (grid, block, parameters) = ([gx, gy, gz], [bx, by, bz], Parameters::Listed(listed));
        launch_cooperative(stream, &Request { function, grid, block, shared_bytes, parameters })
    };
    cuLaunchKernelEx | cuLaunchKernelEx_ptsz(config, function, listed, extra) =>
        launch_ex(config.read()?, function, parameters(listed, extra)?);
    cuLaunchCooperativeKernelMultiDevice(launches, count, flags) =>
        launch_on_several(launches, count as usize, flags);
    cuLaunch(function) => launch_as_set(function, 1, 1, Ptr::NULL);
    cuLaunchGrid(function, width, height) => launch_as_set(function, width, height, Ptr::NULL);
    cuLaunchGridAsync(function, width, height, stream) =>
        launch_as_set(function, width, height, stream);
}
