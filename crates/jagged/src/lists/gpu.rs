//! Launches `lists.cu`.

use fbgemm_codegen::{DeviceType, Entry, Kernel};
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks, name_id};
use fbgemm_segments::{DeviceInts, Ints, Operator, Size};
use std::ffi::c_void;

const THREADS: u32 = 256;

#[derive(Kernel)]
#[kernel(file = "lists.cu", constants(THREADS))]
#[entry(indices_for_all_keys(ListsParams), threads = THREADS)]
#[entry(starts_of_ends(ListsParams), threads = THREADS)]
#[entry(slices(ListsParams), threads = THREADS)]
#[entry(flags_of_mask(ListsParams), threads = THREADS)]
#[entry(kept_rows(ListsParams), threads = THREADS)]
#[entry(source_mask(ListsParams), threads = THREADS)]
#[entry(weights_and_ones(ListsParams), threads = THREADS)]
struct ListsKernel;

#[repr(C)]
#[derive(DeviceType)]
struct OutputList {
    data: *mut c_void,
    /// Whether an element has eight bytes.
    wide: u64,
}

/// Each kernel names the parts that it uses.
#[repr(C)]
#[derive(DeviceType)]
struct ListsParams {
    checks: Checks,
    inputs: [DeviceInts; 3],
    outputs: [OutputList; 2],
    count: usize,
    scalars: [usize; 2],
}

/// Makes `outputs`, and has `entry` fill them, with a thread for each element of the longest.
///
/// # Safety
/// The inputs and outputs must have the lengths that the kernel follows.
unsafe fn fill<const N: usize>(
    op: &Operator<'_>,
    entry: Entry<ListsParams>,
    inputs: &[DeviceInts],
    outputs: [(DType, &[usize]); N],
    scalars: [usize; 2],
) -> Result<[Tensor; N]> {
    // SAFETY: the kernels write all of their outputs that is to be read.
    let made = outputs.iter().map(|&(dtype, shape)| unsafe { op.uninit(dtype, shape) }).collect::<Result<Vec<_>>>()?;
    let count = made.iter().map(|output| output.shape()[0]).max().unwrap_or(0);
    // A row of eight bytes is written as one wide number.
    let filled = |list: &Tensor| {
        let row = list.shape()[1..].iter().product::<usize>() * list.dtype().size();
        OutputList { data: list.data(), wide: (row == 8).into() }
    };
    Stream::run(op, |stream| {
        let inputs = std::array::from_fn(|at| inputs.get(at).copied().unwrap_or(DeviceInts::NONE));
        let outputs =
            std::array::from_fn(|at| made.get(at).map_or(OutputList { data: std::ptr::null_mut(), wide: 0 }, filled));
        let params = ListsParams { checks: checks(op, stream), inputs, outputs, count, scalars };
        // SAFETY: the caller's promise. The kernels check or clamp each value that they use as a position.
        unsafe { stream.launch(entry, grid_stride_blocks(count, 2 * THREADS as usize), &params) }
    })?;
    Ok(made.try_into().expect("there is a tensor for each output"))
}

/// Elements of another type, which the kernel reads itself.
fn raw(view: View<'_>) -> DeviceInts {
    DeviceInts { data: view.as_ptr(), ..DeviceInts::NONE }
}

pub(crate) fn indices_for_all_keys(op: &Operator<'_>, indices: &Ints<'_>, keys: usize, batch: usize) -> Result<Tensor> {
    let chosen = (DType::I64, &[keys.saturating_mul(indices.len())][..]);
    // SAFETY: positions wrap around the indices.
    unsafe { fill(op, ListsKernel.indices_for_all_keys(), &[indices.device()], [chosen], [batch, 0]) }
        .map(|[chosen]| chosen)
}

pub(crate) fn starts_of_ends(
    op: &Operator<'_>,
    indices: &Ints<'_>,
    ends: &Ints<'_>,
    new_ends: &Ints<'_>,
    rows: usize,
) -> Result<[Tensor; 2]> {
    let len = indices.len();
    new_ends.require_len(len)?;
    let outputs = [(DType::I64, &[len][..]), (DType::I64, &[len + 1])];
    // SAFETY: there is a new end and a start for each index, and one more offset.
    unsafe { fill(op, ListsKernel.starts_of_ends(), &[indices, ends, new_ends].map(Ints::device), outputs, [rows, 0]) }
}

pub(crate) fn slices(
    op: &Operator<'_>,
    offsets: &Ints<'_>,
    start: Option<&Ints<'_>>,
    max_length: usize,
    dtype: DType,
) -> Result<[Tensor; 2]> {
    let inputs = [offsets.device(), DeviceInts::or_none(start)];
    let shape = &[offsets.len() - 1][..];
    if let Some(start) = start {
        start.require_len(shape[0])?;
    }
    // SAFETY: all lists have an element for each segment.
    unsafe { fill(op, ListsKernel.slices(), &inputs, [(DType::I64, shape), (dtype, shape)], [max_length, 0]) }
}

pub(crate) fn flags_of_mask(op: &Operator<'_>, mask: View<'_>, dtype: DType) -> Result<Tensor> {
    // SAFETY: there is a flag for each byte.
    unsafe { fill(op, ListsKernel.flags_of_mask(), &[raw(mask)], [(dtype, &[mask.len()])], [0, 0]) }
        .map(|[flags]| flags)
}

pub(crate) fn kept_rows(op: &Operator<'_>, ranks: &Ints<'_>, offsets: &Ints<'_>, dtype: DType) -> Result<[Tensor; 2]> {
    let outputs = [(ranks.dtype(), &[ranks.len() - 1][..]), (dtype, &[offsets.len() - 1])];
    // SAFETY: a kept row's rank is below the number of rows.
    unsafe { fill(op, ListsKernel.kept_rows(), &[ranks.device(), offsets.device()], outputs, [0, 0]) }
}

pub(crate) fn source_mask(op: &Operator<'_>, sources: &Ints<'_>, targets: &Ints<'_>, size: Size) -> Result<Tensor> {
    targets.require_len(sources.len())?;
    let inputs = [sources.device(), targets.device()];
    let scalars = [size.value, name_id(size.name) as usize];
    // SAFETY: both lists are closed offsets of the same segments.
    unsafe { fill(op, ListsKernel.source_mask(), &inputs, [(DType::Bool, &[size.value])], scalars) }.map(|[mask]| mask)
}

pub(crate) fn weights_and_ones(op: &Operator<'_>, weights: View<'_>) -> Result<Tensor> {
    let pairs = (DType::F32, &[weights.len(), 2][..]);
    let scalars = [weights.dtype() as usize, 0];
    // SAFETY: there is a pair for each weight.
    unsafe { fill(op, ListsKernel.weights_and_ones(), &[raw(weights)], [pairs], scalars) }.map(|[pairs]| pairs)
}
