//! What `train` learns from logs of several kinds, and the formats that it and `score` read.

mod formats;
mod quality;

pub fn add(suite: &mut fbgemm_testkit::Suite) {
    formats::add(suite);
    quality::add(suite);
}
