//! Handles, and the tables that they index.
//!
//! Only a function's handle is ever given out twice, so any other that is used after its end is noticed.

use crate::prelude::*;
use std::marker::PhantomData;

pub type ArrayId = Ptr<CUarray_st>;
pub type ContextId = Ptr<CUctx_st>;
pub type EventId = Ptr<CUevent_st>;
pub type ExecId = Ptr<CUgraphExec_st>;
pub type FunctionId = Ptr<CUfunc_st>;
pub type GraphId = Ptr<CUgraph_st>;
pub type GreenId = Ptr<CUgreenCtx_st>;
pub type KernelId = Ptr<CUkern_st>;
pub type LibraryId = Ptr<CUlib_st>;
pub type MipmapId = Ptr<CUmipmappedArray_st>;
pub type ModuleId = Ptr<CUmod_st>;
pub type NodeId = Ptr<CUgraphNode_st>;
pub type PoolId = Ptr<CUmemPoolHandle_st>;
pub type StreamId = Ptr<CUstream_st>;

/// Handles look like heap pointers: aligned, and far from zero.
const FIRST_HANDLE: u64 = 0x5100_0000_0000;
const HANDLE_STEP: u64 = 0x30;
const TABLE_SPAN: u64 = 1 << 38;

pub struct Table<K, V> {
    entries: BTreeMap<u64, V>,
    issued: std::ops::Range<u64>,
    unknown: Error,
    /// The error for a handle that has been destroyed, where the record counts that as misuse.
    destroyed: Option<Error>,
    key: PhantomData<Ptr<K>>,
}

impl<K, V> Table<K, V> {
    pub fn new(unknown: Error) -> Self {
        use std::sync::atomic::{AtomicU64, Ordering};
        static NEXT_SPAN: AtomicU64 = AtomicU64::new(FIRST_HANDLE);
        let first = NEXT_SPAN.fetch_add(TABLE_SPAN, Ordering::Relaxed);
        let entries = BTreeMap::new();
        Self { entries, issued: first..first, unknown, destroyed: None, key: PhantomData }
    }

    pub fn watched(unknown: Error, destroyed: Error) -> Self {
        Self { destroyed: Some(destroyed), ..Self::new(unknown) }
    }

    /// A new handle with nothing behind it yet.
    pub fn issue(&mut self) -> Ptr<K> {
        self.issued.end += HANDLE_STEP;
        handle(self.issued.end - HANDLE_STEP)
    }

    /// Has the handles after the last living one given out again, as a heap would.
    pub fn rewind(&mut self) {
        let last = self.entries.last_key_value();
        self.issued.end = last.map_or(self.issued.start, |(id, _)| id + HANDLE_STEP);
    }

    pub fn put(&mut self, id: Ptr<K>, value: V) {
        self.entries.insert(id.address(), value);
    }

    pub fn insert(&mut self, value: V) -> Ptr<K> {
        let id = self.issue();
        self.put(id, value);
        id
    }

    /// Looks for something that may rightly have gone.
    pub fn find(&self, id: Ptr<K>) -> Option<&V> {
        self.entries.get(&id.address())
    }

    pub fn find_mut(&mut self, id: Ptr<K>) -> Option<&mut V> {
        self.entries.get_mut(&id.address())
    }

    pub fn get(&self, id: Ptr<K>) -> Result<&V> {
        self.find(id).ok_or_else(|| self.miss(id))
    }

    pub fn get_mut(&mut self, id: Ptr<K>) -> Result<&mut V> {
        self.get(id)?;
        self.entries.get_mut(&id.address()).ok_or(self.unknown)
    }

    pub fn remove(&mut self, id: Ptr<K>) -> Result<V> {
        self.entries.remove(&id.address()).ok_or_else(|| self.miss(id))
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&mut V) -> bool) {
        self.entries.retain(|_, value| keep(value));
    }

    pub fn iter(&self) -> impl Iterator<Item = (Ptr<K>, &V)> {
        self.entries.iter().map(|(&id, value)| (handle(id), value))
    }

    pub fn ids_where(&self, matches: impl Fn(&V) -> bool) -> Vec<Ptr<K>> {
        self.iter().filter(|(_, value)| matches(value)).map(|(id, _)| id).collect()
    }

    #[cold]
    fn miss(&self, id: Ptr<K>) -> Error {
        let destroyed = self.destroyed.filter(|_| self.issued.contains(&id.address()));
        destroyed.inspect(|_| client().count_misuse()).unwrap_or(self.unknown)
    }
}

pub fn handle<K>(address: u64) -> Ptr<K> {
    Ptr::opaque(address as *mut K)
}

/// Returns a list through an array and its length, or only its length if the array is null.
pub fn write_handles<K>(out: Ptr<*mut K>, count: Ptr<usize>, ids: &[Ptr<K>]) -> Result {
    let room = if out.is_null() { usize::MAX } else { count.read()? };
    if !out.is_null() {
        let padded = ids.iter().map(|id| id.raw()).chain(std::iter::repeat(std::ptr::null_mut()));
        out.write_all(padded.take(room))?;
    }
    Ok(count.write(ids.len().min(room))?)
}

pub fn read_handles<K>(array: Ptr<*mut K>, count: usize) -> Result<Vec<Ptr<K>>> {
    Ok(array.read_all(count)?.into_iter().map(Ptr::opaque).collect())
}
