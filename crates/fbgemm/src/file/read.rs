//! Reading a checkpoint. Nothing is allocated for a tensor before the file has been found to hold it.

use super::{ATTACHMENT_PREFIX, Attachments, Entry, KEY, Kind, chunks, io_error};
use fbgemm_core::{Context, Error, ErrorKind, Result, ViewMut};
use safetensors::tensor::Metadata;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

/// The limit of the safetensors format.
const MAX_HEADER: usize = 100_000_000;

/// A file whose size fits its header.
pub(crate) struct Reader<'a> {
    path: &'a Path,
    pub(crate) file: File,
    header: Metadata,
    /// Where the tensors start.
    data_start: usize,
    description: Value,
}

fn bad(path: &Path, why: impl Display) -> Error {
    Error::new(ErrorKind::Format, format_args!("{} {why}", path.display()))
}

fn damaged_description(path: &Path, error: impl Display) -> Error {
    bad(path, format_args!("has a damaged description: {error}"))
}

fn read_at(path: &Path, mut file: &File, offset: usize, bytes: &mut [u8]) -> Result<()> {
    file.seek(SeekFrom::Start(offset as u64))
        .and_then(|_| file.read_exact(bytes))
        .map_err(|error| io_error("read", path, error))
}

/// The header, and where the tensors start.
fn header(path: &Path, file: &File) -> Result<(Metadata, usize)> {
    let size = file.metadata().map_err(|error| io_error("read", path, error))?.len() as usize;
    let cut_short = |needed: usize| bad(path, format_args!("is cut short: it has {size} bytes and needs {needed}"));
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
    if size < 8 + length {
        return Err(cut_short(8 + length));
    }
    let mut header = vec![0; length];
    read_at(path, file, 8, &mut header)?;
    let header: Metadata =
        serde_json::from_slice(&header).map_err(|error| bad(path, format_args!("has a damaged header: {error}")))?;
    match (8 + length).saturating_add(header.data_len()) {
        needed if size < needed => Err(cut_short(needed)),
        needed if size > needed => Err(bad(path, format_args!("is damaged: it has {size} bytes instead of {needed}"))),
        _ => Ok((header, 8 + length)),
    }
}

impl<'a> Reader<'a> {
    pub(crate) fn open(path: &'a Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| io_error("read", path, error))?;
        let (header, data_start) = header(path, &file)?;
        let text = header.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
        let text = text.ok_or_else(|| bad(path, "is a safetensors file, but not a checkpoint of fbgemm-rs"))?;
        let description = serde_json::from_str(text).map_err(|error| damaged_description(path, error))?;
        Ok(Self { path, file, header, data_start, description })
    }

    /// The error for a description that makes no sense.
    pub(crate) fn damaged(&self, error: impl Display) -> Error {
        damaged_description(self.path, error)
    }

    pub(crate) fn holds(&self, kind: &Kind) -> bool {
        self.description["kind"] == kind.name
    }

    /// The description, which must be of this kind.
    pub(crate) fn description<T: DeserializeOwned>(&self, kind: &Kind) -> Result<T> {
        let Kind { name, version } = kind;
        let found = &self.description["version"];
        if !self.holds(kind) {
            return Err(bad(self.path, format_args!("holds {}, not \"{name}\"", self.description["kind"])));
        }
        if found != version {
            let why =
                format_args!("has format version {found}, and this release reads version {version}: upgrade fbgemm-rs");
            return Err(bad(self.path, why));
        }
        T::deserialize(&self.description).map_err(|error| self.damaged(error))
    }

    /// Where a tensor starts.
    pub(crate) fn find(&self, entry: &Entry) -> Result<usize> {
        let Entry { name, dtype, shape } = entry;
        let info = self.header.info(name).filter(|info| info.dtype == entry.stored_dtype() && info.shape == *shape);
        let missing = || bad(self.path, format_args!("is damaged: it has no tensor `{name}` of {dtype}{shape:?}"));
        let (start, _) = info.ok_or_else(missing)?.data_offsets;
        Ok(self.data_start + start)
    }

    /// Fills a flat tensor on the context's device from the bytes at `offset`.
    pub(crate) fn load(&self, offset: usize, context: &Context, mut to: ViewMut<'_>) -> Result<()> {
        let dtype = to.view().dtype();
        for chunk in chunks(to.view().len()) {
            let mut staging = Context::cpu().zeros(dtype, &[chunk.len()])?;
            read_at(self.path, &self.file, offset + chunk.start * dtype.size(), staging.view_mut().into_bytes()?)?;
            context.copy_into(&staging, to.reborrow().slice(chunk.start, chunk.len())?)?;
        }
        Ok(())
    }

    /// The attachments' names and bytes.
    pub(crate) fn attached(&self) -> Vec<(String, Range<usize>)> {
        let mut found = Vec::new();
        for (name, info) in self.header.tensors() {
            let (start, end) = info.data_offsets;
            if let Some(name) = name.strip_prefix(ATTACHMENT_PREFIX) {
                found.push((name.to_owned(), self.data_start + start..self.data_start + end));
            }
        }
        found.sort_by(|(a, _), (b, _)| a.cmp(b));
        found
    }

    pub(crate) fn attachments(&self) -> Result<Attachments> {
        let read = |(name, range): (String, Range<usize>)| {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(range.len()).map_err(|error| Error::new(ErrorKind::OutOfMemory, error))?;
            bytes.resize(range.len(), 0);
            read_at(self.path, &self.file, range.start, &mut bytes)?;
            Ok((name, bytes))
        };
        self.attached().into_iter().map(read).collect()
    }
}
