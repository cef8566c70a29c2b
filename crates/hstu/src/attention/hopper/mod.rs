//! Launches `attention_hopper.cu`, for the calls that it can take.

mod config;
mod tensor_maps;

use super::Job;
use super::problem::{Problem, Score};
use super::sequences::{Batch, Slots};
use super::work::{TileRows, Work, WorkList};
use config::{BOX, Config, Shape, WARP_ROWS};
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::Stream;
use fbgemm_gpu::hopper::{ClusterGrid, MAX_SHARED};
use fbgemm_segments::Operator;
use tensor_maps::{TensorMaps, WINDOW};

header!("consumer.cuh");
header!("loaders.cuh");
header!("results.cuh");
header!("rings.cuh");
header!("scheduler.cuh");
header!("scores.cuh");
header!("task.cuh", constants(BOX, WARP_ROWS, WINDOW));

/// No variant serves for another: where the wanted one is missing, the portable kernel runs.
#[derive(Kernel)]
#[kernel(file = "attention_hopper.cu", hopper_only)]
#[kernel(constants(
    CONSUMERS = self.config().consumers,
    SEPARATE_VALUES = self.shape().separates_values(),
    ROW_STAGES = self.config().row_stages,
    FIRST_STAGES = self.config().first_stages,
    SECOND_STAGES = self.config().second_stages,
    STAGING_PANELS = self.config().staging_panels,
    SHARED_BYTES = MAX_SHARED,
))]
#[entry(attention_hopper(HopperParams), threads = 128 * (self.config().consumers + 1))]
struct HopperKernel {
    #[constant(general = true)]
    backward: bool,
    #[constant(tested = [Score::Softmax], general = Score::Silu)]
    score: Score,
    #[constant(tested = [DType::BF16], general = DType::BF16)]
    dtype: DType,
    /// The dims, as [`config::padded`] rounds them up.
    #[constant(tested = [64], general = 128)]
    dim: u32,
    #[constant(tested = [64], general = 128)]
    value_dim: u32,
    #[constant(tested = [true], general = false)]
    has_bias: bool,
    /// Whether the mask has the caller's intervals.
    #[constant(tested = [true], general = false)]
    listed: bool,
    #[constant(tested = [true], general = false)]
    paged: bool,
    #[constant(tested = [false], general = false)]
    few_rows: bool,
}

impl HopperKernel {
    fn shape(&self) -> Shape {
        let Self { backward, has_bias, few_rows, .. } = *self;
        Shape { dim: self.dim as usize, value_dim: self.value_dim as usize, backward, has_bias, few_rows }
    }

    fn config(&self) -> Config {
        self.shape().config()
    }
}

#[repr(C)]
#[derive(DeviceType)]
struct HopperParams {
    maps: TensorMaps,
    problem: Problem,
    of_queries: WorkList,
    of_keys: WorkList,
    /// Whether every sequence has as many keys as queries, so that the queries' list serves for both.
    shares_list: bool,
}

/// Where the lists lie, and their types.
fn lists_of(slots: &Slots<'_>) -> [Option<(*const u8, DType)>; 2] {
    [Some(&slots.offsets), slots.used.as_ref()].map(|list| list.map(|list| (list.view().as_ptr(), list.dtype())))
}

/// Whether a few queries meet long histories, as in serving.
fn has_few_rows(problem: &Problem, batch: &Batch<'_>, num_sms: usize) -> bool {
    let cached_keys = batch.pages.as_ref().map_or(0, |pages| pages.ids.len() * problem.pages.page_size());
    let keys = cached_keys + problem.keys.tokens as usize;
    let boxes = (problem.queries.tokens as usize).div_ceil(BOX) * problem.heads as usize;
    !problem.is_backward() && boxes <= num_sms && keys >= 1024 * batch.len()
}

fn is_supported(problem: &Problem) -> bool {
    // Pages shift the targets' columns, which a bias or intervals would have to follow.
    let has_shifted_columns = problem.is_paged() && (problem.has_bias() || problem.has_intervals());
    let has_scales_by_column = problem.is_backward() && problem.query_scale_stride > 0;
    let has_reversed_softmax = problem.score == Score::Softmax && problem.alpha <= 0.0;
    problem.dtype != DType::F32
        && problem.is_aligned()
        && !(has_shifted_columns || has_scales_by_column || has_reversed_softmax)
}

/// Lists the work, launches the pass and returns true, if this kernel can take it. `problem` is the job's, with its
/// summaries and deltas.
pub(super) fn try_run(op: &Operator<'_>, stream: &Stream<'_>, job: &Job<'_>, problem: &Problem) -> Result<bool> {
    if !stream.info().target.is_hopper() || !is_supported(problem) {
        return Ok(false);
    }
    let batch = &job.batch;
    let kernel = HopperKernel {
        backward: problem.is_backward(),
        score: problem.score,
        dtype: problem.dtype,
        dim: config::padded(problem.keys.dim),
        value_dim: config::padded(problem.values.dim),
        has_bias: problem.has_bias(),
        listed: problem.has_intervals(),
        paged: problem.is_paged(),
        few_rows: has_few_rows(problem, batch, stream.info().num_sms),
    };
    let Some(maps) = TensorMaps::new(stream, problem, batch)? else { return Ok(false) };
    if !stream.can_run(kernel.variant()) {
        return Ok(false);
    }
    let rows = kernel.config().consumers * BOX;
    let work = Work::launch(op, stream, job, TileRows { queries: rows, keys: rows })?;
    let Work { of_queries, of_keys, .. } = work;
    let shares_list = lists_of(&batch.queries) == lists_of(&batch.keys);
    let params = HopperParams { maps, problem: *problem, of_queries, of_keys, shares_list };
    let most_tasks = of_queries.max_items + 2 * of_keys.max_items;
    let blocks = most_tasks.clamp(1, stream.info().num_sms as u32);
    let grid = ClusterGrid { clusters: blocks, blocks_per_cluster: 1, shared_bytes: MAX_SHARED, pdl: true };
    // SAFETY: the lists hold only checked sequences, the kernel stays inside their rows, and the maps have its boxes.
    unsafe { stream.launch_clusters(kernel.attention_hopper(), grid, &params)? };
    Ok(true)
}
