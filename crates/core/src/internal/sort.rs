//! The CPU's sort of keys with their positions: a stable, threaded radix sort, least significant digit first.
//!
//! [`sort_keys`] takes a slice. [`RadixSort`] is for callers that write the input and own the output themselves.

use super::backend::Shared;
use super::lists;
use crate::{Context, DType, Error, Result, Tensor};
use std::marker::PhantomData;
use std::ops::Range;

/// With more, the cache lines that a block scatters to no longer fit in L1.
const MAX_DIGIT_BITS: u32 = 8;
const DIGITS: usize = 1 << MAX_DIGIT_BITS;
const MIN_BLOCK: usize = 1 << 14;

/// Keys in ascending order, and the position that each had in the input. Equal keys keep their order.
#[derive(Debug)]
pub struct Sorted {
    pub keys: Vec<u64>,
    pub positions: Vec<u32>,
}

impl Sorted {
    /// The runs of equal keys within a range of the sorted order.
    pub fn runs(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let mut end = range.start;
        self.keys[range].chunk_by(|a, b| a == b).map(move |run| {
            end += run.len();
            end - run.len()..end
        })
    }
}

/// Sorts `keys`, which come from the argument `name`, in as many passes as the largest one needs.
pub fn sort_keys(context: &Context, name: &str, keys: &[u64]) -> Result<Sorted> {
    if u32::try_from(keys.len()).is_err() {
        return Err(Error::invalid(name, "shorter than 2^32 elements", keys.len()));
    }
    let bits = keys.iter().fold(1, |all, key| all | key).ilog2() + 1;
    if bits > 32 { sort_as::<u64>(context, keys, bits) } else { sort_as::<u32>(context, keys, bits) }
}

fn sort_as<K: Key>(context: &Context, keys: &[u64], bits: u32) -> Result<Sorted> {
    let count = keys.len();
    let sort = RadixSort::<K>::new(context, count)?;
    let input = sort.input();
    context.parallel_ranges(count, MIN_BLOCK, &|range| {
        for at in range {
            // SAFETY: the input has room for a pair per key, and the ranges are disjoint.
            unsafe { input.at(at).write(Pair { key: K::new(keys[at] as usize), value: at as u32 }) };
        }
    });
    let mut sorted = Sorted { keys: lists::with_capacity(count)?, positions: lists::with_capacity(count)? };
    // SAFETY: the input is written, both lists have room for it, and `run` writes that many elements of each.
    unsafe {
        sort.run(context, bits, Shared(sorted.keys.as_mut_ptr()), Shared(sorted.positions.as_mut_ptr()));
        sorted.keys.set_len(count);
        sorted.positions.set_len(count);
    }
    Ok(sorted)
}

/// `u32` or `u64`.
pub trait Key: Copy + Send + Sync {
    fn new(key: usize) -> Self;
    fn get(self) -> usize;
}

macro_rules! keys {
    ($($type:ty),*) => {$(
        impl Key for $type {
            #[inline(always)]
            fn new(key: usize) -> Self {
                key as Self
            }

            #[inline(always)]
            fn get(self) -> usize {
                self as usize
            }
        }
    )*};
}

keys!(u32, u64);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pair<K> {
    pub key: K,
    pub value: u32,
}

/// A sort of fewer than 2^32 pairs, with room for them before and between the passes.
pub struct RadixSort<K> {
    count: usize,
    buffers: [Tensor; 2],
    key: PhantomData<K>,
}

impl<K: Key> RadixSort<K> {
    pub fn new(context: &Context, count: usize) -> Result<Self> {
        // SAFETY: the caller of `run` fills the first buffer, and each pass fills the one that the next reads.
        let buffer = || unsafe { context.uninit(DType::U8, &[count, size_of::<Pair<K>>()]) };
        Ok(Self { count, buffers: [buffer()?, buffer()?], key: PhantomData })
    }

    /// Where the unsorted pairs must be written.
    pub fn input(&self) -> Shared<Pair<K>> {
        Shared(self.buffers[0].data())
    }

    /// Sorts on the low `bits` bits, of which there is at least one.
    ///
    /// # Safety
    /// The whole input must have been written, and `keys` and `values` must each have room for it.
    pub unsafe fn run<O: Key>(self, context: &Context, bits: u32, keys: Shared<O>, values: Shared<u32>) {
        let passes = bits.div_ceil(MAX_DIGIT_BITS) as usize;
        let digit_bits = bits.div_ceil(passes as u32);
        for pass in 0..passes {
            // SAFETY: the caller or the pass before has written this buffer, and this pass writes the other one.
            let from = unsafe { std::slice::from_raw_parts(self.buffers[pass % 2].data::<Pair<K>>(), self.count) };
            let to = Shared(self.buffers[1 - pass % 2].data::<Pair<K>>());
            let digit = |key: K| (key.get() >> (pass as u32 * digit_bits) & ((1 << digit_bits) - 1)) as u8;
            if pass + 1 < passes {
                // SAFETY: `scatter` gives each slot below the count to one pair.
                scatter(context, from, digit, |slot, pair| unsafe { to.at(slot).write(pair) });
            } else {
                // SAFETY: as above.
                scatter(context, from, digit, |slot, Pair { key, value }| unsafe {
                    keys.at(slot).write(O::new(key.get()));
                    values.at(slot).write(value);
                });
            }
        }
    }
}

/// Calls `put` with each pair's slot in the stable order of its digit.
fn scatter<K: Key>(
    context: &Context,
    from: &[Pair<K>],
    digit: impl Fn(K) -> u8 + Sync,
    put: impl Fn(usize, Pair<K>) + Sync,
) {
    let blocks: Vec<_> = from.chunks(from.len().div_ceil(context.threads()).max(MIN_BLOCK)).collect();
    let mut starts = vec![[0u32; DIGITS]; blocks.len()];
    let counts = Shared(starts.as_mut_ptr());
    context.parallel_for(blocks.len(), &|block| {
        // Two histograms, so that runs of one digit do not wait for their own increments.
        let mut histograms = [[0u32; DIGITS]; 2];
        blocks[block].iter().enumerate().for_each(|(i, pair)| histograms[i % 2][usize::from(digit(pair.key))] += 1);
        // SAFETY: each task writes its own element.
        unsafe { counts.at(block).write(std::array::from_fn(|d| histograms[0][d] + histograms[1][d])) };
    });
    let mut next = 0;
    for d in 0..DIGITS {
        for block in &mut starts {
            next += std::mem::replace(&mut block[d], next);
        }
    }
    context.parallel_for(blocks.len(), &|block| {
        let mut starts = starts[block];
        for &pair in blocks[block] {
            let slot = &mut starts[usize::from(digit(pair.key))];
            put(*slot as usize, pair);
            *slot += 1;
        }
    });
}
