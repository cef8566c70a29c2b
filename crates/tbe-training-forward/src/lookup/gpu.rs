//! The launchers of the lookup.

use super::tiling::{RowTiling, tile_rows};
use super::{Call, NAME};
use fbgemm_codegen::{DeviceType, Entry, FLOATS, Kernel, header};
use fbgemm_core::{Context, DType, Result};
use fbgemm_gpu::Stream;
use fbgemm_tbe_common::internal::batch::{BatchParams, Checked, DeviceBatch};
use fbgemm_tbe_common::internal::pool::{BagPartition, GATHER_THREADS, POOL_THREADS};
use fbgemm_tbe_common::internal::saved::{HeaderInit, KeysAfterLookup, KeysParams, PendingSave};
use fbgemm_tbe_common::internal::{BoundsReport, Resolver};
use fbgemm_tbe_common::{Pooling, Saved};

header!("lookup.cuh");
header!("gather.cuh");
header!("pool.cuh");
header!("recheck.cuh");

/// Below both of these the host is the limit, and a second stream only adds calls.
const OVERLAP_FROM_LOOKUPS: usize = 1 << 19;
const OVERLAP_FROM_ELEMENTS: usize = 1 << 26;

#[derive(Kernel)]
#[kernel(file = "pool.cu", constants(THREADS = POOL_THREADS), common = common_pools)]
#[entry(tbe_pool(ForwardParams), threads = POOL_THREADS)]
struct PoolKernel {
    #[constant(tested = FLOATS)]
    table_type: Option<DType>,
    #[constant(tested = FLOATS)]
    output_type: Option<DType>,
    /// Whether every vector of a row and of the output allows a vector access.
    aligned: Option<bool>,
    /// Whether rows are reached by a list of addresses.
    addressed: Option<bool>,
    weighted: Option<bool>,
    /// Whether indices have 64 bits.
    wide_indices: Option<bool>,
    /// Those that occur, or-ed together.
    #[constant(tested = [4, 8, 4 | 8], general = 4 | 8 | 16)]
    vector_widths: u32,
    /// Whether groups take whole bags, without looking at their lengths.
    #[constant(general = false)]
    even: bool,
}

/// Its constants are as in [`PoolKernel`].
#[derive(Kernel)]
#[kernel(file = "gather.cu", constants(THREADS = GATHER_THREADS), common = common_gathers)]
#[entry(tbe_gather(ForwardParams), threads = GATHER_THREADS)]
struct GatherKernel {
    #[constant(tested = FLOATS)]
    table_type: Option<DType>,
    #[constant(tested = FLOATS)]
    output_type: Option<DType>,
    aligned: Option<bool>,
    addressed: Option<bool>,
    weighted: Option<bool>,
}

#[derive(Kernel)]
#[kernel(file = "recheck.cu", constants(THREADS = DeviceBatch::THREADS))]
#[entry(tbe_recheck(ForwardParams), threads = DeviceBatch::THREADS)]
struct RecheckKernel;

#[derive(Kernel)]
#[kernel(file = "save.cu", constants(THREADS = DeviceBatch::THREADS))]
#[entry(tbe_save(SaveParams), threads = DeviceBatch::THREADS)]
struct SaveKernel;

/// F32 output from each table type, for embedding dims that are multiples of eight.
fn common_pools() -> Vec<PoolKernel> {
    let mut kernels = Vec::new();
    for table_type in FLOATS {
        for weighted in [false, true] {
            kernels.extend([false, true].map(|wide_indices| PoolKernel {
                table_type: Some(table_type),
                output_type: Some(DType::F32),
                aligned: Some(true),
                addressed: Some(false),
                weighted: Some(weighted),
                wide_indices: Some(wide_indices),
                vector_widths: if table_type == DType::F32 { 4 } else { 8 },
                even: false,
            }));
        }
    }
    kernels
}

fn common_gathers() -> Vec<GatherKernel> {
    let kernel = |table_type| GatherKernel {
        table_type: Some(table_type),
        output_type: Some(DType::F32),
        aligned: Some(true),
        addressed: Some(false),
        weighted: Some(false),
    };
    FLOATS.map(kernel).into()
}

