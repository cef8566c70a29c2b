//! Groups whose ranks are all in this process.

use cudarc::driver::sys;
use fbgemm_core::Context;
use fbgemm_core::internal::backend::StreamHandle;
use fbgemm_genai_comm::{PeerBuffer, PeerGroup};
use fbgemm_gpu::{Stream, cuda};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Long enough for a rank on a busy machine, and short enough for a test that goes wrong.
pub const TIMEOUT: Duration = Duration::from_secs(20);

/// What the ranks run on. One test has it at a time: whatever waits for the whole GPU would wait for its ranks.
pub struct Host {
    emulated_warp: Option<u32>,
    _lock: MutexGuard<'static, ()>,
}

pub struct Rank {
    pub context: Context,
    pub group: PeerGroup,
}

impl Host {
    pub fn emulated(warp: u32) -> Self {
        static LOCK: Mutex<()> = Mutex::new(());
        Self { emulated_warp: Some(warp), _lock: LOCK.lock().unwrap_or_else(PoisonError::into_inner) }
    }

    pub fn real() -> Self {
        Self { emulated_warp: None, ..Self::emulated(0) }
    }

    pub fn is_real(&self) -> bool {
        self.emulated_warp.is_none()
    }

    /// A context with its own record of errors, whose kernels run beside those of the other ranks.
    pub fn context(&self, rank: usize) -> Context {
        static STREAMS: Mutex<Vec<StreamHandle>> = Mutex::new(Vec::new());
        if let Some(warp) = self.emulated_warp {
            return fbgemm_emulator::open_among_several(rank as u32, warp).unwrap().context().unwrap();
        }
        let context = cuda::open(0).unwrap().context().unwrap();
        let mut streams = STREAMS.lock().unwrap();
        while streams.len() <= rank {
            let _current = Stream::open(&context).unwrap();
            let mut stream = std::ptr::null_mut();
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            // SAFETY: the pointer is to a local.
            unsafe { sys::cuStreamCreate(&mut stream, flags) }.result().unwrap();
            streams.push(StreamHandle(stream as usize));
        }
        // SAFETY: the stream is never destroyed, and a rank's tensors are used on no other.
        unsafe { context.with_stream(streams[rank]) }
    }

    pub fn group(&self, ranks: usize, bytes: usize, limit: Duration) -> Vec<Rank> {
        let contexts: Vec<_> = (0..ranks).map(|rank| self.context(rank)).collect();
        let buffers: Vec<_> = contexts.iter().map(|context| PeerBuffer::new(context, bytes).unwrap()).collect();
        let handles: Vec<_> = buffers.iter().map(PeerBuffer::handle).collect();
        let join = |(rank, (context, buffer))| {
            let group = PeerGroup::join(&context, buffer, rank, &handles).unwrap().with_time_limit(limit);
            Rank { context, group }
        };
        contexts.into_iter().zip(buffers).enumerate().map(join).collect()
    }
}

/// Runs `body` for each rank and its item, on a thread each. It must not allocate, which may wait for the whole GPU.
pub fn together<T: Send, R: Send>(
    ranks: &mut [Rank],
    items: &mut [T],
    body: impl Fn(&mut Rank, &mut T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            ranks.iter_mut().zip(items).map(|(rank, item)| scope.spawn(|| body(rank, item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
