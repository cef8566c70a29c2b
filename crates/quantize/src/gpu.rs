//! The launchers of `quantize.cu`.

use crate::codec::{Codec, Kind, ROUNDING_MAGIC};
use crate::layout::{GroupOffsets, Layout, bad_offset, bad_width};
use crate::{Minifloat, decode, encode};
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{DType, Error, Result, Tensor, View};
use fbgemm_gpu::{FaultSink, Stream, grid_stride_blocks};
use fbgemm_segments::Operator;
use std::ffi::c_void;
use std::ptr::null;

const THREADS: usize = 256;
/// The vectors of four values that a lane holds in registers.
const VECTORS_PER_LANE: usize = 4;
const VALUES_PER_LANE: usize = 4 * VECTORS_PER_LANE;
/// The most values of a group that is dequantized with a lane for each vector.
const NARROW_GROUP: usize = VALUES_PER_LANE;

// What a fault report starts with. One about an offset starts with its skew instead.
const OVERFLOW_FAULT: i64 = -1;
const PADDING_FAULT: i64 = -2;

header!("minifloat.cuh", types(Minifloat));
header!("codec.cuh", types(Codec), constants(ROUNDING_MAGIC));
header!("layout.cuh", types(QuantizeParams));
header!("encode/encode.cuh", constants(OVERFLOW_FAULT));
header!("decode/decode.cuh", constants(PADDING_FAULT));

#[derive(Kernel)]
#[kernel(file = "quantize.cu", constants(THREADS, VECTORS_PER_LANE), common = common)]
#[entry(quantize_groups(QuantizeParams), threads = THREADS)]
#[entry(dequantize_groups(QuantizeParams), threads = THREADS)]
#[entry(count_padded(QuantizeParams), threads = THREADS)]
struct QuantizeKernel {
    kind: Option<Kind>,
    /// The type of the values.
    #[constant(tested = [DType::F16])]
    dtype: Option<DType>,
    /// All vectors of four values are whole, and they, their codes and the parameters allow vectorized accesses. A group
    /// then has fewer than 2^30 values.
    #[constant(tested = [true], general = false)]
    aligned: bool,
}

const GENERAL: QuantizeKernel = QuantizeKernel { kind: None, dtype: None, aligned: false };

/// F32 values in the row-wise formats.
fn common() -> Vec<QuantizeKernel> {
    let kinds = [Kind::Int8, Kind::Half8, Kind::Half4, Kind::ScaledFp8];
    kinds.map(|kind| QuantizeKernel { kind: Some(kind), dtype: Some(DType::F32), aligned: true }).into()
}

fn describe(details: [i64; 4]) -> Error {
    match details {
        [OVERFLOW_FAULT, row, low, high] => {
            encode::overflow(row as usize, f32::from_bits(low as u32), f32::from_bits(high as u32))
        }
        [PADDING_FAULT, k, padding, group_size] => decode::bad_padding(k as usize, padding, group_size as usize),
        [0, _, total, width] => bad_width(total, width),
        [_, position, found, nearest] => bad_offset(position, found, nearest),
    }
}

#[repr(C)]
#[derive(DeviceType)]
struct QuantizeParams {
    layout: Layout,
    codec: Codec,
    values: *mut u8,
    bytes: *mut u8,
    /// The list of [`GroupOffsets`], or null.
    offsets: *const c_void,
    /// Each row's given minimum and maximum, or null.
    ranges: *const c_void,
    sink: FaultSink,
    /// The teams that share a group, when dequantizing.
    chunks: usize,
    wide_offsets: u32,
    skew: u32,
    dtype: DType,
    /// The lanes of a team: a power of two up to 32, or the block.
    team: u32,
    /// Whether a team dequantizes several groups at once.
    is_narrow: u32,
}

impl QuantizeParams {
    fn new(layout: Layout, codec: Codec, values: View<'_>, bytes: View<'_>, sink: FaultSink) -> Self {
        Self {
            layout,
            codec,
            values: values.as_ptr().cast_mut(),
            bytes: bytes.as_ptr().cast_mut(),
            offsets: null(),
            ranges: null(),
            sink,
            chunks: 1,
            wide_offsets: 0,
            skew: 0,
            dtype: values.dtype(),
            team: layout.group_size.div_ceil(VALUES_PER_LANE).min(32).next_power_of_two() as u32,
            is_narrow: 0,
        }
    }

