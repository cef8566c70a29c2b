//! How the ranks of a communicator find each other.

use super::library::{Id, Nccl};
use fbgemm_core::internal::validate;
use fbgemm_core::{Error, ErrorKind, Result};
use std::path::Path;
use std::time::{Duration, Instant};

/// Where the ranks of a new [`Communicator`](super::Communicator) meet. One rank makes it and gives it to the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UniqueId(pub(super) Id);

impl UniqueId {
    /// Makes NCCL listen for the ranks, on the network interface that `NCCL_SOCKET_IFNAME` names or that it picks.
    ///
    /// # Errors
    /// If NCCL is missing, or cannot listen.
    #[doc(alias = "nccl_get_unique_id")]
    pub fn new() -> Result<Self> {
        validate::named("UniqueId::new", || {
            let nccl = Nccl::get()?;
            let mut id = Id([0; 128]);
            // SAFETY: the pointer is to a local.
            nccl.check(unsafe { (nccl.unique_id)(&mut id) })?;
            Ok(Self(id))
        })
    }

    /// The form to send to another process.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.0
    }

    /// Reads what [`UniqueId::as_bytes`] gave.
    ///
    /// # Errors
    /// If the length is wrong.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wrong =
            |_| Error::bad_argument("id", format_args!("`id` has {} bytes, but an NCCL id has 128", bytes.len()));
        bytes.try_into().map(|bytes| Self(Id(bytes))).map_err(wrong)
    }

    /// Rank 0 makes an id and writes it to `path`, where the other ranks wait for it. They cannot tell an earlier
    /// id from this one, so each communicator needs a path of its own.
    ///
    /// # Errors
    /// As for [`UniqueId::new`], or if the file cannot be written, or holds no id within the time limit.
    #[doc(alias = "rendezvous")]
    pub fn through_file(path: impl AsRef<Path>, rank: usize, time_limit: Duration) -> Result<Self> {
        let path = path.as_ref();
        let start = Instant::now();
        let failed = |why: String| Error::new(ErrorKind::Io, format_args!("{}: {why}", path.display()));
        validate::named("UniqueId::through_file", || {
            if rank == 0 {
                let id = Self::new()?;
                std::fs::write(path, id.as_bytes()).map_err(|error| failed(error.to_string()))?;
                return Ok(id);
            }
            while !path.metadata().is_ok_and(|file| file.is_file() && file.len() == size_of::<Id>() as u64) {
                if start.elapsed() >= time_limit {
                    return Err(failed(format!("rank 0 has not written an id here within {time_limit:?}")));
                }
                std::thread::sleep(Duration::from_millis(5));
            }
            Self::from_bytes(&std::fs::read(path).map_err(|error| failed(error.to_string()))?)
        })
    }
}
