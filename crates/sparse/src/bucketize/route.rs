//! Where one feature's ids go, on the CPU. `route.cuh` is the same for GPUs.

use super::{BORDERS, Features};
use fbgemm_core::Result;
use fbgemm_segments::check::Violation;
use fbgemm_segments::{HostInts, Int, each_int};

/// The ids that are routed before any is visited. Otherwise each load may wait for the division that gives the address
/// of an earlier store.
const BATCH: usize = 16;

/// Divides by one number many times. A 64-bit division takes ten times as long as this on many processors.
#[derive(Clone, Copy)]
struct Divisor {
    value: u64,
    /// `u64::MAX / value`, which makes a quotient that is at most one short.
    inverse: u64,
}

impl Divisor {
    fn new(value: u64) -> Self {
        Self { value, inverse: u64::MAX / value.max(1) }
    }

    #[inline(always)]
    fn divide(self, number: u64) -> Division {
        let quotient = ((u128::from(number) * u128::from(self.inverse)) >> 64) as u64;
        let remainder = number - quotient * self.value;
        if remainder >= self.value {
            Division { quotient: quotient + 1, remainder: remainder - self.value }
        } else {
            Division { quotient, remainder }
        }
    }
}

struct Division {
    quotient: u64,
    remainder: u64,
}

/// Where an id goes.
#[derive(Clone, Copy)]
pub(super) struct Routed {
    /// It is below the number of buckets.
    pub bucket: u64,
    /// The bits of the new id.
    pub id: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Route<'a> {
    buckets: Divisor,
    /// The ids that a bucket has in blocks, which may be none.
    bucket_ids: Divisor,
    blocks: Divisor,
    blocks_per_bucket: Divisor,
    borders: Option<HostInts<'a>>,
    keep: bool,
}

impl<'a> Route<'a> {
    pub(super) fn new(features: &'a Features<'_>, feature: usize) -> Result<Self> {
        let buckets = features.buckets as i64;
        let borders = features.borders.get(feature).map(|list| list.host()).transpose()?;
        let size =
            features.block_sizes.as_ref().map(|list| list.host()).transpose()?.map_or(0, |list| list.get(feature));
        let blocks =
            features.blocks.as_ref().map(|list| list.host()).transpose()?.map_or(buckets, |list| list.get(feature));
        if size < 0 {
            return Err(Violation::AtLeast.error("block_sizes", feature, size, 0));
        } else if blocks < 1 {
            return Err(Violation::AtLeast.error("total_num_blocks", feature, blocks, 1));
        } else if borders.is_none() && blocks % buckets != 0 {
            return Err(Violation::Multiple.error("total_num_blocks", feature, blocks, buckets));
        }
        if let Some(list) = borders
            && let Some(at) = (1..list.len()).find(|&at| list.get(at) < list.get(at - 1))
        {
            return Err(Violation::AtLeast.error(BORDERS, at, list.get(at), list.get(at - 1)));
        }
        let keep = match &features.keep_ids_of {
            Some(flags) => flags.view().as_slice::<u8>()?[feature] != 0,
            None => features.keep_ids,
        };
        let per_bucket = if borders.is_some() { 1 } else { blocks / buckets };
        if size > i64::MAX / per_bucket {
            return Err(Violation::AtMost.error("block_sizes", feature, size, i64::MAX / per_bucket));
        }
        Ok(Self {
            buckets: Divisor::new(buckets as u64),
            bucket_ids: Divisor::new((size * per_bucket) as u64),
            blocks: Divisor::new(blocks as u64),
            blocks_per_bucket: Divisor::new(per_bucket as u64),
            borders,
            keep,
        })
    }

    /// Routes each id, in order. The usual rule has a loop of its own, which calls nothing and so keeps its divisors in
    /// registers.
    #[inline(always)]
    pub(super) fn for_each<T: Int>(&self, ids: &[T], mut visit: impl FnMut(Routed)) {
        let keep = self.keep;
        let bits_of = |id: T| id.to_i64() as u64 & u64::MAX >> (64 - 8 * size_of::<T>());
        let result = |routed: Routed, bits: u64| if keep { Routed { id: bits, ..routed } } else { routed };
        if let Some(borders) = self.borders {
            for &id in ids {
                visit(result(self.by_borders(borders, id.to_i64(), bits_of(id)), bits_of(id)));
            }
            return;
        }
        let route = *self;
        let mut batch = [Routed { bucket: 0, id: 0 }; BATCH];
        for ids in ids.chunks(BATCH) {
            for (routed, &id) in batch.iter_mut().zip(ids) {
                *routed = result(route.in_blocks(bits_of(id)), bits_of(id));
            }
            batch[..ids.len()].iter().copied().for_each(&mut visit);
        }
    }

    #[inline(always)]
    fn in_blocks(&self, bits: u64) -> Routed {
        let by_bucket = self.bucket_ids.divide(bits);
        if by_bucket.quotient < self.buckets.value && self.bucket_ids.value > 0 {
            return Routed { bucket: by_bucket.quotient, id: by_bucket.remainder };
        }
        let by_block = self.blocks.divide(bits);
        Routed { bucket: self.blocks_per_bucket.divide(by_block.remainder).quotient, id: by_block.quotient }
    }

    fn by_borders(&self, borders: HostInts<'_>, id: i64, bits: u64) -> Routed {
        if self.bucket_ids.value > 0 {
            return self.search(borders, id, bits);
        }
        let Division { quotient: cycle, remainder: block } = self.blocks.divide(bits);
        let step = self.blocks.divide(borders.get(borders.len() - 1) as u64);
        let scaled = block * step.quotient + self.blocks.divide(block.wrapping_mul(step.remainder)).quotient;
        Routed { id: cycle, ..self.search(borders, scaled as i64, scaled) }
    }

    fn search(&self, borders: HostInts<'_>, id: i64, bits: u64) -> Routed {
        let lower = each_int!(borders, |list| list.partition_point(|border| border.to_i64() <= id)).wrapping_sub(1);
        if (lower as u64) < self.buckets.value {
            return Routed { bucket: lower as u64, id: id.wrapping_sub(borders.get(lower)) as u64 };
        }
        let by_bucket = self.buckets.divide(bits);
        Routed { bucket: by_bucket.remainder, id: by_bucket.quotient }
    }
}
