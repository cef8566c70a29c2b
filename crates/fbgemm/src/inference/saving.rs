//! Saving the module, and making one from a checkpoint.

use super::checkpoint::{KIND, entries};
use super::module::Storage;
use super::{Attachments, Checkpoint, EmbeddingBags};
use crate::file::{Entry, Reader, Writer, bad, directory, io_error};
use fbgemm_core::internal::backend::check_room;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Device, Error, Result};
use std::ops::Range;
use std::path::Path;

/// Opens a checkpoint of ours. What the matrices of another program's file stand for is for its user to say.
fn open(path: &Path) -> Result<Checkpoint> {
    let reader = Reader::open(path)?;
    if reader.is_foreign() {
        let why = "is a safetensors file, but not a checkpoint of fbgemm-rs: `fbgemm quantize` makes one of it";
        return Err(bad(path, why));
    }
    Checkpoint::read(reader)
}

/// A verified copy of the file, which has no name, so that nothing can write to it.
fn private_copy(original: &Reader) -> Result<Checkpoint> {
    let path = &original.path;
    let failed = |error| io_error("make a private copy of", path, error);
    // Beside the file there is a disk, which may even share the blocks. The temporary directory may be in memory.
    let mut copy = tempfile::tempfile_in(directory(path)).or_else(|_| tempfile::tempfile()).map_err(failed)?;
    std::io::copy(&mut &original.file, &mut copy).map_err(failed)?;
    original.check_unchanged()?;
    let copy = Checkpoint::read(Reader::of_file(path, copy)?)?;
    copy.verify()?;
    Ok(copy)
}

fn require_cpu(context: &Context) -> Result<()> {
    match context.device() {
        Device::Cpu => Ok(()),
        device => {
            let sentence = format_args!("`context` is on {device}, but only the cpu can map a file");
            Err(Error::bad_argument("context", sentence))
        }
    }
}

impl EmbeddingBags {
    /// Saves the plan, the names and the tables. Updates wait meanwhile, and so do the lookups that come after one.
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
            let description = self.catalog.describe(self.plan())?;
            Writer::save(path.as_ref(), &KIND, description, self.context(), tensors, attachments)
        })
    }

    /// Copies the tables of a checkpoint onto the context's device, and verifies all of the file. It may be a quantized
    /// checkpoint, or one of training, whose rows of U8 become F32.
    ///
    /// # Errors
    /// [`ErrorKind::Format`](crate::ErrorKind::Format) if the file is damaged or cut short, changes meanwhile, is not
    /// such a checkpoint, or is from a newer release.
    pub fn load(context: &Context, path: impl AsRef<Path>) -> Result<Self> {
        validate::named("load", || Self::copied(context, open(path.as_ref())?))
    }

    /// As [`EmbeddingBags::load`], and also returns the attachments.
    pub fn load_with(context: &Context, path: impl AsRef<Path>) -> Result<(Self, Attachments)> {
        validate::named("load", || {
            let checkpoint = open(path.as_ref())?;
            let attachments = checkpoint.reader.attachments()?;
            Ok((Self::copied(context, checkpoint)?, attachments))
        })
    }

    /// As [`EmbeddingBags::load`] on the CPU, by mapping the file: this returns at once, rows are read as lookups need
    /// them, and the tables may be larger than memory. Updated rows stay in memory, and the file is never written.
    ///
    /// Only the header is verified. [`Checkpoint::verify`] does the rest.
    ///
    /// # Safety
    /// Nothing may change or shorten the file while the module lives. Removing it is harmless, and so is saving a
    /// checkpoint to its path, which makes a new file.
    pub unsafe fn map(context: &Context, path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller's promise.
        validate::named("map", || unsafe { Self::mapped(context, open(path.as_ref())?) })
    }

    /// As [`EmbeddingBags::map`], and also returns the attachments, which are read into memory and verified.
    ///
    /// # Safety
    /// As for [`EmbeddingBags::map`].
    pub unsafe fn map_with(context: &Context, path: impl AsRef<Path>) -> Result<(Self, Attachments)> {
        validate::named("map", || {
            let checkpoint = open(path.as_ref())?;
            let attachments = checkpoint.reader.attachments()?;
            // SAFETY: the caller's promise.
            Ok((unsafe { Self::mapped(context, checkpoint)? }, attachments))
        })
    }

    /// As [`EmbeddingBags::map_with`], on a private copy of the file, which is verified first. So the tables may be
    /// larger than memory, and nothing that later happens to the file matters.
    ///
    /// The copy is beside the file or, if that directory is read-only, in the temporary one. It has no name, and goes
    /// with the module or the process.
    pub fn map_copy_with(context: &Context, path: impl AsRef<Path>) -> Result<(Self, Attachments)> {
        validate::named("map", || {
            require_cpu(context)?;
            let copy = private_copy(&open(path.as_ref())?.reader)?;
            let attachments = copy.reader.attachments()?;
            // SAFETY: the copy has no name, and its only descriptor is closed without a further write.
            Ok((unsafe { Self::mapped(context, copy)? }, attachments))
        })
    }

    fn copied(context: &Context, checkpoint: Checkpoint) -> Result<Self> {
        let plan = checkpoint.plan();
        if context.device() == Device::Cpu {
            check_room(plan.bytes())?;
        }
        let mut tables = context.zeros(DType::U8, &[plan.bytes()])?;
        let mut offset = 0;
        for table in 0..plan.tables().len() {
            checkpoint.stream_table(table, |_, rows| {
                let to = tables.view_mut().slice(offset, rows.len())?;
                offset += rows.len();
                context.copy_into(rows.reshape(&[rows.len()])?, to)
            })?;
        }
        checkpoint.reader.verify_except(checkpoint.table_tensors())?;
        Ok(Self::new(context, checkpoint.plan, checkpoint.catalog, Storage::Owned(tables)))
    }

    /// # Safety
    /// As for [`EmbeddingBags::map`].
    unsafe fn mapped(context: &Context, checkpoint: Checkpoint) -> Result<Self> {
        require_cpu(context)?;
        let reader = &checkpoint.reader;
        if checkpoint.has_trained_int8() {
            return Err(bad(
                &reader.path,
                "has INT8 rows of training, which cannot be mapped: load it, or quantize it",
            ));
        }
        // SAFETY: callers promise that the file stays as it is.
        let file = unsafe { memmap2::MmapOptions::new().no_reserve_swap().map_copy(&reader.file) };
        let file = file.map_err(|error| io_error("map", &reader.path, error))?;
        // Reading ahead of a scattered row would only push other rows out. This is a hint, so failing is harmless.
        let _ = file.advise(memmap2::Advice::Random);
        let starts = checkpoint.table_tensors().map(|number| reader.tensors[number].bytes.start).collect();
        let plan = checkpoint.plan.to_builder().placed(Some((starts, file.len()))).build()?;
        Ok(Self::new(context, plan, checkpoint.catalog, Storage::Mapped(file)))
    }
}
