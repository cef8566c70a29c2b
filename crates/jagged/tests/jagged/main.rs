//! The tests of this crate.

mod bad_input;
mod concat;
mod inputs;
mod padding;
mod products;
mod select;
mod softmax;
mod squares;
mod unique;

use fbgemm_testkit::Suite;

fn main() {
    let mut suite = Suite::from_arguments();
    suite.compiles("jagged");
    padding::add(&mut suite);
    softmax::add(&mut suite);
    products::add(&mut suite);
    select::add(&mut suite);
    unique::add(&mut suite);
    concat::add(&mut suite);
    squares::add(&mut suite);
    bad_input::add(&mut suite);
    suite.run()
}
