//! The quantize, metrics and pruning operators.

use super::{DIM, Sizes, Visitor, case, in_place};
use crate::bench::requests::{floats, noise};
use anyhow::Result;
use fastrand::Rng;
use fbgemm::pruning::{self, Feature, Keep, Probing, Slots};
use fbgemm::quantize::{Format, dequantize, quantize};
use fbgemm::{Context, DType, metrics};
use std::cell::RefCell;
use std::collections::HashMap;

pub fn quantize_cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    // Rows have both 0 and 15, so that the codes of 4 bits are the values, and those of 8 bits 17 times as much.
    let value =
        |at: usize| if at % DIM < 2 { 15.0 * (at % DIM) as f64 } else { (16.0 * noise(seed, at) + 8.0).floor() };
    let values = floats(context, DType::F32, 128 * samples * DIM, value)?;
    let rows = values.view().reshape(&[128 * samples, DIM])?;
    let int8 = Format::int8();
    let int4 = Format::nbit(4)?;
    let bytes = quantize(context, rows, &int8)?;
    let nibbles = quantize(context, rows, &int4)?;
    // After its codes a row has its scale, and a bias of zero.
    let byte_of = |at: usize, codes: usize, scale: &[u8], code: &dyn Fn(usize) -> f64| {
        let row_bytes = codes + 2 * scale.len();
        match at % row_bytes {
            byte if byte < codes => code(at / row_bytes * codes + byte),
            byte => scale.get(byte - codes).map_or(0.0, |&byte| byte.into()),
        }
    };
    visit(&[
        case(4 * rows.len(), 0.0, &|| quantize(context, rows, &int8), &|at| {
            byte_of(at, DIM, &(15f32 / 255.0).to_le_bytes(), &|code| 17.0 * value(code))
        }),
        case(bytes.view().len(), 1e-5, &|| dequantize(context, &bytes, &int8, DType::F32), &value),
        case(4 * rows.len(), 0.0, &|| quantize(context, rows, &int4), &|at| {
            byte_of(at, DIM / 2, &fbgemm::f16::ONE.to_le_bytes(), &|pair| value(2 * pair) + 16.0 * value(2 * pair + 1))
        }),
        case(nibbles.view().len(), 0.0, &|| dequantize(context, &nibbles, &int4, DType::F32), &value),
    ])
}

pub fn metrics_cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    let mut order: Vec<_> = (0..1024 * samples as i64).collect();
    Rng::with_seed(seed).shuffle(&mut order);
    let label = |at: usize| f64::from(noise(seed, at) > 0.3);
    let labels = floats(context, DType::F32, order.len(), label)?;
    let weights = floats(context, DType::F32, order.len(), |_| 1.0)?;
    let ranks = context.copy(&order)?;
    visit(&[case(16 * order.len(), 1e-6, &|| metrics::auc(context, &ranks, &labels, &weights), &|_| {
        let mut positives = 0.0;
        let mut pairs = 0.0;
        for label in order.iter().map(|&at| label(at as usize)) {
            pairs += positives * (1.0 - label);
            positives += label;
        }
        pairs / positives / (order.len() as f64 - positives)
    })])
}

pub fn pruning_cases(context: &Context, Sizes { samples, seed, .. }: Sizes, visit: Visitor<'_>) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let rows = 128 * samples;
    let probing = Probing::new(128);
    let ids: Vec<_> = (0..rows).map(|_| rng.i64(0..1 << 50)).collect();
    let indices: Vec<_> = (0..rows).map(|_| rng.i64(0..rows as i64)).collect();
    let addresses: Vec<_> = (0..rows).map(|_| rng.i64(0..rows as i64 / 4)).collect();
    let mut uses = vec![0.0; rows];
    indices.iter().for_each(|&index| uses[index as usize] += 1.0);
    let batch = context.copy(&ids)?;
    let device_indices = context.copy(&indices)?;
    let lookup = context.copy(&addresses)?;
    let offsets = context.copy(&[0, rows as i64])?;
    let features = [Feature::new(0, 0..rows)];

    // Every id has its slot before the timing, as in a long run, and the table is a quarter full.
    let table = RefCell::new(context.copy(&vec![-1i64; 4 * rows])?);
    let take = || Ok(pruning::take_slots(context, Slots::new(&mut *table.borrow_mut()), &batch, probing)?.slots);
    take()?;
    let owners = context.to_vec::<i64>(&*table.borrow())?.into_iter().zip(0u32..);
    let slots: HashMap<_, _> = owners.filter(|&(id, _)| id >= 0).collect();
    let slot = |at: usize| slots.get(&ids[at]).map_or(f64::NAN, |&slot| slot.into());

    let utilities = context.zeros(DType::F32, &[rows])?;
    let values = floats(context, DType::F32, rows * DIM, |at| noise(seed, at))?;
    let indicators = floats(context, DType::F32, rows, |row| noise(!seed, row))?;
    let matrix = values.view().reshape(&[rows, DIM])?;
    let kept: Vec<_> = (0..rows).filter(|&row| noise(!seed, row) > 0.0).collect();
    visit(&[
        case(16 * rows, 0.0, &|| pruning::find_slots(context, &*table.borrow(), &batch, probing), &slot),
        case(16 * rows, 0.0, &take, &slot),
        case(
            16 * rows,
            0.0,
            &|| pruning::remap_indices(context, &device_indices, &features, &lookup, &offsets),
            &|at| addresses[indices[at] as usize] as f64,
        ),
        in_place(
            12 * rows,
            0.0,
            &RefCell::new(utilities),
            &|utilities| pruning::count_uses(context, &device_indices, &features, utilities, &offsets),
            &|at| uses[at],
        ),
        case(
            8 * rows + 4 * DIM * kept.len(),
            0.0,
            &|| Ok(pruning::prune_rows(context, matrix, &indicators, Keep::above(0.0), DType::I32)?.rows),
            &|at| noise(seed, kept[at / DIM] * DIM + at % DIM),
        ),
    ])
}
