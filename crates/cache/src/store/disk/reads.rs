//! Reading many small spans of files.
//!
//! An SSD is fast only with many reads in flight. So a task takes what is in the system's page cache, asks the system
//! for the rest, and then waits only for what a much earlier task has asked for. That gives a deep queue with any number of
//! threads, which copy and verify while the disk works.

use fbgemm_core::Context;
use fbgemm_core::internal::lock;
use std::borrow::Borrow;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, OnceLock};

/// The spans that one thread takes at a time.
const TASK_SPANS: usize = 64;
/// A task's requests are waited for this many tasks later, and one more for each thread.
const TASKS_IN_FLIGHT: usize = 8;
/// Spans that are no further apart than this are read together.
const MAX_GAP: u64 = 4096;

pub(super) struct Span<T> {
    /// The caller's number for the file.
    pub file: usize,
    pub offset: u64,
    pub len: usize,
    /// What the bytes are for.
    pub item: T,
}

impl<T> Span<T> {
    fn is_near(&self, next: &Self) -> bool {
        next.offset <= self.offset + self.len as u64 + MAX_GAP
    }
}

/// The offset and the length of the one read that covers some spans.
fn extent<T>(spans: &[Span<T>]) -> (u64, usize) {
    let last = &spans[spans.len() - 1];
    (spans[0].offset, (last.offset - spans[0].offset) as usize + last.len)
}

/// Calls `consume` with the bytes of each span, on the context's threads. The spans are sorted by file and offset.
pub(super) fn read_spans<T: Send, F: Borrow<File>>(
    context: &Context,
    spans: &mut [Span<T>],
    open: impl Fn(usize) -> io::Result<F> + Sync,
    consume: impl Fn(&mut Span<T>, &[u8]) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let by_file = spans.chunk_by_mut(|a, b| a.file == b.file);
    let tasks: Vec<_> = by_file.flat_map(|spans| spans.chunks_mut(TASK_SPANS)).map(Mutex::new).collect();
    let failure = OnceLock::new();
    let advance = |task: usize, wait: bool| {
        let spans = &mut *lock(&tasks[task]);
        let Some(first) = spans.first() else { return };
        match open(first.file).and_then(|file| read_some(file.borrow(), spans, wait, &consume)) {
            Ok(done) => *spans = &mut std::mem::take(spans)[done..],
            Err(error) => _ = failure.set(error),
        }
    };
    let lag = TASKS_IN_FLIGHT + context.threads();
    context.parallel_for(tasks.len(), &|task| {
        advance(task, false);
        if let Some(earlier) = task.checked_sub(lag) {
            advance(earlier, true);
        }
    });
    let unfinished: Vec<_> = (0..tasks.len()).filter(|&task| !lock(&tasks[task]).is_empty()).collect();
    context.parallel_for(unfinished.len(), &|task| advance(unfinished[task], true));
    failure.into_inner().map_or(Ok(()), Err)
}

/// Returns how many spans it has read. Unless it may wait, it stops at the first that is not cached, and requests the rest.
fn read_some<T>(
    file: &File,
    spans: &mut [Span<T>],
    wait: bool,
    consume: impl Fn(&mut Span<T>, &[u8]) -> io::Result<()>,
) -> io::Result<usize> {
    let mut buffer = Vec::new();
    let mut done = 0;
    for near in spans.chunk_by_mut(Span::is_near) {
        let (offset, len) = extent(near);
        buffer.resize(len, 0);
        if wait {
            file.read_exact_at(&mut buffer, offset)?;
        } else if !system::read_if_cached(file, &mut buffer, offset) {
            break;
        }
        done += near.len();
        for span in near {
            let bytes = &buffer[(span.offset - offset) as usize..][..span.len];
            consume(span, bytes)?;
        }
    }
    for (offset, len) in spans[done..].chunk_by(Span::is_near).map(extent) {
        system::request(file, offset, len);
    }
    Ok(done)
}

#[cfg(target_os = "linux")]
mod system {
    use std::fs::File;
    use std::os::fd::AsRawFd;

    /// Fills all of `buffer`, or returns false. An error is left to the read that waits.
    pub fn read_if_cached(file: &File, buffer: &mut [u8], offset: u64) -> bool {
        let target = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: the call writes only the one buffer that `target` describes.
        let read = unsafe { libc::preadv2(file.as_raw_fd(), &target, 1, offset as _, libc::RWF_NOWAIT) };
        read == buffer.len() as isize
    }

    /// Starts to read these bytes into the page cache.
    pub fn request(file: &File, offset: u64, len: usize) {
        // SAFETY: the call takes no memory.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), offset as _, len as _, libc::POSIX_FADV_WILLNEED) };
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::fs::File;

    pub fn read_if_cached(_: &File, _: &mut [u8], _: u64) -> bool {
        false
    }

    pub fn request(_: &File, _: u64, _: usize) {}
}
