//! Sets pruned rows, and their row-wise optimizer state, to zero.

use fbgemm_core::internal::{on_device, validate};
use fbgemm_core::{DType, Result, View, ViewMut};
use fbgemm_segments::{Ints, Operator};

/// The tables' values of one kind.
pub struct Split<'a> {
    pub device: ViewMut<'a>,
    pub host: ViewMut<'a>,
    /// Each feature's `EmbeddingLocation`, and where its table starts in the buffer of that.
    pub placements: View<'a>,
    pub starts: View<'a>,
}

/// The cache of the tables that are reset.
pub struct ResetCache<'a> {
    pub tags: View<'a>,
    pub lines: ViewMut<'a>,
    /// The key of each feature's first row.
    pub first_keys: View<'a>,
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
    pub cache: Option<ResetCache<'a>>,
}

/// The names of the fields of a [`Split`] in errors.
struct SplitNames {
    device: &'static str,
    host: &'static str,
    placements: &'static str,
    starts: &'static str,
}

const WEIGHTS: SplitNames = SplitNames {
    device: "dev_weights",
    host: "uvm_weights",
    placements: "weights_placements",
    starts: "weights_offsets",
};
const MOMENTUM: SplitNames = SplitNames {
    device: "momentum1_dev",
    host: "momentum1_uvm",
    placements: "momentum1_placements",
    starts: "momentum1_offsets",
};

struct CheckedSplit<'a> {
    device: ViewMut<'a>,
    host: ViewMut<'a>,
    placements: Ints<'a>,
    starts: Ints<'a>,
    dtype: DType,
}

impl<'a> CheckedSplit<'a> {
    fn new(op: &Operator<'_>, split: Split<'a>, names: &SplitNames, dtype: DType, features: usize) -> Result<Self> {
        let Split { device, host, placements, starts } = split;
        for (name, buffer) in [(names.device, device.view()), (names.host, host.view())] {
            if !buffer.is_empty() {
                validate::storage(name, &buffer, dtype, buffer.len(), op)?;
            }
        }
        validate::len(names.placements, &placements, features)?;
        validate::len(names.starts, &starts, features)?;
        let placements = Ints::new(op, names.placements, placements)?;
        let starts = Ints::new(op, names.starts, starts)?;
        Ok(Self { device, host, placements, starts, dtype })
    }
}

struct Checked<'a> {
    weights: CheckedSplit<'a>,
    momentum: CheckedSplit<'a>,
    columns: Ints<'a>,
    rows: Ints<'a>,
    row_offsets: Ints<'a>,
    features: Ints<'a>,
    buffers: Ints<'a>,
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    cache: Option<ResetCache<'a>>,
}

/// Rows become zero both in their tables and in the cache.
pub fn reset_rows(op: &Operator<'_>, reset: Reset<'_>) -> Result<()> {
    let columns = Ints::offsets(op, "D_offsets", reset.columns)?;
    let device = reset.weights.device.view();
    let dtype = if device.is_empty() { reset.weights.host.view().dtype() } else { device.dtype() };
    validate::one_of("dev_weights", dtype, validate::FLOATS)?;
    let checked = Checked {
        weights: CheckedSplit::new(op, reset.weights, &WEIGHTS, dtype, columns.len() - 1)?,
        momentum: CheckedSplit::new(op, reset.momentum, &MOMENTUM, DType::F32, columns.len() - 1)?,
        columns,
        rows: Ints::new(op, "pruned_indices", reset.rows)?,
        row_offsets: Ints::offsets(op, "pruned_indices_offsets", reset.row_offsets)?,
        features: Ints::new(op, "logical_table_ids", reset.features)?,
        buffers: Ints::new(op, "buffer_ids", reset.buffers)?,
        cache: reset.cache,
    };
    checked.buffers.require_len(checked.features.len())?;
    on_device!(run(op, checked))
}

mod cpu {
    use super::{Checked, CheckedSplit, Operator, Result};
    use fbgemm_segments::check;

    /// `MANAGED` and `MANAGED_CACHING` in `EmbeddingLocation`.
    const IN_HOST_BUFFER: [i64; 2] = [1, 2];

    pub(super) fn run(op: &Operator<'_>, mut checked: Checked<'_>) -> Result<()> {
        check::offsets(op, &checked.columns, 1 << 31)?;
        check::offsets(op, &checked.row_offsets, checked.rows.len())?;
        check::indices(op, &checked.features, checked.columns.len() - 1)?;
        check::indices(op, &checked.buffers, checked.row_offsets.len() - 1)?;
        // The first pass only checks, so that an error leaves everything as it was.
        for_each_row(&mut checked, |_| {})?;
        for_each_row(&mut checked, |row| row.fill(0))
    }

