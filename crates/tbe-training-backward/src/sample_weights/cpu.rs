//! A dot product per lookup, with the rows prefetched.

use super::Call;
use fbgemm_core::internal::HostInts;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists;
use fbgemm_core::{Context, DType, Result, Tensor};
use fbgemm_simd::{Task, Vector, dispatch, load, prefetch};
use fbgemm_tbe_common::Pooling;
use fbgemm_tbe_common::internal::batch::HostBatch;
use fbgemm_tbe_common::internal::table_types::{load_values, row_len};

const PREFETCH_DISTANCE: usize = 8;

struct Dot {
    row: *const u8,
    gradient: *const u8,
    scale: f32,
    result: *mut f32,
}

pub(super) fn run(context: &Context, call: &Call<'_>, result: &mut Tensor) -> Result<()> {
    let batch = HostBatch::new(context, call.batch)?;
    let plan = call.batch.plan;
    let result = Shared(result.data::<f32>());
    let gradient = call.gradient.params();
    let table_dtype = plan.table_dtype();
    let gradient_dtype = call.gradient.dtype();
    let requires_grad = call.features.map(HostInts::new).transpose()?;
    batch.for_each_span(context, &|span| {
        if requires_grad.is_some_and(|requires_grad| requires_grad.get(span.feature_index) == 0) {
            return Ok(());
        }
        let table = span.feature.table;
        let mut dots = lists::with_capacity(span.lookups.len())?;
        // SAFETY: the rows were checked for this device and this plan.
        let rows = unsafe { call.rows.table(plan, &table, table_dtype, true) };
        batch.for_each_bag(span, |bag| {
            batch.for_each_row(span, bag.lookups.clone(), |at, row| {
                let start = if plan.pooling() == Pooling::None { at * table.dim } else { bag.output };
                let Some(row) = row else { return };
                let Some(start) = gradient.locate(start, table.dim) else { return };
                // SAFETY: the rows were checked for this device and this many lookups.
                let row = unsafe { rows.row(row, at) };
                let gradient = gradient.data.wrapping_add(start * gradient_dtype.size());
                dots.push(Dot { row, gradient, scale: bag.scale, result: result.at(at) });
            });
        });
        dispatch(context, Dots { dots: &dots, table_dtype, gradient_dtype, dim: table.dim });
        Ok(())
    })
}

struct Dots<'a> {
    dots: &'a [Dot],
    table_dtype: DType,
    gradient_dtype: DType,
    dim: usize,
}

impl Task for Dots<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        let Self { table_dtype, gradient_dtype, dim, .. } = self;
        for (i, dot) in self.dots.iter().enumerate() {
            if let Some(later) = self.dots.get(i + PREFETCH_DISTANCE) {
                prefetch(later.row, row_len(table_dtype, dim.min(512)) * table_dtype.size());
            }
            let mut sum = V::splat(0.0);
            // SAFETY: `run` found both rows to have `dim` elements, and each lookup is in one span.
            unsafe {
                for column in (0..dim).step_by(V::LANES) {
                    let values: V = load_values(table_dtype, dot.row, dim, column);
                    let grad = load(gradient_dtype, dot.gradient.add(column * gradient_dtype.size()), dim - column);
                    sum = values.mul_add(grad, sum);
                }
                dot.result.write(sum.sum() * dot.scale);
            }
        }
    }
}
