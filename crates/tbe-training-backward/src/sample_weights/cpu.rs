//! A dot product per lookup, with the rows prefetched.

use super::Call;
use fbgemm_core::internal::HostInts;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists;
use fbgemm_core::{Context, DType, Result, Tensor};
use fbgemm_simd::{Task, Vector, dispatch, load, prefetch};
use fbgemm_tbe_common::Pooling;
use fbgemm_tbe_common::internal::batch::HostBatch;

const AHEAD: usize = 8;

struct Product {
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
    let dtypes = [plan.table_dtype(), call.gradient.dtype()];
    let wanted = call.features.map(HostInts::new).transpose()?;
    batch.for_each_span(context, &|span| {
        if wanted.is_some_and(|wanted| wanted.get(span.feature_index) == 0) {
            return Ok(());
        }
        let table = span.feature.table;
        let mut products = lists::with_capacity(span.lookups.len())?;
        // SAFETY: the rows were checked for this device and this plan.
        let rows = unsafe { call.rows.table(plan, &table, dtypes[0].size(), true) };
        batch.for_each_bag(span, |bag| {
            batch.for_each_row(span, bag.lookups.clone(), |at, row| {
                let start = if plan.pooling() == Pooling::None { at * table.dim } else { bag.output };
                let Some((row, start)) = row.zip(gradient.locate(start, table.dim)) else { return };
                // SAFETY: the rows were checked for this device and this many lookups.
                let row = unsafe { rows.row(row, at) };
                let gradient = gradient.data.wrapping_add(start * dtypes[1].size());
                products.push(Product { row, gradient, scale: bag.scale, result: result.at(at) });
            });
        });
        dispatch(context, Products { products: &products, dtypes, dim: table.dim });
        Ok(())
    })
}

struct Products<'a> {
    products: &'a [Product],
    dtypes: [DType; 2],
    dim: usize,
}

impl Task for Products<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        let [table, gradient] = self.dtypes;
        let dim = self.dim;
        for (i, product) in self.products.iter().enumerate() {
            if let Some(later) = self.products.get(i + AHEAD) {
                prefetch(later.row, dim.min(512) * table.size());
            }
            let mut sum = V::splat(0.0);
            // SAFETY: `run` found both rows to have `dim` elements, and each lookup is in one span.
            unsafe {
                for column in (0..dim).step_by(V::LANES) {
                    let values: V = load(table, product.row.add(column * table.size()), dim - column);
                    sum = values
                        .mul_add(load(gradient, product.gradient.add(column * gradient.size()), dim - column), sum);
                }
                product.result.write(sum.sum() * product.scale);
            }
        }
    }
}
