//! Writing a checkpoint, in bounded memory and atomically.

use super::{ATTACHMENT_PREFIX, Attachments, Description, KEY, KIND, VERSION, io_error, parts};
use crate::tbe::EmbeddingBags;
use fbgemm_core::{Context, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use std::fs::File;
use std::io::Write;
use std::path::Path;

pub(super) fn write(bags: &EmbeddingBags, path: &Path, attachments: &Attachments) -> Result<()> {
    let failed = |error: std::io::Error| io_error("write", path, error);
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // A plainly created file follows the umask.
    let mut file = tempfile::Builder::new()
        .prefix(".checkpoint-")
        .make_in(folder, |path| File::create_new(path))
        .map_err(failed)?;

    file.write_all(&header(bags, attachments).map_err(|error| io_error("write", path, error))?).map_err(failed)?;
    for part in parts(&bags.plan, &bags.optimizer) {
        for (start, len) in part.pieces() {
            let mut stage = Context::cpu().zeros(part.dtype, &[len])?;
            bags.context.copy_into(bags.owned(part.owner).view().narrow(0, start, len)?, &mut stage)?;
            file.write_all(stage.view().as_bytes()?).map_err(failed)?;
        }
    }
    attachments.values().try_for_each(|bytes| file.write_all(bytes)).map_err(failed)?;

    file.as_file().sync_all().map_err(failed)?;
    file.persist(path).map_err(|error| failed(error.error))?;
    // Only this makes the rename itself last through a power cut.
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(failed)
}

/// The header with its length in front.
fn header(bags: &EmbeddingBags, attachments: &Attachments) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let mut end = 0;
    let mut place = |dtype: Dtype, shape: Vec<usize>| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        TensorInfo { dtype, shape, data_offsets: (start, end) }
    };
    let mut tensors = Vec::new();
    for part in parts(&bags.plan, &bags.optimizer) {
        tensors.push((part.name.clone(), place(part.stored_dtype(), part.shape)));
    }
    for (name, bytes) in attachments {
        tensors.push((format!("{ATTACHMENT_PREFIX}{name}"), place(Dtype::U8, vec![bytes.len()])));
    }
    let description = Description {
        kind: KIND.to_owned(),
        version: VERSION,
        plan: bags.plan.to_builder(),
        optimizer: bags.optimizer,
    };
    let metadata = [(KEY.to_owned(), serde_json::to_string(&description)?)].into();

    let mut header = serde_json::to_vec(&Metadata::new(Some(metadata), tensors)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok([&(header.len() as u64).to_le_bytes()[..], &header].concat())
}
