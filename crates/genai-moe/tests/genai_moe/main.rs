//! The tests of this crate, against plain loops in `f64`.

mod routing;
mod rows;

use fbgemm_core::{Context, DType, Tensor};
use fbgemm_testkit::{Suite, floats, rounded};

/// A matrix of numbers from -4 to 4, with many equal ones if `coarse`.
fn draw(context: &Context, dtype: DType, shape: &[usize], coarse: bool) -> (Tensor, Vec<f64>) {
    let mut random = fastrand::Rng::with_seed(shape.iter().sum::<usize>() as u64);
    let mut number = || if coarse { f64::from(random.i8(-4..=4)) } else { rounded(dtype, 8.0 * random.f64() - 4.0) };
    let values: Vec<_> = (0..shape.iter().product()).map(|_| number()).collect();
    (context.copy(floats(context, dtype, &values).view().reshape(shape).unwrap()).unwrap(), values)
}

fn main() {
    let mut suite = Suite::from_arguments();
    suite.on_devices("gather_and_scatter", rows::gather_and_scatter);
    suite.on_hardware("large_gather_and_scatter", rows::large_gather_and_scatter);
    suite.on_devices("padded_scatter", rows::padded_scatter);
    suite.on_devices("bad_indices", rows::bad_indices);
    suite.on_devices_sparingly("tokens", rows::tokens);
    suite.on_devices("routes", routing::routes);
    suite.on_devices("regrouping", routing::regrouping);
    suite.compiles("genai-moe");
    suite.run()
}
