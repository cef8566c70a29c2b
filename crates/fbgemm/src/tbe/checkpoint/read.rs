//! Reading a checkpoint. Nothing is allocated for a tensor before the file has been found to hold it.

use super::{ATTACHMENT_PREFIX, Attachments, Description, KEY, KIND, VERSION, io_error, parts};
use crate::tbe::EmbeddingBags;
use fbgemm_core::{Context, Error, ErrorKind, Result};
use safetensors::tensor::{Metadata, TensorInfo};
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

/// The limit of the safetensors format.
const MAX_HEADER: u64 = 100_000_000;

struct Reader<'a> {
    path: &'a Path,
    file: File,
}

impl Reader<'_> {
    fn bad(&self, why: impl Display) -> Error {
        Error::new(ErrorKind::Format, format_args!("{} {why}", self.path.display()))
    }

    fn fill(&self, at: u64, bytes: &mut [u8]) -> Result<()> {
        let mut file = &self.file;
        file.seek(SeekFrom::Start(at))
            .and_then(|_| file.read_exact(bytes))
            .map_err(|error| io_error("read", self.path, error))
    }

    /// The header, and where the tensors start.
    fn header(&self) -> Result<(Metadata, u64)> {
        let size = self.file.metadata().map_err(|error| io_error("read", self.path, error))?.len();
        let cut_short = |needed: u64| self.bad(format_args!("is cut short: it has {size} bytes and needs {needed}"));
        let mut start = [0; 9];
        if size < start.len() as u64 {
            return Err(self.bad(format_args!("is not a checkpoint, or is cut short: it has only {size} bytes")));
        }
        self.fill(0, &mut start)?;
        let [length @ .., brace] = start;
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER || brace != b'{' {
            return Err(self.bad("is not a checkpoint: it is not a safetensors file"));
        }
        if size < 8 + length {
            return Err(cut_short(8 + length));
        }
        let mut header = vec![0; length as usize];
        self.fill(8, &mut header)?;
        let header: Metadata =
            serde_json::from_slice(&header).map_err(|error| self.bad(format_args!("has a damaged header: {error}")))?;
        match (8 + length).saturating_add(header.data_len() as u64) {
            needed if size < needed => Err(cut_short(needed)),
            needed if size > needed => {
                Err(self.bad(format_args!("is damaged: it has {size} bytes instead of {needed}")))
            }
            _ => Ok((header, 8 + length)),
        }
    }

    fn description(&self, header: &Metadata) -> Result<Description> {
        let text = header.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
        let text = text.ok_or_else(|| self.bad("is a safetensors file, but not a checkpoint of fbgemm-rs"))?;
        let damaged = |error| self.bad(format_args!("has a damaged description: {error}"));
        let description: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
        let (kind, version) = (&description["kind"], &description["version"]);
        if kind != KIND {
            return Err(self.bad(format_args!("holds {kind}, not \"{KIND}\"")));
        }
        if version != VERSION {
            return Err(self.bad(format_args!(
                "has format version {version}, and this release reads version {VERSION}: upgrade fbgemm-rs"
            )));
        }
        serde_json::from_value(description).map_err(damaged)
    }
}

pub(super) fn read(context: &Context, path: &Path) -> Result<(EmbeddingBags, Attachments)> {
    let reader = Reader { path, file: File::open(path).map_err(|error| io_error("read", path, error))? };
    let (header, data) = reader.header()?;
    let Description { plan, optimizer, .. } = reader.description(&header)?;
    let plan = optimizer
        .check()
        .and_then(|()| plan.build())
        .map_err(|error| reader.bad(format_args!("has a damaged description: {error}")))?;
    let start_of = |info: &TensorInfo| data + info.data_offsets.0 as u64;

    let mut found = Vec::new();
    for part in parts(&plan, &optimizer) {
        let info = header.info(&part.name).filter(|info| info.dtype == part.stored_dtype() && info.shape == part.shape);
        let missing = || {
            reader.bad(format_args!("is damaged: it has no tensor `{}` of {}{:?}", part.name, part.dtype, part.shape))
        };
        found.push((start_of(info.ok_or_else(missing)?), part));
    }
    let mut bags = EmbeddingBags::zeros(context, plan, optimizer)?;
    for (mut at, part) in found {
        for (start, len) in part.pieces() {
            let mut stage = Context::cpu().zeros(part.dtype, &[len])?;
            reader.fill(at, stage.view_mut().into_bytes()?)?;
            context.copy_into(&stage, bags.owned_mut(part.owner).view_mut().slice(start, len)?)?;
            at += (len * part.dtype.size()) as u64;
        }
    }

    let mut attachments = Attachments::new();
    for (name, info) in header.tensors() {
        let Some(name) = name.strip_prefix(ATTACHMENT_PREFIX) else { continue };
        let (mut bytes, len) = (Vec::new(), info.data_offsets.1 - info.data_offsets.0);
        bytes.try_reserve_exact(len).map_err(|error| Error::new(ErrorKind::OutOfMemory, error))?;
        bytes.resize(len, 0);
        reader.fill(start_of(info), &mut bytes)?;
        attachments.insert(name.to_owned(), bytes);
    }
    Ok((bags, attachments))
}
