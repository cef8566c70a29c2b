//! Tests of lookups in quantized tables, of pruned indices and of row updates.

mod described;
mod lookups;
mod pruned;
mod tables;
mod updates;

fn main() {
    let mut suite = fbgemm_testkit::Suite::from_arguments();
    suite.compiles("tbe-inference");
    described::add(&mut suite);
    lookups::add(&mut suite);
    pruned::add(&mut suite);
    updates::add(&mut suite);
    suite.run()
}
