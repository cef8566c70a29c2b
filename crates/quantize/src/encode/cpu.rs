//! Quantizing on the CPU: a group is read once for its range, and again from the cache for its codes.

use super::{Job, overflow};
use crate::codec::{Codec, Kind, Scaling, each_kind, ordered};
use crate::layout::CheckedOffsets;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result, View};
use fbgemm_segments::Operator;
use fbgemm_simd::{MAX_LANES, Task, Vector, dispatch, load, prefetch};
use std::ops::Range;
use std::slice::from_raw_parts_mut;

/// How many bytes ahead to prefetch the values, since a group's division holds up the loads after it.
const PREFETCH_BYTES: usize = 4096;

pub(super) fn encode(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let offsets = job.offsets.map(|offsets| offsets.checked(job.layout.width)).transpose()?;
    let bytes = Shared(job.bytes.view().as_ptr().cast_mut());
    job.layout.for_ranges(op, &|groups| dispatch(op, Groups { job, offsets, bytes: &bytes, groups }))
}

struct Groups<'a> {
    job: &'a Job<'a>,
    offsets: Option<CheckedOffsets<'a>>,
    bytes: &'a Shared<u8>,
    groups: Range<usize>,
}

/// Elements of a contiguous view as F32: its own if it has that type, and else a copy in `buffer`.
#[inline(always)]
fn to_f32<'a, V: Vector>(view: &View<'a>, first: usize, count: usize, buffer: &'a mut Vec<f32>) -> &'a [f32] {
    assert!(first + count <= view.len());
    let dtype = view.dtype();
    let from = view.as_ptr().wrapping_add(first * view.dtype().size());
    if count > 0 {
        prefetch(from.wrapping_add(PREFETCH_BYTES), (count * dtype.size()).min(PREFETCH_BYTES));
    }
    // SAFETY: the elements are inside the view, which is on the CPU, and the buffer has room for a last whole vector.
    unsafe {
        if dtype == DType::F32 {
            return std::slice::from_raw_parts(from.cast(), count);
        }
        buffer.resize(buffer.len().max(count + MAX_LANES), 0.0);
        for at in (0..count).step_by(V::LANES) {
            load::<V>(dtype, from.add(2 * at), count - at).store_f32(buffer.as_mut_ptr().add(at));
        }
    }
    &buffer[..count]
}

#[inline(always)]
fn min_max(values: &[f32]) -> (f32, f32) {
    let mut low = i32::MAX;
    let mut high = i32::MIN;
    for value in values {
        let key = ordered(value.to_bits() as i32);
        low = low.min(key);
        high = high.max(key);
    }
    let float = |key| if values.is_empty() { 0.0 } else { f32::from_bits(ordered(key) as u32) };
    (float(low), float(high))
}

/// Writes the codes of `values`, and zeros after them. `kind` is a constant.
#[inline(always)]
fn store_codes(kind: Kind, codec: Codec, scaling: Scaling, values: &[f32], codes: &mut [u8]) {
    let bits = kind.bits();
    let size = kind.bits().div_ceil(8);
    let per_byte = (8 / kind.bits()).max(1);
    let (whole, padding) = codes.split_at_mut(values.len() / per_byte * size);
    let by_byte = values.chunks_exact(per_byte);
    if !padding.is_empty() {
        padding.fill(0);
        // Only MX groups can end within a byte.
        if let [last] = by_byte.remainder() {
            padding[0] = codec.encode(kind, &scaling, *last, values.len() as u32 - 1) as u8;
        }
    }
    for (at, (to, values_of_byte)) in whole.chunks_exact_mut(size).zip(by_byte).enumerate() {
        let mut packed = 0;
        for (i, &value) in values_of_byte.iter().enumerate() {
            packed |= codec.encode(kind, &scaling, value, (at * per_byte + i) as u32) << (i * bits);
        }
        to.copy_from_slice(&packed.to_le_bytes()[..size]);
    }
}

impl Task for Groups<'_> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<V: Vector>(self) -> Result<()> {
        each_kind!(self.job.codec.kind, |KIND| self.encode::<V>(KIND))
    }
}

impl Groups<'_> {
    /// `kind` is a constant: in narrow rows, branches on it would take as long as the values.
    #[inline(always)]
    fn encode<V: Vector>(self, kind: Kind) -> Result<()> {
        let layout = self.job.layout;
        let codec = Codec { kind, ..self.job.codec };
        let mut buffer = Vec::new();
        let mut range_buffer = Vec::new();
        let mut row = self.groups.start / layout.groups;
        let mut k = self.groups.start % layout.groups;
        for number in self.groups {
            let span = layout.locate(kind, self.offsets, row, k);
            let values = to_f32::<V>(&self.job.values, span.value, span.count, &mut buffer);
            let (mut low, mut high) = if kind.is_elementwise() { (0.0, 0.0) } else { min_max(values) };
            if let Some(ranges) = self.job.ranges
                && low.is_finite()
                && high.is_finite()
            {
                let given = to_f32::<V>(&ranges, 2 * row, 2, &mut range_buffer);
                low = given[0];
                high = given[1];
            }
            let mut scaling = codec.scaling(low, high, number);
            if scaling.overflows {
                return Err(overflow(row, low, high));
            }
            if codec.records_padding != 0 {
                scaling.parameters |= (layout.padding(k) as u64) << 32;
            }
            // SAFETY: the record is inside the output, which is exclusively borrowed, and no other task has this group.
            let codes = unsafe { from_raw_parts_mut(self.bytes.at(span.codes), span.slots * kind.bits() / 8) };
            // SAFETY: as above, and a record's parameters lie apart from its codes.
            let parameters = unsafe { from_raw_parts_mut(self.bytes.at(span.parameters), kind.parameter_bytes()) };
            let values = if scaling.is_nan { &[] } else { values };
            store_codes(kind, codec, scaling, values, codes);
            parameters.copy_from_slice(&scaling.parameters.to_le_bytes()[..kind.parameter_bytes()]);
            k += 1;
            if k == layout.groups {
                k = 0;
                row += 1;
            }
        }
        Ok(())
    }
}
