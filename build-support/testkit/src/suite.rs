//! Lists and runs a test program's tests.

use fbgemm_codegen::{Catalog, Target};
use fbgemm_core::{Context, Result, SimdLevel};
use fbgemm_gpu::{cache, compiler, cuda, hip};
use libtest_mimic::{Arguments, Trial};
use std::sync::{Arc, LazyLock};

/// Each architecture, with its turn among those of its vendor and their number.
const TARGETS: [(&str, usize, usize); 5] =
    [("sm_80", 0, 3), ("sm_90a", 1, 3), ("sm_100", 2, 3), ("gfx90a", 0, 2), ("gfx942", 1, 2)];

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
        let required = std::env::var("FBGEMM_RS_REQUIRE").is_ok_and(|names| names.split(',').any(|name| name == need));
        let trial = Trial::test(name, move || {
            body();
            Ok(())
        });
        self.trials.push(trial.with_ignored_flag(wanted && !required && !present()));
    }

    /// Adds a test for every SIMD level, the emulator and the real GPUs. The contexts are strict.
    pub fn on_devices(&mut self, name: &str, body: impl Fn(&Context) + Send + Sync + 'static) {
        self.on(CPUS.iter().chain(GPUS.iter()), name, Arc::new(body));
    }

    /// As `on_devices`, for a test that meets many kernel variants. Unless the run is a full one, the emulator builds
    /// only the general ones.
    pub fn on_devices_sparingly(&mut self, name: &str, body: impl Fn(&Context) + Send + Sync + 'static) {
        let is_cheap = |device: &&Device| crate::is_full() || device.name != "emulator32";
        self.on(CPUS.iter().chain(GPUS.iter().filter(is_cheap)), name, Arc::new(body));
    }

    /// Adds a test for the emulator and the real GPUs.
    pub fn on_gpus(&mut self, name: &str, body: impl Fn(&Context) + Send + Sync + 'static) {
        self.on(GPUS.iter(), name, Arc::new(body));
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

    /// Adds tests that compile a module's kernels for each supported architecture, with the real compilers. Those
    /// of a vendor share the variants, unless the run is a full one, and one that gets none compiles the general one.
    pub fn compiles(&mut self, catalog: &'static Catalog) {
        for ((name, turn, turns), &family) in
            TARGETS.into_iter().flat_map(|t| catalog.families.iter().map(move |f| (t, f)))
        {
            let target: Target = name.parse().unwrap();
            if !family.runs_on(&target) {
                continue;
            }
            let wanted = target.clone();
            self.given(
                name,
                || compiler::find(&wanted).is_ok(),
                &format!("compiles_{}", family.name()),
                move || {
                    let compiler = compiler::find(&target).unwrap();
                    let folder = fbgemm_emulator::cache_folder();
                    let (turn, turns) = if crate::is_full() || family.hopper_only { (0, 1) } else { (turn, turns) };
                    let all = family.variants(crate::combinations).into_iter().chain([family.general()]);
                    let own: Vec<_> = all.skip(turn).step_by(turns).collect();
                    for kernel in if own.is_empty() { vec![family.general()] } else { own } {
                        let image = cache::image(folder.as_deref(), &*compiler, &kernel, &target)
                            .unwrap_or_else(|e| panic!("{e}"));
                        for entry in family.entries {
                            let found = image.windows(entry.len()).any(|window| window == entry.as_bytes());
                            assert!(found, "{kernel:?} has no {entry}");
                        }
                    }
                },
            );
        }
    }

    /// Runs the tests and exits.
    pub fn run(self) -> ! {
        libtest_mimic::run(&self.arguments, self.trials).exit()
    }
}
