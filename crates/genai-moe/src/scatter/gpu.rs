//! Launches `scatter.cu`, or has Hopper's copy engine do the sums.

use crate::kernels::SCATTER;
use crate::paired::{self, Rows};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{Grid, Pairs, Sort, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator};

const THREADS: u32 = 128;
/// The most indices that are searched and not sorted.
const FEW: usize = 1024;
/// From this many elements on, the copy engine is faster than the search.
const LARGE: usize = 1 << 18;

#[repr(C)]
struct Params {
    rows: paired::gpu::Rows,
    pairs: Pairs,
    wide_keys: u32,
}

#[repr(C)]
struct Padded {
    checks: Checks,
    counts: DeviceInts,
    total: *mut i64,
    sources: *mut i64,
    experts_per_rank: usize,
    rows: usize,
}

fn grid(threads: usize) -> Grid {
    Grid::covering(threads, THREADS as usize, THREADS)
}

/// The number of tokens, and the source's row for each index.
pub(super) fn padded_sources(
    op: &Operator<'_>,
    counts: &Ints<'_>,
    ranks: usize,
    rows: usize,
) -> Result<(Tensor, Tensor)> {
    // SAFETY: the kernel clamps the counts, and writes all of both results.
    Stream::run(op, |stream| unsafe {
        let results = (op.uninit(DType::I64, &[1])?, op.uninit(DType::I64, &[rows])?);
        let total = results.0.data();
        let sources = results.1.data();
        let experts_per_rank = counts.len() / ranks;
        let params =
            Padded { checks: checks(op, stream), counts: counts.device(), total, sources, experts_per_rank, rows };
        stream.launch_untyped(SCATTER.general(), "find_padded_sources", grid(rows + 1), &params).map(|()| results)
    })
}

/// # Safety
/// The rows must be live on the operator's GPU, and nothing else may use the table.
pub(super) unsafe fn run(op: &Operator<'_>, rows: &Rows<'_>, any_order: bool) -> Result<()> {
    let count = rows.indices.len();
    let kernel = SCATTER.general();
    // SAFETY: the caller's promise. Each kernel checks the indices, and the scratch memory holds a pair for each.
    Stream::run(op, |stream| unsafe {
        if any_order && (count > FEW || count * rows.width >= LARGE) && rows.suit_bulk(stream) {
            return rows.move_in_bulk(op, stream, true);
        }
        let pairs = Pairs { keys: std::ptr::null_mut(), values: std::ptr::null_mut() };
        let mut params = Params { rows: rows.device(op, stream), pairs, wide_keys: 0 };
        if count <= FEW {
            let lanes = rows.width.div_ceil(8).max(1).next_multiple_of(stream.info().warp);
            return stream.launch_untyped(kernel, "add_by_search", grid(count * lanes), &params);
        }
        let bits = (rows.rows + 1).next_power_of_two().trailing_zeros().max(1);
        let scratch = stream.scratch(count.saturating_mul(12))?;
        let sorted = Pairs { keys: scratch.data(), values: scratch.data::<u32>().add(2 * count) };
        let sort = Sort::new(stream, sorted, count, bits)?;
        (params.pairs, params.wide_keys) = (sort.input(), u32::from(bits > 32));
        stream.launch_untyped(kernel, "key_indices", grid(count), &params)?;
        sort.run(stream)?;
        stream.launch_untyped(
            kernel,
            "add_sorted",
            grid(count * rows.width.div_ceil(8)),
            &Params { pairs: sorted, ..params },
        )
    })
}
