//! A log's rows as numbers in a temporary file, which is read in a random order in bounded memory.
//!
//! Each row goes to a random shard. A pass reads one shard at a time and shuffles it, which shuffles the whole log.

use anyhow::{Context, Result};
use fastrand::Rng;
use std::io::{Read, Seek, SeekFrom, Write};
use tempfile::SpooledTempFile;

/// The rows for training are dealt into this many folds, of which validation takes some.
pub const FOLDS: u32 = 20;
pub const TEMPORARY: &str = "cannot keep the rows in a temporary file: point TMPDIR to a folder with room";

/// The bytes of a temporary file that stay in memory.
const IN_MEMORY: usize = 1 << 23;
/// The words that a shard gathers before they are written.
const BLOCK: usize = 1 << 13;
/// The words of a shard, unless the blocks of that many shards would take more memory.
const SHARD: u64 = 1 << 21;
/// A row starts with its length, its label and its part.
const HEAD: usize = 2;

pub fn temporary_file() -> SpooledTempFile {
    tempfile::spooled_tempfile(IN_MEMORY)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Fold(u32),
    HeldOut,
}

#[derive(Clone, Copy)]
pub struct Example<'a> {
    pub label: bool,
    pub part: Part,
    /// For each table, the first row of its bucket, or the count of its categories and then their rows.
    pub bags: &'a [u32],
}

/// Where a block starts in the file, and its words.
type Block = (u64, usize);

pub struct Examples {
    file: SpooledTempFile,
    shards: Vec<Vec<Block>>,
    pub training_rows: usize,
    pub held_out_rows: usize,
}

pub struct Writer {
    examples: Examples,
    pending: Vec<Vec<u32>>,
}

impl Writer {
    /// For rows of about this many words in all.
    pub fn new(words: u64) -> Self {
        let count = words.div_ceil(SHARD.max((words * BLOCK as u64).isqrt())).max(1) as usize;
        let shards = vec![Vec::new(); count];
        let examples = Examples { file: temporary_file(), shards, training_rows: 0, held_out_rows: 0 };
        Self { examples, pending: vec![Vec::new(); count] }
    }

    pub fn push(&mut self, label: bool, part: Part, bags: &[u32], rng: &mut Rng) -> Result<()> {
        let (fold, rows) = match part {
            Part::Fold(fold) => (fold, &mut self.examples.training_rows),
            Part::HeldOut => (FOLDS, &mut self.examples.held_out_rows),
        };
        *rows += 1;
        let shard = rng.usize(..self.pending.len());
        let pending = &mut self.pending[shard];
        pending.extend([bags.len() as u32, 2 * fold + u32::from(label)]);
        pending.extend(bags);
        if pending.len() >= BLOCK { self.write(shard) } else { Ok(()) }
    }

    fn write(&mut self, shard: usize) -> Result<()> {
        let Examples { file, shards, .. } = &mut self.examples;
        let pending = &mut self.pending[shard];
        shards[shard].push((file.stream_position()?, pending.len()));
        file.write_all(bytemuck::cast_slice(pending))?;
        pending.clear();
        Ok(())
    }

    pub fn finish(mut self) -> Result<Examples> {
        (0..self.pending.len()).try_for_each(|shard| self.write(shard))?;
        Ok(self.examples)
    }
}

impl Examples {
    /// Visits the rows of some parts, shuffled, in batches of up to `size`.
    pub fn batches(
        &mut self,
        wanted: impl Fn(Part) -> bool,
        size: usize,
        rng: &mut Rng,
        mut visit: impl FnMut(&[Example<'_>]) -> Result<()>,
    ) -> Result<()> {
        let mut shards: Vec<_> = self.shards.iter().collect();
        rng.shuffle(&mut shards);
        let mut words = Vec::new();
        for blocks in shards {
            words.clear();
            for &(start, length) in blocks {
                let end = words.len();
                words.resize(end + length, 0);
                self.file.seek(SeekFrom::Start(start))?;
                self.file.read_exact(bytemuck::cast_slice_mut(&mut words[end..])).context(TEMPORARY)?;
            }
            let mut rows: Vec<_> = parse(&words).filter(|row| wanted(row.part)).collect();
            rng.shuffle(&mut rows);
            rows.chunks(size).try_for_each(&mut visit)?;
        }
        Ok(())
    }
}

fn parse(mut words: &[u32]) -> impl Iterator<Item = Example<'_>> {
    std::iter::from_fn(move || {
        let (&[length, tag], rest) = words.split_first_chunk::<HEAD>()?;
        let (bags, rest) = rest.split_at(length as usize);
        words = rest;
        let part = if tag / 2 == FOLDS { Part::HeldOut } else { Part::Fold(tag / 2) };
        Some(Example { label: tag % 2 == 1, part, bags })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_over_shards_on_disk_gives_each_row_once_in_a_new_order() {
        let mut rng = Rng::with_seed(1);
        let mut writer = Writer::new(3 * SHARD);
        let rows = (IN_MEMORY / 256) as u32 + 1;
        let part = |row: u32| if row.is_multiple_of(5) { Part::HeldOut } else { Part::Fold(row % FOLDS) };
        (0..rows).for_each(|row| writer.push(row % 2 == 1, part(row), &[row; 64], &mut rng).unwrap());
        let mut examples = writer.finish().unwrap();
        assert!(examples.file.is_rolled() && examples.shards.len() == 3);
        let mut found = Vec::new();
        let visit = |batch: &[Example<'_>]| {
            for row in batch {
                let number = row.bags[0];
                assert!(row.bags == [number; 64] && row.label == (number % 2 == 1) && row.part == part(number));
                found.push(number);
            }
            Ok(())
        };
        examples.batches(|part| part != Part::HeldOut, 100, &mut rng, visit).unwrap();
        assert!(found[..100].iter().any(|&row| row > rows / 10 * 9) && found[..100].iter().any(|&row| row < rows / 10));
        found.sort_unstable();
        assert!(found.into_iter().eq((0..rows).filter(|row| row % 5 != 0)));
    }
}
