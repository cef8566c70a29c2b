//! Tests of the shared primitives against plain loops.

mod copies;
mod rows;
mod runs;
mod sums;

use fbgemm_core::{Context, DType, Tensor};
use fbgemm_segments::{Ints, Operator};
use fbgemm_testkit::{Suite, integers};

fn main() {
    let mut suite = Suite::from_arguments();
    suite.compiles("segments");
    sums::add(&mut suite);
    copies::add(&mut suite);
    rows::add(&mut suite);
    runs::add(&mut suite);
    suite.run()
}

fn operator(context: &Context) -> Operator<'_> {
    Operator { context, name: "tested" }
}

fn list(op: &Operator<'_>, name: &'static str, dtype: DType, values: &[i64]) -> Ints<'static> {
    Ints::owned(op, name, integers(op, dtype, values)).unwrap()
}

fn read(op: &Operator<'_>, tensor: &Tensor) -> Vec<i64> {
    Ints::new(op, "result", tensor.view()).unwrap().to_vec(op).unwrap()
}

fn offsets(lengths: &[i64]) -> Vec<i64> {
    lengths.iter().fold(vec![0], |mut sums, length| {
        sums.push(sums[sums.len() - 1] + length);
        sums
    })
}
