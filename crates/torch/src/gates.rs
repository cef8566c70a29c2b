//! Keeps a lookup from seeing half of a row update, whatever threads and streams they come on.
//!
//! Rust's borrows do that for its own modules. Tensors have none, so each storage that holds tables has a gate, which
//! lookups pass together and updates alone. On a GPU that orders the launches, and the gate then has a stream wait for
//! the others' work. Calls on the default stream alone cost no event.

use crate::tensor::TorchTensor;
use fbgemm::{Context, Device, Result};
use fbgemm_core::internal::backend::StreamHandle;
use fbgemm_core::internal::lock;
use fbgemm_gpu::{Event, Stream};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

/// The one stream that is known to outlive its calls, so that an event can be recorded on it later.
const DEFAULT_STREAM: StreamHandle = StreamHandle::DEFAULT;
/// After a stream has had to wait, so many calls record their own event. Then the next one waits for no more than that.
const RECORDING_CALLS: u32 = 16;

/// By the address of the storage.
type Gates = Mutex<BTreeMap<usize, Arc<Gate>>>;

static FIRST: Gates = Mutex::new(BTreeMap::new());
static GATES: AtomicPtr<Gates> = AtomicPtr::new(std::ptr::from_ref(&FIRST).cast_mut());

/// Gives forked children open gates, since the threads that are in the parent's do not come along.
pub fn reset_after_fork() {
    extern "C" fn reset() {
        GATES.store(Box::into_raw(Box::default()), Ordering::Release);
    }
    // SAFETY: the handler only allocates, which the C library's own handlers have made possible by then.
    unsafe { libc::pthread_atfork(None, None, Some(reset)) };
}

fn gates() -> &'static Gates {
    // SAFETY: the pointer is to a static or to a leaked box.
    unsafe { &*GATES.load(Ordering::Acquire) }
}

#[derive(Default)]
struct Gate {
    threads: RwLock<()>,
    streams: Mutex<StreamOrder>,
}

/// A stream's last work on the tables.
struct Work {
    stream: StreamHandle,
    /// Without one, the work is a graph's or the default stream's. For the second, whoever must wait records an
    /// event after all that the stream has by then.
    end: Option<Event>,
}

#[derive(Default)]
struct StreamOrder {
    write: Option<Work>,
    /// Those since the write.
    reads: Vec<Work>,
    recording_calls: u32,
}

impl StreamOrder {
    /// Makes the context's stream wait for the work on other streams that must come first.
    fn enter(&mut self, context: &Context, writes: bool) -> Result<()> {
        let reads = if writes { &mut self.reads[..] } else { &mut [] };
        for work in self.write.iter_mut().chain(reads).filter(|work| work.stream != context.stream()) {
            let stream = Stream::open(context)?;
            // Whoever replays a graph orders it against other streams.
            if stream.is_capturing() {
                break;
            }
            if work.end.is_none() && work.stream == DEFAULT_STREAM {
                // SAFETY: the default stream always exists.
                work.end = Stream::open(&unsafe { context.clone().with_stream(work.stream) })?.record_event()?;
            }
            stream.wait_for(&work.end)?;
            self.recording_calls = RECORDING_CALLS;
        }
        Ok(())
    }

    fn leave(&mut self, context: &Context, writes: bool) -> Result<()> {
        let must_record = self.recording_calls > 0 || context.stream() != DEFAULT_STREAM;
        let end = if must_record { Stream::open(context)?.record_event()? } else { None };
        self.recording_calls = self.recording_calls.saturating_sub(1);
        let work = Work { stream: context.stream(), end };
        if writes {
            self.reads.clear();
            self.write = Some(work);
        } else {
            self.reads.retain(|read| read.stream != work.stream);
            self.reads.push(work);
        }
        Ok(())
    }
}

impl Gate {
    fn pass<T>(&self, context: &Context, writes: bool, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let _alone = writes.then(|| self.threads.write().unwrap_or_else(PoisonError::into_inner));
        let _together = (!writes).then(|| self.threads.read().unwrap_or_else(PoisonError::into_inner));
        if context.device() == Device::Cpu {
            return body();
        }
        lock(&self.streams).enter(context, writes)?;
        let result = body();
        lock(&self.streams).leave(context, writes).and(result)
    }
}

/// The address of the first storage that has any elements.
fn first_storage(tables: &[TorchTensor]) -> Result<Option<usize>> {
    tables.iter().find_map(|table| table.storage_address("weights").transpose()).transpose()
}

fn pass<T>(context: &Context, tables: &[TorchTensor], writes: bool, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(address) = first_storage(tables)? else { return body() };
    let gate = lock(gates()).entry(address).or_default().clone();
    let result = gate.pass(context, writes, body);
    // A GPU's gate remembers its streams. The allocator uses addresses again, so such gates stay few.
    if context.device() == Device::Cpu {
        let mut gates = lock(gates());
        drop(gate);
        if gates.get(&address).is_some_and(|gate| Arc::strong_count(gate) == 1) {
            gates.remove(&address);
        }
    }
    result
}

/// Runs a lookup in the tables that these buffers hold.
pub fn reading<T>(context: &Context, tables: &[TorchTensor], body: impl FnOnce() -> Result<T>) -> Result<T> {
    pass(context, tables, false, body)
}

/// Runs an update of them.
pub fn writing<T>(context: &Context, tables: &[TorchTensor], body: impl FnOnce() -> Result<T>) -> Result<T> {
    pass(context, tables, true, body)
}
