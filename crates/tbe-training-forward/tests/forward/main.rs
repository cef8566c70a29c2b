//! Tests of the lookup.

mod bad_input;
mod results;

fn main() {
    let mut suite = fbgemm_testkit::Suite::from_arguments();
    suite.compiles("tbe-training-forward");
    results::add(&mut suite);
    bad_input::add(&mut suite);
    suite.run()
}
