//! The container of all checkpoints: one safetensors file, which `docs/checkpoints.md` describes.

mod header;
mod read;
mod write;

pub(crate) use read::Reader;
pub(crate) use write::Writer;

use fbgemm_core::{DType, Error, ErrorKind, Result};
use safetensors::Dtype;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The key of the file's metadata that holds its description.
const KEY: &str = "fbgemm-rs";
const ATTACHMENT_PREFIX: &str = "attachments.";
/// The last tensor, which has the checksums of the header and of the other tensors.
const CHECKSUMS: &str = "fbgemm-rs.checksums";
/// What the description calls their function.
const HASH: &str = "xxh3_64";
/// The elements that pass through the host at a time.
pub(crate) const STAGING_ELEMENTS: usize = 1 << 22;

/// Named bytes of your own, such as a vocabulary, that are saved in the same file as a module.
pub type Attachments = BTreeMap<String, Vec<u8>>;

/// What a description starts with, and the newest version of that kind.
pub(crate) struct Kind {
    pub(crate) name: &'static str,
    pub(crate) version: u64,
}

/// One tensor of a file.
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
}

impl Entry {
    pub(crate) fn attachment(name: &str, len: usize) -> Self {
        Self { name: format!("{ATTACHMENT_PREFIX}{name}"), dtype: DType::U8, shape: vec![len] }
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn stored_dtype(&self) -> Dtype {
        match self.dtype {
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::BF16,
            DType::I64 => Dtype::I64,
            DType::U8 => Dtype::U8,
            DType::F8E4M3 => Dtype::F8_E4M3,
            _ => Dtype::F32,
        }
    }
}

/// Cuts `len` elements into the chunks that are staged on the host.
pub(crate) fn chunks(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(STAGING_ELEMENTS).map(move |start| start..len.min(start + STAGING_ELEMENTS))
}

pub(crate) fn io_error(action: &str, path: &Path, error: impl Display) -> Error {
    Error::new(ErrorKind::Io, format_args!("cannot {action} {}: {error}", path.display()))
}

/// The error for a file that can be read, but not used.
pub(crate) fn bad(path: &Path, why: impl Display) -> Error {
    Error::new(ErrorKind::Format, format_args!("{} {why}", path.display()))
}

fn changed(path: &Path) -> Error {
    bad(path, "changed while it was read: replace a checkpoint by renaming another over it")
}

/// Reads bytes that the file had when it was opened.
fn read_at(path: &Path, file: &File, offset: usize, bytes: &mut [u8]) -> Result<()> {
    file.read_exact_at(bytes, offset as u64).map_err(|error| match error.kind() {
        std::io::ErrorKind::UnexpectedEof => changed(path),
        _ => io_error("read", path, error),
    })
}

/// The directory that a file is in.
pub(crate) fn directory(path: &Path) -> &Path {
    path.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
