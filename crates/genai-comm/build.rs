//! Compiles this crate's kernels ahead of time under the `aot` feature.

#[cfg(feature = "aot")]
fbgemm_pack::build_script!();

#[cfg(not(feature = "aot"))]
fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
