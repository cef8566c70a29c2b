//! Seeded tables, written and read one bit at a time.

use fbgemm_core::{Context, DType, Result, Tensor, bf16, f16};
use fbgemm_tbe_inference::{Options, Plan, PlanBuilder, RowType, lookup};
use fbgemm_testkit::tbe::{Case, Spec};
use fbgemm_testkit::to_f64;

pub const TYPES: [RowType; 7] =
    [RowType::F32, RowType::F16, RowType::BF16, RowType::FP8, RowType::Int8, RowType::Int4, RowType::Int2];
/// Unlike the default.
pub const FP8: (u32, i32) = (3, 5);

fn is_scaled(row_type: RowType) -> bool {
    row_type as u32 >= RowType::Int8 as u32
}

/// The values of a row.
pub fn decode(row_type: RowType, row: &[u8], dim: usize) -> Vec<f64> {
    let field = |start: usize, bits: usize| {
        (start..start + bits).rev().fold(0, |field, at| field << 1 | u32::from(row[at / 8] >> (at % 8) & 1))
    };
    let half = |bits: u32| f16::from_bits(bits as u16).to_f64();
    let value = |code: u32| match row_type {
        RowType::F32 => f32::from_bits(code).into(),
        RowType::F16 => half(code),
        RowType::BF16 => bf16::from_bits(code as u16).to_f64(),
        RowType::FP8 => {
            let exponent = (code >> 4 & 7) as i32;
            let fraction = f64::from(code & 15) / 16.0;
            let magnitude = (fraction + f64::from(exponent > 0)) * 2f64.powi(exponent.max(1) - FP8.1);
            if code >> 7 == 1 { -magnitude } else { magnitude }
        }
        _ => f64::from(code) * half(field(0, 16)) + half(field(16, 16)),
    };
    (0..dim)
        .map(|i| value(field(32 * usize::from(is_scaled(row_type)) + i * row_type.bits(), row_type.bits())))
        .collect()
}

/// A case of training, with quantized tables. Their padding is all ones, which is NaN to anything that reads it.
pub struct Tables {
    pub case: Case,
    pub plan: Plan,
    pub bytes: Vec<u8>,
}

impl Tables {
    /// The types repeat over the tables, and each width grows until it fills whole bytes.
    pub fn new(mut spec: Spec, types: &[RowType], row_alignment: usize) -> Self {
        let least = types.iter().map(|own| own.bits().min(8)).min().unwrap();
        spec.dims.iter_mut().for_each(|dim| *dim = dim.next_multiple_of(8 / least));
        let mut case = Case::new(spec);
        let plan = case.plan.tables().iter().zip(types.iter().cycle());
        let plan = plan.fold(Plan::builder(), |plan, (table, &own)| plan.table(table.rows, table.dim, own));
        let plan = plan.features(case.features.clone()).pooling(case.spec.pooling).bounds_check(case.spec.bounds_check);
        let plan =
            plan.output_dtype(case.spec.output_dtype).row_alignment(row_alignment).fp8(FP8.0, FP8.1).build().unwrap();

        let mut bytes = Vec::new();
        let rng = &mut case.rng;
        case.tables.clear();
        for (t, table) in plan.tables().iter().enumerate() {
            for _ in 0..table.rows {
                // A scale and a bias of one sign do not cancel, so the error bound of a plain sum holds.
                let mut row = Vec::new();
                let sign = rng.f32() - 0.5;
                if is_scaled(table.row_type) {
                    row.extend(
                        [0.01, 1.0].into_iter().flat_map(|size| f16::from_f32(sign * size * rng.f32()).to_le_bytes()),
                    );
                }
                match table.row_type {
                    RowType::F32 => row.extend((0..table.dim).flat_map(|_| (rng.f32() - 0.5).to_le_bytes())),
                    RowType::F16 => {
                        row.extend((0..table.dim).flat_map(|_| f16::from_f32(rng.f32() - 0.5).to_le_bytes()))
                    }
                    RowType::BF16 => {
                        row.extend((0..table.dim).flat_map(|_| bf16::from_f32(rng.f32() - 0.5).to_le_bytes()))
                    }
                    other => row.extend((0..table.dim * other.bits() / 8).map(|_| rng.u8(..))),
                }
                case.tables.extend(decode(table.row_type, &row, table.dim));
                assert_eq!(plan.row_bytes(t), Some(row.len().next_multiple_of(row_alignment)));
                row.resize(row.len().next_multiple_of(row_alignment), 0xFF);
                bytes.append(&mut row);
            }
        }
        Self { case, plan, bytes }
    }

    pub fn replan(&mut self, change: impl FnOnce(PlanBuilder) -> PlanBuilder) {
        self.plan = change(self.plan.to_builder()).build().unwrap();
    }

    pub fn look_up(&self, context: &Context, options: Options<'_>) -> Result<Tensor> {
        lookup(context, &self.plan, &context.copy(&self.bytes)?, &self.case.inputs(context).batch(), options)
    }

    #[track_caller]
    pub fn assert_output(&self, context: &Context, output: &Tensor) {
        assert_eq!((output.shape(), output.dtype()), (&self.case.output_shape()[..], self.case.spec.output_dtype));
        self.case.assert_output(&to_f64(context, output));
    }

    #[track_caller]
    pub fn check(&self, context: &Context) {
        self.assert_output(context, &self.look_up(context, Options::new()).unwrap());
    }
}

/// A `[rows, width]` tensor on the device.
pub fn matrix<T: fbgemm_core::Element>(context: &Context, values: &[T], width: usize) -> Tensor {
    context.copy(fbgemm_core::View::from(values).reshape(&[values.len() / width, width]).unwrap()).unwrap()
}

pub fn bytes_of(context: &Context, tensor: &Tensor) -> Vec<u8> {
    assert_eq!(tensor.dtype(), DType::U8);
    context.to_vec(tensor).unwrap()
}
