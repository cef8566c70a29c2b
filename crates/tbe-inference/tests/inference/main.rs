//! The tests of this crate.

use fbgemm_testkit::Suite;

fn main() {
    let mut suite = Suite::from_arguments();
    suite.compiles(&fbgemm_tbe_inference::kernels::CATALOG);
    suite.run()
}
