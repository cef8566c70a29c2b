//! The groups that this process is a rank of. FBGEMM's collectives name them only by their tensors' GPU and a number.

use fbgemm::genai::comm::{BufferHandle, PeerBuffer, PeerGroup};
use fbgemm::{Context, Device, Error, Result, View};
use fbgemm_core::internal::lock;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

const TIME_LIMIT: &str = "FBGEMM_RS_COLLECTIVE_SECONDS";

pub fn time_limit() -> Result<Duration> {
    let Some(text) = std::env::var(TIME_LIMIT).ok().filter(|text| !text.is_empty()) else {
        return Ok(Duration::from_secs(60));
    };
    let limit = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    limit.filter(|limit| !limit.is_zero()).ok_or_else(|| Error::invalid(TIME_LIMIT, "a positive number", text))
}

/// Groups of one kind, by GPU and number. Each has its own lock, since ranks in one process wait for each other.
pub struct Groups<T>(Mutex<Vec<Entry<T>>>);

struct Entry<T> {
    device: Device,
    number: i64,
    group: Arc<Mutex<T>>,
}

impl<T> Entry<T> {
    fn is(&self, device: Device, number: i64) -> bool {
        self.device == device && self.number == number
    }
}

impl<T> Groups<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn set(&self, device: Device, number: i64, group: T) {
        let mut all = lock(&self.0);
        let replaced = all.iter().position(|entry| entry.is(device, number)).map(|index| all.swap_remove(index));
        all.push(Entry { device, number, group: Arc::new(Mutex::new(group)) });
        // Dropping a group waits for its work.
        drop(all);
        drop(replaced);
    }

    pub fn get(&self, device: Device, number: i64) -> Option<Arc<Mutex<T>>> {
        lock(&self.0).iter().find(|entry| entry.is(device, number)).map(|entry| entry.group.clone())
    }
}

pub static PEERS: Groups<PeerGroup> = Groups::new();

/// What `car_tensor` has made, by address. A buffer is taken out when it joins a group.
pub static BUFFERS: Mutex<BTreeMap<usize, (BufferHandle, Option<PeerBuffer>)>> = Mutex::new(BTreeMap::new());

pub fn handle(name: &str, tensor: View<'_>) -> Result<BufferHandle> {
    let known = lock(&BUFFERS).get(&tensor.as_ptr().addr()).map(|(handle, _)| *handle);
    let other = || format!("another {}{:?} on {}", tensor.dtype(), tensor.shape(), tensor.device());
    known.ok_or_else(|| Error::invalid(name, "a tensor from car_tensor", other()))
}

/// Makes the group of the context's GPU. A buffer that is refused here can still join another.
pub fn join(context: &Context, tensor: View<'_>, rank: usize, handles: &[BufferHandle]) -> Result<()> {
    let limit = time_limit()?;
    handle("local_buffer", tensor)?;
    let mut buffers = lock(&BUFFERS);
    let used =
        || Error::bad_argument("local_buffer", "`local_buffer` has joined a group; make a new one with car_tensor");
    let (_, unused) = buffers.get_mut(&tensor.as_ptr().addr()).ok_or_else(used)?;
    let group = unused.as_ref().ok_or_else(used)?.join(context, rank, handles)?;
    *unused = None;
    drop(buffers);
    PEERS.set(context.device(), 0, group.with_time_limit(limit));
    Ok(())
}
