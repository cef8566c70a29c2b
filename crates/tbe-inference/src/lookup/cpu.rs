//! The lookup on the CPU: the sums of training, over more kinds of row.

use super::{Call, NAME, Options};
use crate::plan::Layout;
use crate::{Plan, RowType};
use fbgemm_core::internal::Operator;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Context, DType, Device, Error, Result, Tensor, View};
use fbgemm_quantize::Minifloat;
use fbgemm_simd::{Vector, load_codes};
use fbgemm_tbe_common::Batch;
use fbgemm_tbe_common::internal::TableRows;
use fbgemm_tbe_common::internal::batch::HostBatch;
use fbgemm_tbe_common::internal::pool::{HostLookup, RowFormat};

#[derive(Clone, Copy)]
struct Codes<const BITS: usize>;

impl<const BITS: usize> RowFormat for Codes<BITS> {
    const BITS: usize = BITS;
    const SCALED: bool = true;

    #[inline(always)]
    unsafe fn load<V: Vector>(self, values: *const u8, column: usize, count: usize) -> V {
        // SAFETY: the caller's promise, and the row's scale and bias come before its codes.
        unsafe { load_codes::<V>(BITS, values, column, count) }.codes_to_float(BITS)
    }
}

/// An 8-bit float.
#[derive(Clone, Copy)]
struct Fp8 {
    mantissa_bits: u32,
    smallest_normal: f32,
}

impl RowFormat for Fp8 {
    const BITS: usize = 8;

    /// `Minifloat::decode`, on negative numbers, since vectors have a maximum and no minimum.
    #[inline(always)]
    unsafe fn load<V: Vector>(self, values: *const u8, column: usize, count: usize) -> V {
        // SAFETY: the caller's promise.
        let codes = unsafe { load_codes::<V>(8, values, column, count) };
        let Self { mantissa_bits, smallest_normal } = self;
        let high = codes.bits_mul(V::from_bits(1 << 24));
        let sign = V::from_bits(1 << 31);
        let magnitude = high.bits_and(V::from_bits(!0 >> 1)).bits_shift_right(1 + mantissa_bits);
        let normal = magnitude.bits_add(V::from_bits((-smallest_normal).to_bits() - (1 << 23)));
        let negative = normal.max(normal + normal + V::splat(smallest_normal));
        negative.bits_xor(high.bits_xor(sign).bits_and(sign))
    }
}

/// The rows of each feature.
pub(super) type TableOf<'a> = &'a (dyn Fn(usize) -> TableRows + Sync);

/// # Safety
/// Each feature's rows must have its type, and the batch's plan's shape. The output must have the batch's.
pub(super) unsafe fn sum_rows(
    context: &Context,
    batch: &HostBatch<'_>,
    table: TableOf<'_>,
    row_type: &(dyn Fn(usize) -> RowType + Sync),
    fp8: Minifloat,
    output: &Tensor,
) -> Result<()> {
    let (mantissa_bits, smallest_normal) = fp8.parts();
    let lookup = HostLookup { batch, weights: batch.weights, output };
    // SAFETY: the caller's promise.
    unsafe {
        lookup.run(context, table, &|feature, sums| match row_type(feature) {
            RowType::F32 => sums.of_floats(context, DType::F32),
            RowType::F16 => sums.of_floats(context, DType::F16),
            RowType::BF16 => sums.of_floats(context, DType::BF16),
            RowType::FP8 => sums.of(context, Fp8 { mantissa_bits, smallest_normal }),
            RowType::Int8 => sums.of(context, Codes::<8>),
            RowType::Int4 => sums.of(context, Codes::<4>),
            RowType::Int2 => sums.of(context, Codes::<2>),
        })
    }
}

/// The first `width` bytes of each lookup's row, and zeros for none.
///
/// # Safety
/// Each feature must have as many rows as the batch's plan says, of at least that many bytes.
pub(super) unsafe fn copy_rows(
    context: &Context,
    batch: &HostBatch<'_>,
    table: TableOf<'_>,
    width: usize,
) -> Result<Tensor> {
    let output = context.zeros(DType::U8, &[batch.checked.lookups, width])?;
    let to = Shared(output.data::<u8>());
    batch.for_each_span(context, &|span| {
        let rows = table(span.feature_index);
        batch.for_each_row(span, span.lookups.clone(), |at, row| {
            if let Some(row) = row {
                // SAFETY: the caller's promise. The output has a row for each lookup, and no other span has this one.
                unsafe { to.at(at * width).copy_from_nonoverlapping(rows.row(row, at), width) };
            }
        });
        Ok(())
    })?;
    Ok(output)
}

pub(super) fn run(context: &Context, call: Call<'_>, output: &Tensor) -> Result<()> {
    let batch = HostBatch::new(context, &call.batch)?;
    let plan = call.plan;
    let table = |feature: usize| call.rows.flat_table(plan.features[feature].start, plan.features[feature].row_bytes);
    let row_type = |feature: usize| plan.features[feature].table.row_type;
    // SAFETY: the rows and the output were checked against the plan and the batch.
    unsafe { sum_rows(context, &batch, &table, &row_type, plan.fp8, output)? };
    batch.bounds_errors.finish(NAME, plan.bounds_check(), call.warning)
}

/// The row of each index as it is stored, without padding, and zeros for none. This is FBGEMM's unpooled INT8 output on
/// a CPU.
pub fn stored_rows<'a>(
    context: &Context,
    plan: &'a Plan,
    tables: View<'a>,
    batch: &Batch<'a>,
    options: Options<'a>,
) -> Result<Tensor> {
    Operator::run(context, NAME, |_| {
        let call = Call::new(context, plan, tables.into(), batch, options)?;
        let width = 4 + plan.features[0].table.dim;
        let is_unlike = |own: &&Layout| own.table.row_type != RowType::Int8 || own.table.dim + 4 != width;
        if let Some(Layout { table, .. }) = plan.features.iter().find(is_unlike) {
            let sentence = format_args!(
                "stored rows need `tables` of type Int8 with one embedding dim, but one is {:?} with dim {}",
                table.row_type, table.dim
            );
            return Err(Error::bad_argument("tables", sentence));
        }
        if context.device() != Device::Cpu {
            return Err(Error::invalid(
                "tables",
                "on the cpu for stored rows",
                format_args!("on {}", context.device()),
            ));
        }
        let batch = HostBatch::new(context, &call.batch)?;
        let table = |f: usize| call.rows.flat_table(plan.features[f].start, plan.features[f].row_bytes);
        // SAFETY: the rows were checked against the plan, whose tables all have this width.
        let output = unsafe { copy_rows(context, &batch, &table, width)? };
        batch.bounds_errors.finish(NAME, plan.bounds_check(), call.warning).map(|()| output)
    })
}
