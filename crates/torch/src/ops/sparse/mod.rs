//! The operators of fbgemm-sparse.

mod bucketize;
mod permute;
mod select;
mod sums;

use crate::call::Call;
use crate::stack::Operator;
use crate::tensor::TorchTensor;
use fbgemm::{Context, Result, View};

pub static GROUPS: &[&[Operator]] = &[bucketize::OPERATORS, permute::OPERATORS, select::OPERATORS, sums::OPERATORS];

/// Runs `body` on these arguments, on the device of the first.
fn with<const N: usize, T>(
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
