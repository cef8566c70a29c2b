//! Launches `portable.cu`, the attention kernel of every GPU.

use super::problem::{Problem, Score};
use super::work::{Work, WorkList};
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};

const THREADS: usize = 128;
/// The queries or keys of a block: 16 for each warp.
pub(super) const ROWS: usize = THREADS / 2;

header!("products.cuh");
header!("weights.cuh", types(Pass));

/// The result that a launch writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, DeviceType)]
#[repr(u32)]
pub(super) enum Pass {
    Output,
    /// And that of the bias.
    QueryGradient,
    KeyGradient,
    ValueGradient,
}

#[derive(Kernel)]
#[kernel(file = "portable.cu", constants(THREADS, ROWS, SLICE = self.slice()), common = common)]
#[entry(attend_portably(PortableParams), threads = THREADS)]
struct PortableKernel {
    pass: Option<Pass>,
    #[constant(tested = [Score::Softmax])]
    score: Option<Score>,
    #[constant(tested = [DType::BF16])]
    dtype: Option<DType>,
    /// The dims, rounded up to a multiple of 32.
    #[constant(tested = [32], general = 256)]
    key_dim: u32,
    #[constant(tested = [32], general = 256)]
    value_dim: u32,
    #[constant(tested = [true])]
    aligned: Option<bool>,
    /// Whether there may be a bias, intervals, pages or scales of queries.
    #[constant(tested = [false], general = true)]
    has_extras: bool,
}

impl PortableKernel {
    /// The columns of the result that a block has registers for, beside its rows of the operands.
    fn slice(&self) -> u32 {
        match self.pass {
            Some(Pass::Output | Pass::ValueGradient) => self.value_dim,
            _ if 3 * self.key_dim + self.value_dim > 768 => 128,
            _ => self.key_dim,
        }
    }
}

fn common() -> Vec<PortableKernel> {
    let kernel = |pass| PortableKernel {
        pass: Some(pass),
        score: Some(Score::Silu),
        dtype: Some(DType::BF16),
        key_dim: 128,
        value_dim: 128,
        aligned: Some(true),
        has_extras: false,
    };
    [Pass::Output, Pass::QueryGradient, Pass::KeyGradient, Pass::ValueGradient].map(kernel).into()
}

#[repr(C)]
#[derive(DeviceType)]
struct PortableParams {
    problem: Problem,
    work: WorkList,
    pass: Pass,
    aligned: bool,
}

/// The work's tiles must have a multiple of [`ROWS`] rows.
pub(super) fn launch(stream: &Stream<'_>, problem: &Problem, work: &Work, pass: Pass) -> Result<()> {
    let aligned = problem.is_aligned();
    let has_scales = !problem.query_scales.is_null();
    let kernel = PortableKernel {
        pass: Some(pass),
        score: Some(problem.score),
        dtype: Some(problem.dtype),
        key_dim: problem.keys.dim.next_multiple_of(32),
        value_dim: problem.values.dim.next_multiple_of(32),
        aligned: Some(aligned),
        has_extras: problem.has_bias() || problem.has_intervals() || problem.is_paged() || has_scales,
    };
    let (work, dim) = match pass {
        Pass::Output => (work.of_queries, problem.values.dim),
        Pass::QueryGradient => (work.of_queries, problem.keys.dim),
        Pass::KeyGradient => (work.of_keys, problem.keys.dim),
        Pass::ValueGradient => (work.of_keys, problem.values.dim),
    };
    let parts = work.tile_rows as usize / ROWS * dim.div_ceil(kernel.slice()) as usize;
    let blocks = grid_stride_blocks(work.max_items as usize * parts, 1);
    // SAFETY: the list holds only checked sequences, and the kernel stays inside their rows.
    unsafe {
        stream.launch(kernel.attend_portably(), blocks, &PortableParams { problem: *problem, work, pass, aligned })
    }
}
