pub mod backend;
pub mod lists;
pub mod random;
pub mod validate;

pub use crate::__on_device as on_device;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex that guards no invariant which a panic could break, and so ignores poisoning.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
