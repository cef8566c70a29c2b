//! The operators of fbgemm-sparse.

mod bucketize;
mod lookups;
mod permute;
mod requests;
mod select;
mod sums;

use crate::contexts;
use crate::stack::Operator;
use crate::tensor::TorchTensor;
use fbgemm::{Context, DType, Result, View};
use fbgemm_core::internal::validate;

pub static GROUPS: &[&[Operator]] = &[
    bucketize::OPERATORS,
    lookups::OPERATORS,
    permute::OPERATORS,
    requests::OPERATORS,
    select::OPERATORS,
    sums::OPERATORS,
];

/// Runs `body` on these arguments, which it only reads, on the device of the first.
#[inline]
pub(super) fn with<const N: usize, T>(
    arguments: [(&'static str, &TorchTensor); N],
    body: impl FnOnce(&Context, [View<'_>; N]) -> Result<T>,
) -> Result<T> {
    // SAFETY: callers write no argument. As with torch's own operators, other threads are the user's to keep away.
    let view = |at: usize| unsafe { arguments[at].1.view(arguments[at].0) };
    let mut views = [view(0)?; N];
    for (at, own) in views.iter_mut().enumerate().skip(1) {
        *own = view(at)?;
    }
    body(&*contexts::current(views[0].device())?, views)
}

/// The elements of a list of `i32` or `i64`. On a GPU this waits.
pub(super) fn numbers(context: &Context, name: &str, list: View<'_>) -> Result<Vec<i64>> {
    validate::dtype(name, &list, validate::INDICES)?;
    match list.dtype() {
        DType::I64 => context.to_vec(list),
        _ => Ok(context.to_vec::<i32>(list)?.into_iter().map(i64::from).collect()),
    }
}
