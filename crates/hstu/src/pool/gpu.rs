//! Launches `pool.cu`.

use super::{Job, PoolGradients};
use crate::Attended;
use crate::attention::SoftmaxResults;
use crate::rows::{Copies, Rows};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::internal::validate::Dense;
use fbgemm_core::{DType, Result, View};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Operator};

const THREADS: usize = 128;
/// The elements of a row that a lane holds.
const LANE_ELEMENTS: u32 = 8;

#[derive(Kernel)]
#[kernel(file = "pool.cu", constants(THREADS, LANE_ELEMENTS))]
#[entry(pool_forward(PoolParams), threads = THREADS)]
#[entry(pool_backward(PoolParams), threads = THREADS)]
struct PoolKernel {
    #[constant(tested = [DType::BF16])]
    dtype: Option<DType>,
    /// Those that share a row.
    #[constant(tested = [16], general = 32)]
    lanes: u32,
    #[constant(tested = [true])]
    aligned: Option<bool>,
    /// Whether the keys are the values too.
    tied: Option<bool>,
}

#[repr(C)]
#[derive(DeviceType)]
struct PoolParams {
    checks: Checks,
    offsets: DeviceInts,
    queries: Rows,
    keys: Rows,
    values: Rows,
    output: Rows,
    output_gradient: Rows,
    query_gradient: Rows,
    key_gradient: Rows,
    value_gradient: Rows,
    /// `[heads, sequences]`.
    log_sums: *mut f32,
    alpha: f32,
    heads: u32,
    dtype: DType,
    aligned: bool,
    tied: bool,
}

impl PoolParams {
    /// With the inputs of the forward pass.
    fn new(op: &Operator<'_>, stream: &Stream<'_>, job: &Job<'_>, copies: &mut Copies) -> Result<Self> {
        let pool = job.pool;
        let keys = copies.rows(op, pool.keys)?;
        Ok(Self {
            checks: checks(op, stream),
            offsets: job.offsets.device(),
            queries: copies.rows(op, pool.queries)?,
            keys,
            values: pool.values.map_or(Ok(keys), |values| copies.rows(op, values))?,
            output: Rows::NONE,
            output_gradient: Rows::NONE,
            query_gradient: Rows::NONE,
            key_gradient: Rows::NONE,
            value_gradient: Rows::NONE,
            log_sums: std::ptr::null_mut(),
            alpha: job.alpha,
            heads: job.output_shape[1] as u32,
            dtype: pool.queries.dtype(),
            aligned: false,
            tied: pool.values.is_none(),
        })
    }

    /// Settles `aligned`, for which the results follow the inputs, and returns the kernel and its blocks.
    fn choose_kernel(&mut self) -> (PoolKernel, usize) {
        let inputs = [&self.queries, &self.keys, &self.values, &self.output, &self.output_gradient];
        self.aligned = inputs.iter().all(|rows| rows.is_aligned(self.dtype) && rows.dim.is_multiple_of(LANE_ELEMENTS));
        let kernel = PoolKernel {
            dtype: Some(self.dtype),
            lanes: self.keys.dim.max(self.values.dim).div_ceil(LANE_ELEMENTS).next_power_of_two().max(4),
            aligned: Some(self.aligned),
            tied: Some(self.tied),
        };
        (kernel, grid_stride_blocks(self.queries.tokens as usize * self.heads as usize, 1))
    }
}

pub(super) fn forward(op: &Operator<'_>, job: &Job<'_>) -> Result<Attended> {
    Stream::run(op, |stream| {
        let mut copies = Copies::default();
        let mut params = PoolParams::new(op, stream, job, &mut copies)?;
        let shape = job.output_shape;
        // SAFETY: the kernel clamps the offsets to the keys, and writes every element of both results.
        unsafe {
            let output = op.uninit(params.dtype, &shape)?;
            let log_sums = op.uninit(DType::F32, &[shape[1], shape[0]])?;
            params.output = Rows::of(&output.view());
            params.log_sums = log_sums.data();
            let (kernel, blocks) = params.choose_kernel();
            stream.launch(kernel.pool_forward(), blocks, &params)?;
            Ok(Attended { output, log_sums: Some(log_sums) })
        }
    })
}

pub(super) fn backward(
    op: &Operator<'_>,
    job: &Job<'_>,
    results: SoftmaxResults<'_>,
    output_gradient: View<'_>,
) -> Result<PoolGradients> {
    Stream::run(op, |stream| {
        let mut copies = Copies::default();
        let mut params = PoolParams::new(op, stream, job, &mut copies)?;
        let log_sums = Dense::new(op, results.log_sums)?;
        params.log_sums = log_sums.view().as_ptr().cast_mut().cast();
        params.output = copies.rows(op, results.output)?;
        params.output_gradient = copies.rows(op, output_gradient)?;
        // SAFETY: the kernel clamps the offsets to the keys. Even bad ones reach every row between the first and the last,
        // and it zeroes the others.
        unsafe {
            let like = |input: View<'_>| op.uninit(input.dtype(), input.shape());
            let queries = like(job.pool.queries)?;
            let keys = like(job.pool.keys)?;
            let values = job.pool.values.map(like).transpose()?;
            params.query_gradient = Rows::of(&queries.view());
            params.key_gradient = Rows::of(&keys.view());
            params.value_gradient = values.as_ref().map_or(Rows::NONE, |values| Rows::of(&values.view()));
            let (kernel, blocks) = params.choose_kernel();
            stream.launch(kernel.pool_backward(), blocks, &params)?;
            Ok(PoolGradients { queries, keys, values })
        }
    })
}
