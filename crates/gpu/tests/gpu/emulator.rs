//! The emulator must catch the mistakes that it is there to catch.

use fbgemm_codegen::{Constant, Template, source};
use fbgemm_core::{DType, ErrorKind, Result};
use fbgemm_gpu::{Grid, Stream};
use fbgemm_testkit::{Suite, assert_error};

static PLANTED: Template = Template {
    source: source!("", "planted.cu", [fbgemm_gpu::kernels::VECTORS]),
    entries: &["reverse"],
    constants: &[Constant::new("MISTAKE", &[0])],
    hopper_only: false,
    pack: &[],
};

#[repr(C)]
struct Reverse(*const u8, *mut u8, u32);

/// Whether the kernel with this mistake gives the right result.
fn reverses(warp: u32, mistake: u32, count: usize) -> Result<bool> {
    let context = fbgemm_emulator::open(warp)?.context()?;
    let values: Vec<f32> = (0..count).map(|i| i as f32).collect();
    let from = context.copy(&values)?;
    // SAFETY: the emulator's memory starts as poison and its guards contain the planted mistakes.
    let to = unsafe {
        let to = context.uninit(DType::F32, &[count])?;
        let params = Reverse(from.data(), to.data(), count as u32);
        let grid = Grid { blocks: 1, threads: 128 };
        Stream::run(&context, |stream| stream.launch_untyped(PLANTED.with(&[mistake]), "reverse", grid, &params))?;
        to
    };
    Ok(context.to_vec::<f32>(&to)?.into_iter().eq(values.into_iter().rev()))
}

pub fn add(suite: &mut Suite) {
    for warp in [32, 64] {
        suite.once(&format!("emulator{warp}_catches_planted_mistakes"), move || {
            let caught = |mistake, count, why| assert_error(reverses(warp, mistake, count), ErrorKind::Device, &[why]);
            caught(1, 100, "outside every buffer");
            caught(1, 101, "a write after a buffer of 404 bytes");
            caught(2, 100, "outside every buffer");
            caught(3, 100, "a write before a buffer");
            // Threads run in the opposite order the second time.
            assert_eq!(
                [reverses(warp, 4, 100).unwrap(), reverses(warp, 4, 100).unwrap()],
                [false; 2],
                "missing barrier"
            );
            caught(5, 100, "outside an array");
            caught(6, 100, "misaligned");
            assert!(!reverses(warp, 7, 100).unwrap(), "unwritten output");
            caught(8, 100, "a barrier that not all threads reach");
            assert!(reverses(warp, 0, 100).unwrap() && reverses(warp, 0, 101).unwrap(), "no mistake");
        });
    }
}
