//! Replacing rows in place.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::Plan;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, View, ViewMut};
use fbgemm_segments::{Ints, Operator};

/// Replaces the rows `indices` of one table by `rows`, which is `[indices, row bytes]` as
/// [`quantize_rows`](crate::quantize_rows) gives it. Index -1, a pruned row, is skipped.
///
/// Of equal indices the CPU keeps the last, and a GPU may mix them.
///
/// # Errors
/// If a tensor's type, shape or device does not fit, or an index is outside the table. The CPU then changes nothing,
/// and a GPU skips that row.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_inference::{Batch, Options, Plan, RowType, lookup, quantize_rows, update_rows};
///
/// let context = Context::cpu();
/// let plan = Plan::builder().table(3, 1, RowType::Int8).build()?;
/// let mut tables = vec![0u8; plan.bytes()];
/// let row = quantize_rows(&context, &plan, 0, View::from(&[5.0f32]).reshape(&[1, 1])?)?;
/// update_rows(&context, &plan, &mut tables, 0, &[2], &row)?;
/// let output = lookup(&context, &plan, &tables, &Batch::new(&[1, 2], &[0, 1, 2]), Options::new())?;
/// assert_eq!(context.to_vec::<f32>(&output)?, [0.0, 5.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn update_rows<'a, 'b, 'c>(
    context: &Context,
    plan: &Plan,
    tables: impl Into<ViewMut<'a>>,
    table: usize,
    indices: impl Into<View<'b>>,
    rows: impl Into<View<'c>>,
) -> Result<()> {
    let tables = tables.into();
    let indices = indices.into();
    let rows = rows.into();
    Operator::run(context, "update_rows", |op| {
        let layout = plan.layout(table)?;
        validate::storage("weights", &tables.view(), DType::U8, plan.bytes(), op)?;
        let own = tables.reshape(&[plan.bytes()])?.slice(layout.start, layout.table.rows * layout.row_bytes)?;
        replace_rows(op, own.reshape(&[layout.table.rows, layout.row_bytes])?, indices, rows)
    })
}

/// As [`update_rows`], for one table as `[rows, row bytes]`.
pub fn replace_rows(context: &Context, table: ViewMut<'_>, indices: View<'_>, rows: View<'_>) -> Result<()> {
    Operator::run(context, "update_rows", |op| {
        let indices = Ints::vector(op, "indices", indices)?;
        let [_, row_bytes] = validate::axes("table", &table.view())?;
        validate::storage("table", &table.view(), DType::U8, table.view().len(), op)?;
        validate::shape("rows", &rows, &[indices.len(), row_bytes])?;
        if row_bytes == 0 {
            return Err(Error::bad_argument("table", "`table` has rows of no bytes"));
        }
        scatter_rows(op, bytes(op, "rows", rows)?.view(), Some(&indices), table, row_bytes)
    })
}

pub(crate) fn bytes<'a>(op: &Operator<'_>, name: &str, view: View<'a>) -> Result<Dense<'a>> {
    validate::device(name, &view, op)?;
    validate::dtype(name, &view, &[DType::U8])?;
    Dense::new(op, view)
}

/// Copies each row of the contiguous bytes `from` to the start of the row of `to` that `indices` names, or else to that
/// of its own number. Those have `row_bytes` each, which is at least as many.
pub(crate) fn scatter_rows(
    op: &Operator<'_>,
    from: View<'_>,
    indices: Option<&Ints<'_>>,
    to: ViewMut<'_>,
    row_bytes: usize,
) -> Result<()> {
    let [count, used] = validate::axes("rows", &from)?;
    assert!(used <= row_bytes && indices.map_or(to.view().len() / row_bytes, Ints::len) == count);
    on_device!(scatter(op, from, indices, to, row_bytes))
}

