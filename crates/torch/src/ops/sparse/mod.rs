//! The operators of fbgemm-sparse.

mod bucketize;
mod lookups;
mod permute;
mod requests;
mod select;
mod sums;

use crate::call::Call;
use crate::stack::Operator;
use crate::tensor::TorchTensor;
use fbgemm::{Context, DType, Result, View};
use fbgemm_core::validate;

pub static GROUPS: &[&[Operator]] = &[
    bucketize::OPERATORS,
    lookups::OPERATORS,
    permute::OPERATORS,
    requests::OPERATORS,
    select::OPERATORS,
    sums::OPERATORS,
];

/// Runs `body` on these arguments, on the device of the first.
pub(super) fn with<const N: usize, T>(
    arguments: [(&'static str, &TorchTensor); N],
    body: impl FnOnce(&Context, [View<'_>; N]) -> Result<T>,
) -> Result<T> {
    let call = Call::on(arguments[0].0, arguments[0].1)?;
    let mut views = [call.view(arguments[0].0, arguments[0].1)?; N];
    for (view, (name, tensor)) in views.iter_mut().zip(arguments).skip(1) {
        *view = call.view(name, tensor)?;
    }
    body(&call.context, views)
}

/// The elements of a list of `i32` or `i64`. On a GPU this waits.
fn numbers(context: &Context, name: &str, list: View<'_>) -> Result<Vec<i64>> {
    validate::dtype(name, &list, validate::INDICES)?;
    match list.dtype() {
        DType::I64 => context.to_vec(list),
        _ => Ok(context.to_vec::<i32>(list)?.into_iter().map(i64::from).collect()),
    }
}
