//! The launchers of `described.cu`, whose first kernel turns the description into what a plan would have uploaded.
//! The host sees only the scalars, so it chooses a variant that fits any tables which those allow.

use super::{Output, Tables};
use crate::RowType;
use crate::lookup::gpu::{Alignment, DeviceTables, FeatureRows, Summary, launch};
use crate::numbers::{MANAGED, MANAGED_CACHING, SPARSE_TYPE_COUNT, SPARSE_TYPES};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::internal::validate;
use fbgemm_core::{DType, Error, Result, Tensor, View};
use fbgemm_gpu::{Scratch, Stream, grid_stride_blocks};
use fbgemm_quantize::{Format, quantize, quantize_mixed};
use fbgemm_segments::check::gpu::{Checks, checks, name_id};
use fbgemm_segments::{DeviceInts, Ints, Operator};
use fbgemm_tbe_common::internal::batch::{BatchParams, Checked, DeviceBatch};
use fbgemm_tbe_common::internal::{BoundsReport, Feature, Plane, Resolver};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Pooling, Rows};
use std::ffi::c_void;
use std::ptr::null_mut;

const THREADS: u32 = DeviceBatch::THREADS;

#[derive(Kernel)]
#[kernel(file = "described.cu", constants(THREADS, MANAGED, MANAGED_CACHING, SPARSE_TYPE_COUNT))]
#[entry(describe_features(DescribeParams), threads = THREADS)]
#[entry(locate_rows(LocateParams), threads = THREADS)]
#[entry(copy_stored_rows(LocateParams), threads = THREADS)]
struct DescribedKernel;

#[repr(C)]
#[derive(DeviceType)]
struct DescribeParams {
    checks: Checks,
    placements: DeviceInts,
    starts: DeviceInts,
    columns: DeviceInts,
    types: *const u8,
    /// Where each of the two buffers starts, counted from the base of the rows.
    buffer_starts: [usize; 2],
    buffer_sizes: [usize; 2],
    /// The results. `code_starts` are those of an 8-bit output's features, and may be null.
    features: *mut Feature,
    feature_rows: *mut FeatureRows,
    code_starts: *mut i64,
    total_dim: u32,
    /// That of all tables, or 0 if they may differ.
    common_dim: u32,
    pooled: u32,
    row_alignment: u32,
    start_alignment: u32,
    types_name: u32,
    dims_name: u32,
    max_dims: [u32; SPARSE_TYPE_COUNT],
    sparse_types: [RowType; SPARSE_TYPE_COUNT],
}

#[repr(C)]
#[derive(DeviceType)]
struct LocateParams {
    checks: Checks,
    batch: BatchParams,
    report: BoundsReport,
    placements: DeviceInts,
    /// The cache's line of each lookup, if there is a cache.
    lines: DeviceInts,
    feature_rows: *const FeatureRows,
    base: *const u8,
    cache: *const u8,
    cache_lines: usize,
    line_bytes: usize,
    /// For each lookup, its address or else `width` bytes of its row.
    output: *mut c_void,
    width: u32,
    /// Whether all rows, and the output's, start on words.
    by_words: u32,
}

/// The cached copies of rows.
struct Cache<'a> {
    rows: View<'a>,
    line_bytes: usize,
    lines: Ints<'a>,
}

impl<'a> Cache<'a> {
    /// Empty tensors stand for none.
    fn of(op: &Operator<'_>, tables: &Tables<'a>, lookups: usize) -> Result<Option<Self>> {
        let Some((rows, lines)) = tables.given.cache.filter(|(rows, lines)| !rows.is_empty() && !lines.is_empty())
        else {
            return Ok(None);
        };
        let [_, line_bytes] = validate::axes("lxu_cache_weights", &rows)?;
        validate::storage("lxu_cache_weights", &rows, DType::U8, rows.len(), op)?;
        let lines = Ints::vector(op, "lxu_cache_locations", lines)?;
        lines.require_len(lookups)?;
        Ok(Some(Self { rows, line_bytes, lines }))
    }
}

