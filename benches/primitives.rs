//! The CPU primitives on one thread, at each SIMD level: `cargo bench -p fbgemm-benches -- [FILTER]`.
//!
//! Inputs fit in the caches, so that a change to a loop shows. `fbgemm bench` times whole operators at full size.
#![allow(missing_docs)]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use fastrand::Rng;
use fbgemm::quantize::{Format, dequantize, quantize};
use fbgemm::sparse::{self, Bags, Bucketing};
use fbgemm::tbe::{Algorithm, Batch, EmbeddingBags, Plan};
use fbgemm::{Context, DType, Result, SimdLevel, View, inference, jagged};
use fbgemm_tbe_common::internal::workload::{Traffic, draw};

const ROWS: usize = 4096;
const DIM: usize = 64;
const BAGS: usize = 512;

/// Times `call` at these levels, as `name/level`.
fn time<T>(
    criterion: &mut Criterion,
    name: &str,
    elements: usize,
    levels: &[SimdLevel],
    mut call: impl FnMut(&Context) -> Result<T>,
) {
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Elements(elements as u64));
    for &level in levels.iter().filter(|level| level.is_available()) {
        let context = Context::cpu().with_simd(level).and_then(|context| context.with_threads(1)).unwrap();
        group.bench_function(level.to_string(), |bencher| bencher.iter(|| call(&context).unwrap()));
    }
}

fn plan() -> Plan {
    Plan::builder().table(ROWS, DIM).build().unwrap()
}

fn batch() -> (Vec<i64>, Vec<i64>) {
    draw(&mut Rng::with_seed(0), &plan(), &[Traffic { bags: BAGS, pooling: 10.0, ragged: true, skew: 1.05 }])
}

fn values(rows: usize) -> Vec<f32> {
    let mut rng = Rng::with_seed(1);
    (0..rows * DIM).map(|_| rng.f32() - 0.5).collect()
}

fn matrix(values: &[f32]) -> View<'_> {
    View::from(values).reshape(&[values.len() / DIM, DIM]).unwrap()
}

fn tables(criterion: &mut Criterion) {
    let (indices, offsets) = batch();
    let table = values(ROWS);
    let gradient = values(BAGS);
    let batch = Batch::new(&indices, &offsets);
    let lookups = indices.len();
    for &level in SimdLevel::ALL.iter().filter(|level| level.is_available()) {
        let context = Context::cpu().with_simd(level).and_then(|context| context.with_threads(1)).unwrap();
        let mut bags = EmbeddingBags::builder(plan()).optimizer(Algorithm::RowwiseAdagrad).build(&context).unwrap();
        time(criterion, "pool", lookups, &[level], |_| bags.lookup(&batch));
        time(criterion, "pool_and_sort", lookups, &[level], |_| bags.forward(&batch));
        let saved = bags.forward(&batch).unwrap().1;
        time(criterion, "update", lookups, &[level], |_| bags.backward(&saved, matrix(&gradient)));
    }
    for (name, row_type) in [("pool_int8", inference::RowType::Int8), ("pool_int4", inference::RowType::Int4)] {
        let plan = inference::Plan::builder().table(ROWS, DIM, row_type).build().unwrap();
        let rows = inference::ops::quantize_rows(&Context::cpu(), &plan, 0, matrix(&table)).unwrap();
        time(criterion, name, lookups, SimdLevel::ALL, |context| {
            inference::ops::lookup(context, &plan, &rows, &batch, inference::ops::Options::new())
        });
    }
}

fn segments(criterion: &mut Criterion) {
    let (ids, offsets) = batch();
    let best = &[SimdLevel::best()];
    let lengths: Vec<_> = offsets.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let rows = values(ids.len());
    let mut order: Vec<_> = (0..BAGS as i32).collect();
    let bags = Bags::new(&lengths, &ids);
    let count = ids.len();
    Rng::with_seed(2).shuffle(&mut order);
    time(criterion, "scan", count, best, |context| sparse::complete_cumsum(context, &ids));
    time(criterion, "segmented_copy", count, best, |context| sparse::permute(context, bags, &order, 1, Some(count)));
    time(criterion, "segmented_sum", count, best, |context| sparse::segment_sum(context, &rows[..count], &offsets, 1));
    time(criterion, "bucketize", count, best, |context| {
        sparse::bucketize(context, bags, &Bucketing::in_blocks(8, &[512i64]))
    });
    let picked = (matrix(&rows), View::from(&ids));
    time(criterion, "gather", count, best, |context| sparse::select_rows(context, &[picked]));
    time(criterion, "scatter", count, best, |context| {
        sparse::select_rows_backward(context, &[(picked.0, picked.1, ROWS)])
    });
    time(criterion, "softmax", rows.len(), SimdLevel::ALL, |context| {
        jagged::softmax(context, picked.0, View::from(&offsets), count)
    });
    time(criterion, "jagged_product", rows.len() * DIM, best, |context| {
        jagged::transposed_product(context, picked.0, picked.0, View::from(&offsets), count)
    });
}

fn codecs(criterion: &mut Criterion) {
    let rows = values(ROWS);
    for (name, format) in [("int8", Format::int8()), ("int4", Format::nbit(4).unwrap())] {
        let codes = quantize(&Context::cpu(), matrix(&rows), &format).unwrap();
        time(criterion, &format!("to_{name}"), rows.len(), SimdLevel::ALL, |context| {
            quantize(context, matrix(&rows), &format)
        });
        time(criterion, &format!("from_{name}"), rows.len(), SimdLevel::ALL, |context| {
            dequantize(context, &codes, &format, DType::F32)
        });
    }
}

criterion_group!(benches, tables, segments, codecs);
criterion_main!(benches);
