//! Objects as operator arguments. A schema cannot hold one, so it goes by a number while Python keeps it alive.

use fbgemm::{Error, Result};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// No lock here guards an invariant that a panic could break.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The live objects of one type, and the last number given out. None has the number 0.
pub struct Handles<T>(Mutex<(Live<T>, i64)>);

type Live<T> = BTreeMap<i64, Weak<Mutex<T>>>;

impl<T> Handles<T> {
    pub const fn new() -> Self {
        Self(Mutex::new((BTreeMap::new(), 0)))
    }

    pub fn add(&self, object: T) -> (i64, Arc<Mutex<T>>) {
        let ((live, last), object) = (&mut *lock(&self.0), Arc::new(Mutex::new(object)));
        live.retain(|_, object| object.strong_count() > 0);
        *last += 1;
        live.insert(*last, Arc::downgrade(&object));
        (*last, object)
    }

    pub fn get(&self, name: &str, handle: i64) -> Result<Arc<Mutex<T>>> {
        let found = lock(&self.0).0.get(&handle).and_then(Weak::upgrade);
        found.ok_or_else(|| Error::invalid(name, "the handle of an object that still exists", handle))
    }
}
