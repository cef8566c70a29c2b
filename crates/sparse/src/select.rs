//! Gathering rows by index, from one table or from many at once.

use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Lookup, Operator, gather_all, rows_of, scatter_add_all, with_rows};

/// For each pair of a table and its indices, the rows that they name: `table[indices]`.
///
/// Tables are of any type, with their rows along the first axis. On a GPU, one launch serves 32 of them.
///
/// ```
/// use fbgemm_core::{Context, View};
///
/// let context = Context::cpu();
/// let table = View::from(&[1.0f32, 2.0, 3.0, 4.0]).reshape(&[2, 2])?;
/// let gathered = fbgemm_sparse::select_rows(&context, &[(table, View::from(&[1, 1, 0]))])?;
/// assert_eq!(context.to_vec::<f32>(&gathered[0])?, [3.0, 4.0, 3.0, 4.0, 1.0, 2.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
///
/// # Errors
/// If an index is negative, or not below the rows of its table.
#[doc(alias = "index_select_dim0")]
#[doc(alias = "group_index_select_dim0")]
pub fn select_rows(context: &Context, tables: &[(View<'_>, View<'_>)]) -> Result<Vec<Tensor>> {
    let name = if tables.len() == 1 { "index_select_dim0" } else { "group_index_select_dim0" };
    Operator::run(context, name, |op| {
        let parts = tables.iter().map(|&(table, indices)| Part::new(op, "input", table, indices, None));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let lookups: Vec<_> =
            parts.iter().map(|part| Lookup::whole(&part.indices, part.input.view(), part.result.view())).collect();
        // SAFETY: each result is new, and has a row for each index.
        unsafe { gather_all(op, &lookups)? };
        Ok(parts.into_iter().map(|part| part.result).collect())
    })
}

/// The gradients of the tables of [`select_rows`], given for each the gradient of its result, its indices and its rows.
///
/// A device adds in the same order on every run. Sums are kept in `f32`, or in `f64` for that type.
///
/// # Errors
/// As for [`select_rows`], and if a gradient is not of a floating-point type or lacks a row for each index.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_sparse::select_rows_backward;
///
/// let context = Context::cpu();
/// let gradients = select_rows_backward(&context, &[(View::from(&[1.0f32, 2.0, 4.0]), View::from(&[1, 1, 0]), 3)])?;
/// assert_eq!(context.to_vec::<f32>(&gradients[0])?, [4.0, 3.0, 0.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn select_rows_backward(context: &Context, gradients: &[(View<'_>, View<'_>, usize)]) -> Result<Vec<Tensor>> {
    Operator::run(context, "index_select_dim0_backward", |op| {
        let parts =
            gradients.iter().map(|&(gradient, indices, rows)| Part::new(op, "gradient", gradient, indices, Some(rows)));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let lookups: Vec<_> =
            parts.iter().map(|part| Lookup::whole(&part.indices, part.result.view(), part.input.view())).collect();
        // SAFETY: each result is new, and each gradient has a row for each index.
        unsafe { scatter_add_all(op, &lookups)? };
        Ok(parts.into_iter().map(|part| part.result).collect())
    })
}

/// One table's tensors. The result is still to be written.
struct Part<'a> {
    input: Dense<'a>,
    indices: Ints<'a>,
    result: Tensor,
}

impl<'a> Part<'a> {
    /// The result has `rows` rows, and the input one for each index. Without `rows`, it is the result that has those.
    fn new(op: &Operator<'_>, name: &str, input: View<'a>, indices: View<'a>, rows: Option<usize>) -> Result<Self> {
        let indices = Ints::vector(op, "indices", indices)?;
        let (input_rows, _) = rows_of(op, name, &input)?;
        if rows.is_some() {
            indices.require_len(input_rows)?;
        }
        // SAFETY: callers write every row, or drop the tensor.
        let result = unsafe { op.uninit(input.dtype(), &with_rows(input.shape(), rows.unwrap_or(indices.len())))? };
        Ok(Self { input: Dense::new(op, input)?, indices, result })
    }
}

/// One of several tables that lie back to back in a list, as do their indices in another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PackedTable {
    /// The number of rows.
    pub rows: usize,
    /// The elements of each row.
    pub width: usize,
    /// The number of indices.
    pub indices: usize,
}

impl PackedTable {
    /// A table of `rows` by `width` elements, from which `indices` rows are gathered.
    pub fn new(rows: usize, width: usize, indices: usize) -> Self {
        Self { rows, width, indices }
    }
}

/// The order of the rows that [`select_packed_rows`] returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RowOrder {
    /// All those of the first table, then all those of the second.
    #[default]
    ByTable,
    /// The first of each table, then the second of each. Every table must have as many indices.
    ByIndex,
}

