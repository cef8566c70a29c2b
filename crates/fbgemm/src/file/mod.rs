//! The container of all checkpoints: one safetensors file, which `docs/checkpoints.md` describes.

mod read;
mod write;

pub(crate) use read::Reader;
pub(crate) use write::Writer;

use fbgemm_core::{DType, Error, ErrorKind};
use safetensors::Dtype;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

/// The key of the file's metadata that holds its description.
const KEY: &str = "fbgemm-rs";
const ATTACHMENT_PREFIX: &str = "attachments.";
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
            _ => Dtype::F32,
        }
    }
}

/// Cuts `len` elements into the chunks that are staged on the host.
pub(crate) fn chunks(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(STAGING_ELEMENTS).map(move |start| start..len.min(start + STAGING_ELEMENTS))
}

pub(crate) fn io_error(action: &str, path: &Path, error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format_args!("cannot {action} {}: {error}", path.display()))
}
