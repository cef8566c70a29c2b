//! Dequantizing on the CPU. The first writes to the output, with their page faults, are the limit.

use super::{Job, bad_padding};
use crate::codec::{Codec, Kind, ScaleBias, each_kind};
use crate::layout::{CheckedOffsets, Layout};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_segments::Operator;
use fbgemm_simd::{MAX_LANES, Task, Vector, dispatch, store};
use std::ops::Range;

pub(super) fn decode(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let offsets = job.offsets.map(|offsets| offsets.checked(job.layout.width)).transpose()?;
    let bytes = job.bytes.as_bytes()?;
    let values = Shared(job.values.data());
    job.layout.for_ranges(op, &|groups| {
        dispatch(op, Groups { job, offsets, bytes, values: &values, groups });
        Ok(())
    })
}

pub(super) fn count_values(
    _: &Operator<'_>,
    layout: Layout,
    codec: Codec,
    bytes: View<'_>,
    counts: &mut Tensor,
) -> Result<()> {
    let bytes = bytes.as_bytes()?;
    for (k, count) in counts.view_mut().into_slice::<i32>()?.iter_mut().enumerate() {
        let padding = (little_endian(&bytes[layout.locate(codec.kind, None, 0, k).parameters..][..8]) >> 32) as i32;
        *count = layout.group_size as i32 - padding.max(0);
        if *count < 0 {
            return Err(bad_padding(k, padding.into(), layout.group_size));
        }
    }
    Ok(())
}

#[inline(always)]
fn little_endian(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

struct Groups<'a> {
    job: &'a Job<'a>,
    offsets: Option<CheckedOffsets<'a>>,
    bytes: &'a [u8],
    values: &'a Shared<u8>,
    groups: Range<usize>,
}

/// `kind` is a constant, and the values fill whole bytes.
#[inline(always)]
fn load_codes(kind: Kind, codec: Codec, parameters: ScaleBias, codes: &[u8], values: &mut [f32]) {
    let bits = kind.bits();
    let size = kind.bits().div_ceil(8);
    let per_byte = (8 / kind.bits()).max(1);
    for (values_of_byte, from) in values.chunks_exact_mut(per_byte).zip(codes.chunks_exact(size)) {
        let packed = little_endian(from) as u32;
        for (i, value) in values_of_byte.iter_mut().enumerate() {
            *value = codec.decode(kind, parameters, packed >> (i * bits) & u32::MAX >> (32 - bits));
        }
    }
}

impl Task for Groups<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        each_kind!(self.job.codec.kind, |KIND| self.decode::<V>(KIND))
    }
}

impl Groups<'_> {
    /// `kind` is a constant.
    #[inline(always)]
    fn decode<V: Vector>(self, kind: Kind) {
        let layout = self.job.layout;
        let codec = Codec { kind, ..self.job.codec };
        let dtype = self.job.values.dtype();
        let mut row = self.groups.start / layout.groups;
        let mut k = self.groups.start % layout.groups;
        let mut buffer = Vec::new();
        for _ in self.groups {
            let span = layout.locate(kind, self.offsets, row, k);
            let to = self.values.at(span.value * dtype.size());
            let values = if dtype == DType::F32 {
                // SAFETY: the group's values are inside the output, and no other task has this group.
                unsafe { std::slice::from_raw_parts_mut(to.cast(), span.count) }
            } else {
                buffer.resize(buffer.len().max(span.count + MAX_LANES), 0.0);
                &mut buffer[..span.count]
            };
            let parameters = codec.unpack(little_endian(&self.bytes[span.parameters..][..kind.parameter_bytes()]));
            load_codes(kind, codec, parameters, &self.bytes[span.codes..], values);
            if dtype != DType::F32 {
                for at in (0..span.count).step_by(V::LANES) {
                    // SAFETY: as above, and the buffer has room for a last whole vector.
                    unsafe { store(V::load_f32(buffer.as_ptr().add(at)), dtype, to.add(2 * at), span.count - at) };
                }
            }
            k += 1;
            if k == layout.groups {
                k = 0;
                row += 1;
            }
        }
    }
}
