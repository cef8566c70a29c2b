//! The CPU's sort of keys with their positions: a stable, threaded radix sort, least significant digit first.
//!
//! [`sort_keys`] takes a slice. [`RadixSort`] is for callers that write the input and own the output themselves, and
//! [`sort_on_this_thread`] for those that have many short lists.

use super::backend::Shared;
use super::lists;
use crate::{Context, DType, Error, Result, Tensor};
use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

/// A pass scatters a block of pairs within L2, and then copies it out in runs: stores that are scattered over memory, or
/// over the caches of other cores, would wait for one line after another.
const BLOCK: Range<usize> = 1 << 13..1 << 15;
/// The most pairs that are sorted by comparing them.
const FEW_PAIRS: usize = 20;
/// So many counters are loaded before any pair is stored. Where speculative store bypass is off, as in most sandboxes,
/// each load would otherwise wait for the address of the store before it.
const BURST: usize = 8;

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
    context.parallel_ranges(count, BLOCK.end, &|range| {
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
        // SAFETY: the caller's promise, and each slot below the count is given to one pair.
        unsafe {
            self.run_into(context, bits, move |slot, Pair { key, value }| {
                keys.at(slot).write(O::new(key.get()));
                values.at(slot).write(value);
            });
        }
    }

    /// As [`Self::run`], but calls `put` with each pair's slot in the sorted order.
    ///
    /// # Safety
    /// The whole input must have been written.
    pub unsafe fn run_into(self, context: &Context, bits: u32, put: impl Fn(usize, Pair<K>) + Copy + Sync) {
        let buffers = self.buffers.each_ref().map(|buffer| Shared(buffer.data()));
        // SAFETY: the caller's promise, and the buffers have the count's size.
        unsafe { run_passes(Some(context), buffers, self.count, bits, put) }
    }
}

/// As [`RadixSort::run_into`], for keys that have no other bits. The input is in the first buffer.
///
/// # Safety
/// The buffers must be apart, with room for `count` pairs each, which must have been written to the first.
pub unsafe fn sort_on_this_thread<K: Key>(
    buffers: [Shared<Pair<K>>; 2],
    count: usize,
    bits: u32,
    put: impl Fn(usize, Pair<K>) + Copy + Sync,
) {
    // SAFETY: the caller's promise. Each pass fills the buffer that the next one reads.
    unsafe {
        if count > BLOCK.end {
            return run_passes(None, buffers, count, bits, put);
        }
        let [mut from, mut to] = buffers.map(|buffer| buffer.0);
        if count <= FEW_PAIRS {
            slice::from_raw_parts_mut(from, count).sort_by_key(|pair| pair.key.get());
        } else {
            for digit in Digit::all(bits, count) {
                let pairs = slice::from_raw_parts(from, count);
                digit.deal(pairs, digit.histogram(pairs), to);
                std::mem::swap(&mut from, &mut to);
            }
        }
        slice::from_raw_parts(from, count).iter().enumerate().for_each(|(slot, &pair)| put(slot, pair));
    }
}

/// Without a context, this thread does all the work.
///
/// # Safety
/// As for [`sort_on_this_thread`].
unsafe fn run_passes<K: Key>(
    context: Option<&Context>,
    buffers: [Shared<Pair<K>>; 2],
    count: usize,
    bits: u32,
    put: impl Fn(usize, Pair<K>) + Copy + Sync,
) {
    let block_len = count.div_ceil(context.map_or(1, Context::threads)).clamp(BLOCK.start, BLOCK.end);
    // Runs of a few pairs would not repay their copies.
    let digits = Digit::all(bits, block_len.min(count) / 16);
    let passes = digits.len();
    for (pass, digit) in digits.enumerate() {
        // SAFETY: the caller or the pass before has written this buffer, and this pass writes the other one.
        let from = unsafe { slice::from_raw_parts(buffers[pass % 2].0, count) };
        let blocks: Vec<_> = from.chunks(block_len).collect();
        let to = buffers[1 - pass % 2];
        if pass + 1 < passes {
            // SAFETY: `scatter` gives each slot below the count to one pair.
            scatter(context, &blocks, digit, move |slot, pair| unsafe { to.at(slot).write(pair) });
        } else {
            scatter(context, &blocks, digit, put);
        }
    }
}

/// The bits of the keys that one pass sorts on.
#[derive(Clone, Copy)]
struct Digit {
    shift: u32,
    values: usize,
}

impl Digit {
    /// As few as cover these bits, each with at most about this many values.
    fn all(bits: u32, values: usize) -> impl ExactSizeIterator<Item = Self> {
        let passes = bits.div_ceil(values.max(1).ilog2().clamp(5, 11));
        let digit_bits = bits.div_ceil(passes);
        (0..passes).map(move |pass| Self { shift: pass * digit_bits, values: 1 << digit_bits })
    }

    #[inline(always)]
    fn of<K: Key>(self, pair: Pair<K>) -> usize {
        pair.key.get() >> self.shift & (self.values - 1)
    }

