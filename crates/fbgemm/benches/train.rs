//! Times a lookup and a whole training step against the bandwidth floor: `cargo bench -p fbgemm -- [cpu|cuda]`.
//!
//! The floor is the time that a large copy on this device takes to move the bytes which any implementation must
//! move: each distinct input byte read once, and each output byte written once.

use anyhow::{Result, ensure};
use fbgemm::tbe::{Algorithm, Batch, EmbeddingBags, Plan};
use fbgemm::{Context, DType, Device, Tensor, View};
use fbgemm_core::backend::Shared;
use fbgemm_tbe_common::workload::{Traffic, draw};
use std::collections::HashSet;
use std::time::Instant;

const TABLES: usize = 32;
const DIM: usize = 128;
const POOLING: usize = 20;
/// Inputs rotate, so that a repeat does not just measure the cache.
const BATCHES: usize = 4;

/// The median over seven rounds of back-to-back calls.
fn seconds_per_call(context: &Context, mut call: impl FnMut(usize) -> fbgemm::Result<()>) -> Result<f64> {
    let mut round = |calls: usize| {
        let start = Instant::now();
        (0..calls).try_for_each(|i| call(i % BATCHES)).and_then(|()| context.check())?;
        Ok(start.elapsed().as_secs_f64() / calls as f64)
    };
    round(BATCHES)?;
    let calls = (0.1 / round(BATCHES)?) as usize + BATCHES;
    let mut times = (0..7).map(|_| round(calls)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[3])
}

/// Bytes read plus bytes written per second.
fn copy_bandwidth(context: &Context) -> Result<f64> {
    let count = if context.device() == Device::Cpu { 1 << 26 } else { 1 << 29 };
    let source = context.copy(&(0..count as u32).map(|i| i.wrapping_mul(0x9E37_79B9) as i32).collect::<Vec<_>>())?;
    let mut target = context.zeros(DType::I32, &[count])?;
    let seconds = seconds_per_call(context, |_| {
        let Ok(from) = source.view().as_slice::<i32>() else { return context.copy_into(&source, &mut target) };
        let to = Shared(target.data::<i32>());
        context.parallel_ranges(count, count.div_ceil(context.threads()), &|range| {
            // SAFETY: the ranges are disjoint and inside both tensors.
            unsafe { to.at(range.start).copy_from_nonoverlapping(from[range.clone()].as_ptr(), range.len()) }
        });
        Ok(())
    })?;
    Ok(8.0 * count as f64 / seconds)
}

/// The last table's bag of the last sample, summed plainly.
fn check(bags: &EmbeddingBags, indices: &[i64], output: &Tensor) -> Result<()> {
    let (context, mut expected) = (bags.context(), [0f32; DIM]);
    for &index in &indices[indices.len() - POOLING..] {
        let row = context.to_vec::<f32>(bags.table(TABLES - 1)?.narrow(0, index as usize, 1)?)?;
        expected.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
    ensure!(context.to_vec::<f32>(output)?.ends_with(&expected), "the lookup's result is wrong");
    Ok(())
}

fn main() -> Result<()> {
    let on_gpu = std::env::args().any(|argument| argument == "cuda");
    let context = &fbgemm::open(if on_gpu { Device::Cuda(0) } else { Device::Cpu })?;
    // On the CPU, the same shape with a gigabyte of tables.
    let (rows, samples) = if on_gpu { (1_000_000, 4096) } else { (61_035, 625) };
    let bandwidth = copy_bandwidth(context)?;
    println!("{context:?}, copy {:.0} GB/s", bandwidth / 1e9);

    let plan = (0..TABLES).fold(Plan::builder(), |plan, _| plan.table(rows, DIM)).build()?;
    let (mut rng, traffic) =
        (fastrand::Rng::with_seed(0), Traffic { bags: samples, pooling: POOLING as f64, ragged: false, skew: 0.0 });
    let drawn: Vec<_> = (0..BATCHES).map(|_| draw(&mut rng, &plan, &[traffic; TABLES])).collect();
    let inputs = drawn
        .iter()
        .map(|(indices, offsets)| Ok((context.copy(indices)?, context.copy(offsets)?)))
        .collect::<Result<Vec<_>>>()?;
    let batch = |i: usize| Batch::new(&inputs[i].0, &inputs[i].1);
    let gradient: Vec<_> = (0..samples * TABLES * DIM).map(|_| rng.f32() - 0.5).collect();
    let gradients = (0..BATCHES)
        .map(|_| context.copy(View::from(&gradient).reshape(&[samples, TABLES * DIM])?))
        .collect::<Result<Vec<_>, _>>()?;
    let mut bags =
        EmbeddingBags::builder(plan).optimizer(Algorithm::RowwiseAdagrad).learning_rate(0.05).build(context)?;
    check(&bags, &drawn[0].0, &bags.lookup(&batch(0))?)?;

    let (indices, offsets) = &drawn[0];
    let distinct: usize = indices.chunks(samples * POOLING).map(|own| own.iter().collect::<HashSet<_>>().len()).sum();
    let forward_bytes = 8 * (indices.len() + offsets.len()) + 4 * (gradient.len() + distinct * DIM);
    let step_bytes = 2 * forward_bytes + distinct * (4 * DIM + 8);
    let forward = seconds_per_call(context, |i| bags.lookup(&batch(i)).map(drop))?;
    let step = seconds_per_call(context, |i| {
        bags.forward(&batch(i)).and_then(|(_, saved)| bags.backward(&saved, &gradients[i]))
    })?;
    for (name, seconds, bytes) in [("forward", forward, forward_bytes), ("step", step, step_bytes)] {
        let floor = bytes as f64 / bandwidth;
        println!(
            "uniform-fp32/{name}: {:.0} us, floor {:.0} us, {:.0}% of it",
            seconds * 1e6,
            floor * 1e6,
            100.0 * floor / seconds
        );
    }
    Ok(())
}
