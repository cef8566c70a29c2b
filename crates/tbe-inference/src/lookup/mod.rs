//! The lookup.

mod cpu;
pub(crate) mod described;
#[cfg(feature = "gpu")]
mod gpu;

pub use cpu::stored_rows;

use crate::Plan;
use fbgemm_core::internal::{Operator, on_device};
use fbgemm_core::{Context, DType, Error, Result, Tensor, ViewMut};
use fbgemm_quantize::{Format, quantize, quantize_mixed};
use fbgemm_tbe_common::internal::batch::Checked;
use fbgemm_tbe_common::internal::{Plane, Resolver, warning_counter};
use fbgemm_tbe_common::{Batch, Pooling, Rows};

const NAME: &str = "tbe_inference";

/// The optional arguments of [`lookup`].
#[derive(Debug, Default)]
#[must_use]
pub struct Options<'a> {
    warning: Option<ViewMut<'a>>,
}

impl<'a> Options<'a> {
    /// None of them.
    pub fn new() -> Self {
        Self::default()
    }

    /// One I64 that becomes the number of this call's repairs, if the plan's bounds check is `Warning`.
    pub fn with_warning(self, count: impl Into<ViewMut<'a>>) -> Self {
        Self { warning: Some(count.into()) }
    }
}

/// Checked arguments.
struct Call<'a> {
    plan: &'a Plan,
    batch: Checked<'a>,
    rows: Resolver,
    /// Whether the buffer of all tables, or each address, allows vector loads.
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    aligned: bool,
    warning: Option<ViewMut<'a>>,
}

impl<'a> Call<'a> {
    fn new(context: &Context, plan: &'a Plan, rows: Rows<'a>, batch: &Batch<'a>, options: Options<'a>) -> Result<Self> {
        let batch = Checked::new(context, &plan.shapes, batch)?;
        let plane = Plane { name: "weights", dtype: DType::U8, len: plan.bytes() };
        let aligned = rows.is_aligned();
        let rows = rows.resolver_of(context, None, plane, batch.lookups)?;
        Ok(Self {
            plan,
            batch,
            rows,
            aligned,
            warning: warning_counter(context, plan.bounds_check(), options.warning)?,
        })
    }
}

/// Looks up and pools a batch. `tables` is the U8 buffer of all tables. It writes neither that nor the batch.
///
/// ```text
///             feature 0   feature 1
/// sample 0  [ . . . . . | . . . ]     pooled: [samples, sum of the features' dims]
/// sample 1  [ . . . . . | . . . ]     unpooled: [indices, dim]
/// ```
///
/// Rows are added in F32, in an order that depends only on the batch and the kind of device. Index -1, a pruned row,
/// adds nothing and counts in the length of a mean; [`BoundsCheck`](crate::BoundsCheck) has the rules for bad indices
/// and offsets. A row with NaN or an infinity in it, or in its scale or bias, affects only the bags that have it. Sums
/// too large for the output become infinite.
///
/// In a U8 output each feature's values are `[a byte per value | f32 scale | f32 bias]`, as in [`Format::int8`].
///
/// # Errors
/// If a tensor's type, shape or device does not fit the plan and the context, or the bounds check is `Fatal` and fails.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_inference::{Batch, Options, Plan, Pooling, RowType, lookup, quantize_rows};
///
/// let context = Context::cpu();
/// let plan = Plan::builder().table(2, 1, RowType::Int8).pooling(Pooling::Mean).build()?;
/// let tables = quantize_rows(&context, &plan, 0, View::from(&[2.0f32, 7.0]).reshape(&[2, 1])?)?;
/// let output = lookup(&context, &plan, &tables, &Batch::new(&[0, 1, -1], &[0, 3]), Options::new())?;
/// assert_eq!(context.to_vec::<f32>(&output)?, [3.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn lookup<'a>(
    context: &Context,
    plan: &Plan,
    tables: impl Into<Rows<'a>>,
    batch: &Batch<'_>,
    options: Options<'_>,
) -> Result<Tensor> {
    run(context, plan, tables.into(), batch, options)
}

fn run(context: &Context, plan: &Plan, rows: Rows<'_>, batch: &Batch<'_>, options: Options<'_>) -> Result<Tensor> {
    Operator::run(context, NAME, |_| {
        let options = Options { warning: options.warning };
        let call = Call::new(context, plan, rows, batch, options)?;
        if plan.output_dtype() == DType::U8 && call.batch.output_shape.len() == 1 {
            let sentence = "`batch_sizes` are given, but a pooled output of type u8 cannot have variable batch sizes";
            return Err(Error::bad_argument("batch_sizes", sentence));
        }
        // SAFETY: both back ends write every bag, or every lookup if there is no pooling.
        let output = unsafe { context.uninit(plan.shapes.output_dtype(), &call.batch.output_shape)? };
        on_device!(run(context, call, &output))?;
        if plan.output_dtype() == DType::U8 { to_codes(context, &plan.shapes, &output) } else { Ok(output) }
    })
}

fn to_codes(context: &Context, plan: &fbgemm_tbe_common::Plan, values: &Tensor) -> Result<Tensor> {
    if plan.pooling() == Pooling::None {
        return quantize(context, values, &Format::int8());
    }
    let columns = plan.features().iter().map(|feature| feature.column).chain([plan.output_width()]);
    let starts: Vec<_> = columns.enumerate().map(|(f, column)| (column + 8 * f) as i64).collect();
    quantize_mixed(context, values, &upload(context, &starts)?)
}

/// A copy on the context's device that does not wait for a GPU.
fn upload(context: &Context, list: &[i64]) -> Result<Tensor> {
    #[cfg(feature = "gpu")]
    if context.device() != fbgemm_core::Device::Cpu {
        return fbgemm_gpu::Stream::run(context, |stream| stream.upload_as(list, DType::I64, &[list.len()]));
    }
    context.copy(list)
}