    fn histogram<K: Key>(self, pairs: &[Pair<K>]) -> Vec<u32> {
        let mut histogram = vec![0; self.values];
        let (bursts, rest) = pairs.as_chunks::<BURST>();
        for burst in bursts {
            let mut digits = [0; BURST];
            digits.iter_mut().zip(burst).for_each(|(digit, &pair)| *digit = self.of(pair));
            // SAFETY: a digit is masked to be below the number of values.
            digits.iter().for_each(|&digit| unsafe { *histogram.get_unchecked_mut(digit) += 1 });
        }
        rest.iter().for_each(|&pair| histogram[self.of(pair)] += 1);
        histogram
    }

    /// Writes the pairs in the stable order of their digits, and returns where those of each digit end.
    ///
    /// # Safety
    /// The histogram must be that of the pairs, and `to` must have room for them.
    unsafe fn deal<K: Key>(self, pairs: &[Pair<K>], histogram: Vec<u32>, to: *mut Pair<K>) -> Vec<u32> {
        let mut slots = histogram;
        let mut next = 0;
        slots.iter_mut().for_each(|slot| next += std::mem::replace(slot, next));
        let mut take = |pair: Pair<K>| {
            // SAFETY: the histogram has an entry for each digit.
            let slot = unsafe { slots.get_unchecked_mut(self.of(pair)) };
            std::mem::replace(slot, *slot + 1) as usize
        };
        // SAFETY: the caller's promise.
        let store = |slot: usize, pair: Pair<K>| unsafe { to.add(slot).write(pair) };
        let (bursts, rest) = pairs.as_chunks::<BURST>();
        for &burst in bursts {
            let mut taken = [0; BURST];
            taken.iter_mut().zip(&burst).for_each(|(slot, &pair)| *slot = take(pair));
            taken.iter().zip(&burst).for_each(|(&slot, &pair)| store(slot, pair));
        }
        rest.iter().for_each(|&pair| store(take(pair), pair));
        slots
    }
}

/// Calls `put` with each pair's slot in the stable order of its digit.
fn scatter<K: Key>(
    context: Option<&Context>,
    blocks: &[&[Pair<K>]],
    digit: Digit,
    put: impl Fn(usize, Pair<K>) + Copy + Sync,
) {
    let for_each_block = |task: &(dyn Fn(usize) + Sync)| match context {
        Some(context) => context.parallel_for(blocks.len(), task),
        None => (0..blocks.len()).for_each(task),
    };
    let mut histograms = vec![Vec::new(); blocks.len()];
    let results = Shared(histograms.as_mut_ptr());
    // SAFETY: each task writes its own element.
    for_each_block(&|block| unsafe { *results.at(block) = digit.histogram(blocks[block]) });

    // Where a block's pairs of a digit go is where that digit starts, plus those that the blocks before it have.
    let mut starts = vec![0; digit.values];
    let mut earlier = Vec::with_capacity(blocks.len() * digit.values);
    for histogram in &histograms {
        earlier.extend_from_slice(&starts);
        starts.iter_mut().zip(histogram).for_each(|(total, count)| *total += count);
    }
    let mut next = 0;
    starts.iter_mut().for_each(|start| next += std::mem::replace(start, next));

    for_each_block(&move |block| {
        let mut dealt = Vec::with_capacity(blocks[block].len());
        // SAFETY: the list has room for the block, and `deal` writes all of that.
        let ends = unsafe {
            let ends = digit.deal(blocks[block], histograms[block].clone(), dealt.as_mut_ptr());
            dealt.set_len(blocks[block].len());
            ends
        };
        let mut first = 0;
        for ((&end, start), earlier) in ends.iter().zip(&starts).zip(&earlier[block * digit.values..]) {
            let run = &dealt[std::mem::replace(&mut first, end as usize)..end as usize];
            run.iter().zip((start + earlier) as usize..).for_each(|(&pair, slot)| put(slot, pair));
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::internal::random::mix;

    #[test]
    fn sorts_are_stable_at_every_size() {
        let context = Context::cpu().with_threads(3).unwrap();
        for count in [0, FEW_PAIRS, FEW_PAIRS + 1, 1003, BLOCK.end, 2 * BLOCK.end + 5] {
            for bits in [1, 11, 17, 40] {
                // Small keys are the most frequent.
                let keys: Vec<_> = (0..count as u64).map(|i| mix(1, i) >> (64 - bits) >> (i % 16)).collect();
                let mut expected: Vec<_> = (0..count as u32).collect();
                expected.sort_by_key(|&position| keys[position as usize]);
                assert_eq!(sort_keys(&context, "keys", &keys).unwrap().positions, expected);

                let pairs: Vec<_> = keys.iter().zip(0..).map(|(&key, value)| Pair { key, value }).collect();
                let mut lists = [pairs.clone(), pairs];
                let buffers = lists.each_mut().map(|buffer| Shared(buffer.as_mut_ptr()));
                let mut found = vec![u32::MAX; count];
                let slots = Shared(found.as_mut_ptr());
                // SAFETY: both buffers have the pairs, and `found` has a slot for each.
                unsafe {
                    sort_on_this_thread(buffers, count, bits, move |slot, pair| slots.at(slot).write(pair.value))
                };
                assert_eq!(found, expected);
            }
        }
    }
}
