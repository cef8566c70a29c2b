//! Objects as operator arguments. A schema cannot hold one, so it goes by a number while Python keeps it alive.

use fbgemm::{Error, Result};
use fbgemm_core::internal::lock;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

/// The live objects of one type, by number.
pub struct Handles<T>(Mutex<BTreeMap<i64, Entry<T>>>);

struct Entry<T> {
    object: Arc<T>,
    owners: usize,
}

/// Keeps an object in its list.
pub struct Handle<T: 'static> {
    pub number: i64,
    pub object: Arc<T>,
    list: &'static Handles<T>,
}

impl<T> Handles<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// Adds an object under a number that no other has had.
    pub fn add(&'static self, object: T) -> Handle<T> {
        static LAST: AtomicI64 = AtomicI64::new(0);
        self.share(LAST.fetch_add(1, Ordering::Relaxed) + 1, object)
    }

    /// The object with this number, which is `object` if there is none yet.
    pub fn share(&'static self, number: i64, object: T) -> Handle<T> {
        let mut entries = lock(&self.0);
        let entry = entries.entry(number).or_insert_with(|| Entry { object: Arc::new(object), owners: 0 });
        entry.owners += 1;
        Handle { number, object: entry.object.clone(), list: self }
    }

    pub fn find(&self, number: i64) -> Option<Arc<T>> {
        lock(&self.0).get(&number).map(|entry| entry.object.clone())
    }

    pub fn get(&self, name: &str, number: i64) -> Result<Arc<T>> {
        self.find(number).ok_or_else(|| Error::invalid(name, "the handle of an object that still exists", number))
    }
}

impl<T> Drop for Handle<T> {
    /// The object itself goes after the list is unlocked, with the last `Arc`.
    fn drop(&mut self) {
        let mut entries = lock(&self.list.0);
        if let Some(entry) = entries.get_mut(&self.number) {
            entry.owners -= 1;
            if entry.owners == 0 {
                entries.remove(&self.number);
            }
        }
    }
}
