//! Words through which the blocks of one launch coordinate.

use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::Stream;

/// Device memory that is zero when a launch starts, and that the launch's last block must leave zero.
pub struct Counters {
    data: *mut u8,
    _owner: Option<Tensor>,
}

impl Counters {
    /// A stream keeps the memory under this name, which saves allocating and clearing it. A captured graph can run on
    /// any stream, so it gets memory of its own.
    pub fn new(stream: &Stream<'_>, name: &'static str, bytes: usize) -> Result<Self> {
        if let Some(data) = stream.persistent_workspace(name, bytes)? {
            return Ok(Self { data, _owner: None });
        }
        let owner = stream.context().zeros(DType::U8, &[bytes])?;
        Ok(Self { data: owner.data(), _owner: Some(owner) })
    }

    pub fn data<T>(&self) -> *mut T {
        self.data.cast()
    }
}
