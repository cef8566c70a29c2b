//! Launches `portable.cu`, the attention kernel of every GPU.

use super::problem::{Problem, Score};
use super::work::{TileRows, Work, WorkList};
use crate::rows::Rows;
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};

const THREADS: usize = 128;
/// The queries or keys of a block, for each of its `row_tiles`.
const ROWS: usize = THREADS / 2;
/// The mean length from which twice the rows, which halve the reads of L2 and of shared memory, repay their idle warps.
const LONG: usize = 768;
/// What a thread's operands, sums and scores may take.
const MAX_REGISTERS: u32 = 224;

header!("products.cuh");
header!("block.cuh", types(Pass));
header!("weights.cuh");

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
#[kernel(file = "portable.cu", common = common)]
#[kernel(constants(THREADS, SLICE = self.slice(), COLUMNS = self.columns(), BLOCKS_PER_SM = self.blocks_per_sm()))]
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
    /// A warp has this many times 16 rows.
    #[constant(tested = [2], general = 1)]
    row_tiles: u32,
}

impl PortableKernel {
    /// Whether it needs the gradients of the weights, from a second product with resident rows.
    fn has_slopes(&self) -> bool {
        !matches!(self.pass, Some(Pass::Output | Pass::ValueGradient))
    }

    /// The elements of a result's row that a block has registers for, beside its rows of the operands.
    fn slice(&self) -> u32 {
        match self.has_slopes() {
            false => self.value_dim,
            true if 3 * self.key_dim + self.value_dim > 768 => 128,
            true => self.key_dim,
        }
    }

    /// Those of a tile: the most that leave two stages within the 48 KB of shared memory that every GPU has.
    fn columns(&self) -> u32 {
        match self.key_dim + self.value_dim {
            ..=128 if self.row_tiles == 1 || !self.has_slopes() => 64,
            ..=320 => 32,
            _ => 16,
        }
    }

    fn registers(&self) -> u32 {
        let slopes = if self.has_slopes() { self.value_dim / 4 + self.columns() / 2 } else { 0 };
        self.row_tiles * (self.slice() / 2 + self.key_dim / 4 + self.columns() / 2 + slopes)
    }

    fn blocks_per_sm(&self) -> u32 {
        if self.registers() <= MAX_REGISTERS / 2 && !self.has_extras { 3 } else { 2 }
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
        row_tiles: 1,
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

pub(super) fn tile_rows(problem: &Problem, sequences: usize) -> TileRows {
    let rows = |side: &Rows| if side.tokens as usize >= LONG * sequences { 2 * ROWS } else { ROWS };
    TileRows { queries: rows(&problem.queries), keys: rows(&problem.keys) }
}

/// The work must have the [`tile_rows`].
pub(super) fn launch(stream: &Stream<'_>, problem: &Problem, work: &Work, pass: Pass) -> Result<()> {
    let aligned = problem.is_aligned();
    let has_scales = !problem.query_scales.is_null();
    let mut kernel = PortableKernel {
        pass: Some(pass),
        score: Some(problem.score),
        dtype: Some(problem.dtype),
        key_dim: problem.keys.dim.next_multiple_of(32),
        value_dim: problem.values.dim.next_multiple_of(32),
        aligned: Some(aligned),
        has_extras: problem.has_bias() || problem.has_intervals() || problem.is_paged() || has_scales,
        row_tiles: 2,
    };
    let (work, dim) = match pass {
        Pass::Output => (work.of_queries, problem.values.dim),
        Pass::QueryGradient => (work.of_queries, problem.keys.dim),
        Pass::KeyGradient => (work.of_keys, problem.keys.dim),
        Pass::ValueGradient => (work.of_keys, problem.values.dim),
    };
    if work.tile_rows as usize == ROWS || kernel.registers() > MAX_REGISTERS || kernel.has_extras {
        kernel.row_tiles = 1;
    }
    let parts = (work.tile_rows / kernel.row_tiles * dim.div_ceil(kernel.slice())) as usize / ROWS;
    let blocks = grid_stride_blocks(work.max_items as usize * parts, 1);
    // SAFETY: the list holds only checked sequences, and the kernel stays inside their rows.
    unsafe {
        stream.launch(kernel.attend_portably(), blocks, &PortableParams { problem: *problem, work, pass, aligned })
    }
}
