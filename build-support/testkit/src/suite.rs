//! Lists and runs a test program's tests.

use fbgemm_codegen::{KernelTemplate, Target, Variant};
use fbgemm_core::{Context, Result, SimdLevel};
use fbgemm_gpu::{cache, compiler, cuda, hip};
use libtest_mimic::{Arguments, Trial};
use std::sync::{Arc, LazyLock};

/// The vendors take turns, so that even a short list of variants meets both compilers.
const TARGETS: [&str; 5] = ["sm_90a", "gfx942", "sm_80", "gfx90a", "sm_100"];
/// These have the instructions of one of those, but other limits. Only a full run takes them, or one that requires them.
const OTHER_CARDS: [&str; 3] = ["sm_86", "sm_89", "sm_120"];

/// The most variants of a kernel for one architecture, unless the run is a full one.
const MAX_SHARE: usize = 3;

fn is_required(need: &str) -> bool {
    std::env::var("FBGEMM_RS_REQUIRE").is_ok_and(|names| names.split(',').any(|name| name == need))
}

/// The architectures that this run compiles for.
pub fn targets() -> impl Iterator<Item = &'static str> {
    TARGETS.into_iter().chain(OTHER_CARDS.into_iter().filter(|name| crate::is_full() || is_required(name)))
}

struct Device {
    name: String,
    present: LazyLock<bool, Box<dyn FnOnce() -> bool + Send>>,
    open: Box<dyn Fn() -> Result<Context> + Send + Sync>,
}

fn device(
    name: impl Into<String>,
    present: impl FnOnce() -> bool + Send + 'static,
    open: impl Fn() -> Result<Context> + Send + Sync + 'static,
) -> Device {
    Device { name: name.into(), present: LazyLock::new(Box::new(present)), open: Box::new(open) }
}

static CPUS: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let cpu = |&level: &SimdLevel| {
        device(
            format!("cpu-{level}"),
            move || level.is_available(),
            move || Context::cpu().with_simd(level)?.with_threads(3),
        )
    };
    SimdLevel::ALL.iter().map(cpu).collect()
});

/// The `general` devices run the variants that take all their options at run time. So does the emulator with wide
/// warps, unless the run is a full one, since each variant that it builds takes a second or two.
static GPUS: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let has_cuda = || cuda::devices().is_ok_and(|all| !all.is_empty());
    vec![
        device("emulator32", || true, || fbgemm_emulator::open(32)?.context()),
        device(
            "emulator64",
            || true,
            || {
                let emulator = fbgemm_emulator::open(64)?;
                if crate::is_full() { emulator.context() } else { emulator.general_context() }
            },
        ),
        device("emulator-general", || true, || fbgemm_emulator::open(32)?.general_context()),
        device("cuda", has_cuda, || cuda::open(0)?.context()),
        device("cuda-general", has_cuda, || cuda::open(0)?.general_context()),
        device("rocm", || hip::devices().is_ok_and(|all| !all.is_empty()), || hip::open(0)?.context()),
    ]
});

fn real_gpus() -> impl Iterator<Item = &'static Device> {
    GPUS.iter().filter(|device| !device.name.starts_with("emulator"))
}

fn cheap_gpus() -> impl Iterator<Item = &'static Device> {
    GPUS.iter().filter(|device| crate::is_full() || device.name != "emulator32")
}

/// The tests of one program.
pub struct Suite {
    arguments: Arguments,
    trials: Vec<Trial>,
}

impl Suite {
    /// Reads the command line, which is that of `cargo test`.
    pub fn from_arguments() -> Self {
        Self { arguments: Arguments::from_args(), trials: Vec::new() }
    }

    /// Adds a test that needs no particular device.
    pub fn once(&mut self, name: &str, body: impl FnOnce() + Send + 'static) {
        self.given("host", || true, name, body);
    }

    /// Adds a test that needs something which `present` looks for.
    pub fn given(
        &mut self,
        need: &str,
        present: impl FnOnce() -> bool,
        name: &str,
        body: impl FnOnce() + Send + 'static,
    ) {
        let name = format!("{need}::{name}");
        // Looking for a device or compiler takes time, which a process that runs another test need not spend.
        let wanted = self.arguments.filter.as_ref().is_none_or(|filter| name.contains(filter));
        let trial = Trial::test(name, move || {
            body();
            Ok(())
        });
        self.trials.push(trial.with_ignored_flag(wanted && !is_required(need) && !present()));
    }

