//! Tests of the sparse operators against plain loops.

mod bad_input;
mod buckets;
mod lookups;
mod orders;
mod requests;
mod sums;

use fbgemm_core::{Context, DType, Tensor, View};
use fbgemm_testkit::{Suite, floats, integers};

fn main() {
    let mut suite = Suite::from_arguments();
    suite.compiles("sparse");
    for add in [sums::add, orders::add, buckets::add, lookups::add, requests::add, bad_input::add] {
        add(&mut suite);
    }
    suite.run()
}

/// Small whole numbers, which are exact in every type, as a list of any type.
fn tensor(context: &Context, dtype: DType, values: &[i64]) -> Tensor {
    let reals: Vec<_> = values.iter().map(|&value| value as f64).collect();
    match dtype {
        DType::I32 | DType::I64 => integers(context, dtype, values),
        DType::F64 => context.copy(&reals).unwrap(),
        _ => floats(context, dtype, &reals),
    }
}

fn read<'a>(context: &Context, view: impl Into<View<'a>>) -> Vec<i64> {
    match view.into() {
        view if view.dtype() == DType::I64 => context.to_vec(view).unwrap(),
        view => fbgemm_testkit::to_f64(context, view).into_iter().map(|value| value as i64).collect(),
    }
}

fn draw(random: &mut fastrand::Rng, count: usize, range: std::ops::Range<i64>) -> Vec<i64> {
    (0..count).map(|_| random.i64(range.clone())).collect()
}

fn offsets(lengths: &[i64]) -> Vec<i64> {
    lengths.iter().fold(vec![0], |mut sums, length| {
        sums.push(sums[sums.len() - 1] + length);
        sums
    })
}

/// The places of the values of each bag.
fn spans(lengths: &[i64]) -> Vec<std::ops::Range<usize>> {
    offsets(lengths).windows(2).map(|pair| pair[0] as usize..pair[1] as usize).collect()
}