#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
struct ForwardParams {
    batch: BatchParams,
    rows: Resolver,
    report: BoundsReport,
    header_init: HeaderInit,
    output: *mut u8,
    tilings: *const RowTiling,
    partition: BagPartition,
    table_dtype: DType,
    output_dtype: DType,
    is_aligned: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct SaveParams {
    forward: ForwardParams,
    keys: KeysParams,
}

pub(crate) fn run(context: &Context, call: Call<'_>) -> Result<Option<Saved<'static>>> {
    Stream::run(context, |stream| {
        let batch = call.batch;
        let plan = call.batch.plan;
        let device = DeviceBatch::new(stream, batch)?;
        if call.rows.is_addressed() {
            device.inspect(stream)?;
        }
        let pending = call.save.then(|| PendingSave::new(stream, batch, &device, call.step)).transpose()?;
        let overlaps = batch.lookups >= OVERLAP_FROM_LOOKUPS || batch.lookups * plan.max_dim() >= OVERLAP_FROM_ELEMENTS;
        let keys = pending.as_ref().filter(|_| !overlaps).and_then(|pending| pending.after_lookup(stream));
        let (tilings, summary) = plan.constants().get(stream, "row tilings", || tile_rows(plan))?;
        let mut params = ForwardParams {
            batch: device.params,
            rows: call.rows,
            report: BoundsReport::new(stream, NAME, plan.bounds_check(), call.warning),
            header_init: keys.as_ref().map_or(HeaderInit::NONE, |keys| keys.params.header_init),
            output: call.output.data(),
            tilings,
            partition: BagPartition::new(summary.lanes, batch, stream.info()),
            table_dtype: plan.table_dtype(),
            output_dtype: plan.output_dtype(),
            is_aligned: call.aligned.into(),
        };
        params.batch.weights = call.weights.map_or(std::ptr::null(), |weights| weights.as_ptr().cast());
        let entry = choose_kernel(batch, &params, summary.vector_widths);
        let lookup = Lookup { entry, blocks: params.partition.blocks(batch), params };
        // SAFETY: the output has the shape that the batch was checked for, and the call's arguments are still borrowed.
        unsafe {
            match keys {
                Some(keys) => lookup.launch_with_keys(stream, &keys)?,
                None => lookup.launch(stream, &device, pending.as_ref())?,
            }
        }
        // SAFETY: the launches have succeeded, and `overlap` has joined its streams.
        Ok(pending.map(|pending| unsafe { pending.finish() }))
    })
}

struct Lookup {
    entry: Entry<ForwardParams>,
    blocks: usize,
    params: ForwardParams,
}

impl Lookup {
    /// Does any pending work on a second stream meanwhile.
    ///
    /// # Safety
    /// The parameters must be those of a checked call, whose arguments are still borrowed.
    unsafe fn launch(
        &self,
        stream: &Stream<'_>,
        device: &DeviceBatch,
        pending: Option<&PendingSave<'_>>,
    ) -> Result<()> {
        let recheck = RecheckKernel.tbe_recheck();
        let variants = [self.entry.variant, recheck.variant];
        let variants = variants.into_iter().chain(pending.into_iter().flat_map(PendingSave::variants));
        // SAFETY: the caller's promise. The kernels call `grid_dependency_wait` first, and clamp every offset and index.
        stream.compile_beside(variants, || unsafe {
            let look_up = || {
                stream.launch_pdl(self.entry, self.blocks, 0, &self.params)?;
                stream.launch_pdl(recheck, device.recheck_blocks(stream), 0, &self.params)
            };
            match pending {
                Some(pending) => stream.overlap(pending.side_blocks_per_sm(), |side| pending.launch(side), look_up),
                None => look_up(),
            }
        })
    }

    /// # Safety
    /// As for [`Lookup::launch`], and the parameters must have the keys' header.
    unsafe fn launch_with_keys(&self, stream: &Stream<'_>, keys: &KeysAfterLookup<'_>) -> Result<()> {
        let save = SaveKernel.tbe_save();
        // SAFETY: as in `launch`, and this is the order that the keys ask for.
        stream.compile_beside([self.entry.variant, save.variant, keys.sort.variant()], || unsafe {
            stream.launch_pdl(self.entry, self.blocks, 0, &self.params)?;
            stream.launch_pdl(save, keys.blocks, 0, &SaveParams { forward: self.params, keys: keys.params })?;
            keys.sort.run_zeroed(stream)
        })
    }
}

fn choose_kernel(batch: &Checked<'_>, params: &ForwardParams, vector_widths: u32) -> Entry<ForwardParams> {
    let table_type = Some(params.table_dtype);
    let output_type = Some(params.output_dtype);
    let aligned = Some(params.is_aligned != 0);
    let addressed = Some(params.rows.is_addressed());
    let weighted = Some(!params.batch.weights.is_null());
    if batch.plan.pooling() == Pooling::None {
        return GatherKernel { table_type, output_type, aligned, addressed, weighted }.tbe_gather();
    }
    let wide_indices = Some(batch.indices.view().dtype() == DType::I64);
    let even = params.partition.is_even();
    PoolKernel { table_type, output_type, aligned, addressed, weighted, wide_indices, vector_widths, even }.tbe_pool()
}
