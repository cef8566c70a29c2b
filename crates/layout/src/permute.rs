//! Puts the features of one matrix in another order.

use crate::columns::{self, Mode, Pieces};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, check};

/// An order of the features of a matrix.
///
/// ```text
/// input    a a b b b c     offsets           0 2 5 6
/// output   c a a b b b     order             2 0 1
///                          permuted_offsets  0 1 3 6
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Permutation<'a> {
    /// The first column of each feature in the input, and the end of the last.
    pub offsets: View<'a>,
    /// The feature at each position of the output.
    pub order: View<'a>,
    /// The first column of each position in the output, and the end of the last.
    pub permuted_offsets: View<'a>,
}

impl<'a> Permutation<'a> {
    /// The three lists, on the device of the matrices. They are checked when they are used.
    pub fn new(
        offsets: impl Into<View<'a>>,
        order: impl Into<View<'a>>,
        permuted_offsets: impl Into<View<'a>>,
    ) -> Self {
        Self { offsets: offsets.into(), order: order.into(), permuted_offsets: permuted_offsets.into() }
    }

    /// `width` is that of the result. Without one it is the last offset in the output.
    fn apply(
        &self,
        op: &Operator<'_>,
        name: &str,
        matrix: View<'_>,
        mode: Mode,
        width: Option<usize>,
    ) -> Result<Tensor> {
        let offsets = Ints::squeezed(op, "offset_dim_list", self.offsets)?.closed()?;
        let order = Ints::squeezed(op, "permute_list", self.order)?;
        let permuted_offsets = Ints::squeezed(op, "inv_offset_dim_list", self.permuted_offsets)?.closed()?;
        permuted_offsets.require_len(order.len() + 1)?;
        let width = check::total(op, &permuted_offsets, "inv_offset_dim_list", width)?.value;
        if order.is_empty() && mode == Mode::Copy && width > 0 {
            let sentence = format_args!("`permute_list` is empty, but the result has {width} columns");
            return Err(Error::bad_argument("permute_list", sentence));
        }
        let pieces = Pieces::Permutation { offsets, order, permuted_offsets };
        Ok(columns::fill(op, name, &[matrix], &pieces, mode, &[width])?.remove(0))
    }
}

/// The features of a matrix of any type in another order. The result has the shape of `pooled`.
///
/// # Errors
/// If `order` names no feature, a feature lies outside the matrix, or `permuted_offsets` is not the prefix
/// sum of the chosen features' widths, ending at the matrix's width.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::{Permutation, permute_features};
///
/// let context = Context::cpu();
/// let pooled = View::from(&[1.0f32, 2.0, 3.0]).reshape(&[1, 3])?;
/// let swapped = permute_features(&context, pooled, &Permutation::new(&[0, 2, 3], &[1, 0], &[0, 1, 3]))?;
/// assert_eq!(context.to_vec::<f32>(&swapped)?, [3.0, 1.0, 2.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "permute_pooled_embs")]
pub fn permute_features<'a>(
    context: &Context,
    pooled: impl Into<View<'a>>,
    permutation: &Permutation<'_>,
) -> Result<Tensor> {
    let pooled = pooled.into();
    Operator::run(context, "permute_pooled_embs", |op| {
        let [_, width] = validate::axes("pooled_embs", &pooled)?;
        permutation.apply(op, "pooled_embs", pooled, Mode::Copy, Some(width))
    })
}

/// As [`permute_features`], where features may be repeated or left out.
///
/// The result's width is the last of `permuted_offsets`, so this waits for a GPU.
///
/// # Errors
/// As for [`permute_features`], but for the width.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::{Permutation, select_features};
///
/// let context = Context::cpu();
/// let pooled = View::from(&[1.0f32, 2.0, 3.0]).reshape(&[1, 3])?;
/// let twice = select_features(&context, pooled, &Permutation::new(&[0, 2, 3], &[1, 1], &[0, 1, 2]))?;
/// assert_eq!(context.to_vec::<f32>(&twice)?, [3.0, 3.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "permute_duplicate_pooled_embs")]
pub fn select_features<'a>(
    context: &Context,
    pooled: impl Into<View<'a>>,
    permutation: &Permutation<'_>,
) -> Result<Tensor> {
    let pooled = pooled.into();
    Operator::run(context, "permute_duplicate_pooled_embs", |op| {
        permutation.apply(op, "pooled_embs", pooled, Mode::Copy, None)
    })
}

/// The gradient of either permutation for an input of `width` columns: each feature gets the sum over its copies.
///
/// # Errors
/// As for [`permute_features`], and if the gradient's type has no arithmetic.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::{Permutation, permute_features_backward};
///
/// let context = Context::cpu();
/// let twice = Permutation::new(&[0, 2, 3], &[1, 1], &[0, 1, 2]);
/// let gradient = permute_features_backward(&context, View::from(&[1.0f32, 2.0]).reshape(&[1, 2])?, &twice, 3)?;
/// assert_eq!(context.to_vec::<f32>(&gradient)?, [0.0, 0.0, 3.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "permute_pooled_embs_backward")]
pub fn permute_features_backward<'a>(
    context: &Context,
    gradient: impl Into<View<'a>>,
    permutation: &Permutation<'_>,
    width: usize,
) -> Result<Tensor> {
    let gradient = gradient.into();
    Operator::run(context, "permute_pooled_embs_backward", |op| {
        permutation.apply(op, "gradient", gradient, Mode::Backward, Some(width))
    })
}
