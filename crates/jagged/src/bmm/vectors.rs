//! A vector times a segment for each head: GEMMs in which M, N or K is one.

#[cfg(feature = "gpu")]
use super::gpu;
use super::{Bmm, Major, Operand, cpu, matrix};
use crate::offsets::Offsets;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::Operator;

/// The checked arguments.
struct Operands<'a> {
    v: Dense<'a>,
    values: Dense<'a>,
    offsets: Offsets<'a>,
    heads: usize,
    /// The elements of a vector.
    length: usize,
    /// The columns of a head.
    width: usize,
}

impl<'a> Operands<'a> {
    fn new(op: &Operator<'_>, v: View<'a>, a_values: View<'a>, a_offsets: View<'a>) -> Result<Self> {
        let (values, [rows, columns]) = matrix(op, "a_values", a_values, None)?;
        let (v, [vectors, length]) = matrix(op, "v", v, Some(a_values.dtype()))?;
        let offsets = Offsets::new(op, "a_offsets", a_offsets, rows)?;
        let heads = if vectors == 0 && offsets.segments() == 0 { 1 } else { vectors / offsets.segments().max(1) };
        if heads == 0 || heads * offsets.segments() != vectors || columns % heads != 0 {
            let segments = offsets.segments();
            let sentence = format_args!(
                "`v` has {vectors} rows, but needs {segments} times a number of heads that divides {columns}"
            );
            return Err(Error::bad_argument("v", sentence));
        }
        Ok(Self { v, values, offsets, heads, length, width: columns / heads })
    }

    /// A contiguous tensor with a vector of `len` for each segment and head, each as one row in memory.
    fn vectors(&self, view: View<'_>, len: usize, major: Major) -> Operand {
        Operand { per_head: len, ..Operand::batched(view, self.heads * len, len, major) }
    }

    /// A tensor like `a_values`.
    fn segments(&self, view: View<'_>, major: Major) -> Operand {
        Operand { per_head: self.width, ..Operand::jagged(view, major) }
    }
}

/// For each segment and each of `H` heads, a vector of `v` times that head's columns of the segment.
///
/// `v` has shape `[segments * H, L]`, `a_values` has `[rows, H * D]`, and the result has `[segments * H, D]`. Only a
/// segment's first `L` rows count. The type is `f32`, `f16` or `bf16`, and accumulation is in `f32`.
///
/// # Errors
/// If the [offsets](crate#offsets) are bad, or the shapes or types do not fit each other.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::vector_product;
///
/// let context = Context::cpu();
/// let v = View::from(&[1.0f32, 10.0]).reshape(&[1, 2])?;
/// let rows = View::from(&[1.0f32, 2.0, 3.0, 4.0]).reshape(&[2, 2])?;
/// assert_eq!(context.to_vec::<f32>(&vector_product(&context, v, rows, &[0, 2])?)?, [31.0, 42.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "batched_dense_vec_jagged_2d_mul", alias = "gemv")]
pub fn vector_product<'a>(
    context: &Context,
    v: impl Into<View<'a>>,
    a_values: impl Into<View<'a>>,
    a_offsets: impl Into<View<'a>>,
) -> Result<Tensor> {
    let v = v.into();
    let a_values = a_values.into();
    let a_offsets = a_offsets.into();
    Operator::run(context, "batched_dense_vec_jagged_2d_mul", |op| {
        let operands = Operands::new(op, v, a_values, a_offsets)?;
        // SAFETY: a GEMM writes all of C, or fails.
        let output = unsafe { op.uninit(v.dtype(), &[v.shape()[0], operands.width])? };
        let bmm = Bmm {
            a: operands.vectors(operands.v.view(), operands.length, Major::K),
            b: operands.segments(operands.values.view(), Major::Mn),
            c: operands.vectors(output.view(), operands.width, Major::K),
            offsets: &operands.offsets,
            jagged_k: true,
            m: 1,
            n: operands.width,
            k: operands.length,
            heads: operands.heads,
            dtype: v.dtype(),
        };
        on_device!(run(op, &bmm))?;
        Ok(output)
    })
}

/// The gradients of `v` and of `a_values` in [`vector_product`], from that of its result.
///
/// # Errors
/// As for that function, and if `gradient` does not have its result's shape and type.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::vector_product_backward;
///
/// let context = Context::cpu();
/// let v = View::from(&[1.0f32, 10.0]).reshape(&[1, 2])?;
/// let rows = View::from(&[3.0f32, 4.0]).reshape(&[2, 1])?;
/// let gradient = View::from(&[2.0f32]).reshape(&[1, 1])?;
/// let (of_v, of_rows) = vector_product_backward(&context, gradient, v, rows, &[0, 2])?;
/// assert_eq!(context.to_vec::<f32>(&of_v)?, [6.0, 8.0]);
/// assert_eq!(context.to_vec::<f32>(&of_rows)?, [2.0, 20.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "batched_dense_vec_jagged_2d_mul_backward")]
pub fn vector_product_backward<'a>(
    context: &Context,
    gradient: impl Into<View<'a>>,
    v: impl Into<View<'a>>,
    a_values: impl Into<View<'a>>,
    a_offsets: impl Into<View<'a>>,
) -> Result<(Tensor, Tensor)> {
    let gradient = gradient.into();
    let v = v.into();
    let a_values = a_values.into();
    let a_offsets = a_offsets.into();
    Operator::run(context, "batched_dense_vec_jagged_2d_mul_backward", |op| {
        let operands = Operands::new(op, v, a_values, a_offsets)?;
        validate::shape("gradient", &gradient, &[v.shape()[0], operands.width])?;
        let (gradient, _) = matrix(op, "gradient", gradient, Some(v.dtype()))?;
        // SAFETY: a GEMM writes all of C, or fails.
        let grad_v = unsafe { op.uninit(v.dtype(), v.shape())? };
        // SAFETY: as above.
        let grad_values = unsafe { op.uninit(v.dtype(), a_values.shape())? };

        // The segment times the gradient as a column.
        let for_v = Bmm {
            a: operands.segments(operands.values.view(), Major::K),
            b: operands.vectors(gradient.view(), operands.width, Major::K),
            c: Operand { pitch: 1, ..operands.vectors(grad_v.view(), operands.length, Major::K) },
            offsets: &operands.offsets,
            jagged_k: false,
            m: operands.length,
            n: 1,
            k: operands.width,
            heads: operands.heads,
            dtype: v.dtype(),
        };
        on_device!(run(op, &for_v))?;

        // The outer product of the vector and the gradient.
        let for_values = Bmm {
            a: operands.vectors(operands.v.view(), operands.length, Major::Mn),
            b: operands.vectors(gradient.view(), operands.width, Major::Mn),
            c: operands.segments(grad_values.view(), Major::K),
            n: operands.width,
            k: 1,
            ..for_v
        };
        on_device!(run(op, &for_values))?;
        Ok((grad_v, grad_values))
    })
}
