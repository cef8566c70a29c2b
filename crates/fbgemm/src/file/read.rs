//! Reading a checkpoint. Nothing is allocated for a tensor before the file has been found to hold it.

use super::header::Header;
use super::{ATTACHMENT_PREFIX, Attachments, CHECKSUMS, Entry, HASH, KEY, Kind};
use super::{bad, changed, chunks, io_error, read_at};
use fbgemm_core::internal::lists;
use fbgemm_core::{Context, Error, Result, ViewMut};
use safetensors::Dtype;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use xxhash_rust::xxh3::Xxh3Default;

/// A tensor that a file has.
#[derive(Debug)]
pub(crate) struct Stored {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    /// Where it is in the file.
    pub(crate) bytes: Range<usize>,
}

/// What a write to a file changes.
#[derive(Debug, PartialEq)]
struct Stamp {
    size: usize,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn of(path: &Path, file: &File) -> Result<Self> {
        let metadata = file.metadata().map_err(|error| io_error("read", path, error))?;
        Ok(Self { size: metadata.len() as usize, modified: metadata.modified().ok() })
    }
}

/// A safetensors file whose size fits its header. Its tensors are numbered in the order of their bytes.
#[derive(Debug)]
pub(crate) struct Reader {
    pub(crate) path: PathBuf,
    pub(crate) file: File,
    pub(crate) tensors: Vec<Stored>,
    numbers: HashMap<String, usize>,
    /// Null in another program's file.
    description: Value,
    header_hash: u64,
    /// The header's and then each tensor's, or none.
    checksums: Vec<u64>,
    stamp: Stamp,
}

fn damaged_description(path: &Path, error: impl Display) -> Error {
    bad(path, format_args!("has a damaged description: {error}"))
}

