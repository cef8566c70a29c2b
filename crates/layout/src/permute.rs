//! Puts the features of one matrix in another order.

use crate::columns::{self, Pieces, Way};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, check};

/// An order of the features of a matrix.
///
/// ```text
/// input    a a b b b c     offset_dim_list      0 2 5 6
/// output   c a a b b b     permute_list         2 0 1
///                          inv_offset_dim_list  0 1 3 6
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Permutation<'a> {
    /// The first column of each feature in the input, and the end of the last.
    pub offset_dim_list: View<'a>,
    /// The feature at each place of the output.
    pub permute_list: View<'a>,
    /// The first column of each place in the output, and the end of the last.
    pub inv_offset_dim_list: View<'a>,
}

impl<'a> Permutation<'a> {
    /// The three lists, on the device of the matrices. They are checked when they are used.
    pub fn new(
        offset_dim_list: impl Into<View<'a>>,
        permute_list: impl Into<View<'a>>,
        inv_offset_dim_list: impl Into<View<'a>>,
    ) -> Self {
        Self {
            offset_dim_list: offset_dim_list.into(),
            permute_list: permute_list.into(),
            inv_offset_dim_list: inv_offset_dim_list.into(),
        }
    }

    /// `width` is that of the result. Without one it is the last offset in the output.
    fn apply(&self, op: &Operator<'_>, name: &str, matrix: View<'_>, way: Way, width: Option<usize>) -> Result<Tensor> {
        let offsets = Ints::offsets(op, "offset_dim_list", self.offset_dim_list)?;
        let order = Ints::vector(op, "permute_list", self.permute_list)?;
        let permuted_offsets = Ints::offsets(op, "inv_offset_dim_list", self.inv_offset_dim_list)?;
        permuted_offsets.require_len(order.len() + 1)?;
        let width = check::total(op, &permuted_offsets, "inv_offset_dim_list", width)?.value;
        if order.is_empty() && way == Way::Copy && width > 0 {
            return Err(Error::invalid("permute_list", format_args!("the features of {width} columns"), "empty"));
        }
        let pieces = Pieces::Permutation { offsets, order, permuted_offsets };
        Ok(columns::fill(op, name, &[matrix], &pieces, way, &[width])?.remove(0))
    }
}

/// The features of a matrix of any type in another order. The result has the shape of `pooled_embs`.
///
/// # Errors
/// If `permute_list` names no feature, a feature lies outside the matrix, or `inv_offset_dim_list` is not the running
/// sum of the chosen features' widths, ending at the matrix's width.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::{Permutation, permute_pooled_embs};
///
/// let (context, pooled) = (Context::cpu(), View::from(&[1.0f32, 2.0, 3.0]).reshape(&[1, 3])?);
/// let swapped = permute_pooled_embs(&context, pooled, &Permutation::new(&[0, 2, 3], &[1, 0], &[0, 1, 3]))?;
/// assert_eq!(context.to_vec::<f32>(&swapped)?, [3.0, 1.0, 2.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn permute_pooled_embs(context: &Context, pooled_embs: View<'_>, permutation: &Permutation<'_>) -> Result<Tensor> {
    Operator::run(context, "permute_pooled_embs", |op| {
        let [_, width] = validate::axes("pooled_embs", &pooled_embs)?;
        permutation.apply(op, "pooled_embs", pooled_embs, Way::Copy, Some(width))
    })
}

/// As [`permute_pooled_embs`], where features may be repeated or left out.
///
/// The result's width is the last of `inv_offset_dim_list`, so this waits for a GPU.
pub fn permute_duplicate_pooled_embs(
    context: &Context,
    pooled_embs: View<'_>,
    permutation: &Permutation<'_>,
) -> Result<Tensor> {
    Operator::run(context, "permute_duplicate_pooled_embs", |op| {
        permutation.apply(op, "pooled_embs", pooled_embs, Way::Copy, None)
    })
}

/// The gradient of either permutation for an input of `width` columns: each feature gets the sum of its places.
///
/// # Errors
/// As for [`permute_pooled_embs`], and if the gradient's type has no arithmetic.
pub fn permute_pooled_embs_backward(
    context: &Context,
    gradient: View<'_>,
    permutation: &Permutation<'_>,
    width: usize,
) -> Result<Tensor> {
    Operator::run(context, "permute_pooled_embs_backward", |op| {
        permutation.apply(op, "gradient", gradient, Way::Back, Some(width))
    })
}