/// The dim of all tables, if the scalars show that they have one.
fn common_dim(tables: &Tables<'_>) -> Option<usize> {
    let is_common = tables.pooling == Pooling::None || tables.given.total_dim == tables.features() * tables.max_dim;
    is_common.then_some(tables.max_dim)
}

/// A plan with the right number of features, output width and largest dim. Kernels see nothing else of it.
fn outline(tables: &Tables<'_>) -> Result<Plan> {
    let features = tables.features();
    let total = common_dim(tables).map_or(tables.given.total_dim, |dim| dim * features);
    if !(features..=features * tables.max_dim).contains(&total) {
        let expected = format_args!("from 1 to `max_D`, {}, for each of the {features} features", tables.max_dim);
        return Err(Error::invalid("total_D", expected, tables.given.total_dim));
    }
    let dims = [total / features, total.div_ceil(features), tables.max_dim];
    let plan = dims.into_iter().fold(tables.modes(), |plan, dim| plan.table(0, dim));
    plan.features((0..features).map(|f| usize::from(f < total % features))).build()
}

fn summarize(tables: &Tables<'_>, cache: Option<&Cache<'_>>) -> Summary {
    let max_bits = tables.announced_types().map(|(row_type, _)| row_type.bits()).max().unwrap_or(8);
    let mut types = tables.announced_types().map(|(row_type, _)| row_type);
    let row_type = types.next().filter(|_| types.next().is_none());

    let buffers = tables.given.buffers.iter().filter(|buffer| !buffer.is_empty());
    let starts = buffers.map(|buffer| buffer.as_ptr().addr());
    let of_cache = cache.map(|cache| cache.rows.as_ptr().addr() | cache.line_bytes);
    let is_aligned = starts.chain(of_cache).chain([tables.given.row_alignment]).all(|n| n.is_multiple_of(ALIGNMENT));
    let alignment = match common_dim(tables) {
        _ if !is_aligned => Alignment::None,
        Some(dim) if dim.is_multiple_of(8) => Alignment::RowsAndOutput,
        _ => Alignment::Rows,
    };
    Summary { max_bits, row_type, alignment }
}

/// What the first kernel has written.
struct Description {
    tables: DeviceTables,
    batch: DeviceBatch,
    code_starts: Option<Tensor>,
    _scratch: Scratch,
}

fn describe(
    op: &Operator<'_>,
    stream: &Stream<'_>,
    tables: &Tables<'_>,
    batch: &Checked<'_>,
    summary: Summary,
) -> Result<Description> {
    let features = tables.features();
    let buffers = tables.given.buffers;
    let base = buffers.iter().filter(|buffer| !buffer.is_empty()).map(View::as_ptr).min().unwrap_or(null_mut());
    let pooled = tables.pooling != Pooling::None;
    let has_codes = pooled && tables.output == Output::Values(DType::U8);

    let rows_at = features * size_of::<Feature>();
    let scratch = Scratch::new(stream, rows_at + features * size_of::<FeatureRows>())?;
    // SAFETY: only kernels see this, and the first writes all of it.
    let code_starts = has_codes.then(|| unsafe { op.uninit(DType::I64, &[features + 1]) }).transpose()?;
    let at = |byte: usize| scratch.data::<u8>().wrapping_add(byte);
    let params = DescribeParams {
        checks: checks(op, stream),
        placements: tables.placements.device(),
        starts: tables.starts.device(),
        columns: tables.columns.device(),
        types: tables.types.view().as_ptr(),
        buffer_starts: buffers.map(|buffer| if buffer.is_empty() { 0 } else { buffer.as_ptr().addr() - base.addr() }),
        buffer_sizes: buffers.map(|buffer| buffer.len()),
        features: at(0).cast(),
        feature_rows: at(rows_at).cast(),
        code_starts: code_starts.as_ref().map_or(null_mut(), Tensor::data),
        total_dim: tables.given.total_dim as u32,
        common_dim: common_dim(tables).unwrap_or(0) as u32,
        pooled: pooled.into(),
        row_alignment: tables.given.row_alignment as u32,
        start_alignment: if matches!(summary.alignment, Alignment::None) { 1 } else { ALIGNMENT as u32 },
        types_name: name_id("weights_tys"),
        dims_name: name_id("diff(D_offsets)"),
        max_dims: tables.given.max_dims.map(|dim| dim as u32),
        sparse_types: SPARSE_TYPES,
    };
    let device = DeviceBatch::with_features(stream, batch, params.features)?;
    let blocks = grid_stride_blocks(features + 1, THREADS as usize);
    // SAFETY: the kernel calls `grid_dependency_wait` first. The lists have a length for each feature, and the scratch
    // memory has room for the features.
    unsafe { stream.launch_pdl(DescribedKernel.describe_features(), blocks, 0, &params)? };
    let mut rows = Resolver::NONE;
    rows.tables = base.cast_mut();
    let tables = DeviceTables { rows, feature_rows: params.feature_rows, fp8: tables.fp8, summary };
    Ok(Description { tables, batch: device, code_starts, _scratch: scratch })
}

