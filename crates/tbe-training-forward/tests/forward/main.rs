//! Tests of the lookup.

mod bad_input;
mod results;
mod sorting;

fn main() {
    let mut suite = fbgemm_testkit::Suite::from_arguments();
    suite.compiles("tbe-training-forward");
    results::add(&mut suite);
    bad_input::add(&mut suite);
    sorting::add(&mut suite);
    suite.run()
}
