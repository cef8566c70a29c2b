//! Batched GEMMs in which M or K is the length of a segment.

mod cpu;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
mod vectors;

pub use vectors::{vector_product, vector_product_backward};

use crate::offsets::Offsets;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_segments::Operator;

/// Which axis of an operand is contiguous in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Major {
    /// K for A and B. C has only this order, in which N is contiguous.
    K,
    /// M for A, and N for B.
    Mn,
}

/// A matrix for each segment and head. Distances are in elements.
#[derive(Clone, Copy)]
struct Operand {
    data: *mut u8,
    /// From one row in memory to the next.
    pitch: usize,
    /// `None` if a segment's matrix begins at the segment's first row.
    per_segment: Option<usize>,
    per_head: usize,
    major: Major,
}

// SAFETY: tasks only read A and B, and write disjoint parts of C.
unsafe impl Sync for Operand {}

impl Operand {
    /// A contiguous matrix with the offsets' rows.
    fn jagged(view: View<'_>, major: Major) -> Self {
        Self { data: view.as_ptr().cast_mut(), pitch: view.shape()[1], per_segment: None, per_head: 0, major }
    }

    /// A matrix for each segment, `per_segment` elements apart.
    fn batched(view: View<'_>, per_segment: usize, pitch: usize, major: Major) -> Self {
        Self { data: view.as_ptr().cast_mut(), pitch, per_segment: Some(per_segment), per_head: 0, major }
    }
}

/// `C[m, n] = A[m, k] * B[k, n]` for each segment and head. The operands are on the device and have room for these extents.
#[derive(Clone, Copy)]
struct Bmm<'a> {
    a: Operand,
    b: Operand,
    c: Operand,
    offsets: &'a Offsets<'a>,
    /// A segment's length stands for `k` if this is set, and else for `m`, up to the number here. C's other rows are zero.
    jagged_k: bool,
    m: usize,
    n: usize,
    k: usize,
    heads: usize,
    dtype: DType,
}

/// A contiguous form of the matrix `name`, which has this type if one is given, and its extents.
pub(crate) fn matrix<'a>(
    op: &Operator<'_>,
    name: &str,
    view: View<'a>,
    dtype: Option<DType>,
) -> Result<(Dense<'a>, [usize; 2])> {
    validate::device(name, &view, op)?;
    validate::dtype(name, &view, if dtype.is_some() { dtype.as_slice() } else { FLOATS })?;
    let extents = validate::axes(name, &view)?;
    Ok((Dense::new(op, view)?, extents))
}

/// Each segment of `x_values`, of shape `[rows, K]`, times its matrix of `y`, of shape `[segments, K, N]`.
///
/// The result has shape `[rows, N]`. Only a segment's first `max_length` rows are multiplied: its other rows, and rows
/// outside all segments, are zero. The type is `f32`, `f16` or `bf16`, and accumulation is in `f32`. A `y` whose last two axes
/// are transposed is used in place.
///
/// # Errors
/// If the [offsets](crate#offsets) are bad, or the shapes or types do not fit each other.
///
/// ```
/// use fbgemm_core::{Context, View};
///
/// let context = Context::cpu();
/// let x = View::from(&[1.0f32, 2.0, 3.0]).reshape(&[3, 1])?;
/// let y = View::from(&[10.0f32, 100.0]).reshape(&[2, 1, 1])?;
/// let product = fbgemm_jagged::product(&context, x, View::from(&[0, 2, 3]), y, usize::MAX)?;
/// assert_eq!(context.to_vec::<f32>(&product)?, [10.0, 20.0, 300.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_dense_bmm", alias = "dense_bmm", alias = "gemm", alias = "matmul")]
pub fn product<'a>(
    context: &Context,
    x_values: impl Into<View<'a>>,
    x_offsets: impl Into<View<'a>>,
    y: impl Into<View<'a>>,
    max_length: usize,
) -> Result<Tensor> {
    let x_values = x_values.into();
    let x_offsets = x_offsets.into();
    let y = y.into();
    Operator::run(context, "jagged_dense_bmm", |op| {
        let (x, [rows, k]) = matrix(op, "x_values", x_values, None)?;
        let dtype = x_values.dtype();
        let offsets = &Offsets::new(op, "x_offsets", x_offsets, rows)?;
        let [.., n] = validate::axes::<3>("y", &y)?;
        validate::device("y", &y, op)?;
        validate::dtype("y", &y, &[dtype])?;
        validate::shape("y", &y, &[offsets.segments(), k, n])?;
        let copy;
        let b = match *y.strides() {
            [per_segment, pitch, 1] => Operand::batched(y, per_segment, pitch, Major::Mn),
            [per_segment, 1, pitch] => Operand::batched(y, per_segment, pitch, Major::K),
            _ => {
                copy = op.copy(y)?;
                Operand::batched(copy.view(), k * n, n, Major::Mn)
            }
        };
        // SAFETY: a GEMM writes all of C, or fails.
        let output = unsafe { op.uninit(dtype, &[rows, n])? };
        let a = Operand::jagged(x.view(), Major::K);
        let c = Operand::jagged(output.view(), Major::K);
        let m = max_length.min(rows);
        on_device!(run(op, &Bmm { a, b, c, offsets, jagged_k: false, m, n, k, heads: 1, dtype }))?;
        Ok(output)
    })
}

/// For each segment, the transpose of its rows of `x_values`, of shape `[rows, M]`, times those of `y_values`, of shape
/// `[rows, N]`.
///
/// The result has shape `[segments, M, N]`. Only a segment's first `max_length` rows count. Types are as for
/// [`product`], and each of the two functions gives the other's gradients.
///
/// # Errors
/// If the [offsets](crate#offsets) are bad, or the tensors differ in rows or type.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::transposed_product;
///
/// let context = Context::cpu();
/// let x = View::from(&[1.0f32, 2.0, 3.0]).reshape(&[3, 1])?;
/// let squares = transposed_product(&context, x, x, &[0, 2, 3], usize::MAX)?;
/// assert_eq!(context.to_vec::<f32>(&squares)?, [5.0, 9.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_jagged_bmm", alias = "jagged_bmm")]
pub fn transposed_product<'a>(
    context: &Context,
    x_values: impl Into<View<'a>>,
    y_values: impl Into<View<'a>>,
    x_offsets: impl Into<View<'a>>,
    max_length: usize,
) -> Result<Tensor> {
    let x_values = x_values.into();
    let y_values = y_values.into();
    let x_offsets = x_offsets.into();
    Operator::run(context, "jagged_jagged_bmm", |op| {
        let (x, [rows, m]) = matrix(op, "x_values", x_values, None)?;
        let dtype = x_values.dtype();
        let (y, [_, n]) = matrix(op, "y_values", y_values, Some(dtype))?;
        validate::shape("y_values", &y_values, &[rows, n])?;
        let offsets = &Offsets::new(op, "x_offsets", x_offsets, rows)?;
        let k = max_length.min(rows);
        // SAFETY: a GEMM writes all of C, or fails.
        let output = unsafe { op.uninit(dtype, &[offsets.segments(), m, n])? };
        let a = Operand::jagged(x.view(), Major::Mn);
        let b = Operand::jagged(y.view(), Major::Mn);
        let c = Operand::batched(output.view(), m * n, n, Major::K);
        on_device!(run(op, &Bmm { a, b, c, offsets, jagged_k: true, m, n, k, heads: 1, dtype }))?;
        Ok(output)
    })
}
