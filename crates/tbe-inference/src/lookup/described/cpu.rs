//! The CPU reads the description, and runs the loops of any lookup.

use super::{Output, Tables};
use crate::RowType;
use crate::lookup::cpu::{copy_rows, sum_rows};
use crate::lookup::to_codes;
use crate::numbers::{MANAGED, MANAGED_CACHING, SPARSE_TYPES};
use fbgemm_core::{DType, Error, Result, Tensor};
use fbgemm_segments::Operator;
use fbgemm_segments::check::{self, Violation};
use fbgemm_tbe_common::internal::Resolver;
use fbgemm_tbe_common::internal::batch::{Checked, HostBatch};
use fbgemm_tbe_common::{Batch, BoundsCheck, Pooling};

struct Feature {
    buffer: usize,
    start: usize,
    rows: usize,
    dim: usize,
    row_type: RowType,
    row_bytes: usize,
}

fn read_dim(tables: &Tables<'_>, f: usize) -> Result<usize> {
    if tables.pooling == Pooling::None {
        return Ok(tables.max_dim);
    }
    let columns = tables.columns.host()?;
    let total = tables.given.total_dim.min(i32::MAX as usize);
    let first = check::within("D_offsets", f, columns.get(f), 0, if f == 0 { 0 } else { total })?;
    let least = if f + 1 == tables.features() { tables.given.total_dim.max(first + 1) } else { first + 1 };
    Ok(check::within("D_offsets", f + 1, columns.get(f + 1), least, total)? - first)
}

fn read_features(tables: &Tables<'_>) -> Result<Vec<Feature>> {
    let placements = tables.placements.host()?;
    let starts = tables.starts.host()?;
    let types = tables.types.view().as_slice::<u8>()?;
    let buffer_of = |f: usize| usize::from(matches!(placements.get(f), MANAGED | MANAGED_CACHING));
    let read = |f: usize| {
        let row_type = SPARSE_TYPES[check::index("weights_tys", f, types[f].into(), SPARSE_TYPES.len())?];
        if matches!(tables.output, Output::Stored(stored) if stored != row_type) {
            let sentence = format_args!("`weights_tys[{f}]` is {row_type:?}, and not the type of `output_dtype`");
            return Err(Error::bad_argument("weights_tys", sentence));
        }
        let dim = read_dim(tables, f)?;
        if !(dim * row_type.bits()).is_multiple_of(8) {
            return Err(Violation::Multiple.error("diff(D_offsets)", f, dim as i64, 8 / row_type.bits() as i64));
        }
        let buffer = buffer_of(f);
        let size = tables.given.buffers[buffer].len();
        let start = check::within("weights_offsets", f, starts.get(f), 0, size)?;
        let next =
            (f + 1..tables.features()).find(|&next| buffer_of(next) == buffer && starts.get(next) > start as i64);
        let end = next.map_or(size, |next| size.min(starts.get(next) as usize));
        let row_bytes = row_type.used_bytes(dim).next_multiple_of(tables.given.row_alignment);
        Ok(Feature { buffer, start, rows: (end - start) / row_bytes, dim, row_type, row_bytes })
    };
    (0..tables.features()).map(read).collect()
}

pub(super) fn run(op: &Operator<'_>, tables: &Tables<'_>, batch: &Batch<'_>) -> Result<Tensor> {
    let features = read_features(tables)?;
    let shapes = features.iter().fold(tables.modes(), |shapes, own| shapes.table(own.rows, own.dim)).build()?;
    let checked = Checked::new(op, &shapes, batch)?;
    let batch = HostBatch::new(op, &checked)?;
    let buffers = tables.given.buffers.map(|buffer| {
        let mut rows = Resolver::NONE;
        rows.tables = buffer.as_ptr().cast_mut();
        rows
    });
    let table = |f: usize| buffers[features[f].buffer].flat_table(features[f].start, features[f].row_bytes);
    // SAFETY: each feature's rows lie inside its buffer, and have its type and dim. The sums write the whole output.
    let output = unsafe {
        if let Output::Stored(row_type) = tables.output {
            copy_rows(op, &batch, &table, row_type.used_bytes(tables.max_dim))?
        } else {
            let output = op.uninit(shapes.output_dtype(), &checked.output_shape)?;
            sum_rows(op, &batch, &table, &|f| features[f].row_type, tables.fp8, &output)?;
            output
        }
    };
    batch.bounds_errors.finish(op.name, BoundsCheck::Fatal, None)?;
    if tables.output == Output::Values(DType::U8) { to_codes(op, &shapes, &output) } else { Ok(output) }
}
