//! Cards that the tests do not run on.

use fbgemm_codegen::{DeviceType, Kernel, Target};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, compiler};
use fbgemm_testkit::Suite;

const THREADS: u32 = 256;

#[derive(Kernel)]
#[kernel(file = "cards.cu", constants(THREADS))]
#[entry(fill_shared_memory(Filled), threads = THREADS)]
struct CardsKernel {
    #[constant(tested = [1], general = 1)]
    kibibytes: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct Filled {
    to: *mut u32,
}

fn compile(kibibytes: u32, target: &Target) -> Result<Vec<u8>> {
    compiler::find(target)?.compile(&CardsKernel { kibibytes }.variant(), target)
}

pub fn add(suite: &mut Suite) {
    // So a kernel that compiles for a card fits it. Only Hopper's own kernels ask for more, as they are launched.
    for name in fbgemm_testkit::targets().filter(|&name| name != "sm_90a") {
        let target: Target = name.parse().unwrap();
        let limit = if matches!(target, Target::Hip(_)) { 64 } else { 48 };
        let present = compiler::find(&target).is_ok();
        suite.given(
            name,
            || present,
            "shared_memory_beyond_the_limit_does_not_compile",
            move || {
                compile(limit, &target).unwrap();
                let error = compile(limit + 1, &target).unwrap_err().to_string();
                assert!(error.contains("shared data") || error.contains("local memory"), "{error}");
            },
        );
    }

    let has_nvrtc = || compiler::find(&Target::Cuda(80)).is_ok();
    suite.given("sm_80", has_nvrtc, "cards_that_nvrtc_does_not_name_get_code", || {
        assert!(compile(1, &Target::Cuda(84)).unwrap().starts_with(b"\x7fELF"));
        let ptx = String::from_utf8(compile(1, &Target::Cuda(990)).unwrap()).unwrap();
        assert!(ptx.contains(".entry fill_shared_memory") && ptx.ends_with('\0'));
    });

    suite.on_real_gpus("a_block_has_48_kib_of_shared_memory", |context| {
        let to = context.zeros(DType::I32, &[THREADS as usize]).unwrap();
        let entry = CardsKernel { kibibytes: 48 }.fill_shared_memory();
        // SAFETY: each thread writes its own element.
        Stream::run(context, |stream| unsafe { stream.launch(entry, 1, &Filled { to: to.data() }) }).unwrap();
        assert!(context.to_vec::<i32>(&to).unwrap().into_iter().eq((0..THREADS as i32).rev()));
    });
}