/// The arguments of FBGEMM's `emb_inplace_update`, whose tables are described by tensors instead of a plan.
#[allow(missing_docs)]
pub struct Described<'a> {
    /// The tables placed on the device or the host, and those in managed memory.
    pub buffers: [ViewMut<'a>; 2],
    pub placements: View<'a>,
    pub starts: View<'a>,
    pub types: View<'a>,
    pub columns: View<'a>,
    pub bytes: View<'a>,
    pub tables: View<'a>,
    pub rows: View<'a>,
    pub offsets: View<'a>,
    pub row_alignment: usize,
    /// The cached copies of rows, and the line of each update or -1.
    pub cache: Option<(ViewMut<'a>, View<'a>)>,
}

/// [`Described`] with its types and shapes checked. A buffer that is empty is `None`.
struct Updates<'a> {
    dev_weights: Option<ViewMut<'a>>,
    uvm_weights: Option<ViewMut<'a>>,
    cache: Option<ViewMut<'a>>,
    placements: Ints<'a>,
    starts: Ints<'a>,
    types: Dense<'a>,
    columns: Ints<'a>,
    bytes: Dense<'a>,
    tables: Ints<'a>,
    rows: Ints<'a>,
    offsets: Ints<'a>,
    lines: Option<Ints<'a>>,
    cache_lines: usize,
    line_bytes: usize,
    row_alignment: usize,
}

/// As [`update_rows`], for rows of any tables. A table ends where the next one in its buffer starts.
pub fn update_described(context: &Context, given: Described<'_>) -> Result<()> {
    Operator::run(context, "emb_inplace_update", |op| {
        if !(1..=1 << 16).contains(&given.row_alignment) {
            return Err(Error::invalid("row_alignment", "from 1 to 65536", given.row_alignment));
        }
        let (cache, lines) = given.cache.filter(|(cache, lines)| !cache.view().is_empty() && !lines.is_empty()).unzip();
        let [cache_lines, line_bytes] =
            cache.as_ref().map_or(Ok([0, 0]), |cache| validate::axes("lxu_cache_weights", &cache.view()))?;
        let [dev_weights, uvm_weights] = given.buffers;
        let updates = Updates {
            dev_weights: unless_empty(op, "dev_weights", Some(dev_weights))?,
            uvm_weights: unless_empty(op, "uvm_weights", Some(uvm_weights))?,
            cache: unless_empty(op, "lxu_cache_weights", cache)?,
            placements: Ints::vector(op, "weights_placements", given.placements)?,
            starts: Ints::vector(op, "weights_offsets", given.starts)?,
            types: bytes(op, "weights_tys", given.types)?,
            columns: Ints::vector(op, "D_offsets", given.columns)?,
            bytes: bytes(op, "update_weights", given.bytes)?,
            tables: Ints::vector(op, "update_table_indices", given.tables)?,
            rows: Ints::vector(op, "update_row_indices", given.rows)?,
            offsets: Ints::vector(op, "update_offsets", given.offsets)?,
            lines: lines.map(|lines| Ints::vector(op, "lxu_cache_locations", lines)).transpose()?,
            cache_lines,
            line_bytes,
            row_alignment: given.row_alignment,
        };
        let tables = updates.starts.len();
        let count = updates.rows.len();
        updates.placements.require_len(tables)?;
        validate::len("weights_tys", &given.types, tables)?;
        updates.columns.require_len(tables + 1)?;
        if let Some(lines) = &updates.lines {
            lines.require_len(count)?;
        }
        updates.tables.require_len(count)?;
        // The closing offset is optional.
        if updates.offsets.len() != count {
            updates.offsets.require_len(count + 1)?;
        }
        on_device!(described(op, updates))
    })
}

/// Checks a buffer of bytes.
fn unless_empty<'a>(op: &Operator<'_>, name: &str, buffer: Option<ViewMut<'a>>) -> Result<Option<ViewMut<'a>>> {
    let buffer = buffer.filter(|buffer| !buffer.view().is_empty());
    if let Some(buffer) = &buffer {
        bytes(op, name, buffer.view())?;
    }
    Ok(buffer)
}