    fn with_offsets(self, offsets: Option<&GroupOffsets<'_>>) -> Self {
        let Some(GroupOffsets { list, skew }) = offsets else { return self };
        let wide_offsets = (list.dtype() == DType::I64).into();
        Self { offsets: list.view().as_ptr().cast(), wide_offsets, skew: *skew as u32, ..self }
    }

    fn is_aligned(&self) -> bool {
        let layout = &self.layout;
        let kind = self.codec.kind;
        let vector_bytes = if self.dtype == DType::F32 { 16 } else { 8 };
        let access = if kind == Kind::Mx4 { 1 } else { (kind.bits() / 2).max(kind.parameter_bytes() / 2) };
        self.offsets.is_null()
            && self.ranges.is_null()
            && layout.group_size < 1 << 30
            && (layout.width | layout.group_size).is_multiple_of(4)
            && self.values.addr().is_multiple_of(vector_bytes)
            && (self.bytes.addr() | layout.record | layout.row_bytes).is_multiple_of(access)
    }

    fn kernel(&self) -> QuantizeKernel {
        if self.is_aligned() {
            QuantizeKernel { kind: Some(self.codec.kind), dtype: Some(self.dtype), aligned: true }
        } else {
            GENERAL
        }
    }

    fn blocks(&self) -> usize {
        let teams = self.layout.rows * self.layout.groups * self.chunks;
        let at_once = if self.is_narrow == 1 { VECTORS_PER_LANE } else { 1 };
        grid_stride_blocks(teams, THREADS / self.team as usize * at_once)
    }
}

pub(crate) fn encode(op: &Operator<'_>, job: &encode::Job<'_>) -> Result<()> {
    Stream::run(op, |stream| {
        let sink = stream.fault_sink(encode::NAME, describe, true);
        let mut params =
            QuantizeParams::new(job.layout, job.codec, job.values, job.bytes.view(), sink).with_offsets(job.offsets);
        params.ranges = job.ranges.map_or(null(), |ranges| ranges.as_ptr().cast());
        if job.layout.group_size > 32 * VALUES_PER_LANE {
            params.team = THREADS as u32;
        }
        // SAFETY: a job's tensors have been checked against its layout, and the kernel clamps the offsets.
        unsafe { stream.launch(params.kernel().quantize_groups(), params.blocks(), &params) }
    })
}

pub(crate) fn decode(op: &Operator<'_>, job: &decode::Job<'_>) -> Result<()> {
    Stream::run(op, |stream| {
        let sink = stream.fault_sink(decode::NAME, describe, true);
        let mut params =
            QuantizeParams::new(job.layout, job.codec, job.values.view(), job.bytes, sink).with_offsets(job.offsets);
        let group_size = job.layout.group_size;
        params.chunks = group_size.div_ceil(32 * VALUES_PER_LANE).max(1);
        if group_size <= NARROW_GROUP && params.is_aligned() {
            params.team = (group_size / 4).next_power_of_two() as u32;
            params.is_narrow = 1;
        }
        // SAFETY: a job's tensors have been checked against its layout, and the kernel clamps the offsets.
        unsafe { stream.launch(params.kernel().dequantize_groups(), params.blocks(), &params) }
    })
}

pub(crate) fn count_values(
    op: &Operator<'_>,
    layout: Layout,
    codec: Codec,
    bytes: View<'_>,
    counts: &mut Tensor,
) -> Result<()> {
    Stream::run(op, |stream| {
        let params =
            QuantizeParams::new(layout, codec, counts.view(), bytes, stream.fault_sink(decode::NAME, describe, true));
        let blocks = grid_stride_blocks(layout.groups, THREADS);
        // SAFETY: the kernel reads the first row, and writes a count for each of its groups.
        unsafe { stream.launch(GENERAL.count_padded(), blocks, &params) }
    })
}
