//! Finding a stream's tally, without a lock.

use super::device::{Context, Stream};
use super::meter::Meter;
use crate::memory::ContextTag;
use crate::session::Session;
use gpufrac_driver::cuda::CU_STREAM_PER_THREAD;
use gpufrac_scheduler::{Kernel, Prices, StreamId, Tally, scatter};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

/// Tells one stream from every other in the process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamKey {
    handle: u64,
    /// For a default stream, its context and perhaps its thread.
    scope: u64,
}

impl StreamKey {
    /// No stream has this key, since hooks never pass on a null handle.
    const NONE: Self = Self { handle: 0, scope: 0 };

    #[inline]
    pub fn of(stream: Stream) -> Self {
        let context = if stream.is_default() { Context::current().0.addr() as u64 } else { 0 };
        let thread = if stream.0 == CU_STREAM_PER_THREAD { scatter(this_thread()) } else { 0 };
        Self { handle: stream.0.addr() as u64, scope: context ^ thread }
    }
}

#[inline]
pub fn this_thread() -> u64 {
    // SAFETY: `pthread_self` takes nothing and can't fail.
    unsafe { libc::pthread_self() }
}

/// A stream that the scheduler knows of. Entries fill one cache line, and are reused and never freed.
#[repr(align(64))]
pub struct Entry {
    handle: AtomicU64,
    scope: AtomicU64,
    pub tally: Tally,
    prices: Arc<Prices>,
    pub meter: &'static Meter,
    id: AtomicU32,
    context: AtomicU32,
}

const _: () = assert!(size_of::<Entry>() == 64);

impl Entry {
    pub fn new(meter: &'static Meter, prices: Arc<Prices>) -> &'static Self {
        let (handle, scope, tally, id, context) = Default::default();
        Box::leak(Box::new(Self { handle, scope, tally, prices, meter, id, context }))
    }

    #[inline]
    fn key(&self) -> StreamKey {
        StreamKey { handle: self.handle.load(Relaxed), scope: self.scope.load(Relaxed) }
    }

    pub fn id(&self) -> StreamId {
        StreamId(self.id.load(Relaxed) as usize)
    }

    #[inline]
    pub fn context(&self) -> ContextTag {
        ContextTag(self.context.load(Relaxed))
    }

    pub fn assign(&self, key: StreamKey, id: StreamId, context: Context) {
        self.id.store(id.0.try_into().unwrap_or(u32::MAX), Relaxed);
        self.context.store(ContextTag::of(context.0).0, Relaxed);
        self.set_key(key);
    }

    fn set_key(&self, key: StreamKey) {
        self.handle.store(key.handle, Relaxed);
        self.scope.store(key.scope, Relaxed);
    }

    pub fn vacate(&self) {
        self.set_key(StreamKey::NONE);
    }

    /// Counts a launch, unless the scheduler has to see it.
    #[inline]
    pub fn try_count(&self, kernel: Kernel) -> bool {
        self.tally.try_launch(&self.prices, kernel)
    }
}

const CACHE_BITS: u32 = 12;

/// It may forget a stream. The meters have them all.
pub struct Cache([[AtomicPtr<Entry>; 2]; 1 << CACHE_BITS]);

impl Default for Cache {
    fn default() -> Self {
        Self([const { [const { AtomicPtr::new(null_mut()) }; 2] }; 1 << CACHE_BITS])
    }
}

impl Cache {
    #[inline]
    fn set_of(&self, key: StreamKey) -> &[AtomicPtr<Entry>; 2] {
        &self.0[(scatter(key.handle ^ key.scope) >> (u64::BITS - CACHE_BITS)) as usize]
    }

    #[inline]
    pub fn get(&self, key: StreamKey) -> Option<&'static Entry> {
        // SAFETY: each pointer is null or an entry, and those are never freed.
        let mut entries =
            self.set_of(key).iter().map_while(|it| unsafe { it.load(Acquire).as_ref() });
        entries.find(|entry| entry.key() == key)
    }

    fn insert(&self, entry: &'static Entry) {
        let [newer, older] = self.set_of(entry.key());
        older.store(newer.load(Acquire), Release);
        newer.store(std::ptr::from_ref(entry).cast_mut(), Release);
    }
}

/// The stream's entry, which is made if need be. `None` with no context or no GPU, where the driver
/// has its own answer for the program.
pub fn find(session: &'static Session, stream: Stream) -> Option<&'static Entry> {
    let (compute, key) = (&session.compute, StreamKey::of(stream));
    compute.streams.get(key).or_else(|| {
        let context = Some(stream.context()).filter(|context| !context.0.is_null())?;
        let gpu = context.enter(|| session.current_gpu()).ok()?;
        let entry = compute.meters.of(session, gpu).open_stream(key, context, stream);
        compute.streams.insert(entry);
        Some(entry)
    })
}
