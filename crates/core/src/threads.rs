//! The threads of a context that no framework supplies threads to.

use crate::internal::backend::Threads;
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

/// A rayon pool that starts at first use, and again in a forked child, where the parent's threads do not exist.
pub(crate) struct Pool {
    count: usize,
    started: Mutex<Option<(u32, Arc<ThreadPool>)>>,
}

impl Pool {
    pub(crate) fn new(count: usize) -> Arc<Self> {
        Arc::new(Self { count, started: Mutex::new(None) })
    }

    /// The pool that all contexts share unless they ask for their own: a thread per core.
    pub(crate) fn global() -> Arc<Self> {
        static GLOBAL: LazyLock<Arc<Pool>> =
            LazyLock::new(|| Pool::new(std::thread::available_parallelism().map_or(1, usize::from)));
        GLOBAL.clone()
    }

    fn helpers(&self) -> Option<Arc<ThreadPool>> {
        let mut started = self.started.lock().unwrap_or_else(PoisonError::into_inner);
        let process = std::process::id();
        if started.as_ref().is_none_or(|(owner, _)| *owner != process) {
            // Dropping the parent's pool would take locks that its threads may have held at the fork.
            std::mem::forget(started.take());
            // The calling thread works too.
            let builder = ThreadPoolBuilder::new().num_threads(self.count - 1).thread_name(|i| format!("fbgemm-{i}"));
            *started = builder.build().ok().map(|pool| (process, Arc::new(pool)));
        }
        started.as_ref().map(|(_, pool)| pool.clone())
    }
}

// SAFETY: the calling thread runs a worker itself, and waits for the others.
unsafe impl Threads for Pool {
    fn count(&self) -> usize {
        self.count
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        // A thread of another rayon pool would take that pool's jobs while it waits here, perhaps with a lock held that
        // they need. Such a caller does all the work, with the same result, as it does if the system refuses threads.
        let helpers = rayon::current_thread_index().is_none().then(|| self.helpers());
        let Some(pool) = helpers.flatten() else { return worker() };
        pool.in_place_scope(|scope| {
            for _ in 1..workers {
                scope.spawn(|_| worker());
            }
            worker();
        });
    }
}
