//! The gradient of the tables as a list of rows.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::clip::Limit;
use crate::gradient::Gradient;
use crate::update::store_gradients;
use fbgemm_core::internal::{Operator, on_device};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_tbe_common::{Plan, RowsMut, Saved};

/// What [`sparse_gradient`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct SparseGradient {
    /// The rows' I64 linear indices: their numbers among the rows of all tables, ascending.
    pub rows: Tensor,
    /// Their gradients, as `[rows, dim]` in the tables' type, or in F32 if that has 8 bits.
    pub values: Tensor,
}

/// The gradient of the rows that a forward call touched, for an optimizer elsewhere. All tables must have one embedding
/// dim.
///
/// The result's size depends on the data, so a GPU is waited for. `max_gradient` is as in
/// [`Optimizer`](crate::Optimizer).
///
/// # Errors
/// As for [`backward`](crate::backward), and if the tables' embedding dims differ.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_common::{Batch, Plan};
/// use fbgemm_tbe_training_backward::sparse_gradient;
/// use fbgemm_tbe_training_forward::{Options, forward};
///
/// let context = Context::cpu();
/// let plan = Plan::builder().table(3, 1).build()?;
/// let (_, saved) = forward(&context, &plan, &[0.0f32; 3], &Batch::new(&[2, 0, 2], &[0, 3]), Options::new())?;
/// let gradient = sparse_gradient(&context, &plan, &saved, View::from(&[1.5f32]).reshape(&[1, 1])?, None)?;
/// assert_eq!(context.to_vec::<i64>(&gradient.rows)?, [0, 2]);
/// assert_eq!(context.to_vec::<f32>(&gradient.values)?, [1.5, 3.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn sparse_gradient<'a>(
    context: &Context,
    plan: &Plan,
    saved: &Saved<'_>,
    grad_output: impl Into<View<'a>>,
    max_gradient: Option<f32>,
) -> Result<SparseGradient> {
    let grad_output = grad_output.into();
    Operator::run(context, "tbe_sparse_gradient", |op| {
        if let Some(t) = plan.tables().iter().position(|table| table.dim != plan.max_dim()) {
            let expected = format_args!("{}, as a sparse gradient has one embedding dim", plan.max_dim());
            return Err(Error::invalid(format_args!("tables[{t}].dim"), expected, plan.tables()[t].dim));
        }
        saved.check(context, plan, &grad_output)?;
        let distinct = on_device!(distinct(op, plan, saved))?;
        // SAFETY: each address is that of its own row of `values`, which outlives the call.
        let rows = unsafe { RowsMut::addressed(distinct.addresses.view(), false) };
        store_gradients(
            context,
            plan,
            rows,
            saved,
            Gradient::new(context, grad_output, max_gradient.map(Limit::of_all))?,
        )?;
        Ok(SparseGradient { rows: distinct.rows, values: distinct.values })
    })
}

struct Distinct {
    rows: Tensor,
    values: Tensor,
    /// Where in `values` the row of each sorted lookup is.
    addresses: Tensor,
}

impl Distinct {
    fn zeros(context: &Context, plan: &Plan, saved: &Saved<'_>, count: usize) -> Result<Self> {
        let rows = context.zeros(DType::I64, &[count])?;
        let values = context.zeros(plan.gradient_dtype(), &[count, plan.max_dim()])?;
        Ok(Self { rows, values, addresses: context.zeros(DType::I64, &[saved.layout().lookups])? })
    }
}

fn row_bytes(plan: &Plan) -> usize {
    plan.max_dim() * plan.gradient_dtype().size()
}
