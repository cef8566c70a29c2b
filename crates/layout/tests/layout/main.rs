//! The tests of this crate.

use fbgemm_testkit::Suite;

fn main() {
    let mut suite = Suite::from_arguments();
    suite.compiles(&fbgemm_layout::kernels::CATALOG);
    suite.run()
}
