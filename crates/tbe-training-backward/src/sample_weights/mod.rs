//! The gradient of per-sample weights.

use crate::gradient::Gradient;
use fbgemm_core::{Context, DType, Result, Tensor, View, on_device, validate};
use fbgemm_tbe_common::batch::Checked;
use fbgemm_tbe_common::saved::check_gradient;
use fbgemm_tbe_common::{Batch, Plan, Resolver, Rows};

/// The F32 gradient of each lookup's weight: the dot product of its row and its gradient, divided by the bag's length
/// under `Pooling::Mean`. Call it before [`backward`](crate::backward) changes the rows.
///
/// `max_gradient` is that of the [`Optimizer`](crate::Optimizer). Bad indices and offsets are read as in the forward
/// call, and not reported again.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_common::{Batch, Plan};
/// use fbgemm_tbe_training_backward::sample_weights_gradient;
///
/// let (context, plan) = (Context::cpu(), Plan::builder().table(2, 2).build()?);
/// let (table, batch) = ([1.0f32, 2.0, 3.0, 4.0], Batch::new(&[1i32, 0], &[0i32, 2]));
/// let grad_output = View::from(&[1.0f32, 10.0]).reshape(&[1, 2])?;
/// let gradient = sample_weights_gradient(&context, &plan, &table, &batch, grad_output, None)?;
/// assert_eq!(context.to_vec::<f32>(&gradient)?, [43.0, 21.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn sample_weights_gradient<'a, 'b>(
    context: &Context,
    plan: &Plan,
    rows: impl Into<Rows<'a>>,
    batch: &Batch<'_>,
    grad_output: impl Into<View<'b>>,
    max_gradient: Option<f32>,
) -> Result<Tensor> {
    let (rows, grad_output) = (rows.into(), grad_output.into());
    validate::operator("tbe_sample_weights_gradient", || {
        let batch = Checked::new(context, plan, batch)?;
        let rows = rows.resolver(context, plan, batch.lookups)?;
        check_gradient(context, &grad_output, &batch.output_shape)?;
        let gradient = Gradient::new(context, grad_output, max_gradient)?;
        let mut result = context.zeros(DType::F32, &[batch.lookups])?;
        on_device!(run(context, &Call { batch: &batch, rows, gradient }, &mut result))?;
        Ok(result)
    })
}

struct Call<'a> {
    batch: &'a Checked<'a>,
    rows: Resolver,
    gradient: Gradient<'a>,
}

mod cpu;
#[cfg(feature = "gpu")]
mod gpu {
    use super::Call;
    use crate::gradient::GradientParams;
    use crate::kernels::SAMPLE_WEIGHTS;
    use fbgemm_core::{Context, Result, Tensor};
    use fbgemm_gpu::Queue;
    use fbgemm_tbe_common::Resolver;
    use fbgemm_tbe_common::batch::{BatchParams, DeviceBatch};

    #[repr(C)]
    struct Params {
        batch: BatchParams,
        rows: Resolver,
        gradient: GradientParams,
        result: *mut f32,
        table_type: u32,
        gradient_type: u32,
    }

    pub(super) fn run(context: &Context, call: &Call<'_>, result: &mut Tensor) -> Result<()> {
        Queue::run(context, |queue| {
            let device = DeviceBatch::new(queue, call.batch)?;
            let (table_type, gradient_type) =
                (call.batch.plan.table_dtype() as u32, call.gradient.view().dtype() as u32);
            let (rows, gradient, result) = (call.rows, call.gradient.params(), result.data());
            let params = Params { batch: device.params, rows, gradient, result, table_type, gradient_type };
            let kernel = SAMPLE_WEIGHTS.with(&[table_type, gradient_type, rows.is_addressed().into()]);
            device.inspect(queue)?;
            // SAFETY: the kernel clamps every offset and index, and the result has an element per lookup.
            unsafe { queue.launch(kernel, "tbe_sample_weights", device.lookups_grid(queue, 1), &params) }
        })
    }
}
