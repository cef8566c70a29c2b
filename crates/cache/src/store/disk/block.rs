//! A block of an index file: sorted keys with their values, in as few bytes as the block's range needs.
//!
//! It has a checksum of 8 bytes, its first key in 16, and the widths of a key and of a value in one each. Then come
//! the entries: a key less the first, and its value. All numbers are little-endian.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The most entries of a block.
pub(super) const ENTRIES: usize = 128;
const HEADER: usize = 26;
pub(super) const MAX_BYTES: usize = HEADER + ENTRIES * 24;

pub(super) type Entry = (u128, u64);

fn width(number: u128) -> usize {
    number.max(1).ilog2() as usize / 8 + 1
}

fn number(bytes: &[u8]) -> u128 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u128::from(byte))
}

/// Appends a block of one entry or more.
pub(super) fn encode(entries: &[Entry], seed: u64, out: &mut Vec<u8>) {
    let (first, _) = entries[0];
    let (last, _) = entries[entries.len() - 1];
    let key_bytes = width(last - first);
    let value_bytes = width(entries.iter().fold(0, |bits, &(_, value)| bits | u128::from(value)));
    let start = out.len();
    out.extend([0; 8]);
    out.extend(first.to_le_bytes());
    out.extend([key_bytes as u8, value_bytes as u8]);
    for &(key, value) in entries {
        out.extend_from_slice(&(key - first).to_le_bytes()[..key_bytes]);
        out.extend_from_slice(&value.to_le_bytes()[..value_bytes]);
    }
    let (checksum, rest) = out[start..].split_at_mut(8);
    checksum.copy_from_slice(&xxh3_64_with_seed(rest, seed).to_le_bytes());
}

pub(super) struct Block<'a> {
    first: u128,
    key_bytes: usize,
    entry_bytes: usize,
    entries: &'a [u8],
}

impl<'a> Block<'a> {
    /// None if it is damaged.
    pub fn decode(bytes: &'a [u8], seed: u64) -> Option<Self> {
        let (checksum, rest) = bytes.split_first_chunk()?;
        let (first, body) = rest.split_first_chunk()?;
        let (&[key_bytes, value_bytes], entries) = body.split_first_chunk()?;
        (u64::from_le_bytes(*checksum) == xxh3_64_with_seed(rest, seed)).then_some(Self {
            first: u128::from_le_bytes(*first),
            key_bytes: key_bytes.into(),
            entry_bytes: usize::from(key_bytes) + usize::from(value_bytes),
            entries,
        })
    }

    pub fn len(&self) -> usize {
        self.entries.len() / self.entry_bytes
    }

    fn key(&self, position: usize) -> u128 {
        self.first + number(&self.entries[position * self.entry_bytes..][..self.key_bytes])
    }

    pub fn entry(&self, position: usize) -> Entry {
        let value = &self.entries[position * self.entry_bytes..][self.key_bytes..self.entry_bytes];
        (self.key(position), number(value) as u64)
    }

    /// The position of the last entry whose key is at most this.
    pub fn floor(&self, key: u128) -> Option<usize> {
        let mut range = 0..self.len();
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            if self.key(middle) <= key {
                range.start = middle + 1;
            } else {
                range.end = middle;
            }
        }
        range.start.checked_sub(1)
    }
}
