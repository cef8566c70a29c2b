//! The distinct keys of a list.

use fbgemm_core::internal::on_device;
use fbgemm_core::{DType, Device, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};
use fbgemm_tbe_common::internal::batch::MAX_LOOKUPS;

/// Each list is as long as the input, and has zeros after what is in use.
pub struct Unique {
    /// Ascending, in the input's type.
    pub keys: Tensor,
    /// One I32 with their number.
    pub length: Tensor,
    /// How often each occurs, as I32.
    pub counts: Option<Tensor>,
    /// The I32 positions that sort the input, stably.
    pub order: Option<Tensor>,
}

/// Which optional lists of a [`Unique`] to make.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub counts: bool,
    pub order: bool,
}

/// The keys must be from 0 to `largest`.
pub fn unique(op: &Operator<'_>, keys: View<'_>, largest: usize, wanted: Wanted) -> Result<Unique> {
    let keys = Ints::vector(op, "linear_indices", keys)?;
    let largest = largest.min(i64::MAX as usize - 1);
    if keys.len() > MAX_LOOKUPS {
        return Err(Error::invalid(keys.name(), format_args!("at most {MAX_LOOKUPS} long"), keys.len()));
    }
    let allocate = |dtype, len| {
        if op.device() == Device::Cpu || keys.is_empty() {
            return op.zeros(dtype, &[len]);
        }
        // SAFETY: the kernels write every element of every result, or fail.
        unsafe { op.uninit(dtype, &[len]) }
    };
    let list = |dtype| allocate(dtype, keys.len());
    let length = allocate(DType::I32, 1)?;
    let counts = wanted.counts.then(|| list(DType::I32)).transpose()?;
    let order = wanted.order.then(|| list(DType::I32)).transpose()?;
    let mut result = Unique { keys: list(keys.dtype())?, length, counts, order };
    on_device!(run(op, &keys, largest, &mut result))?;
    Ok(result)
}

mod cpu {
    use super::{Ints, Operator, Result, Unique};
    use fbgemm_core::internal::sort::sort_keys;
    use fbgemm_segments::{check, each_int};

    pub(super) fn run(op: &Operator<'_>, keys: &Ints<'_>, largest: usize, result: &mut Unique) -> Result<()> {
        check::lengths(op, keys, largest)?;
        let sorted = sort_keys(op, keys.name(), &keys.host()?.collect(0..keys.len(), |key| key as u64)?)?;
        if let Some(order) = &mut result.order {
            for (to, &position) in order.view_mut().into_slice::<i32>()?.iter_mut().zip(&sorted.positions) {
                *to = position as i32;
            }
        }
        let mut counts = result.counts.as_mut().map(|counts| counts.view_mut().into_slice::<i32>()).transpose()?;
        let length = &mut result.length.view_mut().into_slice::<i32>()?[0];
        each_int!(keys.host()?, |given| {
            let distinct = result.keys.view_mut().into_slice()?;
            for (rank, run) in sorted.runs(0..given.len()).enumerate() {
                distinct[rank] = given[sorted.positions[run.start] as usize];
                if let Some(counts) = &mut counts {
                    counts[rank] = run.len() as i32;
                }
                *length += 1;
            }
        });
        Ok(())
    }
}

#[cfg(feature = "gpu")]
mod gpu {
    use super::{Ints, Operator, Result, Tensor, Unique};
    use crate::lines::params::{Keys, THREADS};
    use fbgemm_codegen::{DeviceType, Kernel};
    use fbgemm_gpu::{Pairs, Sort, Stream};
    use fbgemm_segments::check::gpu::{Checks, checks};
    use fbgemm_segments::{DeviceInts, SortedKeys};
    use std::ptr::null_mut;

    /// The keys or entries that a block has at once.
    const TILE: usize = 2048;
    const BLOCKS_PER_SM: usize = 4;
    /// Tiles of long runs are slow, and several waves of blocks even that out.
    const WAVES: usize = 4;
    /// The most tallies that stay in L2.
    const MAX_TALLIES: usize = 1 << 22;
    /// Beyond this many for each key, going over the tallies costs more than a sort.
    const TALLIES_PER_KEY: usize = 8;

