//! Launches `lists.cu`.

use crate::kernels::LISTS;
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks, name_id};
use fbgemm_segments::{DeviceInts, Ints, Operator, Size};

#[repr(C)]
struct Params {
    checks: Checks,
    inputs: [DeviceInts; 3],
    outputs: [[usize; 2]; 2],
    count: usize,
    numbers: [usize; 2],
}

/// Makes `outputs`, and has the kernel `entry` fill them, with a thread for each element of the longest.
///
/// # Safety
/// The inputs and outputs must have the lengths that the kernel follows.
unsafe fn fill<const N: usize>(
    op: &Operator<'_>,
    entry: &str,
    inputs: &[DeviceInts],
    outputs: [(DType, &[usize]); N],
    numbers: [usize; 2],
) -> Result<[Tensor; N]> {
    // SAFETY: the kernels write all of their outputs that is to be read.
    let made = outputs.iter().map(|&(dtype, shape)| unsafe { op.uninit(dtype, shape) }).collect::<Result<Vec<_>>>()?;
    let count = made.iter().map(|output| output.shape()[0]).max().unwrap_or(0);
    // A row of eight bytes is written as one wide number.
    let filled = |list: &Tensor| {
        let row = list.shape()[1..].iter().product::<usize>() * list.dtype().size();
        [list.data::<u8>().expose_provenance(), (row == 8).into()]
    };
    Stream::run(op, |stream| {
        let inputs = std::array::from_fn(|at| inputs.get(at).copied().unwrap_or(DeviceInts::NONE));
        let outputs = std::array::from_fn(|at| made.get(at).map_or([0, 0], filled));
        let params = Params { checks: checks(op, stream), inputs, outputs, count, numbers };
        // SAFETY: the caller's promise. The kernels check or clamp each value that they use as a position.
        unsafe { stream.launch_untyped(LISTS.general(), entry, Grid::covering(count, 512, 256), &params) }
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
    unsafe { fill(op, "indices_for_all_keys", &[indices.device()], [chosen], [batch, 0]) }.map(|[chosen]| chosen)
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
    unsafe { fill(op, "starts_of_ends", &[indices, ends, new_ends].map(Ints::device), outputs, [rows, 0]) }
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
    unsafe { fill(op, "slices", &inputs, [(DType::I64, shape), (dtype, shape)], [max_length, 0]) }
}

pub(crate) fn flags_of_mask(op: &Operator<'_>, mask: View<'_>, dtype: DType) -> Result<Tensor> {
    // SAFETY: there is a flag for each byte.
    unsafe { fill(op, "flags_of_mask", &[raw(mask)], [(dtype, &[mask.len()])], [0, 0]) }.map(|[flags]| flags)
}

pub(crate) fn kept_rows(op: &Operator<'_>, ranks: &Ints<'_>, offsets: &Ints<'_>, dtype: DType) -> Result<[Tensor; 2]> {
    let outputs = [(ranks.dtype(), &[ranks.len() - 1][..]), (dtype, &[offsets.len() - 1])];
    // SAFETY: a kept row's rank is below the number of rows.
    unsafe { fill(op, "kept_rows", &[ranks.device(), offsets.device()], outputs, [0, 0]) }
}

pub(crate) fn source_mask(op: &Operator<'_>, sources: &Ints<'_>, targets: &Ints<'_>, size: Size) -> Result<Tensor> {
    targets.require_len(sources.len())?;
    let inputs = [sources.device(), targets.device()];
    let numbers = [size.value, name_id(size.name) as usize];
    // SAFETY: both lists are closed offsets of the same segments.
    unsafe { fill(op, "source_mask", &inputs, [(DType::Bool, &[size.value])], numbers) }.map(|[mask]| mask)
}

pub(crate) fn weights_and_ones(op: &Operator<'_>, weights: View<'_>) -> Result<Tensor> {
    let pairs = (DType::F32, &[weights.len(), 2][..]);
    let numbers = [weights.dtype() as usize, 0];
    // SAFETY: there is a pair for each weight.
    unsafe { fill(op, "weights_and_ones", &[raw(weights)], [pairs], numbers) }.map(|[pairs]| pairs)
}
