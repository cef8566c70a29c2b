//! Launches `sampling.cu`.

use super::{CHOICES, Firsts, Zipf};
use crate::launch::{THREADS, launch};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{Result, Tensor};
use fbgemm_segments::check::gpu::{Checks, name_id};
use fbgemm_segments::{DeviceInts, Operator};

#[derive(Kernel)]
#[kernel(file = "sampling.cu", constants(THREADS))]
#[entry(draw_zipf(ZipfParams), threads = THREADS)]
#[entry(first_of_rows(FirstsParams), threads = THREADS)]
struct SamplingKernel;

#[repr(C)]
#[derive(DeviceType)]
struct ZipfParams {
    law: Zipf,
    numbers: *mut i64,
    count: usize,
}

pub(super) fn zipf(op: &Operator<'_>, law: Zipf, numbers: &Tensor) -> Result<()> {
    let count = numbers.view().len();
    let params = ZipfParams { law, numbers: numbers.data(), count };
    // SAFETY: the tensor has `count` elements.
    unsafe { launch(op, SamplingKernel.draw_zipf(), count.div_ceil(THREADS), |_| params) }
}

#[repr(C)]
#[derive(DeviceType)]
struct FirstsParams {
    checks: Checks,
    offsets: DeviceInts,
    rows: *const i64,
    result: *mut i64,
    count: usize,
    width: usize,
    /// The elements to take from each row if there are no offsets.
    each: usize,
    total: usize,
    distinct: u32,
    name: u32,
}

pub(super) fn first_of_rows(op: &Operator<'_>, firsts: &Firsts<'_>) -> Result<()> {
    let params = |checks| FirstsParams {
        checks,
        offsets: DeviceInts::or_none(firsts.offsets),
        rows: firsts.rows.as_ptr().cast(),
        result: firsts.result.data(),
        count: firsts.count,
        width: firsts.width,
        each: firsts.each,
        total: firsts.result.view().len(),
        distinct: firsts.distinct.into(),
        name: name_id(CHOICES),
    };
    // SAFETY: the kernel reads `count` rows of `width`, and clamps each row's part of the result.
    unsafe { launch(op, SamplingKernel.first_of_rows(), firsts.count.div_ceil(THREADS), params) }
}
