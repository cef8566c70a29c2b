//! Decode attention and the KV cache.

use super::genai::{STEP, bytes, fp8_code, level};
use super::{DIM, Sizes, Visitor, case, in_place};
use crate::bench::requests::floats;
use anyhow::Result;
use fbgemm::genai::attention::{Append, Attention, CacheFormat, KvCache, Places, Rotation, dequantize};
use fbgemm::{Context, DType, Tensor, f16};
use std::cell::RefCell;

/// Query heads, which share one KV head.
const HEADS: usize = 8;
const THETA: f64 = 500_000.0;

/// Rows whose elements are `STEP * level(seed, at)`.
fn stored(context: &Context, format: CacheFormat, rows: usize, seed: u64) -> Result<Tensor> {
    let with_header = |shift: f64, codes: usize, code: &dyn Fn(usize) -> u8| {
        let header = [STEP, shift].map(|value| f16::from_f64(value).to_le_bytes()).concat();
        bytes(context, rows * (4 + codes), |at| match (at / (4 + codes), at % (4 + codes)) {
            (_, byte @ 0..4) => header[byte],
            (row, byte) => code(row * codes + byte - 4),
        })
    };
    let nibble = |at| (level(seed, at) + 8.0) as u8;
    match format {
        CacheFormat::BF16 => floats(context, DType::BF16, rows * DIM, |at| STEP * level(seed, at)),
        CacheFormat::Fp8 => with_header(0.0, DIM, &|at| fp8_code(level(seed, at))),
        _ => with_header(-8.0 * STEP, DIM / 2, &|at| nibble(2 * at) | nibble(2 * at + 1) << 4),
    }
}

/// A sequence for every 128 samples, of 8192 positions on a GPU.
pub fn cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    let sequences = samples.div_ceil(128);
    let length = (8 * samples).min(8192);
    let rows = sequences * length;
    let seeds = [seed, !seed];
    let [key, value] = seeds.map(|seed| move |at| STEP * level(seed, at));
    let query = |at| level(seed ^ 1, at);
    let formats = [CacheFormat::BF16, CacheFormat::Fp8, CacheFormat::Int4(1)];
    let tensors = formats.iter().flat_map(|&format| seeds.map(|seed| stored(context, format, rows, seed)));
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    let shaped = |at: usize| tensors[at].view().reshape(&[sequences, length, 1, tensors[at].view().len() / rows]);
    let cache =
        |kind: usize| Ok::<_, fbgemm::Error>(KvCache::new(shaped(2 * kind)?, shaped(2 * kind + 1)?, formats[kind]));
    let size = |kind: usize| 2 * tensors[2 * kind].view().len() * tensors[2 * kind].dtype().size();

    let all_queries = floats(context, DType::BF16, length * HEADS * DIM, query)?;
    let queries = |count: usize| all_queries.view().narrow(0, 0, count * HEADS * DIM)?.reshape(&[count, HEADS, DIM]);
    let last = context.copy(&vec![length as i32 - 1; sequences])?;
    let lengths = context.copy(&vec![length as i32; sequences])?;
    let attend = |kind: usize| Attention::new(queries(sequences)?, cache(kind)?, &last).run(context);
    let attended = |at: usize| {
        let head = at / DIM;
        let first = at / DIM / HEADS * length;
        let score = |row: usize| (0..DIM).map(|k| query(head * DIM + k) * key(row * DIM + k)).sum::<f64>();
        let weights: Vec<_> = (first..first + length).map(|row| (score(row) / (DIM as f64).sqrt()).exp()).collect();
        let terms = weights.iter().zip(first..).map(|(weight, row)| weight * value(row * DIM + at % DIM));
        terms.sum::<f64>() / weights.iter().sum::<f64>()
    };

    // The prefill of one sequence.
    let empty = || context.zeros(DType::BF16, &[1, length, 1, DIM]).map(RefCell::new);
    let positions = context.copy(&(0..length as i32).collect::<Vec<_>>())?;
    let new_values = empty()?;
    let owners = context.zeros(DType::I32, &[length])?;
    let heads = |at: usize| tensors[at].view().narrow(0, 0, length * DIM)?.reshape(&[length, 1, DIM]);
    let rotated = |at: usize| {
        let (sin, cos) = ((at / DIM) as f64 * THETA.powf(-((at % DIM / 2 * 2) as f64) / DIM as f64)).sin_cos();
        key(at) * cos + key(at ^ 1) * if at % 2 == 1 { sin } else { -sin }
    };
    visit(&[
        case(size(0), 2e-3, &|| attend(0), &attended),
        case(size(1), 2e-3, &|| attend(1), &attended),
        case(size(2), 2e-3, &|| attend(2), &attended),
        case(size(2) + size(0) / 2, 0.0, &|| Ok(dequantize(context, &cache(2)?, &lengths)?.values), &value),
        in_place(
            2 * (2 * HEADS + 3) * length * DIM,
            1e-3,
            &empty()?,
            &|keys| {
                let append = Append::new(queries(length)?, Places::new(&positions).with_sequences(&owners));
                let append = append.keys_and_values(heads(0)?, heads(1)?).rotation(Rotation::new(THETA));
                append
                    .run(context, &mut KvCache::new_mut(keys, &mut *new_values.borrow_mut(), CacheFormat::BF16))
                    .map(drop)
            },
            &rotated,
        ),
    ])
}
