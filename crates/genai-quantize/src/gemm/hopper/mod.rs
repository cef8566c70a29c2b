//! Launches `gemm_hopper.cu`, for the formats and layouts that it has.

mod config;
mod form;
mod prepare_int4;
mod tensor_maps;

use super::gpu::GemmParams;
use super::problem::{Grouping, Scaling, Strided, Strides};
use crate::formats::ElementType;
use crate::rescale::rescale;
use config::{Shape, TILE_N};
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::Stream;
use fbgemm_gpu::hopper::TensorMap;
use form::{Form, Mainloop};
use tensor_maps::{TmaDescriptors, view_of};

header!("epilogue.cuh");
header!("mainloop.cuh");
header!("producer.cuh");
header!("promoted_int4.cuh");
header!("short_int4.cuh");
header!("stages.cuh", constants(SUMS_PER_STEP = prepare_int4::SUMS_PER_STEP as u32));
header!("unswapped.cuh");
header!("upcast.cuh");

/// So much of `w` does not stay in L2 from one band of rows to the next. It is evicted first, so that `x` does stay.
const LARGE_W_BYTES: usize = 16 << 20;

/// No variant serves for another: where the wanted one is missing, the portable kernel runs.
#[derive(Kernel)]
#[kernel(file = "gemm_hopper.cu", hopper_only, types(Mainloop))]
#[kernel(constants(
    X_TYPE = self.form.x_type() as u32,
    MAINLOOP = self.form.mainloop() as u32,
    UNSWAPPED = self.form.is_unswapped(self.tile_m as usize),
    X_SCALE_PER_WARP = self.form == Form::E4m3Promoted,
    SHORT_INT4 = self.form.is_short_int4(self.tile_m as usize),
    TILE_N,
    TILE_K = self.form.tile_k(),
    K_TILES_PER_STAGE = self.form.k_tiles_per_stage(self.tile_m as usize),
    GROUPS_PER_STAGE = self.form.groups_per_stage(self.tile_m as usize),
    BOX_M = config::box_m(self.tile_m as usize),
    BLOCKS_PER_SM = self.blocks_per_sm(),
))]
#[entry(gemm_hopper(HopperGemmParams), threads = self.threads())]
struct HopperGemmKernel {
    #[constant(general = Form::E4m3)]
    #[constant(tested = [
        Form::Int8,
        Form::Bf16TransposedW,
        Form::E4m3Promoted,
        Form::Bf16ByE4m3,
        Form::Bf16ByInt4,
        Form::E4m3ByInt4,
        Form::E4m3ByShuffledInt4,
    ])]
    form: Form,
    #[constant(tested = [16], general = 256)]
    tile_m: u32,
    #[constant(tested = [2], general = 2)]
    cluster_size: u32,
    #[constant(tested = [true], general = false)]
    split_k: bool,
    /// Of the scales and zero points of 4-bit integers.
    #[constant(tested = [ElementType::BF16], general = ElementType::BF16)]
    scale_type: ElementType,
}

impl HopperGemmKernel {
    fn blocks_per_sm(&self) -> usize {
        self.form.blocks_per_sm(self.tile_m as usize, self.cluster_size as usize)
    }

    /// Two consumer warpgroups, and a producer warp each for `w`, `x` and any block scales. A block that has an SM
    /// to itself moves registers to the consumers, for which the producers must be a whole warpgroup.
    fn threads(&self) -> u32 {
        match (self.blocks_per_sm(), self.form.mainloop()) {
            (1, _) => 384,
            // Two more warps prepare `x`.
            _ if self.form.is_short_int4(self.tile_m as usize) => 384,
            (_, Mainloop::Promoted) => 352,
            _ => 320,
        }
    }
}

#[repr(C)]
#[derive(DeviceType)]
struct HopperGemmParams {
    x: TensorMap,
    w: TensorMap,
    out: TensorMap,
    /// These two are those of 4-bit integers.
    scales: TensorMap,
    zeros: TensorMap,
    gemm: GemmParams,
    shared_bytes: u32,
    /// Whether TMA can address the output.
    has_out_map: u32,
    /// Whether each element of `w` is read only once.
    w_is_read_once: u32,
    /// Whether a matrix of `w` has `LARGE_W_BYTES`.
    w_is_large: u32,
    /// Whether the epilogue has any scale or bias to apply.
    scales_output: u32,
}

