//! Tests of the tiers against tables that lie on the device.

mod crashes;
mod directories;
mod hash;
mod lines;
mod lxu;
mod power;
mod stored;

use fbgemm_testkit::Suite;

fn main() {
    crashes::run_if_child();
    let mut suite = Suite::from_arguments();
    suite.compiles("cache");
    hash::add(&mut suite);
    lines::add(&mut suite);
    lxu::add(&mut suite);
    stored::add(&mut suite);
    directories::add(&mut suite);
    power::add(&mut suite);
    crashes::add(&mut suite);
    suite.run()
}