    /// Adds a test for every SIMD level, the emulator and the real GPUs. The contexts are strict.
    pub fn on_devices(&mut self, name: &str, body: impl Fn(&Context) + Send + Sync + 'static) {
        self.on(CPUS.iter().chain(GPUS.iter()), name, Arc::new(body));
    }

    /// As `on_devices`, for a test that meets many kernel variants. Unless the run is a full one, the emulator builds
    /// only the general ones.
    pub fn on_devices_sparingly(&mut self, name: &str, body: impl Fn(&Context) + Send + Sync + 'static) {
        self.on(CPUS.iter().chain(cheap_gpus()), name, Arc::new(body));
    }

    /// Adds a test for the emulator and the real GPUs.
    pub fn on_gpus(&mut self, name: &str, body: impl Fn(&Context) + Send + Sync + 'static) {
        self.on(GPUS.iter(), name, Arc::new(body));
    }

    /// As `on_gpus`, in the way of `on_devices_sparingly`.
    pub fn on_gpus_sparingly(&mut self, name: &str, body: impl Fn(&Context) + Send + Sync + 'static) {
        self.on(cheap_gpus(), name, Arc::new(body));
    }

    /// Adds a GPU test that is too large for the emulator.
    pub fn on_real_gpus(&mut self, name: &str, body: impl Fn(&Context) + Send + Sync + 'static) {
        self.on(real_gpus(), name, Arc::new(body));
    }

    /// Adds a test that is too large for the emulator.
    pub fn on_hardware(&mut self, name: &str, body: impl Fn(&Context) + Send + Sync + 'static) {
        self.on(CPUS.iter().chain(real_gpus()), name, Arc::new(body));
    }

    fn on(
        &mut self,
        devices: impl Iterator<Item = &'static Device>,
        name: &str,
        body: Arc<dyn Fn(&Context) + Send + Sync>,
    ) {
        for device in devices {
            let body = body.clone();
            self.given(
                &device.name,
                || *device.present,
                name,
                move || body(&(device.open)().unwrap().with_strict(true)),
            );
        }
    }

    /// Adds tests that compile the kernels of a module, such as "jagged", for each supported architecture with the real
    /// compilers.
    pub fn compiles(&mut self, module: &str) {
        let mut templates = fbgemm_codegen::templates();
        templates.retain(|template| template.module() == module);
        assert!(!templates.is_empty(), "{module} has no kernels");
        for (position, name) in targets().enumerate() {
            let target: Target = name.parse().unwrap();
            for &template in templates.iter().filter(|template| template.runs_on(&target)) {
                let own_target = target.clone();
                let body = move || {
                    for variant in share_of_variants(template, position) {
                        assert_compiles(&variant, &own_target);
                    }
                };
                self.given(name, || compiler::find(&target).is_ok(), &format!("compiles_{}", template.name()), body);
            }
        }
    }

    /// Runs the tests and exits.
    pub fn run(self) -> ! {
        libtest_mimic::run(&self.arguments, self.trials).exit()
    }
}

/// The variants in which each pair of constants' values meets. The architectures share them, unless the run is a
/// full one, and one that gets none compiles the general variant. Every combination would be tens of thousands.
fn share_of_variants(template: &'static KernelTemplate, position: usize) -> Vec<Variant> {
    let mut all = template.tested(fbgemm_codegen::pairwise);
    all.push(template.general());
    if crate::is_full() || template.hopper_only {
        return all;
    }
    let share: Vec<_> = all.into_iter().skip(position % TARGETS.len()).step_by(TARGETS.len()).take(MAX_SHARE).collect();
    if share.is_empty() { vec![template.general()] } else { share }
}

fn assert_compiles(variant: &Variant, target: &Target) {
    let compiler = compiler::find(target).unwrap();
    let folder = fbgemm_emulator::cache_folder();
    let image = cache::image(folder.as_deref(), &*compiler, variant, target).unwrap_or_else(|error| panic!("{error}"));
    for entry in variant.template.entries {
        let found = image.windows(entry.len()).any(|window| window == entry.as_bytes());
        assert!(found, "{variant:?} has no {entry}");
    }
}
