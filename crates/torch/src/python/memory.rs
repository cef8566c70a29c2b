//! The host's memory.

use super::json::{Reply, runtime_error};
use super::owners::keep;
use crate::host_memory::{HostMemory, Kind};
use fbgemm_core::internal::backend;
use serde::Serialize;
use std::sync::Arc;

#[derive(Serialize)]
pub struct KeptMemory {
    owner: i64,
    address: usize,
    bytes: usize,
    managed: bool,
}

fn kept(memory: Arc<HostMemory>) -> KeptMemory {
    KeptMemory {
        address: memory.data().expose_provenance(),
        bytes: memory.bytes(),
        managed: memory.kind != Kind::Mapped,
        owner: keep(memory),
    }
}

/// `on_host` keeps managed pages in the host.
pub fn allocate(ordinal: u32, bytes: usize, managed: bool, on_host: bool) -> Reply<KeptMemory> {
    let managed_kind = if on_host { Kind::ManagedOnHost } else { Kind::Managed };
    let kind = if managed { managed_kind } else { Kind::Mapped };
    HostMemory::new(ordinal, bytes, kind).map(kept).map_err(runtime_error)
}

/// The managed or mapped memory that starts at this address.
pub fn find(address: usize) -> Reply<Option<KeptMemory>> {
    Ok(HostMemory::find(address).map(kept))
}

/// Asks for huge pages under a range of host memory. It changes no contents.
pub fn prefer_huge_pages(address: usize, bytes: usize) -> Reply<()> {
    backend::prefer_huge_pages(std::ptr::without_provenance_mut(address), bytes);
    Ok(())
}

/// Raises `RuntimeError` if the host has less memory than this.
pub fn check_room(bytes: u128) -> Reply<()> {
    backend::check_room(bytes.try_into().unwrap_or(usize::MAX)).map_err(runtime_error)
}

/// The bytes of RAM that this process may use.
pub fn limit() -> Reply<u64> {
    Ok(backend::memory_limit())
}
