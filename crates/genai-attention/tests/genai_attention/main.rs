//! The tests of this crate, against plain loops in `f64`.

use fbgemm_testkit::Suite;

fn main() {
    let mut suite = Suite::from_arguments();
    suite.compiles(&fbgemm_genai_attention::internal::CATALOG);
    suite.run()
}
