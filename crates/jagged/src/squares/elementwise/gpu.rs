//! Launches `elementwise.cu`.

use super::{Formula, Job};
use crate::Padding;
use crate::squares::layout::{DeviceSquares, Squares, THREADS};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::Operator;
use fbgemm_segments::check::gpu::{Checks, checks};

#[derive(Kernel)]
#[kernel(file = "elementwise.cu")]
#[entry(fill_squares(FillParams), threads = THREADS)]
#[entry(pad_squares(PadParams), threads = THREADS)]
struct SquaresKernel {
    #[constant(tested = [Formula::Multiply])]
    formula: Option<Formula>,
    #[constant(tested = [DType::BF16])]
    dtype: Option<DType>,
    #[constant(tested = [2])]
    element_bytes: Option<u32>,
}

impl SquaresKernel {
    fn new(formula: Formula, dtype: DType) -> Self {
        let dtype_matters = formula != Formula::Unpad;
        Self { formula: Some(formula), dtype: dtype_matters.then_some(dtype), element_bytes: Some(dtype.size() as u32) }
    }
}

#[repr(C)]
#[derive(DeviceType)]
struct FillParams {
    squares: DeviceSquares,
    checks: Checks,
    values: *const u8,
    dense: *const u8,
    result: *mut u8,
    pitch: usize,
    per_segment: usize,
    /// In the elements' type, for a subtraction.
    minus_one: u64,
    formula: Formula,
    dtype: DType,
    element_bytes: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct PadParams {
    squares: DeviceSquares,
    checks: Checks,
    values: *const u8,
    result: *mut u8,
    length: usize,
    filler: u64,
    element_bytes: u32,
}

pub(super) fn fill(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let dtype = job.values.dtype();
    let (pitch, per_segment) = job.dense_strides();
    let minus_one = if job.formula == Formula::Subtract { Padding::Integer(-1).bits(dtype)? } else { 0 };
    Stream::run(op, |stream| {
        let params = FillParams {
            squares: job.squares.device(),
            checks: checks(op, stream),
            values: job.values.as_ptr(),
            dense: job.dense.as_ptr(),
            result: job.result.data(),
            pitch,
            per_segment,
            minus_one,
            formula: job.formula,
            dtype,
            element_bytes: dtype.size() as u32,
        };
        // SAFETY: the kernel takes only squares that lie inside the result, fit a dense matrix and have their sources.
        unsafe { stream.launch(SquaresKernel::new(job.formula, dtype).fill_squares(), job.squares.blocks(), &params) }
    })
}

pub(super) fn pad(
    op: &Operator<'_>,
    squares: &Squares<'_>,
    values: View<'_>,
    filler: u64,
    result: &Tensor,
) -> Result<()> {
    let length = result.shape()[1];
    let blocks = grid_stride_blocks(squares.offsets.segments() * length, THREADS / 32);
    Stream::run(op, |stream| {
        let params = PadParams {
            squares: squares.device(),
            checks: checks(op, stream),
            values: values.as_ptr(),
            result: result.data(),
            length,
            filler,
            element_bytes: values.dtype().size() as u32,
        };
        // SAFETY: the result has a matrix for each segment, and the kernel reads only squares inside the values.
        unsafe { stream.launch(SquaresKernel::new(Formula::Unpad, values.dtype()).pad_squares(), blocks, &params) }
    })
}
