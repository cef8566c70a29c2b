//! The counts of the ids that wait for a row.

use super::table::params::{COUNT_BITS, Sketch};
use fbgemm_core::{Context, DType, Error, Result, Tensor};

/// The sightings so far take this many cells' room, before the cells.
const HEADER_WORDS: usize = 2;
const MIN_BYTES: usize = 1 << 10;
const MAX_BYTES: usize = 1 << 33;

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
