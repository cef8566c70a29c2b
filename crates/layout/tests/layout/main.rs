//! The tests of this crate.

mod columns;
mod combine;

use fbgemm_testkit::Suite;

fn main() {
    let mut suite = Suite::from_arguments();
    suite.compiles("layout");
    columns::add(&mut suite);
    combine::add(&mut suite);
    suite.run()
}