impl Reader {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::of_file(path, File::open(path).map_err(|error| io_error("read", path, error))?)
    }

    /// Errors call the file `path`.
    pub(crate) fn of_file(path: &Path, file: File) -> Result<Self> {
        let stamp = Stamp::of(path, &file)?;
        let Header { metadata, data_start, hash } = Header::read(path, &file, stamp.size)?;
        let description = match metadata.metadata().as_ref().and_then(|metadata| metadata.get(KEY)) {
            Some(text) => serde_json::from_str(text).map_err(|error| damaged_description(path, error))?,
            None => Value::Null,
        };
        let mut tensors = Vec::new();
        for (name, info) in metadata.tensors() {
            let (start, end) = info.data_offsets;
            let bytes = data_start + start..data_start + end;
            tensors.push(Stored { name, dtype: info.dtype, shape: info.shape.clone(), bytes });
        }
        tensors.sort_by_key(|tensor| (tensor.bytes.start, tensor.bytes.end));

        let mut checksums = Vec::new();
        let count = tensors.len();
        if let Some(last) = tensors.pop_if(|last| last.name == CHECKSUMS && last.bytes.len() == 8 * count) {
            let mut bytes = vec![[0; 8]; count];
            read_at(path, &file, last.bytes.start, bytes.as_flattened_mut())?;
            checksums.extend(bytes.into_iter().map(u64::from_le_bytes));
        }
        let numbers = tensors.iter().enumerate().map(|(number, tensor)| (tensor.name.clone(), number)).collect();
        Ok(Self { path: path.to_owned(), file, tensors, numbers, description, header_hash: hash, checksums, stamp })
    }

    /// The error for a description that makes no sense.
    pub(crate) fn damaged(&self, error: impl Display) -> Error {
        damaged_description(&self.path, error)
    }

    pub(crate) fn has_checksums(&self) -> bool {
        !self.checksums.is_empty()
    }

    /// Whether another program has written the file. Ours say so twice, so no damaged byte makes one pass for such.
    #[cfg(feature = "tbe-inference")]
    pub(crate) fn is_foreign(&self) -> bool {
        self.description.is_null() && !self.has_checksums()
    }

    pub(crate) fn holds(&self, kind: &Kind) -> bool {
        self.description["kind"] == kind.name
    }

    /// Gives the description, which must be of this kind, to `interpret`, and checks the header.
    ///
    /// The checksum comes last, since it cannot say what is wrong.
    pub(crate) fn describe<D: DeserializeOwned, T>(
        &self,
        kind: &Kind,
        interpret: impl FnOnce(D) -> Result<T>,
    ) -> Result<T> {
        let Kind { name, version } = kind;
        let found = &self.description["version"];
        if self.description.is_null() {
            let damage = if self.has_checksums() { ", or is damaged" } else { "" };
            let why = format_args!("is a safetensors file, but not a checkpoint of fbgemm-rs{damage}");
            return Err(bad(&self.path, why));
        }
        if !self.holds(kind) {
            return Err(bad(&self.path, format_args!("holds {}, not \"{name}\"", self.description["kind"])));
        }
        if found != version {
            let why =
                format_args!("has format version {found}, and this release reads version {version}: upgrade fbgemm-rs");
            return Err(bad(&self.path, why));
        }
        let contents = interpret(D::deserialize(&self.description).map_err(|error| self.damaged(error))?)?;
        self.check_header()?;
        Ok(contents)
    }

    /// Both the description and a tensor say that there are checksums, so no damaged byte can hide them.
    fn check_header(&self) -> Result<()> {
        match (self.description.get("checksums"), self.checksums.first()) {
            (None, None) => Ok(()),
            (Some(hash), Some(&checksum)) if hash == HASH && checksum == self.header_hash => Ok(()),
            (_, Some(_)) => Err(bad(&self.path, "is damaged: its header does not match its checksum")),
            (Some(_), None) => Err(bad(&self.path, format_args!("is damaged: it does not end in `{CHECKSUMS}`"))),
        }
    }

    /// The number of a tensor.
    pub(crate) fn find(&self, entry: &Entry) -> Result<usize> {
        let Entry { name, dtype, shape } = entry;
        let fits = |&number: &usize| {
            let tensor = &self.tensors[number];
            tensor.dtype == entry.stored_dtype() && tensor.shape == *shape
        };
        let missing = || bad(&self.path, format_args!("is damaged: it has no tensor `{name}` of {dtype}{shape:?}"));
        self.numbers.get(name).copied().filter(fits).ok_or_else(missing)
    }

    /// Starts to read a tensor.
    pub(crate) fn tensor(&self, number: usize) -> TensorReader<'_> {
        TensorReader { reader: self, number, position: self.tensors[number].bytes.start, hasher: Xxh3Default::new() }
    }

    /// Reads bytes that no checksum covers alone. They are those of the file as it was opened.
    #[cfg(feature = "tbe-inference")]
    pub(crate) fn read_unchanged(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        read_at(&self.path, &self.file, offset, bytes)?;
        self.check_unchanged()
    }

    pub(crate) fn check_unchanged(&self) -> Result<()> {
        if Stamp::of(&self.path, &self.file)? == self.stamp { Ok(()) } else { Err(changed(&self.path)) }
    }

    /// Fills a flat tensor on the context's device from all of one of the file's, and verifies it.
    pub(crate) fn load(&self, number: usize, context: &Context, mut to: ViewMut<'_>) -> Result<()> {
        let dtype = to.view().dtype();
        let mut tensor = self.tensor(number);
        for chunk in chunks(to.view().len()) {
            let mut staging = Context::cpu().zeros(dtype, &[chunk.len()])?;
            tensor.read(staging.view_mut().into_bytes()?)?;
            context.copy_into(&staging, to.reborrow().slice(chunk.start, chunk.len())?)?;
        }
        tensor.finish()
    }

    /// Verifies all tensors but those that have been read.
    pub(crate) fn verify_except(&self, read: impl IntoIterator<Item = usize>) -> Result<()> {
        if !self.has_checksums() {
            return Ok(());
        }
        let read: HashSet<_> = read.into_iter().collect();
        for number in (0..self.tensors.len()).filter(|number| !read.contains(number)) {
            self.stream(number, |_| Ok(()))?;
        }
        Ok(())
    }

    /// Gives a tensor to `take` in chunks, and then verifies it.
    pub(crate) fn stream(&self, number: usize, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut tensor = self.tensor(number);
        let mut buffer = Vec::new();
        for chunk in chunks(self.tensors[number].bytes.len()) {
            buffer.resize(chunk.len(), 0);
            tensor.read(&mut buffer)?;
            take(&buffer)?;
        }
        tensor.finish()
    }

    /// The attachments' names, in order, and their tensors' numbers.
    pub(crate) fn attached(&self) -> Vec<(&str, usize)> {
        if self.description.is_null() {
            return Vec::new();
        }
        let named = self.tensors.iter().map(|tensor| tensor.name.strip_prefix(ATTACHMENT_PREFIX));
        let mut found: Vec<_> = named.enumerate().filter_map(|(number, name)| Some((name?, number))).collect();
        found.sort_unstable();
        found
    }

    pub(crate) fn attachments(&self) -> Result<Attachments> {
        let read = |(name, number): (&str, usize)| {
            let mut bytes = lists::filled(0, self.tensors[number].bytes.len())?;
            let mut tensor = self.tensor(number);
            tensor.read(&mut bytes)?;
            tensor.finish()?;
            Ok((name.to_owned(), bytes))
        };
        self.attached().into_iter().map(read).collect()
    }
}

/// Reads a tensor from its first byte to its last. Nothing that it has read may be used unless `finish` succeeds.
pub(crate) struct TensorReader<'a> {
    reader: &'a Reader,
    number: usize,
    position: usize,
    hasher: Xxh3Default,
}

impl TensorReader<'_> {
    pub(crate) fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        read_at(&self.reader.path, &self.reader.file, self.position, bytes)?;
        self.position += bytes.len();
        self.hasher.update(bytes);
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<()> {
        let reader = self.reader;
        let checksum = reader.checksums.get(1 + self.number);
        if checksum == Some(&self.hasher.digest()) {
            return Ok(());
        }
        // Without checksums, this is all that can be known.
        reader.check_unchanged()?;
        if checksum.is_none() {
            return Ok(());
        }
        let name = &reader.tensors[self.number].name;
        Err(bad(&reader.path, format_args!("is damaged: `{name}` does not match its checksum")))
    }
}
