//! A vector times a segment for each head: products with one row, one column or one term.

#[cfg(feature = "gpu")]
use super::gpu;
use super::{Operand, Product, cpu, matrix};
use crate::offsets::Offsets;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::Operator;

/// The checked arguments.
struct Heads<'a> {
    v: Dense<'a>,
    a: Dense<'a>,
    offsets: Offsets<'a>,
    heads: usize,
    /// Of a vector, and of a head's rows.
    length: usize,
    width: usize,
}

impl<'a> Heads<'a> {
    fn new(op: &Operator<'_>, v: View<'a>, a_values: View<'a>, a_offsets: View<'a>) -> Result<Self> {
        let (a, [rows, columns]) = matrix(op, "a_values", a_values, None)?;
        let (v, [vectors, length]) = matrix(op, "v", v, Some(a_values.dtype()))?;
        let offsets = Offsets::new(op, "a_offsets", a_offsets, rows)?;
        let heads = if vectors == 0 && offsets.segments() == 0 { 1 } else { vectors / offsets.segments().max(1) };
        if heads == 0 || heads * offsets.segments() != vectors || columns % heads != 0 {
            let expected = format_args!("{} rows times a number of heads that divides {columns}", offsets.segments());
            return Err(Error::invalid("v", expected, format_args!("{vectors} rows")));
        }
        Ok(Self { v, a, offsets, heads, length, width: columns / heads })
    }

    /// A contiguous tensor with a vector of `len` for each segment and head, each as one row in memory.
    fn vectors(&self, view: View<'_>, len: usize, across: bool) -> Operand {
        Operand { per_head: len, ..Operand::dense(view, [self.heads, len], across) }
    }

    /// A tensor like `a_values`.
    fn segments(&self, view: View<'_>, across: bool) -> Operand {
        Operand { per_head: self.width, ..Operand::jagged(view, across) }
    }

    fn multiply(
        &self,
        op: &Operator<'_>,
        operands: [Operand; 3],
        extents: [usize; 3],
        jagged_terms: bool,
    ) -> Result<()> {
        let [left, right, result] = operands;
        let [rows, columns, terms] = extents;
        let offsets = &self.offsets;
        let heads = self.heads;
        let dtype = self.a.view().dtype();
        on_device!(run(op, &Product { left, right, result, offsets, jagged_terms, rows, columns, terms, heads, dtype }))
    }
}

/// For each segment and each of `H` heads, a vector of `v` times that head's columns of the segment.
///
/// `v` has shape `[segments * H, L]`, `a_values` has `[rows, H * D]`, and the result has `[segments * H, D]`. Only a
/// segment's first `L` rows count. The type is `f32`, `f16` or `bf16`, and sums are in `f32`.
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
#[doc(alias = "batched_dense_vec_jagged_2d_mul")]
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
        let it = Heads::new(op, v, a_values, a_offsets)?;
        // SAFETY: a product writes all of its result, or fails.
        let output = unsafe { op.uninit(v.dtype(), &[v.shape()[0], it.width])? };
        let left = it.vectors(it.v.view(), it.length, false);
        let right = it.segments(it.a.view(), true);
        it.multiply(op, [left, right, it.vectors(output.view(), it.width, false)], [1, it.width, it.length], true)?;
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
        let it = Heads::new(op, v, a_values, a_offsets)?;
        validate::shape("gradient", &gradient, &[v.shape()[0], it.width])?;
        let (gradient, _) = matrix(op, "gradient", gradient, Some(v.dtype()))?;
        // SAFETY: a product writes all of its result, or fails.
        let (of_v, of_a) = unsafe { (op.uninit(v.dtype(), v.shape())?, op.uninit(v.dtype(), a_values.shape())?) };

        let left = it.segments(it.a.view(), false);
        let right = it.vectors(gradient.view(), it.width, false);
        let column = Operand { pitch: 1, ..it.vectors(of_v.view(), it.length, false) };
        it.multiply(op, [left, right, column], [it.length, 1, it.width], false)?;

        let left = it.vectors(it.v.view(), it.length, true);
        let right = it.vectors(gradient.view(), it.width, true);
        it.multiply(op, [left, right, it.segments(of_a.view(), false)], [it.length, it.width, 1], false)?;
        Ok((of_v, of_a))
    })
}
