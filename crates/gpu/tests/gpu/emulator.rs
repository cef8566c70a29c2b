//! The emulator must catch the mistakes that it is there to catch.

use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, ErrorKind, Result};
use fbgemm_gpu::Stream;
use fbgemm_testkit::{Suite, assert_error};

const THREADS: u32 = 128;

#[derive(Clone, Copy, DeviceType)]
enum Mistake {
    None,
    WritePastEnd,
    ReadPastEnd,
    WriteBeforeStart,
    NoBarrier,
    SharedPastEnd,
    Misaligned,
    Unwritten,
    DivergentBarrier,
}

#[derive(Kernel)]
#[kernel(file = "planted.cu", constants(THREADS))]
#[entry(reverse(Reverse), threads = THREADS)]
struct PlantedKernel {
    #[constant(tested = [Mistake::None], general = Mistake::None)]
    mistake: Mistake,
}

#[repr(C)]
#[derive(DeviceType)]
struct Reverse {
    from: *const f32,
    to: *mut f32,
    count: u32,
}

/// Whether the kernel with this mistake gives the right result.
fn reverses(warp: u32, mistake: Mistake, count: usize) -> Result<bool> {
    let context = fbgemm_emulator::open(warp)?.context()?;
    let values: Vec<f32> = (0..count).map(|i| i as f32).collect();
    let from = context.copy(&values)?;
    // SAFETY: the emulator's memory starts as poison and its guards contain the planted mistakes.
    let to = unsafe {
        let to = context.uninit(DType::F32, &[count])?;
        let params = Reverse { from: from.data(), to: to.data(), count: count as u32 };
        Stream::run(&context, |stream| stream.launch(PlantedKernel { mistake }.reverse(), 1, &params))?;
        to
    };
    Ok(context.to_vec::<f32>(&to)?.into_iter().eq(values.into_iter().rev()))
}

pub fn add(suite: &mut Suite) {
    for warp in [32, 64] {
        suite.once(&format!("emulator{warp}_catches_planted_mistakes"), move || {
            let caught = |mistake, count, why| assert_error(reverses(warp, mistake, count), ErrorKind::Device, &[why]);
            caught(Mistake::WritePastEnd, 100, "outside every buffer");
            caught(Mistake::WritePastEnd, 101, "a write after a buffer of 404 bytes");
            caught(Mistake::ReadPastEnd, 100, "outside every buffer");
            caught(Mistake::WriteBeforeStart, 100, "a write before a buffer");
            // Threads run in the opposite order the second time.
            assert_eq!(
                [reverses(warp, Mistake::NoBarrier, 100).unwrap(), reverses(warp, Mistake::NoBarrier, 100).unwrap()],
                [false; 2],
                "missing barrier"
            );
            caught(Mistake::SharedPastEnd, 100, "outside an array");
            caught(Mistake::Misaligned, 100, "misaligned");
            assert!(!reverses(warp, Mistake::Unwritten, 100).unwrap(), "unwritten output");
            caught(Mistake::DivergentBarrier, 100, "a barrier that not all threads reach");
            assert!(
                reverses(warp, Mistake::None, 100).unwrap() && reverses(warp, Mistake::None, 101).unwrap(),
                "no mistake"
            );
        });
    }
}
