//! The emulated GPU. Every call finishes before it returns.

use crate::compiler::failure;
use crate::memory::{Buffer, LAZY, page};
use fbgemm_codegen::Target;
use fbgemm_core::internal::backend::{Direction, StreamHandle};
use fbgemm_core::{Device, Error, ErrorKind, Result};
use fbgemm_gpu::driver::{Driver, EventHandle, Function, Handle, Info};
use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};

/// What `KERNEL` in `platform.h` defines. Returns null, or what went wrong.
type Entry = unsafe extern "C" fn(blocks: u32, threads: u32, params: *const c_void, size: usize) -> *const c_char;

const MEMORY: usize = 1 << 40;

/// The live buffers by address.
static BUFFERS: Mutex<Option<HashMap<usize, Buffer>>> = Mutex::new(None);

fn buffers() -> MutexGuard<'static, Option<HashMap<usize, Buffer>>> {
    BUFFERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A launch has the process's signal handlers to itself, unless it is on one of the GPUs that run together.
static LAUNCHES: RwLock<()> = RwLock::new(());

pub(crate) struct Emulator {
    info: Info,
    /// For a GPU that runs together with others. A launch holds it, since a loaded image has one set of fibers.
    own_turn: Option<Mutex<()>>,
}

impl Emulator {
    pub(crate) fn new(device: Device, warp: u32, together: bool) -> Self {
        let name = "emulator".to_owned();
        let driver_version = "none".to_owned();
        // Few num_sms make small grids, so that kernels' loops over their work get exercised.
        let target = Target::Emulator(warp);
        let warp = warp as usize;
        let info = Info { device, name, target, warp, num_sms: 1, memory: MEMORY, driver_version };
        Self { info, own_turn: together.then(Mutex::default) }
    }
}

// SAFETY: memory is host memory, and all work is done in the order of the calls.
unsafe impl Driver for Emulator {
    fn info(&self) -> &Info {
        &self.info
    }

    fn bind(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    fn restore(&self, _previous: usize) {}

    fn exchange_capture_mode(&self, _mode: Option<u32>) -> u32 {
        0
    }

    /// One of the two widths says no, so that tests take both paths of a launcher that asks.
    fn is_stream_ordered(&self, _stream: StreamHandle) -> bool {
        self.info().warp == 32
    }

    fn allocate(&self, bytes: usize, _stream: Option<StreamHandle>) -> Result<*mut u8> {
        let buffer = (bytes <= MEMORY).then(|| Buffer::new(bytes)).flatten();
        let buffer =
            buffer.ok_or_else(|| Error::new(ErrorKind::OutOfMemory, format_args!("cannot allocate {bytes} bytes")))?;
        let data = buffer.data.0;
        buffers().get_or_insert_default().insert(data.addr(), buffer);
        Ok(data)
    }

    unsafe fn free(&self, data: *mut u8, _stream: Option<StreamHandle>) {
        buffers().get_or_insert_default().remove(&data.addr());
    }

    /// One of the two widths refuses, so that tests also take the path without it.
    unsafe fn pin(&self, _data: *mut u8, _bytes: usize) -> bool {
        self.info().warp == 32
    }

    fn allocate_mapped(&self, bytes: usize) -> Result<*mut u8> {
        self.allocate(bytes, None)
    }

    fn export(&self, data: *mut u8) -> Result<Handle> {
        Ok(std::array::from_fn(|at| data.addr().to_le_bytes().get(at).copied().unwrap_or(0)))
    }

    fn import(&self, _handle: &Handle) -> Result<(*mut u8, usize)> {
        Err(failure("no other process shares its memory"))
    }

    fn reach(&self, _other: Device) -> Result<()> {
        Ok(())
    }

    unsafe fn copy(
        &self,
        from: *const u8,
        to: *mut u8,
        bytes: usize,
        _way: Direction,
        _stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from(from, bytes) };
        Ok(())
    }

    unsafe fn zero(&self, data: *mut u8, bytes: usize, _stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise. Dropped pages of a private mapping read as zeros.
        unsafe {
            if bytes < LAZY {
                data.write_bytes(0, bytes);
            } else {
                let head = data.align_offset(page());
                let tail = (data.addr() + bytes) % page();
                data.write_bytes(0, head);
                libc::madvise(data.add(head).cast(), bytes - head - tail, libc::MADV_DONTNEED);
                data.add(bytes - tail).write_bytes(0, tail);
            }
        }
        Ok(())
    }

    fn synchronize(&self, _stream: StreamHandle) -> Result<()> {
        Ok(())
    }

    fn create_stream(&self) -> Result<StreamHandle> {
        Ok(StreamHandle(1))
    }

    fn create_event(&self) -> Result<EventHandle> {
        Ok(EventHandle(0))
    }

    fn record(&self, _event: EventHandle, _stream: StreamHandle) -> Result<()> {
        Ok(())
    }

    fn wait(&self, _stream: StreamHandle, _event: EventHandle) -> Result<()> {
        Ok(())
    }

    fn load(&self, image: &[u8], entries: &[&str]) -> Result<Vec<Function>> {
        let file = tempfile::NamedTempFile::new().map_err(failure)?;
        std::fs::write(&file, image).map_err(failure)?;
        // SAFETY: the image is a library that `HostCompiler` built, and it is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(file.path()).map_err(failure)?));
            entries.iter().map(|entry| Ok(Function(*library.get::<Entry>(*entry).map_err(failure)? as usize))).collect()
        }
    }

    unsafe fn launch(
        &self,
        function: Function,
        blocks: u32,
        threads: u32,
        params: *const c_void,
        size: usize,
        _stream: StreamHandle,
    ) -> Result<()> {
        let _alone = self.own_turn.is_none().then(|| LAUNCHES.write());
        let _together = self.own_turn.as_ref().map(|turn| (turn.lock(), LAUNCHES.read()));
        // SAFETY: `load` made the function from an `Entry`, which returns null or a static string.
        let stopped = unsafe {
            let message = std::mem::transmute::<usize, Entry>(function.0)(blocks, threads, params, size);
            (!message.is_null()).then(|| CStr::from_ptr(message).to_string_lossy().into_owned())
        };
        let damage = buffers().get_or_insert_default().values_mut().filter_map(Buffer::damage).last();
        stopped.or(damage).map_or(Ok(()), |why| Err(failure(why)))
    }
}
