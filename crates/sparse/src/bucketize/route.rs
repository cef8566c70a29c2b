//! Where one feature's ids go, on the CPU. `route.cuh` is the same for GPUs.

use super::Features;
use fbgemm_core::Result;
use fbgemm_segments::check::Violation;
use fbgemm_segments::{HostInts, Int, each_int};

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
    fn divide(self, number: u64) -> (u64, u64) {
        let quotient = ((u128::from(number) * u128::from(self.inverse)) >> 64) as u64;
        let rest = number - quotient * self.value;
        if rest >= self.value { (quotient + 1, rest - self.value) } else { (quotient, rest) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Route<'a> {
    buckets: Divisor,
    /// The ids that a bucket has in blocks, which may be none.
    share: Divisor,
    blocks: Divisor,
    blocks_each: Divisor,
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
        if let Some((list, at)) =
            borders.and_then(|list| Some((list, (1..list.len()).find(|&at| list.get(at) < list.get(at - 1))?)))
        {
            return Err(Violation::AtLeast.error("block_bucketize_pos", at, list.get(at), list.get(at - 1)));
        }
        let keep = match &features.keep_ids_of {
            Some(flags) => flags.view().as_slice::<u8>()?[feature] != 0,
            None => features.keep_ids,
        };
        let each = if borders.is_some() { 1 } else { blocks / buckets };
        if size > i64::MAX / each {
            return Err(Violation::AtMost.error("block_sizes", feature, size, i64::MAX / each));
        }
        let [buckets, share, blocks, blocks_each] =
            [buckets, size * each, blocks, each].map(|value| Divisor::new(value as u64));
        Ok(Self { buckets, share, blocks, blocks_each, borders, keep })
    }

    /// The bucket, which is below their number, and the new id.
    #[inline(always)]
    pub(super) fn of<T: Int>(&self, id: T) -> (usize, T) {
        let bits = id.to_i64() as u64 & u64::MAX >> (64 - 8 * size_of::<T>());
        let (bucket, new) = match (self.borders, self.share.divide(bits)) {
            (Some(borders), _) => self.between(borders, id.to_i64(), bits),
            (None, (bucket, rest)) if bucket < self.buckets.value && self.share.value > 0 => (bucket, rest),
            (None, _) => {
                let (new, block) = self.blocks.divide(bits);
                (self.blocks_each.divide(block).0, new)
            }
        };
        (bucket as usize, if self.keep { id } else { T::wrapped(new as i64) })
    }

    fn between(&self, borders: HostInts<'_>, id: i64, bits: u64) -> (u64, u64) {
        let (turn, block) = self.blocks.divide(bits);
        let (id, bits) = if self.share.value > 0 {
            (id, bits)
        } else {
            let (step, rest) = self.blocks.divide(borders.get(borders.len() - 1) as u64);
            let scaled = block * step + self.blocks.divide(block.wrapping_mul(rest)).0;
            (scaled as i64, scaled)
        };
        let lower = each_int!(borders, |list| list.partition_point(|border| border.to_i64() <= id)).wrapping_sub(1);
        let (bucket, new) = if (lower as u64) < self.buckets.value {
            (lower as u64, id.wrapping_sub(borders.get(lower)) as u64)
        } else {
            let (new, bucket) = self.buckets.divide(bits);
            (bucket, new)
        };
        (bucket, if self.share.value > 0 { new } else { turn })
    }
}
