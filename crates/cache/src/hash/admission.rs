//! The counts of the ids that wait for a row.

use super::table::params::{CELLS_PER_SIGHTING, COUNT_BITS, Sketch};
use fbgemm_core::internal::lists;
use fbgemm_core::{Context, DType, Error, ErrorKind, Result, Tensor};

/// The sightings so far take this many cells' room, before the cells.
const HEADER_WORDS: usize = 2;
const MIN_BYTES: usize = 1 << 10;
const MAX_BYTES: usize = 1 << 31;

#[derive(Clone, Copy, Debug)]
pub struct Admission {
    /// The update with an id that gives it a row. 1 is the first.
    pub sightings: u32,
    /// The memory for the counts.
    pub bytes: usize,
}

impl Admission {
    pub fn check(&self) -> Result<()> {
        let most = (1 << COUNT_BITS) - 1;
        if !(1..=most).contains(&self.sightings) {
            return Err(Error::invalid("admit_after", format_args!("from 1 to {most}"), self.sightings));
        }
        if !(MIN_BYTES..=MAX_BYTES).contains(&self.bytes) {
            let expected = format_args!("from {MIN_BYTES} to {MAX_BYTES} bytes");
            return Err(Error::invalid("admission_memory", expected, self.bytes));
        }
        Ok(())
    }

    /// Counts on the context's device: those `earlier`, which are on the CPU, or else none.
    pub fn counts(&self, context: &Context, earlier: Option<&Tensor>) -> Result<Option<Tensor>> {
        match earlier {
            _ if self.sightings == 1 => Ok(None),
            Some(earlier) => context.copy(earlier).map(Some),
            None => context.zeros(DType::I32, &[self.bytes / 4]).map(Some),
        }
    }

    /// Counts on the CPU as a checkpoint has them, in little-endian words: the number of cells, the two halves of the
    /// sightings, and then the position and the value of each cell that has not been forgotten.
    pub fn encode(counts: &Tensor) -> Result<Vec<u8>> {
        let (sightings, cells) =
            bytemuck::cast_slice::<_, u32>(counts.view().as_slice::<i32>()?).split_at(HEADER_WORDS);
        let epoch_length = (cells.len() as u64 / u64::from(CELLS_PER_SIGHTING)).max(1);
        let epoch = bytemuck::pod_read_unaligned::<u64>(bytemuck::cast_slice(sightings)) / epoch_length;
        let epoch = epoch.min((u32::MAX >> COUNT_BITS).into()) as u32;
        let valid = (0u32..).zip(cells).filter(|&(_, &cell)| cell != 0 && (cell >> COUNT_BITS) + 1 >= epoch);
        let mut saved = lists::with_capacity(4 * (1 + HEADER_WORDS + 2 * valid.clone().count()))?;
        let header = [cells.len() as u32, sightings[0], sightings[1]];
        let words = header.into_iter().chain(valid.flat_map(|(position, &cell)| [position, cell]));
        saved.extend(words.flat_map(u32::to_le_bytes));
        Ok(saved)
    }

    /// Counts on the CPU from what [`Admission::encode`] made. They start anew if that is empty or for another size.
    pub fn decode(&self, saved: &[u8]) -> Result<Option<Tensor>> {
        let damaged = || Error::new(ErrorKind::Format, "the counts of admission are damaged");
        let Some(mut counts) = self.counts(&Context::cpu(), None)? else { return Ok(None) };
        let words: &mut [u32] = bytemuck::cast_slice_mut(counts.view_mut().into_bytes()?);
        let (sightings, cells) = words.split_at_mut(HEADER_WORDS);
        let mut saved_words = saved.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        if saved_words.next() == Some(cells.len() as u32) {
            for half in sightings {
                *half = saved_words.next().ok_or_else(damaged)?;
            }
            while let Some(position) = saved_words.next() {
                *cells.get_mut(position as usize).ok_or_else(damaged)? = saved_words.next().ok_or_else(damaged)?;
            }
        }
        Ok(Some(counts))
    }

    /// `counts` come from [`Admission::counts`].
    pub fn sketch(&self, counts: &Tensor) -> Sketch {
        Sketch {
            sightings: counts.data(),
            cells: counts.data::<u32>().wrapping_add(HEADER_WORDS),
            len: (counts.view().len() - HEADER_WORDS) as u32,
            threshold: self.sightings,
        }
    }
}
