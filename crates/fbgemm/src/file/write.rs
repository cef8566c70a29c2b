//! Writing a checkpoint, in bounded memory and atomically.

use super::{Attachments, Entry, KEY, Kind, chunks, io_error};
use fbgemm_core::{Context, Result, View};
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use tempfile::NamedTempFile;

/// A file beside `path`, which replaces it when it is finished and is removed otherwise.
pub(crate) struct Writer<'a> {
    path: &'a Path,
    file: NamedTempFile,
}

#[derive(Serialize)]
struct Description<T> {
    kind: &'static str,
    version: u64,
    #[serde(flatten)]
    rest: T,
}

fn directory(path: &Path) -> &Path {
    path.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."))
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
    Ok([&(header.len() as u64).to_le_bytes()[..], &header].concat())
}

impl<'a> Writer<'a> {
    /// Writes the header. The entries' bytes must follow in their order.
    pub(crate) fn create(path: &'a Path, kind: &Kind, rest: impl Serialize, entries: Vec<Entry>) -> Result<Self> {
        let header = header(Description { kind: kind.name, version: kind.version, rest }, entries);
        // A plainly created file follows the umask.
        let file =
            tempfile::Builder::new().prefix(".checkpoint-").make_in(directory(path), |path| File::create_new(path));
        let mut writer = Self { path, file: file.map_err(|error| io_error("write", path, error))? };
        writer.write(&header.map_err(|error| io_error("write", path, error))?)?;
        Ok(writer)
    }

    /// Writes a whole file: each entry from a flat view on the context's device, and then the attachments.
    pub(crate) fn save(
        path: &'a Path,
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

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| io_error("write", self.path, error))
    }

    pub(crate) fn finish(self) -> Result<()> {
        let failed = |error: std::io::Error| io_error("write", self.path, error);
        self.file.as_file().sync_all().map_err(failed)?;
        self.file.persist(self.path).map_err(|error| failed(error.error))?;
        // Only this makes the rename itself survive a power cut.
        File::open(directory(self.path)).and_then(|directory| directory.sync_all()).map_err(failed)
    }
}
