//! Tests of the update.

mod bad_input;
mod gradients;
mod narrow;
mod reference;
mod rounding;
mod trainer;
mod updates;

fn main() {
    let mut suite = fbgemm_testkit::Suite::from_arguments();
    suite.compiles("tbe-training-backward");
    updates::add(&mut suite);
    gradients::add(&mut suite);
    rounding::add(&mut suite);
    narrow::add(&mut suite);
    bad_input::add(&mut suite);
    suite.run()
}
