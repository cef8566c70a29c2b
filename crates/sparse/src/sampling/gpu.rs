//! Launches `sampling.cu`.

use super::{CHOICES, Firsts, Zipf};
use crate::kernels::SAMPLING;
use crate::launch::{THREADS, launch};
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::FaultSink;
use fbgemm_segments::check::gpu::name_id;
use fbgemm_segments::{DeviceInts, Operator};

#[repr(C)]
struct Draw(Zipf, *mut i64, usize);

pub(super) fn zipf(op: &Operator<'_>, law: Zipf, numbers: &Tensor) -> Result<()> {
    let count = numbers.view().len();
    // SAFETY: the tensor has `count` elements.
    unsafe { launch(op, &SAMPLING, "draw_zipf", count.div_ceil(THREADS), |_| Draw(law, numbers.data(), count)) }
}

#[repr(C)]
struct Params {
    checks: FaultSink,
    offsets: DeviceInts,
    rows: *const u8,
    result: *mut i64,
    sizes: [usize; 4],
    distinct: u32,
    name: u32,
}

pub(super) fn first_of_rows(op: &Operator<'_>, firsts: &Firsts<'_>) -> Result<()> {
    let offsets = DeviceInts::or_none(firsts.offsets);
    let rows = firsts.rows.as_ptr();
    let result = firsts.result.data();
    let sizes = [firsts.count, firsts.width, firsts.each, firsts.result.view().len()];
    let params = |checks| Params {
        checks,
        offsets,
        rows,
        result,
        sizes,
        distinct: firsts.distinct.into(),
        name: name_id(CHOICES),
    };
    // SAFETY: the kernel reads `count` rows of `width`, and clamps each row's part of the result.
    unsafe { launch(op, &SAMPLING, "first_of_rows", firsts.count.div_ceil(THREADS), params) }
}
