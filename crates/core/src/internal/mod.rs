pub mod backend;
mod ints;
pub mod lists;
mod operator;
pub mod random;
pub mod sort;
pub mod validate;

pub use crate::__each_int as each_int;
pub use crate::__on_device as on_device;
pub use ints::{HostInts, Int};
pub use operator::Operator;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex that guards no invariant which a panic could break, and so ignores poisoning.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
