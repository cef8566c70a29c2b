//! The GenAI GEMMs, and the steps of a mixture of experts.

use super::{Sizes, Visitor, case, in_place};
use crate::bench::requests::{floats, noise};
use anyhow::Result;
use fastrand::Rng;
use fbgemm::genai::moe::{self, Router, ScatterAdd, Tokens};
use fbgemm::genai::quantize::{Granularity, Matrix, Product, Quantizer};
use fbgemm::{Context, DType, Tensor};
use std::cell::RefCell;

/// What a [`level`] is multiplied by.
pub const STEP: f64 = 1.0 / 16.0;

/// A whole number from -8 to 7, which every format holds exactly.
pub fn level(seed: u64, at: usize) -> f64 {
    (noise(seed, at) / STEP).floor()
}

/// The E4M3 code of a level.
pub fn fp8_code(level: f64) -> u8 {
    [0, 0x38, 0x40, 0x44, 0x48, 0x4A, 0x4C, 0x4E, 0x50][level.abs() as usize] | u8::from(level < 0.0) << 7
}

pub fn bytes(context: &Context, len: usize, byte: impl Fn(usize) -> u8) -> Result<Tensor> {
    Ok(context.copy(&(0..len).map(byte).collect::<Vec<_>>())?)
}

/// A square weight matrix, of 8192 rows on a GPU, for 16 tokens and for a quarter of the samples.
pub fn gemm_cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    const DECODE_M: usize = 16;
    const GROUP: usize = 128;
    let size = (4 * samples).next_multiple_of(GROUP).min(8192);
    let prefill_m = (samples / 4).max(DECODE_M);
    let x = |at| level(seed, at);
    let w = |at| level(!seed, at);
    // Each row starts with the value that makes its scale `STEP`.
    let rows =
        floats(context, DType::BF16, 2 * samples * size, |at| STEP * if at % size == 0 { 448.0 } else { x(at) })?;
    let rows = rows.view().reshape(&[2 * samples, size])?;
    let quantizer = Quantizer::fp8(DType::F8E4M3, Granularity::Row);

    let x_codes = bytes(context, prefill_m * size, |at| fp8_code(x(at)))?;
    let w_codes = bytes(context, size * size, |at| fp8_code(w(at)))?;
    let nibbles = bytes(context, size * size / 2, |at| w(2 * at) as i8 as u8 & 15 | (w(2 * at + 1) as i8 as u8) << 4)?;
    let tokens = floats(context, DType::BF16, DECODE_M * size, |at| STEP * x(at))?;
    let scales = floats(context, DType::F32, size.max(prefill_m), |_| STEP)?;
    let group_scales = floats(context, DType::BF16, size / GROUP * size, |_| STEP)?;
    let fp8 = |of_tokens: bool, rows: usize| -> fbgemm::Result<_> {
        let codes = if of_tokens { &x_codes } else { &w_codes }.view().narrow(0, 0, rows * size)?;
        Ok(Matrix::new(codes.reinterpret(DType::F8E4M3)?.reshape(&[rows, size])?)
            .with_scale(scales.view().narrow(0, 0, rows)?))
    };
    let decode = Product::new(fp8(true, DECODE_M)?, fp8(false, size)?);
    let prefill = Product::new(fp8(true, prefill_m)?, fp8(false, size)?);
    let nibbles = nibbles.view().reinterpret(DType::I8)?.reshape(&[size, size / 2])?;
    let int4 = Matrix::int4(nibbles, group_scales.view().reshape(&[size / GROUP, size])?, None);
    let int4 = Product::new(Matrix::new(tokens.view().reshape(&[DECODE_M, size])?), int4);

    let product = |at: usize| (0..size).map(|k| STEP * x(at / size * size + k) * STEP * w(at % size * size + k)).sum();
    // The tensor cores' FP8 accumulation has fewer bits than F32.
    let tolerance = 2e-3 * (size as f64).sqrt();
    visit(&[
        case(2 * rows.len(), 0.0, &|| Ok(quantizer.run(context, rows)?.codes), &|at| {
            f64::from(if at % size == 0 { 0x7E } else { fp8_code(x(at)) })
        }),
        case((DECODE_M + size) * size, tolerance, &|| decode.run(context), &product),
        case((2 * DECODE_M + size / 2 + 2 * size / GROUP) * size, tolerance, &|| int4.run(context), &product),
        case((prefill_m + size) * size, tolerance, &|| prefill.run(context), &product),
    ])
}

/// Two tokens for each sample, each of which goes to one of 128 experts.
pub fn expert_cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    const EXPERTS: usize = 128;
    const HIDDEN: usize = 5120;
    let count = 2 * samples;
    let mut rng = Rng::with_seed(seed);
    let choices: Vec<_> = (0..count).map(|_| rng.usize(..EXPERTS)).collect();
    let score = |at: usize| if choices[at / EXPERTS] == at % EXPERTS { 1.0 } else { noise(seed, at) };
    let mut order: Vec<_> = (0..count as i32).collect();
    order.sort_by_key(|&token| choices[token as usize]);
    let mut sorted_positions = vec![0; count];
    for (position, &token) in order.iter().enumerate() {
        sorted_positions[token as usize] = position;
    }

    let x = |at| noise(seed, at);
    let y = |at| noise(!seed, at);
    let values = floats(context, DType::BF16, count * HIDDEN, x)?;
    let gates = floats(context, DType::BF16, count * HIDDEN, y)?;
    let scores = floats(context, DType::BF16, count * EXPERTS, score)?;
    let token_indices = context.copy(&order)?;
    let values = values.view().reshape(&[count, HIDDEN])?;
    let gates = gates.view().reshape(&[count, HIDDEN])?;
    let router = Router::new(scores.view().reshape(&[count, EXPERTS])?);
    let bytes = 2 * values.len();
    visit(&[
        case((2 * EXPERTS + 4) * count, 0.0, &|| Ok(router.run(context)?.tokens), &|at| order[at].into()),
        case(bytes, 0.0, &|| moe::gather(context, values, &token_indices), &|at| {
            x(order[at / HIDDEN] as usize * HIDDEN + at % HIDDEN)
        }),
        case(2 * bytes, 0.0, &|| Tokens::gated(values, gates).run(context), &|at| {
            x(at) / (1.0 + (-x(at)).exp()) * y(at)
        }),
        in_place(
            2 * bytes,
            0.0,
            &RefCell::new(context.copy(gates)?),
            &|sums| ScatterAdd::new(values, &token_indices).any_order(true).run(context, sums),
            &|at| y(at) + x(sorted_positions[at / HIDDEN] * HIDDEN + at % HIDDEN),
        ),
    ])
}
