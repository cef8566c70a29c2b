//! Keeps objects alive for as long as Python's objects stand for them.

use crate::handles::Handle;
use crate::ops::tbe_training::sources::HOLDS;
use fbgemm_core::internal::lock;
use serde::Serialize;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering};

static OWNED: Mutex<BTreeMap<i64, Box<dyn Send>>> = Mutex::new(BTreeMap::new());

fn new_owner() -> i64 {
    static LAST: AtomicI64 = AtomicI64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

/// Keeps the object until the result is given to [`fbgemm_rs_release`].
pub fn keep(object: impl Send + 'static) -> i64 {
    let owner = new_owner();
    lock(&OWNED).insert(owner, Box::new(object));
    owner
}

/// An object that operators find by its handle.
#[derive(Serialize)]
pub struct Kept {
    owner: i64,
    handle: i64,
}

impl Kept {
    pub fn new<T: Send + Sync>(handle: Handle<T>) -> Self {
        Self { handle: handle.number, owner: keep(handle) }
    }
}

/// Makes room for a forward call to leave its source's hold on the rows. The result is both its owner and its handle.
///
/// Every step makes one, so this takes no JSON.
#[unsafe(no_mangle)]
pub extern "C" fn fbgemm_rs_new_hold() -> i64 {
    let owner = new_owner();
    let hold = HOLDS.share(owner, Mutex::new(None));
    lock(&OWNED).insert(owner, Box::new(hold));
    owner
}

#[unsafe(no_mangle)]
pub extern "C" fn fbgemm_rs_release(owner: i64) {
    // Dropping may wait for a GPU or release other objects, so it comes after the list is unlocked.
    let object = lock(&OWNED).remove(&owner);
    _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(object)));
}
