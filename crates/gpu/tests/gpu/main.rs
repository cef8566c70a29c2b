//! Tests of the GPU runtime, its primitives and the emulator that stands in for it.

mod cache;
mod cards;
mod copies;
mod emulator;
mod scratch;
mod sort;

fn main() {
    let mut suite = fbgemm_testkit::Suite::from_arguments();
    suite.compiles("gpu");
    cache::add(&mut suite);
    cards::add(&mut suite);
    copies::add(&mut suite);
    emulator::add(&mut suite);
    scratch::add(&mut suite);
    sort::add(&mut suite);
    suite.run()
}
