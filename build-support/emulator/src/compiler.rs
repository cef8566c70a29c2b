//! Builds a kernel as a shared library for the host.

use fbgemm_codegen::{Target, Variant};
use fbgemm_core::{Error, ErrorKind, Result};
use fbgemm_gpu::compiler::Compiler;

const PLATFORM: &str = concat!(include_str!("fibers.h"), include_str!("platform.h"));
const FLAGS: &[&str] = &[
    "-std=c++17",
    "-shared",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-threadsafe-statics",
    "-fno-asynchronous-unwind-tables",
    "-fvisibility=hidden",
    "-fsanitize=alignment,bounds,shift-exponent",
    "-fsanitize-undefined-trap-on-error",
    // Its version of `longjmp` refuses to change stacks.
    "-U_FORTIFY_SOURCE",
    "-Wno-unknown-pragmas",
];

/// Reading the C++ library's symbols would take a fifth of a small kernel's build.
const LIBRARIES: &[&str] = &["-nodefaultlibs", "-lm", "-lc", "-lgcc"];

pub(crate) struct HostCompiler {
    tool: cc::Tool,
    identity: String,
}

pub(crate) fn failure(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Device, format_args!("emulator: {why}"))
}

impl HostCompiler {
    pub(crate) fn new() -> Result<Self> {
        let mut build = cc::Build::new();
        build.cpp(true).target(env!("TARGET")).host(env!("TARGET")).pic(true).warnings(false).cargo_metadata(false);
        // Shapes in tests are small, so compiling takes longer than running.
        let tool = build.opt_level(0).debug(false).try_get_compiler().map_err(failure)?;
        let platform = xxhash_rust::xxh3::xxh3_64(PLATFORM.as_bytes());
        // The whole command would bring in the environment, which differs from test to test and so defeats the cache.
        let identity = format!("{:?} {:?} {FLAGS:?} {platform:x}", tool.path(), tool.args());
        Ok(Self { identity, tool })
    }
}

impl Compiler for HostCompiler {
    fn identity(&self) -> &str {
        &self.identity
    }

    fn compile(&self, variant: &Variant, target: &Target) -> Result<Vec<u8>> {
        let Target::Emulator(warp) = target else { return Err(failure(format_args!("cannot compile for {target}"))) };
        let folder = tempfile::tempdir().map_err(failure)?;
        let source = folder.path().join("kernel.cpp");
        let library = folder.path().join("kernel.so");
        let text = format!("#define FBGEMM_EMULATOR {warp}\n{PLATFORM}{}", variant.source());
        std::fs::write(&source, text).map_err(failure)?;
        let mut command = self.tool.to_command();
        let output =
            command.args(FLAGS).arg(&source).args(LIBRARIES).arg("-o").arg(&library).output().map_err(failure)?;
        if !output.status.success() {
            return Err(failure(format_args!(
                "{variant:?} does not compile:\n{}",
                String::from_utf8_lossy(&output.stderr)
            )));
        }
        std::fs::read(library).map_err(failure)
    }
}
