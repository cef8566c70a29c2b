//! A stable, threaded radix sort of keys with 32-bit values, least significant digit first.

use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Context, DType, Result, Tensor};

/// With more, the lines that a block scatters to no longer fit in L1.
const MAX_DIGIT_BITS: u32 = 8;
const DIGITS: usize = 1 << MAX_DIGIT_BITS;
const MIN_BLOCK: usize = 1 << 14;

pub(super) trait Key: Copy + Send + Sync {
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
pub(super) struct Pair<K>(pub(super) K, pub(super) u32);

/// Room for the pairs before and between the passes.
pub(super) struct Sort<K> {
    count: usize,
    buffers: [Tensor; 2],
    key: std::marker::PhantomData<K>,
}

impl<K: Key> Sort<K> {
    pub(super) fn new(context: &Context, count: usize) -> Result<Self> {
        // SAFETY: the caller of `run` fills the first buffer, and each pass fills the one that the next reads.
        let buffer = || unsafe { context.uninit(DType::U8, &[count, size_of::<Pair<K>>()]) };
        Ok(Self { count, buffers: [buffer()?, buffer()?], key: std::marker::PhantomData })
    }

    /// Where the unsorted pairs must be written.
    pub(super) fn input(&self) -> Shared<Pair<K>> {
        Shared(self.buffers[0].data())
    }

    /// Sorts on the low `bits` bits.
    ///
    /// # Safety
    /// The whole input must have been written, and `keys` and `values` must each have room for it.
    pub(super) unsafe fn run(self, context: &Context, bits: u32, keys: Shared<K>, values: Shared<u32>) {
        let passes = bits.div_ceil(MAX_DIGIT_BITS) as usize;
        let width = bits.div_ceil(passes as u32);
        for pass in 0..passes {
            // SAFETY: the caller or the pass before has written this buffer, and this pass writes the other one.
            let from = unsafe { std::slice::from_raw_parts(self.buffers[pass % 2].data::<Pair<K>>(), self.count) };
            let to = Shared(self.buffers[1 - pass % 2].data::<Pair<K>>());
            let digit = |key: K| (key.get() >> (pass as u32 * width) & ((1 << width) - 1)) as u8;
            if pass + 1 < passes {
                // SAFETY: `scatter` gives each place below the count to one pair.
                scatter(context, from, digit, |place, pair| unsafe { to.at(place).write(pair) });
            } else {
                // SAFETY: as above.
                scatter(context, from, digit, |place, Pair(key, value)| unsafe {
                    keys.at(place).write(key);
                    values.at(place).write(value);
                });
            }
        }
    }
}

/// Calls `put` with each pair's place in the stable order of its digit.
fn scatter<K: Key>(
    context: &Context,
    from: &[Pair<K>],
    digit: impl Fn(K) -> u8 + Sync,
    put: impl Fn(usize, Pair<K>) + Sync,
) {
    let blocks: Vec<_> = from.chunks(from.len().div_ceil(context.threads()).max(MIN_BLOCK)).collect();
    let mut places = vec![[0u32; DIGITS]; blocks.len()];
    let counts = Shared(places.as_mut_ptr());
    context.parallel_for(blocks.len(), &|block| {
        // Two tallies, so that runs of one digit do not wait for their own increments.
        let mut tallies = [[0u32; DIGITS]; 2];
        blocks[block].iter().enumerate().for_each(|(i, pair)| tallies[i % 2][usize::from(digit(pair.0))] += 1);
        // SAFETY: each task writes its own element.
        unsafe { counts.at(block).write(std::array::from_fn(|d| tallies[0][d] + tallies[1][d])) };
    });
    let mut next = 0;
    for d in 0..DIGITS {
        places.iter_mut().for_each(|place| next += std::mem::replace(&mut place[d], next));
    }
    context.parallel_for(blocks.len(), &|block| {
        let mut places = places[block];
        for &pair in blocks[block] {
            let place = &mut places[usize::from(digit(pair.0))];
            put(*place as usize, pair);
            *place += 1;
        }
    });
}
