//! Sparse features: bags of values, with their lengths.

use fbgemm_core::{Error, Result, Tensor, View};
use fbgemm_segments::{Operator, rows_of};

/// Bags of values that lie back to back, as one feature's bags for each sample and then the next feature's.
///
/// ```text
/// lengths  2     0  1  3
/// values   a b      c  d e f
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Bags<'a> {
    /// The length of each bag, as `i32` or `i64`.
    pub lengths: View<'a>,
    /// The values, along the first axis.
    pub values: View<'a>,
    /// Something of any type for each value, along the first axis.
    pub weights: Option<View<'a>>,
}

impl<'a> Bags<'a> {
    /// Bags without weights.
    pub fn new(lengths: impl Into<View<'a>>, values: impl Into<View<'a>>) -> Self {
        Self { lengths: lengths.into(), values: values.into(), weights: None }
    }

    /// Sets the weights.
    #[must_use]
    pub fn with_weights(mut self, weights: impl Into<View<'a>>) -> Self {
        self.weights = Some(weights.into());
        self
    }

    /// Checks that any weights have this many rows.
    pub(crate) fn check_weights(&self, op: &Operator<'_>, rows: usize) -> Result<()> {
        match self.weights {
            Some(weights) if rows_of(op, "weights", &weights)?.0 != rows => {
                let found = format_args!("of shape {:?}", weights.shape());
                Err(Error::invalid("weights", format_args!("{rows} rows long, one for each value"), found))
            }
            _ => Ok(()),
        }
    }
}

/// [`Bags`] that an operator has made. Each tensor has the type of the one that it came from.
#[derive(Debug)]
#[non_exhaustive]
pub struct OwnedBags {
    /// The length of each bag.
    pub lengths: Tensor,
    /// The values.
    pub values: Tensor,
    /// The weights, if there were any.
    pub weights: Option<Tensor>,
}

impl OwnedBags {
    /// Borrows the tensors.
    pub fn view(&self) -> Bags<'_> {
        Bags { weights: self.weights.as_ref().map(Tensor::view), ..Bags::new(&self.lengths, &self.values) }
    }
}
