//! Launches `quantize.cu`.

use super::plan::{Pass, QuantizePlan, ScaleRule};
use super::source::{Input, InputRows, Prologue};
use super::stacked::{DeviceStack, Stack};
use crate::formats::ElementType;
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::Result;
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator};

header!("rule.cuh", types(ScaleRule));
header!("source.cuh");
header!("stacked.cuh");

const THREADS: usize = 256;

#[derive(Kernel)]
#[kernel(file = "quantize.cu", constants(THREADS))]
#[entry(quantize_chunks(QuantizeParams), threads = THREADS)]
struct QuantizeKernel {
    #[constant(tested = [Prologue::None, Prologue::SiluMul])]
    prologue: Option<Prologue>,
    #[constant(tested = [ElementType::BF16])]
    input_type: Option<ElementType>,
    #[constant(tested = [ScaleRule::Fp8])]
    rule: Option<ScaleRule>,
    #[constant(tested = [ElementType::E4M3])]
    code_type: Option<ElementType>,
    #[constant(tested = [ElementType::E4M3])]
    stored_type: Option<ElementType>,
    #[constant(tested = [false])]
    stochastic: Option<bool>,
    /// A lane's vectors of eight. It is below 8 for short chunks, whose lanes would spend their time on empty ones.
    #[constant(tested = [8], general = 8)]
    max_vectors: u32,
    /// Whether every vector of eight elements is whole and aligned.
    #[constant(tested = [true], general = false)]
    aligned: bool,
    /// Whether there is one pass, each chunk fits in its lanes' registers, and the grid has lanes for every chunk.
    #[constant(tested = [true], general = false)]
    one_shot: bool,
}

#[repr(C)]
#[derive(DeviceType)]
struct DeviceInput {
    rows: InputRows,
    checks: Checks,
    valid: DeviceInts,
    tokens: DeviceInts,
    experts: DeviceInts,
}

#[repr(C)]
#[derive(DeviceType)]
struct QuantizeParams {
    input: DeviceInput,
    plan: QuantizePlan,
    /// The rows of each group, for `ScaleLayout::ByGroup`.
    sizes: DeviceInts,
    stack: DeviceStack,
    /// A power of two.
    lanes_per_chunk: u32,
}

fn is_aligned(rows: &InputRows, plan: &QuantizePlan) -> bool {
    let mut addresses = rows.values.addr() | plan.codes.addr();
    let mut elements = rows.pitch | rows.width | plan.chunk_length;
    if rows.prologue.has_gate() {
        addresses |= rows.factors.addr();
        elements |= rows.factor_row_stride;
    }
    addresses.is_multiple_of(16) && elements.is_multiple_of(8)
}

/// # Safety
/// The input and the plan must describe live memory on the operator's GPU, and results that nothing else uses.
pub(super) unsafe fn run(
    op: &Operator<'_>,
    input: &Input<'_>,
    plan: &QuantizePlan,
    sizes: Option<&Ints<'_>>,
    stack: Option<&Stack<'_>>,
) -> Result<()> {
    let rows = input.rows;
    let elements_per_lane = if rows.prologue == Prologue::None { 128 / rows.element_type.size() } else { 32 };
    // Two lanes' loads fill a sector. But a short chunk's scale costs as much as its codes, so one lane takes it all.
    let is_short = plan.chunk_length <= 32;
    let min_lanes = if is_short { 1 } else { 2 };
    let lanes = plan.chunk_length.div_ceil(elements_per_lane).next_power_of_two().clamp(min_lanes, THREADS);
    let max_vectors = if is_short { plan.chunk_length.div_ceil(8).next_power_of_two() } else { 8 };
    let chunks_per_block = THREADS / lanes;
    let chunks = rows.count * plan.chunks_per_row;
    let blocks = grid_stride_blocks(chunks, chunks_per_block);
    let kernel = QuantizeKernel {
        prologue: Some(rows.prologue),
        input_type: Some(rows.element_type),
        rule: Some(plan.rule),
        code_type: Some(plan.code_type),
        stored_type: Some(plan.stored_type),
        stochastic: Some(!plan.seed.is_null()),
        max_vectors: max_vectors as u32,
        aligned: is_aligned(&rows, plan),
        one_shot: plan.pass == Pass::Single
            && plan.chunk_length <= lanes * elements_per_lane
            && blocks * chunks_per_block >= chunks,
    };
    Stream::run(op, |stream| {
        let gather = input.gather.as_ref();
        let params = QuantizeParams {
            input: DeviceInput {
                rows,
                checks: checks(op, stream),
                valid: DeviceInts::or_none(input.valid.as_ref()),
                tokens: DeviceInts::or_none(gather.map(|gather| &gather.tokens)),
                experts: DeviceInts::or_none(gather.map(|gather| &gather.experts)),
            },
            plan: *plan,
            sizes: DeviceInts::or_none(sizes),
            stack: stack.map_or(DeviceStack::NONE, Stack::device),
            lanes_per_chunk: lanes as u32,
        };
        // SAFETY: the caller's promise, and the kernel checks the lists.
        unsafe { stream.launch(kernel.quantize_chunks(), blocks, &params) }
    })
}
