//! One file of the index: a sorted run, as a B-tree of blocks that is written once, from its leaves up.
//!
//! An entry of an inner block has a child's first key, and as its value the child's offset and length.

use super::block::{self, Block, Entry};
use super::directory::{FileName, damage, new_salt};
use super::reads::{Span, read_spans};
use fbgemm_core::Context;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The low bits of a pointer to a block, which hold its length.
const LENGTH_BITS: u32 = 12;
const _: () = assert!(block::MAX_BYTES < 1 << LENGTH_BITS);
const BUFFER_BYTES: usize = 1 << 17;

fn offset_and_len(pointer: u64) -> (u64, usize) {
    (pointer >> LENGTH_BITS, (pointer % (1 << LENGTH_BITS)) as usize)
}

/// The fields' names are part of the stored format.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct RunHeader {
    pub number: u64,
    pub bytes: u64,
    pub entries: u64,
    /// With a block's offset, it seeds the block's checksum.
    salt: u64,
    root: u64,
    height: usize,
}

pub(super) struct Run {
    pub header: RunHeader,
    file: File,
    is_synced: bool,
}

/// A key that is being looked up.
pub(super) struct Probe {
    pub key: u128,
    /// The next block to look in, and at the end the key's value. None once the run is known to lack the key.
    pub value: Option<u64>,
    /// The caller's number for it.
    pub position: usize,
}

impl Run {
    pub fn open(directory: &Path, header: RunHeader) -> io::Result<Self> {
        Ok(Self { header, file: FileName::Run(header.number).open(directory)?, is_synced: true })
    }

    /// Writes ascending entries to a new file. Without any there is no run.
    pub fn write(
        directory: &Path,
        number: u64,
        entries: impl Iterator<Item = io::Result<Entry>>,
    ) -> io::Result<Option<Self>> {
        let path = FileName::Run(number).path(directory);
        let mut writer = Writer {
            file: File::options().read(true).write(true).create(true).truncate(true).open(path)?,
            header: RunHeader { number, bytes: 0, entries: 0, salt: new_salt(), root: 0, height: 0 },
            levels: Vec::new(),
            buffer: Vec::new(),
        };
        for entry in entries {
            writer.push(0, entry?)?;
            writer.header.entries += 1;
        }
        writer.finish()
    }

    pub fn sync(&mut self) -> io::Result<()> {
        if !self.is_synced {
            self.file.sync_data()?;
            self.is_synced = true;
        }
        Ok(())
    }

    fn decode<'a>(&self, offset: u64, bytes: &'a [u8]) -> io::Result<Block<'a>> {
        Block::decode(bytes, self.header.salt ^ offset).ok_or_else(|| {
            damage(format_args!("{} has a wrong checksum at byte {offset}", FileName::Run(self.header.number)))
        })
    }

    /// Looks up ascending keys a level at a time, so that each block is read once, and many at once.
    pub fn find(&self, context: &Context, probes: &mut [Probe]) -> io::Result<()> {
        probes.iter_mut().for_each(|probe| probe.value = Some(self.header.root));
        for level in (0..self.header.height).rev() {
            let by_block = probes.chunk_by_mut(|a, b| a.value == b.value).filter_map(|probes| {
                let (offset, len) = offset_and_len(probes[0].value?);
                Some(Span { file: 0, offset, len, item: probes })
            });
            let search = |span: &mut Span<&mut [Probe]>, bytes: &[u8]| {
                let block = self.decode(span.offset, bytes)?;
                for probe in span.item.iter_mut() {
                    let entry = block.floor(probe.key).map(|position| block.entry(position));
                    probe.value = entry.filter(|&(key, _)| level > 0 || key == probe.key).map(|(_, value)| value);
                }
                Ok(())
            };
            read_spans(context, &mut by_block.collect::<Vec<_>>(), |_| Ok(&self.file), search)?;
        }
        Ok(())
    }

    /// The entries from a key on, ascending.
    pub fn entries_from(&self, start: u128) -> Cursor<'_> {
        Cursor { run: self, start, path: vec![vec![(0, self.header.root)].into_iter()] }
    }
}

pub(super) struct Cursor<'a> {
    run: &'a Run,
    start: u128,
    /// What is left of each block on the way to the current leaf, after the pointer to the root.
    path: Vec<std::vec::IntoIter<Entry>>,
}

impl Cursor<'_> {
    fn descend(&mut self, pointer: u64) -> io::Result<()> {
        let (offset, len) = offset_and_len(pointer);
        let mut bytes = vec![0; len];
        self.run.file.read_exact_at(&mut bytes, offset)?;
        let block = self.run.decode(offset, &bytes)?;
        let positions = block.floor(self.start).unwrap_or(0)..block.len();
        self.path.push(positions.map(|position| block.entry(position)).collect::<Vec<_>>().into_iter());
        Ok(())
    }
}

impl Iterator for Cursor<'_> {
    type Item = io::Result<Entry>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let is_leaf = self.path.len() > self.run.header.height;
            match self.path.last_mut()?.next() {
                None => drop(self.path.pop()),
                Some((key, _)) if is_leaf && key < self.start => {}
                Some(entry) if is_leaf => return Some(Ok(entry)),
                Some((_, child)) => {
                    if let Err(error) = self.descend(child) {
                        return Some(Err(error));
                    }
                }
            }
        }
    }
}

struct Writer {
    file: File,
    header: RunHeader,
    /// The entries of the unfinished block of each level, from the leaves up.
    levels: Vec<Vec<Entry>>,
    buffer: Vec<u8>,
}

impl Writer {
    fn push(&mut self, level: usize, entry: Entry) -> io::Result<()> {
        if level == self.levels.len() {
            self.levels.push(Vec::new());
        }
        self.levels[level].push(entry);
        if self.levels[level].len() == block::ENTRIES {
            self.end_block(level)?;
        }
        Ok(())
    }

    fn end_block(&mut self, level: usize) -> io::Result<()> {
        let Some(&(first, _)) = self.levels[level].first() else { return Ok(()) };
        if self.buffer.len() >= BUFFER_BYTES {
            self.file.write_all(&self.buffer)?;
            self.buffer.clear();
        }
        let offset = self.header.bytes;
        let before = self.buffer.len();
        block::encode(&self.levels[level], self.header.salt ^ offset, &mut self.buffer);
        self.levels[level].clear();
        let len = (self.buffer.len() - before) as u64;
        self.header.bytes += len;
        self.push(level + 1, (first, offset << LENGTH_BITS | len))
    }

    fn finish(mut self) -> io::Result<Option<Run>> {
        if self.levels.is_empty() {
            return Ok(None);
        }
        // It ends with a top level that only points to the root.
        let mut level = 0;
        while level == 0 || level + 1 < self.levels.len() || self.levels[level].len() > 1 {
            self.end_block(level)?;
            level += 1;
        }
        self.file.write_all(&self.buffer)?;
        let (_, root) = self.levels[level][0];
        Ok(Some(Run { header: RunHeader { root, height: level, ..self.header }, file: self.file, is_synced: false }))
    }
}