/// As [`select_rows`], for tables that lie back to back in `values`. The result is one list.
///
/// # Errors
/// If the sizes in `tables` do not add up to those of `values` and `indices`, or an index is outside its table.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::{PackedTable, RowOrder, select_packed_rows};
///
/// let context = Context::cpu();
/// let tables = [PackedTable::new(2, 2, 1), PackedTable::new(2, 1, 1)];
/// let values = [1.0f32, 2.0, 3.0, 4.0, /* second table */ 5.0, 6.0];
/// let gathered = select_packed_rows(&context, &values, &[1, 0], &tables, RowOrder::ByTable)?;
/// assert_eq!(context.to_vec::<f32>(&gathered)?, [3.0, 4.0, 5.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "batch_index_select_dim0")]
pub fn select_packed_rows<'a>(
    context: &Context,
    values: impl Into<View<'a>>,
    indices: impl Into<View<'a>>,
    tables: &[PackedTable],
    order: RowOrder,
) -> Result<Tensor> {
    Operator::run(context, "batch_index_select_dim0", |op| {
        packed(op, values.into(), indices.into(), tables, order, false)
    })
}

/// The gradient of the values of [`select_packed_rows`], given that of its result. See [`select_rows_backward`].
///
/// # Errors
/// As for [`select_packed_rows`], and if the gradient is not of a floating-point type.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::{PackedTable, RowOrder, select_packed_rows_backward};
///
/// let context = Context::cpu();
/// let tables = [PackedTable::new(2, 1, 2)];
/// let gradient = select_packed_rows_backward(&context, &[1.0f32, 2.0], &[1, 1], &tables, RowOrder::ByTable)?;
/// assert_eq!(context.to_vec::<f32>(&gradient)?, [0.0, 3.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn select_packed_rows_backward<'a>(
    context: &Context,
    gradient: impl Into<View<'a>>,
    indices: impl Into<View<'a>>,
    tables: &[PackedTable],
    order: RowOrder,
) -> Result<Tensor> {
    Operator::run(context, "batch_index_select_dim0_backward", |op| {
        packed(op, gradient.into(), indices.into(), tables, order, true)
    })
}

fn packed(
    op: &Operator<'_>,
    input: View<'_>,
    indices: View<'_>,
    tables: &[PackedTable],
    order: RowOrder,
    backward: bool,
) -> Result<Tensor> {
    // A size that saturates fits no tensor.
    let sum = |size: fn(&PackedTable) -> usize| tables.iter().map(size).fold(0, usize::saturating_add);
    let elements = sum(|t| t.rows.saturating_mul(t.width));
    let gathered = sum(|t| t.indices.saturating_mul(t.width));
    let name = if backward { "gradient" } else { "inputs" };
    validate::device(name, &input, op)?;
    validate::len(name, &input, if backward { gathered } else { elements })?;
    let indices = Ints::new(op, "indices", indices)?;
    indices.require_len(sum(|table| table.indices))?;
    if let Some(pair) = tables.windows(2).find(|pair| order == RowOrder::ByIndex && pair[0].indices != pair[1].indices)
    {
        let sentence = format_args!(
            "`input_num_indices` must be the same for all tables if the result is ordered by index, but has {} and {}",
            pair[0].indices, pair[1].indices
        );
        return Err(Error::bad_argument("input_num_indices", sentence));
    }
    let dense = Dense::new(op, input)?;
    // SAFETY: the lookups below cover the whole result.
    let result = unsafe { op.uninit(input.dtype(), &[if backward { elements } else { gathered }])? };
    let from = dense.view().as_ptr().cast_mut();
    let dtype = input.dtype();
    let all_widths = sum(|table| table.width);
    let mut table = if backward { result.data() } else { from };
    let mut gathered = if backward { from } else { result.data() };
    let mut lookups = Vec::with_capacity(tables.len());
    let mut first = 0;
    for &PackedTable { rows, width, indices: count } in tables {
        let step = if order == RowOrder::ByIndex { width } else { count * width };
        if count > 0 || (backward && rows > 0) {
            let stride = if count > 1 && order == RowOrder::ByIndex { all_widths } else { width };
            lookups.push(Lookup { indices: &indices, first, count, dtype, table, rows, width, gathered, stride });
        }
        first += count;
        table = table.wrapping_add(rows * width * dtype.size());
        gathered = gathered.wrapping_add(step.wrapping_mul(dtype.size()));
    }
    // SAFETY: the sizes add up to those of the three tensors, and the parts of the new one are disjoint.
    unsafe { if backward { scatter_add_all(op, &lookups) } else { gather_all(op, &lookups) } }?;
    Ok(result)
}
