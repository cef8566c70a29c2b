//! The checkpoints of quantized tables, and those of training as serving reads them.

use super::module::Storage;
use super::{Attachments, EmbeddingBags, Plan, PlanBuilder};
use crate::file::{Entry, Kind, Reader, Writer, io_error};
use crate::tbe;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Device, Error, Result};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::path::Path;

pub(super) const KIND: Kind = Kind { name: "quantized_embedding_bags", version: 1 };

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    plan: PlanBuilder,
}

impl Description {
    pub(super) fn of(plan: &Plan) -> Self {
        Self { plan: plan.to_builder().placed(None) }
    }
}

/// Each table's tensor in a file, and its bytes in the plan's buffer.
pub(super) fn entries(plan: &Plan) -> impl Iterator<Item = (Entry, Range<usize>)> {
    plan.tables().iter().enumerate().filter_map(|(t, table)| {
        let shape = vec![table.rows, plan.row_bytes(t)?];
        Some((Entry { name: format!("tables.{t}.rows"), dtype: DType::U8, shape }, plan.byte_range(t)?))
    })
}

/// The plan of a file of either kind, and where each of its tables starts there.
pub(super) fn tables(reader: &Reader<'_>) -> Result<(Plan, Vec<usize>)> {
    let build = |plan: PlanBuilder| plan.placed(None).build().map_err(|error| reader.damaged(error));
    if reader.holds(&KIND) {
        let plan = build(reader.description::<Description>(&KIND)?.plan)?;
        let starts = entries(&plan).map(|(entry, _)| reader.find(&entry)).collect::<Result<_>>()?;
        return Ok((plan, starts));
    }
    let (training, starts) = tbe::checkpoint::tables(reader)?;
    Ok((build((&training).into())?, starts))
}

impl EmbeddingBags {
    /// Saves the plan and the tables. Updates wait meanwhile, and so do the lookups that come after one.
    ///
    /// The file is written beside `path` and renamed over it once it is on disk: `path` always holds a whole
    /// checkpoint.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &Attachments::new())
    }

    /// As [`EmbeddingBags::save`], with attachments.
    pub fn save_with(&self, path: impl AsRef<Path>, attachments: &Attachments) -> Result<()> {
        validate::named("save", || {
            let storage = self.storage();
            let with_view = |(entry, bytes): (Entry, Range<usize>)| {
                Ok((entry, storage.view().narrow(0, bytes.start, bytes.len())?))
            };
            let tensors = entries(self.plan()).map(with_view).collect::<Result<_>>()?;
            Writer::save(path.as_ref(), &KIND, Description::of(self.plan()), self.context(), tensors, attachments)
        })
    }

    /// Copies the tables of a checkpoint onto the context's device. It may be a quantized one, or one of training.
    ///
    /// # Errors
    /// [`ErrorKind::Format`](crate::ErrorKind::Format) if the file is cut short, is not such a checkpoint, or is from a
    /// newer release.
    pub fn load(context: &Context, path: impl AsRef<Path>) -> Result<Self> {
        validate::named("load", || Self::copied(context, &Reader::open(path.as_ref())?))
    }

    /// As [`EmbeddingBags::load`], and also returns the attachments.
    pub fn load_with(context: &Context, path: impl AsRef<Path>) -> Result<(Self, Attachments)> {
        validate::named("load", || {
            let reader = Reader::open(path.as_ref())?;
            Ok((Self::copied(context, &reader)?, reader.attachments()?))
        })
    }

    /// As [`EmbeddingBags::load`] on the CPU, by mapping the file: this returns at once, rows are read as lookups need
    /// them, and the tables may be larger than memory. Updated rows stay in memory, and the file is never written.
    ///
    /// # Safety
    /// Nothing may change or shorten the file while the module lives. Removing it is harmless, and so is saving a
    /// checkpoint to its path, which makes a new file.
    pub unsafe fn map(context: &Context, path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller's promise.
        validate::named("map", || unsafe { Self::mapped(context, path.as_ref(), &Reader::open(path.as_ref())?) })
    }

    /// As [`EmbeddingBags::map`], and also returns the attachments, which are read into memory.
    ///
    /// # Safety
    /// As for [`EmbeddingBags::map`].
    pub unsafe fn map_with(context: &Context, path: impl AsRef<Path>) -> Result<(Self, Attachments)> {
        validate::named("map", || {
            let reader = Reader::open(path.as_ref())?;
            // SAFETY: the caller's promise.
            Ok((unsafe { Self::mapped(context, path.as_ref(), &reader)? }, reader.attachments()?))
        })
    }

    fn copied(context: &Context, reader: &Reader<'_>) -> Result<Self> {
        let (plan, starts) = tables(reader)?;
        let mut tensor = context.zeros(DType::U8, &[plan.bytes()])?;
        for ((_, bytes), start) in entries(&plan).zip(starts) {
            reader.load(start, context, tensor.view_mut().slice(bytes.start, bytes.len())?)?;
        }
        Ok(Self::new(context, plan, Storage::Owned(tensor)))
    }

    /// # Safety
    /// As for [`EmbeddingBags::map`].
    unsafe fn mapped(context: &Context, path: &Path, reader: &Reader<'_>) -> Result<Self> {
        if context.device() != Device::Cpu {
            let device = context.device();
            let sentence = format_args!("`context` is on {device}, but only the cpu can map a file");
            return Err(Error::bad_argument("context", sentence));
        }
        let (plan, starts) = tables(reader)?;
        // SAFETY: callers promise that the file stays as it is.
        let file = unsafe { memmap2::MmapOptions::new().no_reserve_swap().map_copy(&reader.file) };
        let file = file.map_err(|error| io_error("map", path, error))?;
        // Reading ahead of a scattered row would only push other rows out. This is a hint, so failing is harmless.
        #[cfg(unix)]
        let _ = file.advise(memmap2::Advice::Random);
        let plan = plan.to_builder().placed(Some((starts, file.len()))).build()?;
        Ok(Self::new(context, plan, Storage::Mapped(file)))
    }
}