    #[derive(Kernel)]
    #[kernel(file = "unique.cu", constants(THREADS, TILE, BLOCKS_PER_SM))]
    #[entry(unique_start(UniqueKeys), threads = THREADS)]
    #[entry(unique_tally(UniqueKeys), threads = THREADS)]
    #[entry(unique_count(UniqueKeys), threads = THREADS)]
    #[entry(unique_gather(UniqueKeys), threads = THREADS)]
    #[entry(unique_few(UniqueKeys), threads = THREADS)]
    struct UniqueKernel;

    #[repr(C)]
    #[derive(DeviceType)]
    struct UniqueKeys {
        checks: Checks,
        given: DeviceInts,
        largest: i64,
        /// How often each key from 0 to the largest occurs. If it is null, the entries are the sorted keys.
        tallies: *mut u32,
        sorted: SortedKeys,
        /// The sort's input, and what it needs cleared. A block that sorts by itself puts its result there.
        sort_keys: *mut u8,
        positions: *mut u32,
        sort_zeros: *mut u64,
        sort_words: usize,
        /// The distinct keys among each block's entries. One block needs none.
        block_counts: *mut u32,
        keys: *mut u8,
        length: *mut i32,
        counts: *mut i32,
        entries: u32,
        block_tiles: u32,
    }

    pub(super) fn run(op: &Operator<'_>, keys: &Ints<'_>, largest: usize, result: &mut Unique) -> Result<()> {
        let count = keys.len();
        let is_few = (1..=TILE).contains(&count);
        let is_tallied = !is_few && result.order.is_none() && largest < MAX_TALLIES.min(TALLIES_PER_KEY * count);
        let entries = if is_tallied { largest + 1 } else { count };
        let entry_size = Keys::size(largest);
        let values = result.order.as_ref().map_or(null_mut(), Tensor::data);
        Stream::run(op, |stream| {
            let key_tiles = count.div_ceil(TILE);
            let entry_tiles = entries.div_ceil(TILE);
            let wave = BLOCKS_PER_SM * stream.info().num_sms;
            let blocks = key_tiles.max(entry_tiles).min(WAVES * wave);
            // SAFETY: only kernels see it.
            let scratch = unsafe { stream.scratch(entries * entry_size + blocks * size_of::<u32>())? };
            let mut params = UniqueKeys {
                checks: checks(op, stream),
                given: keys.device(),
                largest: largest as i64,
                tallies: null_mut(),
                sorted: SortedKeys::new(scratch.data(), count, entry_size == 8),
                sort_keys: null_mut(),
                positions: null_mut(),
                sort_zeros: null_mut(),
                sort_words: 0,
                block_counts: scratch.data::<u8>().wrapping_add(entries * entry_size).cast(),
                keys: result.keys.data(),
                length: result.length.data(),
                counts: result.counts.as_ref().map_or(null_mut(), Tensor::data),
                entries: entries as u32,
                block_tiles: entry_tiles.div_ceil(blocks.max(1)) as u32,
            };
            // SAFETY: the kernels clamp each key to the largest, and the scratch memory has the entries. Every list has
            // an element per key, and there are no more distinct keys than that. `unique_start` clears what the sort
            // needs, and each dependent launch first waits for the one before it.
            unsafe {
                if is_few {
                    params.sort_keys = scratch.data();
                    params.positions = values;
                    return stream.launch_pdl(UniqueKernel.unique_few(), 1, 0, &params);
                }
                if is_tallied {
                    params.tallies = scratch.data();
                    stream.zero(scratch.data(), entries * entry_size)?;
                    stream.launch(UniqueKernel.unique_tally(), key_tiles.min(wave), &params)?;
                } else {
                    let sort = Sort::new(stream, Pairs { keys: scratch.data(), values }, count, Keys::bits(largest))?;
                    let (zeros, zero_bytes) = sort.zeros();
                    params.sort_keys = sort.input().keys;
                    params.positions = sort.input().values;
                    params.sort_zeros = zeros.cast();
                    params.sort_words = zero_bytes / size_of::<u64>();
                    stream.launch_pdl(UniqueKernel.unique_start(), key_tiles, 0, &params)?;
                    sort.run_zeroed(stream)?;
                }
                stream.launch_pdl(UniqueKernel.unique_count(), blocks, 0, &params)?;
                stream.launch_pdl(UniqueKernel.unique_gather(), blocks, 0, &params)
            }
        })
    }
}
