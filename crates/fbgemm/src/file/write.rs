//! Writing a checkpoint, in bounded memory and atomically.

use super::header::MAX_HEADER;
use super::{Attachments, CHECKSUMS, Entry, HASH, KEY, Kind, chunks, directory, io_error};
use fbgemm_core::{Context, DType, Result, View};
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;
use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3Default;

/// A file beside `path`, which replaces it when it is finished and is removed otherwise.
pub(crate) struct Writer {
    path: PathBuf,
    file: NamedTempFile,
    /// The bytes that the header and each tensor still lack, for those that are not whole.
    missing: VecDeque<usize>,
    /// Has seen the first of them so far.
    hasher: Xxh3Default,
    /// Those of the whole ones.
    checksums: Vec<u8>,
}

#[derive(Serialize)]
struct Description<T> {
    kind: &'static str,
    version: u64,
    checksums: &'static str,
    #[serde(flatten)]
    rest: T,
}

/// The header with its length in front. The tensors after it start on a cache line.
fn header(
    description: Description<impl Serialize>,
    entries: Vec<Entry>,
) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let mut end = 0;
    let lay_out = |entry: Entry| {
        let start = end;
        let dtype = entry.stored_dtype();
        end += entry.len() * entry.dtype.size();
        (entry.name, TensorInfo { dtype, shape: entry.shape, data_offsets: (start, end) })
    };
    let metadata = [(KEY.to_owned(), serde_json::to_string(&description)?)].into();
    let mut header = serde_json::to_vec(&Metadata::new(Some(metadata), entries.into_iter().map(lay_out).collect())?)?;
    header.resize((8 + header.len()).next_multiple_of(64) - 8, b' ');
    if header.len() > MAX_HEADER {
        return Err(format!("its header needs {} bytes, and safetensors allows {MAX_HEADER}", header.len()).into());
    }
    Ok([&(header.len() as u64).to_le_bytes()[..], &header].concat())
}

impl Writer {
    /// Writes the header. The entries' bytes must follow in their order.
    pub(crate) fn create(path: &Path, kind: &Kind, rest: impl Serialize, mut entries: Vec<Entry>) -> Result<Self> {
        // The rename would replace a device or a pipe instead of writing to it.
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(io_error("write", path, "it exists, and is not a regular file"));
        }
        let mut missing: VecDeque<_> = entries.iter().map(|entry| entry.len() * entry.dtype.size()).collect();
        entries.push(Entry { name: CHECKSUMS.to_owned(), dtype: DType::U8, shape: vec![1 + entries.len(), 8] });
        let header = header(Description { kind: kind.name, version: kind.version, checksums: HASH, rest }, entries);
        let header = header.map_err(|error| io_error("write", path, error))?;
        missing.push_front(header.len());
        // A plainly created file follows the umask.
        let file =
            tempfile::Builder::new().prefix(".checkpoint-").make_in(directory(path), |path| File::create_new(path));
        let file = file.map_err(|error| io_error("write", path, error))?;
        let mut writer =
            Self { path: path.to_owned(), file, missing, hasher: Xxh3Default::new(), checksums: Vec::new() };
        writer.write(&header)?;
        Ok(writer)
    }

    /// Writes a whole file: each entry from a flat view on the context's device, and then the attachments.
    pub(crate) fn save(
        path: &Path,
        kind: &Kind,
        description: impl Serialize,
        context: &Context,
        tensors: Vec<(Entry, View<'_>)>,
        attachments: &Attachments,
    ) -> Result<()> {
        let (mut entries, views): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        entries.extend(attachments.iter().map(|(name, bytes)| Entry::attachment(name, bytes.len())));
        let mut writer = Self::create(path, kind, description, entries)?;
        for view in views {
            for chunk in chunks(view.len()) {
                let mut staging = Context::cpu().zeros(view.dtype(), &[chunk.len()])?;
                context.copy_into(view.narrow(0, chunk.start, chunk.len())?, &mut staging)?;
                writer.write(staging.view().as_bytes()?)?;
            }
        }
        for bytes in attachments.values() {
            writer.write(bytes)?;
        }
        writer.finish()
    }

    pub(crate) fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| io_error("write", &self.path, error))?;
        while let Some(missing) = self.missing.front_mut() {
            let (own, later) = bytes.split_at(bytes.len().min(*missing));
            self.hasher.update(own);
            *missing -= own.len();
            bytes = later;
            if *missing > 0 {
                break;
            }
            self.missing.pop_front();
            self.checksums.extend(self.hasher.digest().to_le_bytes());
            self.hasher.reset();
        }
        if bytes.is_empty() { Ok(()) } else { Err(io_error("write", &self.path, "it got more rows than it has")) }
    }

    pub(crate) fn finish(mut self) -> Result<()> {
        if !self.missing.is_empty() {
            return Err(io_error("write", &self.path, "it got fewer rows than it has"));
        }
        let failed = |error: std::io::Error| io_error("write", &self.path, error);
        self.file.write_all(&self.checksums).map_err(failed)?;
        self.file.as_file().sync_all().map_err(failed)?;
        self.file.persist(&self.path).map_err(|error| failed(error.error))?;
        // Only this makes the rename itself survive a power cut.
        File::open(directory(&self.path)).and_then(|directory| directory.sync_all()).map_err(failed)
    }
}