/// Launches the GEMM and returns true, if this kernel can take it.
///
/// # Safety
/// As for `gpu::run`.
pub(super) unsafe fn try_run(
    stream: &Stream<'_>,
    mut gemm: GemmParams,
    fast_accumulation: bool,
    num_sms: usize,
) -> Result<bool> {
    if !stream.info().target.is_hopper() {
        return Ok(false);
    }
    let problem = &mut gemm.problem;
    let x_codes = problem.x.codes;
    let m = problem.x.rows;
    let n = problem.w.rows;
    let k = problem.k;
    let groups = problem.groups;
    let ragged = problem.grouping == Grouping::AlongM;
    let typical_m = if ragged { m.div_ceil(groups.max(1)) } else { m };
    // Weights with scales and zero points would lose bits as FP8. So `x` becomes BF16, unless it has enough rows for
    // the FP8 tensor cores to pay for promotion.
    let promotes_int4 = typical_m > 64
        && Form::of(problem, fast_accumulation) == Some(Form::E4m3ByInt4)
        && prepare_int4::can_run(stream);
    let x_is_fp8 = matches!(x_codes.element_type, ElementType::E4M3 | ElementType::E5M2);
    let upcasts_x = problem.w.scaling == Scaling::Affine && x_is_fp8 && !promotes_int4;
    if upcasts_x {
        let strides = Strides { group: m * k, row: k, k: 1 };
        problem.x.codes = Strided { strides, element_type: ElementType::BF16, ..x_codes };
    }
    let Some(form) = Form::of(problem, fast_accumulation) else { return Ok(false) };
    let shape = Shape { form, groups, m: typical_m, ragged, n, k };
    let config = shape.best_config(num_sms);
    let kernel = HopperGemmKernel {
        form,
        tile_m: config.tile_m as u32,
        cluster_size: config.cluster_size as u32,
        split_k: config.split_k,
        scale_type: match problem.w.scaling {
            Scaling::Affine => problem.w.scales.element_type,
            _ => ElementType::BF16,
        },
    };
    // The kernel counts a group's tiles in 32 bits.
    if !stream.can_run(kernel.variant()) || m.div_ceil(config.tile_m) * n.div_ceil(TILE_N) >= 1 << 30 {
        return Ok(false);
    }
    let upcast_x;
    if upcasts_x {
        // SAFETY: these are the operand's codes.
        let codes = unsafe { view_of(stream, x_codes, &[problem.matrices(), m, k])? };
        upcast_x = rescale(stream.context(), codes, [None; 2], [1; 2], DType::BF16)?;
        problem.x.codes.data = upcast_x.data();
    }
    // SAFETY: the caller's promise, and that is the form.
    let _prepared = promotes_int4.then(|| unsafe { prepare_int4::run(stream, problem) }).transpose()?;
    // SAFETY: the caller's promise, and `upcast_x` and `_prepared` live until the launch.
    let Some(descriptors) = (unsafe { TmaDescriptors::new(stream, problem, form, config.tile_m)? }) else {
        return Ok(false);
    };

    let grid = shape.grid(config, num_sms);
    let optional_map =
        |descriptor: &Option<_>| descriptor.as_ref().map_or(Ok(TensorMap::UNUSED), |it| stream.tensor_map(it));
    // Ragged groups may have twice their mean.
    let tallest_group = if ragged { 2 * shape.m } else { shape.m };
    let w_bytes = if form.w_is_int4() { n * k / 2 } else { n * k * problem.w.codes.element_type.size() };
    let epilogue_inputs = [problem.x.row_scales, problem.w.row_scales, problem.group_scales, problem.bias];
    let scales_output = problem.factor != 1.0 || epilogue_inputs.iter().any(|input| !input.data.is_null());
    let params = HopperGemmParams {
        x: stream.tensor_map(&descriptors.x)?,
        w: stream.tensor_map(&descriptors.w)?,
        out: optional_map(&descriptors.out)?,
        scales: optional_map(&descriptors.scales)?,
        zeros: optional_map(&descriptors.zeros)?,
        gemm,
        shared_bytes: grid.shared_bytes,
        has_out_map: descriptors.out.is_some().into(),
        w_is_read_once: (tallest_group <= config.tile_m).into(),
        w_is_large: (w_bytes >= LARGE_W_BYTES && form.mainloop() != Mainloop::GroupedK).into(),
        scales_output: scales_output.into(),
    };
    // SAFETY: the caller's promise, and the maps have the operands' extents and the variant's tiles.
    unsafe { stream.launch_clusters(kernel.gemm_hopper(), grid, &params)? };
    Ok(true)
}
