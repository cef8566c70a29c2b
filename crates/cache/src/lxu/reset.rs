//! Sets pruned rows, and their row-wise optimizer state, to zero.

use fbgemm_core::internal::{on_device, validate};
use fbgemm_core::{DType, Result, View, ViewMut};
use fbgemm_segments::{Ints, Operator};

/// The tables' values of one kind.
pub struct Split<'a> {
    /// The buffer on the device, and that in host memory.
    pub buffers: [ViewMut<'a>; 2],
    /// Each feature's `EmbeddingLocation`, and where its table starts in that buffer.
    pub placements: View<'a>,
    pub starts: View<'a>,
}

/// For each `i`, the rows of feature `features[i]` are segment `buffers[i]` of `rows`.
pub struct Reset<'a> {
    pub weights: Split<'a>,
    pub momentum: Split<'a>,
    /// Where each feature starts in a row of output, and where the last ends.
    pub columns: View<'a>,
    pub rows: View<'a>,
    pub row_offsets: View<'a>,
    pub features: View<'a>,
    pub buffers: View<'a>,
    /// A cache's tags, its rows, and the key of each feature's first row.
    pub cache: Option<(View<'a>, ViewMut<'a>, View<'a>)>,
}

struct Checked<'a> {
    /// Of the weights and of the momentum.
    splits: [([ViewMut<'a>; 2], Ints<'a>, Ints<'a>); 2],
    /// The columns, rows, row offsets, features and buffers.
    lists: [Ints<'a>; 5],
    dtype: DType,
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    cache: Option<(View<'a>, ViewMut<'a>, View<'a>)>,
}

/// Rows become zero both at home and in the cache.
pub fn reset_rows(op: &Operator<'_>, reset: Reset<'_>) -> Result<()> {
    let columns = Ints::offsets(op, "D_offsets", reset.columns)?;
    let dtype = reset.weights.buffers[usize::from(reset.weights.buffers[0].view().is_empty())].view().dtype();
    validate::one_of("dev_weights", dtype, validate::FLOATS)?;
    let check = |split: Split<'_>, names: [&'static str; 4], dtype| -> Result<()> {
        for (buffer, name) in split.buffers.iter().zip(names).filter(|(buffer, _)| !buffer.view().is_empty()) {
            validate::storage(name, &buffer.view(), dtype, buffer.view().len(), op)?;
        }
        validate::len(names[2], &split.placements, columns.len() - 1)?;
        validate::len(names[3], &split.starts, columns.len() - 1)
    };
    let mut splits = Vec::new();
    for (mut split, names, dtype) in [
        (reset.weights, ["dev_weights", "uvm_weights", "weights_placements", "weights_offsets"], dtype),
        (reset.momentum, ["momentum1_dev", "momentum1_uvm", "momentum1_placements", "momentum1_offsets"], DType::F32),
    ] {
        let placements = split.placements;
        let starts = split.starts;
        check(Split { buffers: split.buffers.each_mut().map(ViewMut::reborrow), placements, starts }, names, dtype)?;
        splits.push((split.buffers, Ints::new(op, names[2], placements)?, Ints::new(op, names[3], starts)?));
    }
    let lists = [
        columns,
        Ints::new(op, "pruned_indices", reset.rows)?,
        Ints::offsets(op, "pruned_indices_offsets", reset.row_offsets)?,
        Ints::new(op, "logical_table_ids", reset.features)?,
        Ints::new(op, "buffer_ids", reset.buffers)?,
    ];
    lists[4].require_len(lists[3].len())?;
    let splits = [splits.remove(0), splits.remove(0)];
    on_device!(run(op, Checked { splits, lists, dtype, cache: reset.cache }))
}

mod cpu {
    use super::{Checked, Operator, Result};
    use fbgemm_segments::check;

    pub(super) fn run(op: &Operator<'_>, mut checked: Checked<'_>) -> Result<()> {
        let [columns, rows, row_offsets, features, buffers] = &checked.lists;
        check::offsets(op, columns, 1 << 31)?;
        check::offsets(op, row_offsets, rows.len())?;
        check::indices(op, features, columns.len() - 1)?;
        check::indices(op, buffers, row_offsets.len() - 1)?;
        let [columns, row_offsets, features, buffers] =
            [columns, row_offsets, features, buffers].map(|list| list.host());
        let columns = columns?;
        let row_offsets = row_offsets?;
        let features = features?;
        let buffers = buffers?;
        // The first pass only checks, so that an error leaves everything as it was.
        for (write, i) in [false, true].into_iter().flat_map(|write| (0..features.len()).map(move |i| (write, i))) {
            let feature = features.get(i) as usize;
            let buffer = buffers.get(i) as usize;
            let shapes = [((columns.get(feature + 1) - columns.get(feature)) as usize, checked.dtype.size()), (1, 4)];
            for ((sides, placements, starts), (width, size)) in checked.splits.iter_mut().zip(shapes) {
                let bytes =
                    sides[usize::from(matches!(placements.host()?.get(feature), 1 | 2))].reborrow().into_bytes()?;
                let start = check::within(starts.name(), feature, starts.host()?.get(feature), 0, bytes.len() / size)?;
                let count = (bytes.len() / size - start).checked_div(width).unwrap_or(0);
                for at in row_offsets.get(buffer) as usize..row_offsets.get(buffer + 1) as usize {
                    let row = check::index(rows.name(), at, rows.host()?.get(at), count)?;
                    bytes[(start + row * width) * size..][..if write { width * size } else { 0 }].fill(0);
                }
            }
        }
        Ok(())
    }
}

#[cfg(feature = "gpu")]
mod gpu {
    use super::{Checked, Ints, Operator, Result};
    use crate::kernels::LXU;
    use crate::lines::params::{Lines, grid};
    use crate::lxu::lines::with_rows;
    use fbgemm_gpu::Stream;
    use fbgemm_segments::DeviceInts;
    use fbgemm_segments::check::gpu::{Checks, checks};

    #[repr(C)]
    struct Split {
        buffers: [*mut u8; 2],
        lengths: [usize; 2],
        placements: DeviceInts,
        starts: DeviceInts,
    }

    #[repr(C)]
    struct Params {
        checks: Checks,
        splits: [Split; 2],
        lines: Lines,
        lists: [DeviceInts; 5],
        first_keys: DeviceInts,
        element: u32,
    }

    pub(super) fn run(op: &Operator<'_>, mut checked: Checked<'_>) -> Result<()> {
        let (lines, first_keys) = match &mut checked.cache {
            Some((tags, rows, keys)) => {
                (with_rows(op, *tags, rows, checked.dtype)?, Some(Ints::new(op, "cache_hash_size_cumsum", *keys)?))
            }
            None => (bytemuck::Zeroable::zeroed(), None),
        };
        let splits = checked.splits.each_mut().map(|(buffers, placements, starts)| Split {
            lengths: buffers.each_ref().map(|buffer| buffer.view().len()),
            buffers: buffers.each_mut().map(|buffer| buffer.as_mut_ptr()),
            placements: placements.device(),
            starts: starts.device(),
        });
        let lists = checked.lists.each_ref().map(Ints::device);
        let first_keys = DeviceInts::or_none(first_keys.as_ref());
        Stream::run(op, |stream| {
            let element = checked.dtype.size() as u32;
            let params = Params { checks: checks(op, stream), splits, lines, lists, first_keys, element };
            let grid = grid(lists[1].len * stream.info().warp).at_most(8 * stream.info().num_sms);
            // SAFETY: the kernel checks each number that it follows against the lengths here.
            unsafe { stream.launch_untyped(LXU.general(), "lxu_reset", grid, &params) }
        })
    }
}
