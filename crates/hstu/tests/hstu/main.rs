//! The tests of this crate, against plain loops in `f64`.

mod attention;
mod case;
mod errors;
mod gated_norm;
mod hopper;
mod pool;
mod reference;

use fbgemm_testkit::Suite;

fn main() {
    let mut suite = Suite::from_arguments();
    attention::add(&mut suite);
    errors::add(&mut suite);
    hopper::add(&mut suite);
    pool::add(&mut suite);
    suite.compiles("hstu");
    gated_norm::add(&mut suite);
    suite.run()
}
