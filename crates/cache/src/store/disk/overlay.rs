//! A file as the storage of a database, whose writes stay in RAM.

use super::directory::damage;
use fbgemm_core::internal::lock;
use redb::{BackendError, StorageBackend};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;

const PAGE: u64 = 4096;

#[derive(Debug)]
pub(super) struct Overlay(Mutex<Contents>);

#[derive(Debug)]
struct Contents {
    file: File,
    /// How much of the file shows through. Zeros follow.
    file_len: u64,
    len: u64,
    /// The pages that have been written, by offset.
    pages: BTreeMap<u64, Vec<u8>>,
}

/// For each page that some bytes touch: its offset, and where the bytes that they share are in it, and in them.
fn pieces(offset: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let end = offset + len as u64;
    (offset / PAGE * PAGE..end).step_by(PAGE as usize).map(move |page| {
        let from = |origin: u64| (page.max(offset) - origin) as usize..(end.min(page + PAGE) - origin) as usize;
        (page, from(page), from(offset))
    })
}

impl Overlay {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let len = file.metadata()?.len();
        // It would pass for a new database.
        if len == 0 {
            return Err(damage(format_args!("{} is empty", path.display())));
        }
        Ok(Self(Mutex::new(Contents { file, file_len: len, len, pages: BTreeMap::new() })))
    }
}

impl Contents {
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let in_file = self.file_len.saturating_sub(offset).min(out.len() as u64) as usize;
        self.file.read_exact_at(&mut out[..in_file], offset)?;
        out[in_file..].fill(0);
        for (page, in_page, in_out) in pieces(offset, out.len()) {
            if let Some(written) = self.pages.get(&page) {
                out[in_out].copy_from_slice(&written[in_page]);
            }
        }
        Ok(())
    }
}

impl StorageBackend for Overlay {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(lock(&self.0).len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let contents = lock(&self.0);
        if offset.saturating_add(out.len() as u64) > contents.len {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        Ok(contents.read(offset, out)?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let mut contents = lock(&self.0);
        for (page, in_page, in_data) in pieces(offset, data.len()) {
            let mut bytes = vec![0; PAGE as usize];
            contents.read(page, &mut bytes)?;
            bytes[in_page].copy_from_slice(&data[in_data]);
            contents.pages.insert(page, bytes);
        }
        Ok(())
    }

    /// A database's lengths are whole pages.
    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut contents = lock(&self.0);
        contents.pages.retain(|&page, _| page < len);
        contents.file_len = contents.file_len.min(len);
        contents.len = len;
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }
}
