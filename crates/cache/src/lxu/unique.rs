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
    pub counts: Tensor,
    /// The I32 positions that sort the input, stably.
    pub order: Tensor,
}

/// The keys must be from 0 to `largest`.
pub fn unique(op: &Operator<'_>, keys: View<'_>, largest: usize) -> Result<Unique> {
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
    let mut result = Unique { keys: list(keys.dtype())?, length, counts: list(DType::I32)?, order: list(DType::I32)? };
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
        for (to, &position) in result.order.view_mut().into_slice::<i32>()?.iter_mut().zip(&sorted.positions) {
            *to = position as i32;
        }
        let counts = result.counts.view_mut().into_slice::<i32>()?;
        let length = &mut result.length.view_mut().into_slice::<i32>()?[0];
        each_int!(keys.host()?, |given| {
            let distinct = result.keys.view_mut().into_slice()?;
            for (rank, run) in sorted.runs(0..given.len()).enumerate() {
                distinct[rank] = given[sorted.positions[run.start] as usize];
                counts[rank] = run.len() as i32;
                *length += 1;
            }
        });
        Ok(())
    }
}

#[cfg(feature = "gpu")]
pub(super) mod gpu {
    use super::{DType, Ints, Operator, Result, Unique};
    use crate::lines::params::{Keys, blocks_for};
    use crate::lxu::LxuKernel;
    use fbgemm_codegen::DeviceType;
    use fbgemm_gpu::{Pairs, Sort, Stream};
    use fbgemm_segments::check::gpu::{Checks, checks};
    use fbgemm_segments::{DeviceInts, ScanKind, SortedKeys, cumsum};

    /// The sorted keys in which a block finds runs.
    pub(in crate::lxu) const RUN_TILE: usize = 2048;

    #[repr(C)]
    #[derive(DeviceType)]
    pub(in crate::lxu) struct UniqueKeys {
        checks: Checks,
        given: DeviceInts,
        unsorted: Keys,
        sorted: SortedKeys,
        positions: *mut u32,
        /// The runs that start in each tile, and then their prefix sums. One tile needs none.
        tile_runs: *mut u32,
        keys: *mut u8,
        length: *mut i32,
        counts: *mut i32,
        /// What the sort needs cleared.
        sort_zeros: *mut u64,
        sort_words: usize,
    }

    pub(super) fn run(op: &Operator<'_>, keys: &Ints<'_>, largest: usize, result: &mut Unique) -> Result<()> {
        let count = keys.len();
        let invalid = largest + 1;
        Stream::run(op, |stream| {
            // SAFETY: only kernels see it.
            let sorted = unsafe { stream.scratch(count * Keys::size(invalid))? };
            let pairs = Pairs { keys: sorted.data(), values: result.order.data() };
            let sort = Sort::new(stream, pairs, count, Keys::bits(invalid))?;
            let (sort_zeros, zero_bytes) = sort.zeros();
            let mut params = UniqueKeys {
                checks: checks(op, stream),
                given: keys.device(),
                unsorted: Keys::new(sort.input().keys, count, invalid),
                sorted: SortedKeys::new(pairs.keys, count, Keys::size(invalid) == 8),
                positions: sort.input().values,
                tile_runs: std::ptr::null_mut(),
                keys: result.keys.data(),
                length: result.length.data(),
                counts: result.counts.data(),
                sort_zeros: sort_zeros.cast(),
                sort_words: zero_bytes / size_of::<u64>(),
            };
            // SAFETY: every list has an element per key, and there are no more distinct keys than that. The first
            // kernel clears what the sort needs.
            unsafe {
                stream.launch(LxuKernel.unique_start(), blocks_for(count), &params)?;
                sort.run_zeroed(stream)?;
                let tiles = count.div_ceil(RUN_TILE);
                let first_runs;
                if tiles > 1 {
                    let runs = op.uninit(DType::I32, &[tiles])?;
                    params.tile_runs = runs.data();
                    stream.launch(LxuKernel.unique_count(), tiles, &params)?;
                    first_runs = cumsum(op, &Ints::owned(op, "runs", runs)?, 1, ScanKind::Complete, &[tiles + 1])?;
                    params.tile_runs = first_runs.data();
                }
                stream.launch(LxuKernel.unique_gather(), tiles, &params)
            }
        })
    }
}
