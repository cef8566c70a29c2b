//! The records of all tables, in the order in which they were written, in files called segments.
//!
//! A frame is a checksum of 4 bytes, the table in 4, the id in 8, and the record. Its address counts the bytes of all
//! frames before it. The last segment, the head, is written in whole pages, so that a torn write cannot reach what a
//! checkpoint has synced. What is left over, the tail, is part of the checkpoint itself.

use super::directory::{FileName, damage, new_salt};
use super::reads::{Span, read_spans};
use fbgemm_core::Context;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The bytes of a frame before its record.
pub(super) const HEADER: usize = 16;
const PAGE: usize = 4096;
const BUFFER_BYTES: usize = 1 << 18;
/// A segment ends at one part in this many of the rows' bytes, within the limits below.
const SEGMENT_SHARE: u64 = 8;
const MIN_SEGMENT: u64 = 1 << 16;
const MAX_SEGMENT: u64 = 1 << 28;

/// The fields' names are part of the stored format.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Segment {
    /// The address of its first frame.
    pub start: u64,
    pub bytes: u64,
    /// The bytes of the frames that the index points to. The rest is garbage.
    pub live: u64,
    /// With a frame's address, it seeds the frame's checksum.
    salt: u64,
}

impl Segment {
    pub fn new(start: u64) -> Self {
        Self { start, bytes: 0, live: 0, salt: new_salt() }
    }

    pub fn end(&self) -> u64 {
        self.start + self.bytes
    }

    fn checksum(&self, address: u64, frame: &[u8]) -> [u8; 4] {
        (xxh3_64_with_seed(&frame[4..], self.salt ^ address) as u32).to_le_bytes()
    }

    pub fn damaged_at(&self, address: u64) -> io::Error {
        damage(format_args!("{} has a wrong checksum at byte {}", FileName::Segment(self.start), address - self.start))
    }

    /// The record in a frame, if that is intact.
    pub fn verify<'a>(&self, address: u64, frame: &'a [u8]) -> io::Result<&'a [u8]> {
        if frame[..4] == self.checksum(address, frame) { Ok(&frame[HEADER..]) } else { Err(self.damaged_at(address)) }
    }
}

/// The table and the id of the frame that these bytes start with.
pub(super) fn table_and_id(bytes: &[u8]) -> Option<(usize, i64)> {
    let (table, rest) = bytes.get(4..)?.split_first_chunk()?;
    Some((u32::from_le_bytes(*table) as usize, i64::from_le_bytes(*rest.first_chunk()?)))
}

pub(super) struct Log {
    directory: PathBuf,
    /// By address. The last is the head.
    segments: Vec<Segment>,
    /// The sum over the segments.
    live: u64,
    /// The head, once it has been written to.
    file: Option<File>,
    /// The end of the head, which is not yet in its file.
    tail: Vec<u8>,
}

