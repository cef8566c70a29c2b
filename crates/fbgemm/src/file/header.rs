//! The header of a safetensors file.

use super::{bad, io_error, read_at};
use fbgemm_core::Result;
use safetensors::tensor::Metadata;
use std::fs::File;
use std::path::Path;
use xxhash_rust::xxh3::xxh3_64;

/// The limit of the safetensors format.
pub(super) const MAX_HEADER: usize = 100_000_000;

/// The header of a file whose size fits it.
pub(super) struct Header {
    pub(super) metadata: Metadata,
    /// Where the tensors start.
    pub(super) data_start: usize,
    /// That of all bytes before them.
    pub(super) hash: u64,
}

impl Header {
    pub(super) fn read(path: &Path, file: &File, size: usize) -> Result<Self> {
        let cut_short = |needed: usize| bad(path, format_args!("is cut short: it has {size} bytes and needs {needed}"));
        if file.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Err(io_error("read", path, "a checkpoint must be a regular file"));
        }
        let mut start = [0; 9];
        if size < start.len() {
            return Err(bad(path, format_args!("is not a checkpoint, or is cut short: it has only {size} bytes")));
        }
        read_at(path, file, 0, &mut start)?;
        let [length @ .., brace] = start;
        let length = u64::from_le_bytes(length) as usize;
        if length > MAX_HEADER || brace != b'{' {
            return Err(bad(path, "is not a checkpoint: it is not a safetensors file"));
        }
        let data_start = 8 + length;
        if size < data_start {
            return Err(cut_short(data_start));
        }
        let mut bytes = vec![0; data_start];
        read_at(path, file, 0, &mut bytes)?;
        let metadata: Metadata = serde_json::from_slice(&bytes[8..])
            .map_err(|error| bad(path, format_args!("has a damaged header: {error}")))?;
        match data_start.saturating_add(metadata.data_len()) {
            needed if size < needed => Err(cut_short(needed)),
            needed if size > needed => {
                Err(bad(path, format_args!("is damaged: it has {size} bytes instead of {needed}")))
            }
            _ => Ok(Self { metadata, data_start, hash: xxh3_64(&bytes) }),
        }
    }
}
