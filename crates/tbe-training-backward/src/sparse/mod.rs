//! The gradient of the tables as a list of rows.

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
    /// The rows' I64 numbers among the rows of all tables, ascending.
    pub rows: Tensor,
    /// Their gradients, as `[rows, width]` in the tables' type.
    pub values: Tensor,
}

/// The gradient of the rows that a forward call touched, for an optimizer elsewhere. All tables must have one width.
///
/// The result's size depends on the data, so a GPU is waited for. `max_gradient` is as in [`Optimizer`](crate::Optimizer).
///
/// # Errors
/// As for [`backward`](crate::backward), and if the tables' widths differ.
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
            let expected = format_args!("{}, as a sparse gradient has one width", plan.max_dim());
            return Err(Error::invalid(format_args!("tables[{t}].dim"), expected, plan.tables()[t].dim));
        }
        saved.check(context, plan, &grad_output)?;
        let distinct = on_device!(distinct(op, plan, saved))?;
        // SAFETY: each address is that of its row's own place in `values`, which outlives the call.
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
        let values = context.zeros(plan.table_dtype(), &[count, plan.max_dim()])?;
        Ok(Self { rows, values, addresses: context.zeros(DType::I64, &[saved.layout().lookups])? })
    }
}

fn row_bytes(plan: &Plan) -> usize {
    plan.max_dim() * plan.table_dtype().size()
}

mod cpu {
    use super::{Distinct, row_bytes};
    use fbgemm_core::{Context, Result};
    use fbgemm_tbe_common::{Plan, Saved};

    pub(super) fn distinct(context: &Context, plan: &Plan, saved: &Saved<'_>) -> Result<Distinct> {
        let keys = saved.on_host()?.keys;
        let lookups = saved.layout().lookups;
        let starts = |at: usize| keys.get(at) < plan.rows() && (at == 0 || keys.get(at - 1) != keys.get(at));
        let mut distinct = Distinct::zeros(context, plan, saved, (0..lookups).filter(|&at| starts(at)).count())?;
        let values = distinct.values.data::<u8>().expose_provenance();
        let rows = distinct.rows.view_mut().into_slice::<i64>()?;
        let mut seen = 0usize;
        for (at, address) in distinct.addresses.view_mut().into_slice::<i64>()?.iter_mut().enumerate() {
            if starts(at) {
                rows[seen] = keys.get(at) as i64;
                seen += 1;
            }
            *address = (values + seen.saturating_sub(1) * row_bytes(plan)) as i64;
        }
        Ok(distinct)
    }
}

#[cfg(feature = "gpu")]
mod gpu {
    use super::{Distinct, row_bytes};
    use crate::kernels::DISTINCT;
    use fbgemm_core::Result;
    use fbgemm_gpu::{Grid, Stream};
    use fbgemm_segments::{Operator, SortedKeys, rank_runs};
    use fbgemm_tbe_common::{Plan, Saved};

    const THREADS: u32 = 256;

    #[repr(C)]
    struct Params {
        keys: SortedKeys,
        ranks: *const u32,
        rows: *mut u64,
        values: *mut u8,
        addresses: *mut u64,
        row_bytes: u32,
    }

    pub(super) fn distinct(op: &Operator<'_>, plan: &Plan, saved: &Saved<'_>) -> Result<Distinct> {
        Stream::run(op, |stream| {
            let layout = saved.layout();
            let keys = SortedKeys::new(saved.on_device().pairs.keys, layout.lookups, layout.has_wide_keys());
            let keys = keys.below(plan.rows() as u64);
            // SAFETY: `saved` has a key of that width for each lookup.
            let ranks = unsafe { rank_runs(op, stream, keys)? };
            let count = op.to_vec::<i32>(ranks.view().narrow(0, layout.lookups, 1)?)?[0] as usize;
            let distinct = Distinct::zeros(op, plan, saved, count)?;
            let params = Params {
                keys,
                ranks: ranks.data(),
                rows: distinct.rows.data(),
                values: distinct.values.data(),
                addresses: distinct.addresses.data(),
                row_bytes: row_bytes(plan) as u32,
            };
            let grid = Grid::covering(layout.lookups, 4 * THREADS as usize, THREADS);
            // SAFETY: no rank is above `count`, and there is an address per lookup.
            unsafe { stream.launch_untyped(DISTINCT.general(), "number_rows", grid, &params)? };
            Ok(distinct)
        })
    }
}