impl Log {
    pub fn open(directory: &Path, segments: Vec<Segment>, tail: Vec<u8>) -> io::Result<Self> {
        if segments.last().is_none_or(|head| head.bytes < tail.len() as u64) {
            return Err(damage("its last checkpoint has no end of its log"));
        }
        let live = segments.iter().map(|segment| segment.live).sum();
        Ok(Self { directory: directory.to_owned(), segments, live, file: None, tail })
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub fn tail(&self) -> &[u8] {
        &self.tail
    }

    fn head(&self) -> &Segment {
        &self.segments[self.segments.len() - 1]
    }

    /// The address at which the files end.
    fn tail_start(&self) -> u64 {
        self.head().end() - self.tail.len() as u64
    }

    /// The files, each with the bytes that it must have.
    pub fn files(&self) -> impl Iterator<Item = (FileName, u64)> {
        let bytes = |segment: &Segment| segment.end().min(self.tail_start()) - segment.start;
        let all = self.segments.iter().map(move |segment| (FileName::Segment(segment.start), bytes(segment)));
        all.filter(|&(_, bytes)| bytes > 0)
    }

    /// The position of the segment that holds a frame.
    fn segment_of(&self, address: u64) -> io::Result<usize> {
        let position = self.segments.partition_point(|segment| segment.end() <= address);
        let is_there = self.segments.get(position).is_some_and(|segment| segment.start <= address);
        is_there.then_some(position).ok_or_else(|| damage("its index points outside its log"))
    }

    /// Returns the frame's address.
    pub fn append(&mut self, table: usize, id: i64, record: &[u8]) -> io::Result<u64> {
        let position = self.segments.len() - 1;
        let head = &mut self.segments[position];
        let address = head.end();
        let start = self.tail.len();
        self.tail.extend([0; 4]);
        self.tail.extend((table as u32).to_le_bytes());
        self.tail.extend(id.to_le_bytes());
        self.tail.extend_from_slice(record);
        let frame = &mut self.tail[start..];
        let checksum = head.checksum(address, frame);
        frame[..4].copy_from_slice(&checksum);
        head.bytes += frame.len() as u64;
        head.live += frame.len() as u64;
        self.live += frame.len() as u64;
        self.seal_if_full()?;
        if self.tail.len() >= BUFFER_BYTES {
            self.write_pages()?;
        }
        Ok(address)
    }

    /// Counts a frame as garbage.
    pub fn release(&mut self, address: u64, record_bytes: usize) -> io::Result<()> {
        let position = self.segment_of(address)?;
        let bytes = (HEADER + record_bytes) as u64;
        let live = &mut self.segments[position].live;
        *live = live.checked_sub(bytes).ok_or_else(|| damage("its index has more rows than its log"))?;
        self.live -= bytes;
        Ok(())
    }

    fn write_pages(&mut self) -> io::Result<()> {
        self.write(self.tail.len() / PAGE * PAGE)
    }

    /// Moves the first bytes of the tail to the head's file.
    fn write(&mut self, bytes: usize) -> io::Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let start = self.head().start;
        let offset = self.tail_start() - start;
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                let path = FileName::Segment(start).path(&self.directory);
                let file = File::options().write(true).create(offset == 0).truncate(false).open(path)?;
                // An earlier process may have written past its last checkpoint.
                file.set_len(offset)?;
                self.file.insert(file)
            }
        };
        file.write_all_at(&self.tail[..bytes], offset)?;
        self.tail.drain(..bytes);
        Ok(())
    }

    /// Makes the log durable, but for its tail and the names of its files.
    pub fn sync(&mut self) -> io::Result<()> {
        self.write_pages()?;
        self.file.as_ref().map_or(Ok(()), File::sync_data)
    }

    pub fn seal_if_full(&mut self) -> io::Result<()> {
        if self.head().bytes < (self.live / SEGMENT_SHARE).clamp(MIN_SEGMENT, MAX_SEGMENT) {
            return Ok(());
        }
        self.write(self.tail.len())?;
        // A failed write is reported for certain only while the file is open.
        self.sync()?;
        self.file = None;
        self.segments.push(Segment::new(self.head().end()));
        Ok(())
    }

    /// Forgets the segments that are all garbage, and returns whether there were any.
    pub fn drop_empty(&mut self) -> bool {
        let before = self.segments.len();
        let head = self.head().start;
        self.segments.retain(|segment| segment.live > 0 || segment.start == head);
        self.segments.len() < before
    }

    /// The segment with the largest share of garbage, if more than half of all but the head is garbage. So collecting
    /// it frees more than it writes.
    pub fn victim(&self) -> Option<Segment> {
        let sealed = &self.segments[..self.segments.len() - 1];
        let bytes: u64 = sealed.iter().map(|segment| segment.bytes).sum();
        if bytes <= 2 * (self.live - self.head().live) {
            return None;
        }
        sealed.iter().copied().min_by_key(|segment| (u128::from(segment.live) << 64) / u128::from(segment.bytes))
    }

    /// Fills `out` from an address on, within one segment. It verifies nothing.
    pub fn read_raw(&self, segment: &Segment, address: u64, out: &mut [u8]) -> io::Result<()> {
        let in_file = self.tail_start().saturating_sub(address).min(out.len() as u64);
        let (from_file, from_tail) = out.split_at_mut(in_file as usize);
        if !from_file.is_empty() {
            let file = FileName::Segment(segment.start).open(&self.directory)?;
            file.read_exact_at(from_file, address - segment.start)?;
        }
        let skipped = address.saturating_sub(self.tail_start()) as usize;
        from_tail.copy_from_slice(&self.tail[skipped..][..from_tail.len()]);
        Ok(())
    }

    /// Fills each record from the frame at its address.
    pub fn read<'a>(&self, context: &Context, wanted: impl Iterator<Item = (u64, &'a mut [u8])>) -> io::Result<()> {
        let mut spans = Vec::new();
        let mut frame = Vec::new();
        for (address, record) in wanted {
            let file = self.segment_of(address)?;
            let segment = &self.segments[file];
            let len = HEADER + record.len();
            if address + len as u64 <= self.tail_start() {
                spans.push(Span { file, offset: address - segment.start, len, item: record });
                continue;
            }
            frame.resize(len, 0);
            self.read_raw(segment, address, &mut frame)?;
            record.copy_from_slice(segment.verify(address, &frame)?);
        }
        spans.sort_unstable_by_key(|span| (span.file, span.offset));
        // A large store has more segments than a process may keep open.
        let open = |file: usize| FileName::Segment(self.segments[file].start).open(&self.directory);
        read_spans(context, &mut spans, open, |span, frame| {
            let segment = &self.segments[span.file];
            span.item.copy_from_slice(segment.verify(segment.start + span.offset, frame)?);
            Ok(())
        })
    }
}