pub(super) fn run(op: &Operator<'_>, tables: &Tables<'_>, batch: &Batch<'_>) -> Result<Tensor> {
    let plan = outline(tables)?;
    let batch = Checked::new(op, &plan, batch)?;
    let cache = Cache::of(op, tables, batch.lookups)?;
    let summary = summarize(tables, cache.as_ref());
    let is_aligned = !matches!(summary.alignment, Alignment::None);
    let (output, code_starts) = Stream::run(op, |stream| {
        let mut description = describe(op, stream, tables, &batch, summary)?;
        let device = &description.batch;
        let report = BoundsReport::new(stream, op.name, BoundsCheck::Fatal, None);
        let locate_params = |output: &Tensor, width: usize| LocateParams {
            checks: checks(op, stream),
            batch: device.params,
            report,
            placements: tables.placements.device(),
            lines: DeviceInts::or_none(cache.as_ref().map(|cache| &cache.lines)),
            feature_rows: description.tables.feature_rows,
            base: description.tables.rows.tables,
            cache: cache.as_ref().map_or(null_mut(), |cache| cache.rows.as_ptr()),
            cache_lines: cache.as_ref().map_or(0, |cache| cache.rows.shape()[0]),
            line_bytes: cache.as_ref().map_or(0, |cache| cache.line_bytes),
            output: output.data::<u8>().cast(),
            width: width as u32,
            by_words: (is_aligned && width.is_multiple_of(4)).into(),
        };
        // SAFETY: each feature has only the rows that lie inside its buffer, and lines are checked against the cache.
        // The kernels write every element of their outputs, or report a bad description.
        unsafe {
            if let Output::Stored(row_type) = tables.output {
                let width = row_type.used_bytes(tables.max_dim);
                let output = op.uninit(DType::U8, &[batch.lookups, width])?;
                let params = locate_params(&output, width);
                device.inspect(stream)?;
                stream.launch(DescribedKernel.copy_stored_rows(), device.lookup_blocks(stream, 1), &params)?;
                return Ok((output, None));
            }
            let output = op.uninit(plan.output_dtype(), &batch.output_shape)?;
            let addresses = cache.as_ref().map(|_| op.uninit(DType::I64, &[batch.lookups])).transpose()?;
            if let Some(addresses) = &addresses {
                let params = locate_params(addresses, 0);
                device.inspect(stream)?;
                stream.launch(DescribedKernel.locate_rows(), device.lookup_blocks(stream, 1), &params)?;
                let plane = Plane { name: "weights", dtype: DType::U8, len: 0 };
                let rows = Rows::addressed(addresses.view(), is_aligned);
                description.tables.rows = rows.resolver_of(op, None, plane, batch.lookups)?;
            }
            launch(stream, &description.tables, &batch, device, report, &output)?;
            Ok((output, description.code_starts))
        }
    })?;
    match code_starts {
        Some(starts) => quantize_mixed(op, &output, &starts),
        None if tables.output == Output::Values(DType::U8) => quantize(op, &output, &Format::int8()),
        None => Ok(output),
    }
}