    /// Calls `visit` with the bytes of the weights, and of the momentum, of each listed row.
    fn for_each_row(checked: &mut Checked<'_>, visit: impl Fn(&mut [u8])) -> Result<()> {
        let columns = checked.columns.host()?;
        let rows = checked.rows.host()?;
        let row_offsets = checked.row_offsets.host()?;
        let features = checked.features.host()?;
        let buffers = checked.buffers.host()?;
        for i in 0..features.len() {
            let feature = features.get(i) as usize;
            let buffer = buffers.get(i) as usize;
            let visit_split = |split: &mut CheckedSplit<'_>, dim: usize| -> Result<()> {
                let size = split.dtype.size();
                let in_host = IN_HOST_BUFFER.contains(&split.placements.host()?.get(feature));
                let bytes = if in_host { split.host.reborrow() } else { split.device.reborrow() }.into_bytes()?;
                let len = bytes.len() / size;
                let start = check::within(split.starts.name(), feature, split.starts.host()?.get(feature), 0, len)?;
                let table_rows = (len - start).checked_div(dim).unwrap_or(0);
                for position in row_offsets.get(buffer) as usize..row_offsets.get(buffer + 1) as usize {
                    let row = check::index(checked.rows.name(), position, rows.get(position), table_rows)?;
                    visit(&mut bytes[(start + row * dim) * size..][..dim * size]);
                }
                Ok(())
            };
            visit_split(&mut checked.weights, (columns.get(feature + 1) - columns.get(feature)) as usize)?;
            visit_split(&mut checked.momentum, 1)?;
        }
        Ok(())
    }
}

#[cfg(feature = "gpu")]
pub(super) mod gpu {
    use super::{Checked, CheckedSplit, Ints, Operator, Result};
    use crate::lines::params::{Lines, blocks_for};
    use crate::lxu::LxuKernel;
    use crate::lxu::lines::with_rows;
    use fbgemm_codegen::DeviceType;
    use fbgemm_gpu::Stream;
    use fbgemm_segments::DeviceInts;
    use fbgemm_segments::check::gpu::{Checks, checks};

    /// A buffer on the device and one in host memory, with the start of each feature's table and which of the two has
    /// it.
    #[repr(C)]
    #[derive(DeviceType)]
    struct SplitBuffers {
        device: *mut u8,
        host: *mut u8,
        device_len: usize,
        host_len: usize,
        placements: DeviceInts,
        starts: DeviceInts,
    }

    impl SplitBuffers {
        fn new(split: &mut CheckedSplit<'_>) -> Self {
            Self {
                device: split.device.as_mut_ptr(),
                host: split.host.as_mut_ptr(),
                device_len: split.device.view().len(),
                host_len: split.host.view().len(),
                placements: split.placements.device(),
                starts: split.starts.device(),
            }
        }
    }

    #[repr(C)]
    #[derive(DeviceType)]
    pub(in crate::lxu) struct ResetRows {
        checks: Checks,
        weights: SplitBuffers,
        momentum: SplitBuffers,
        lines: Lines,
        columns: DeviceInts,
        rows: DeviceInts,
        row_offsets: DeviceInts,
        features: DeviceInts,
        buffers: DeviceInts,
        first_keys: DeviceInts,
        element_bytes: u32,
    }

    pub(super) fn run(op: &Operator<'_>, mut checked: Checked<'_>) -> Result<()> {
        let dtype = checked.weights.dtype;
        let mut lines = bytemuck::Zeroable::zeroed();
        let mut first_keys = None;
        if let Some(cache) = &mut checked.cache {
            lines = with_rows(op, cache.tags, &mut cache.lines, dtype)?;
            first_keys = Some(Ints::new(op, "cache_hash_size_cumsum", cache.first_keys)?);
        }
        Stream::run(op, |stream| {
            let params = ResetRows {
                checks: checks(op, stream),
                weights: SplitBuffers::new(&mut checked.weights),
                momentum: SplitBuffers::new(&mut checked.momentum),
                lines,
                columns: checked.columns.device(),
                rows: checked.rows.device(),
                row_offsets: checked.row_offsets.device(),
                features: checked.features.device(),
                buffers: checked.buffers.device(),
                first_keys: DeviceInts::or_none(first_keys.as_ref()),
                element_bytes: dtype.size() as u32,
            };
            let blocks = blocks_for(checked.rows.len() * stream.info().warp).min(8 * stream.info().num_sms);
            // SAFETY: the kernel checks each number that it follows against the lengths here.
            unsafe { stream.launch(LxuKernel.lxu_reset(), blocks, &params) }
        })
    }
}
