//! torch keeps the addresses of the kernels for good, so `dlclose` must leave the library where it is.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
