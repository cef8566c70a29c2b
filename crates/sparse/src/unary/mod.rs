//! Pooled embeddings of width one, with a set of tables for each of several tasks.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, SUMMABLE, check, gather, rows_of, scatter_add};

/// Bags of indices into tables that lie back to back.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct UnaryLookups<'a> {
    /// The first row of each table, and the end of the last.
    pub table_offsets: View<'a>,
    /// The bounds of the bags: the first table's for each sample, then the second's. They start at 0, and
    /// the indices after the last are ignored.
    pub offsets: View<'a>,
    /// Rows, counted from the start of their table.
    pub indices: View<'a>,
}

impl<'a> UnaryLookups<'a> {
    /// Lookups from three lists of `i32` or `i64`.
    pub fn new(table_offsets: impl Into<View<'a>>, offsets: impl Into<View<'a>>, indices: impl Into<View<'a>>) -> Self {
        Self { table_offsets: table_offsets.into(), offsets: offsets.into(), indices: indices.into() }
    }
}

/// Lookups whose lists have the right lengths. On the CPU, both lists of offsets are checked.
struct Batch<'a> {
    table_offsets: Ints<'a>,
    offsets: Ints<'a>,
    indices: Ints<'a>,
    tables: usize,
    samples: usize,
    /// Of all tables together.
    rows: usize,
}

impl<'a> Batch<'a> {
    fn new(op: &Operator<'_>, lookups: &UnaryLookups<'a>, rows: usize) -> Result<Self> {
        let table_offsets = Ints::squeezed(op, "table_offsets", lookups.table_offsets)?.closed()?;
        let offsets = Ints::squeezed(op, "offsets", lookups.offsets)?.closed()?;
        let indices = Ints::squeezed(op, "indices", lookups.indices)?;
        let tables = table_offsets.len() - 1;
        let bags = offsets.len() - 1;
        if !bags.is_multiple_of(tables) {
            let sentence = format_args!("the {bags} bags of `offsets` do not divide among {tables} tables");
            return Err(Error::bad_argument("offsets", sentence));
        }
        if op.device() == fbgemm_core::Device::Cpu {
            check::offsets(op, &table_offsets, rows)?;
            check::offsets(op, &offsets, indices.len())?;
            check::within(offsets.name(), 0, offsets.host()?.get(0), 0, 0)?;
        }
        Ok(Self { table_offsets, offsets, indices, tables, samples: bags / tables.max(1), rows })
    }
}

/// The sum of each bag's weights for each task, in the shape `[tasks, samples, tables]`.
///
/// `weights` has a row for each task, with an element for each row of every table, of a floating-point type.
///
/// # Errors
/// If offsets decrease or leave their list, or an index is outside its table.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_sparse::{UnaryLookups, unary_embeddings};
///
/// let context = Context::cpu();
/// // One task and one sample, with the rows 0 and 1 of one table and row 0 of another.
/// let lookups = UnaryLookups::new(&[0, 2, 3], &[0, 2, 3], &[0, 1, 0]);
/// let sums = unary_embeddings(&context, View::from(&[1.0f32, 2.0, 10.0]).reshape(&[1, 3])?, &lookups)?;
/// assert_eq!(context.to_vec::<f32>(&sums)?, [3.0, 10.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "batched_unary_embeddings")]
pub fn unary_embeddings<'a>(
    context: &Context,
    weights: impl Into<View<'a>>,
    lookups: &UnaryLookups<'_>,
) -> Result<Tensor> {
    Operator::run(context, "batched_unary_embeddings", |op| {
        let weights = weights.into();
        validate::dtype("weight", &weights, SUMMABLE)?;
        let (tasks, rows) = rows_of(op, "weight", &weights)?;
        let batch = Batch::new(op, lookups, rows)?;
        let weights = Dense::new(op, weights)?;
        // SAFETY: both back ends write every sum, or fail.
        let sums = unsafe { op.uninit(weights.view().dtype(), &[tasks, batch.samples, batch.tables])? };
        on_device!(pool(op, &batch, weights.view(), &sums))?;
        Ok(sums)
    })
}

/// The gradient of the weights of [`unary_embeddings`], in the shape `[tasks, rows]`, given that of its result.
///
/// A device adds in the same order on every run.
///
/// # Errors
/// As for [`unary_embeddings`], and if `gradient` has another shape than that result.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_sparse::{UnaryLookups, unary_embeddings_backward};
///
/// let context = Context::cpu();
/// let lookups = UnaryLookups::new(&[0, 2], &[0, 2], &[1, 1]);
/// let gradient = unary_embeddings_backward(&context, View::from(&[1.5f32]).reshape(&[1, 1, 1])?, &lookups, 2)?;
/// assert_eq!(context.to_vec::<f32>(&gradient)?, [0.0, 3.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn unary_embeddings_backward<'a>(
    context: &Context,
    gradient: impl Into<View<'a>>,
    lookups: &UnaryLookups<'_>,
    rows: usize,
) -> Result<Tensor> {
    Operator::run(context, "batched_unary_embeddings_backward", |op| {
        let gradient = gradient.into();
        let batch = Batch::new(op, lookups, rows)?;
        let (tasks, _) = rows_of(op, "gradient", &gradient)?;
        validate::shape("gradient", &gradient, &[tasks, batch.samples, batch.tables])?;
        if batch.samples == 0 {
            return op.zeros(gradient.dtype(), &[tasks, rows]);
        }
        // Bad offsets on a GPU leave elements unwritten.
        let list = || op.zeros(DType::I64, &[batch.indices.len()]);
        let bags = list()?;
        let targets = list()?;
        on_device!(locate(op, &batch, &bags, &targets))?;
        // With the tasks side by side, one sort of the indices serves them all.
        let gradient = Dense::new(op, gradient)?;
        let by_bag = transposed(gradient.view().reshape(&[tasks, batch.samples * batch.tables])?)?;
        let terms = gather(op, "gradient", by_bag, &Ints::owned(op, "offsets", bags)?)?;
        // The indices after the last bag have a row of their own, which is dropped.
        let sums =
            scatter_add(op, "gradient", terms.view(), &Ints::owned(op, "indices", targets)?, rows.saturating_add(1))?;
        op.copy(transposed(sums.view().narrow(0, 0, rows)?)?)
    })
}

fn transposed(matrix: View<'_>) -> Result<View<'_>> {
    let shape = matrix.shape();
    let strides = matrix.strides();
    // SAFETY: these are the matrix's own elements.
    unsafe {
        View::from_raw_parts(
            matrix.as_ptr(),
            matrix.dtype(),
            matrix.device(),
            &[shape[1], shape[0]],
            &[strides[1], strides[0]],
        )
    }
}
