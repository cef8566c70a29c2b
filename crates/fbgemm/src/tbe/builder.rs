//! Making and initialising a module.

use super::module::Location;
use super::{EmbeddingBags, Optimizer, Plan};
use fbgemm_core::internal::backend::{Shared, check_room};
use fbgemm_core::internal::random::mix;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Device, Error, Result};
use fbgemm_tbe_common::internal::table_types::{row_len, write_row};

/// The elements that are drawn on the host before they go to the device.
const STAGING_ELEMENTS: usize = 1 << 24;

/// Describes an [`EmbeddingBags`].
#[derive(Debug)]
#[must_use]
pub struct EmbeddingBagsBuilder {
    plan: Plan,
    optimizer: Optimizer,
    learning_rate: f32,
    init_low: f32,
    init_high: f32,
    seed: u64,
    pub(super) location: Location,
}

impl EmbeddingBags {
    /// Starts a module with these tables.
    pub fn builder(plan: Plan) -> EmbeddingBagsBuilder {
        EmbeddingBagsBuilder {
            plan,
            optimizer: Optimizer::default(),
            learning_rate: 0.01,
            init_low: -0.01,
            init_high: 0.01,
            seed: 0,
            location: Location::Device,
        }
    }
}

impl EmbeddingBagsBuilder {
    /// An [`Optimizer`], or just an [`Algorithm`](super::Algorithm). The default is SGD.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { optimizer: optimizer.into(), ..self }
    }

    /// The default is 0.01.
    pub fn learning_rate(self, learning_rate: f32) -> Self {
        Self { learning_rate, ..self }
    }

    /// Rows start uniform in this range. The default is from -0.01 to 0.01.
    pub fn init_uniform(self, low: f32, high: f32) -> Self {
        Self { init_low: low, init_high: high, ..self }
    }

    /// Fixes the initial values and the noise of stochastic rounding, alike on every device. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Allocates the tables and the optimizer's state on the context's device.
    pub fn build(self, context: &Context) -> Result<EmbeddingBags> {
        validate::named("EmbeddingBags", || {
            let low = self.init_low;
            let high = self.init_high;
            if !(low.is_finite() && high.is_finite() && low <= high) {
                return Err(Error::invalid("init_uniform", "a finite range", format_args!("from {low} to {high}")));
            }
            let mut bags = EmbeddingBags::zeros(context, self.plan, self.optimizer, self.location)?;
            bags.set_learning_rate(self.learning_rate)?;
            context.copy_into(&[mix(self.seed, 1) as i64, 0], &mut bags.training.rounding)?;
            let values_seed = mix(self.seed, 2);
            let middle = low.midpoint(high);
            let half_range = high.midpoint(-low);
            let draw = |element: usize| {
                middle + ((mix(values_seed, element as u64) >> 40) as f32 / (1 << 23) as f32 - 1.0) * half_range
            };
            if low != 0.0 || high != 0.0 {
                fill(&mut bags, &draw)?;
            }
            Ok(bags)
        })
    }
}

/// `value_at` gets a value's position among those of all tables.
fn fill(bags: &mut EmbeddingBags, value_at: &(impl Fn(usize) -> f32 + Sync)) -> Result<()> {
    let dtype = bags.plan.table_dtype();
    if bags.context.device() == Device::Cpu {
        check_room(bags.plan.elements() * dtype.size())?;
    }
    let widest = row_len(dtype, bags.plan.max_dim());
    let staging_len = bags.plan.elements().min(STAGING_ELEMENTS.max(widest));
    let mut staging = Context::cpu().zeros(dtype, &[staging_len])?;
    for table in bags.plan.table_layouts() {
        let width = row_len(dtype, table.dim);
        let row_bytes = width * dtype.size();
        let step = (staging_len / width).max(1);
        for first in (0..table.rows).step_by(step) {
            let count = step.min(table.rows - first);
            let bytes = Shared(staging.view_mut().as_mut_ptr());
            bags.context.parallel_ranges(count, (1usize << 16).div_ceil(width), &|rows| {
                for row in rows {
                    let start = table.start + (first + row) * table.dim;
                    // SAFETY: the ranges are disjoint, and the staging buffer has room for `count` rows.
                    let to = unsafe { std::slice::from_raw_parts_mut(bytes.at(row * row_bytes), row_bytes) };
                    write_row(dtype, table.dim, |column| value_at(start + column), to);
                }
            });
            let to = bags.tables.view_mut().slice(table.start_in(dtype) + first * width, count * width)?;
            bags.context.copy_into(staging.view().narrow(0, 0, count * width)?, to)?;
        }
    }
    Ok(())
}
