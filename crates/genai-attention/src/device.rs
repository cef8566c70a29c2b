//! A cache and a slot mapping as the kernels take them. The fields mean what they do in the host's structs.

use crate::CacheFormat;
use crate::layout::{HEADER_BYTES, Layout, MAX_HEAD_DIM};
use crate::places::CheckedPlaces;
use crate::writer::{CacheWriter, FP8_MAX, MIN_SCALE};
use fbgemm_codegen::{DeviceType, header};
use fbgemm_core::internal::backend::Shared;
use fbgemm_gpu::Stream;
use fbgemm_segments::check::gpu::{Checks, checks, name_id};
use fbgemm_segments::{DeviceInts, Operator};

header!("layout.cuh", types(DeviceLayout), constants(MAX_HEAD_DIM, HEADER_BYTES));
header!("places.cuh", types(DevicePlaces));
header!("writer.cuh", types(DeviceWriter), constants(FP8_MAX, MIN_SCALE));

/// A [`CacheFormat`] without its number of groups.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, DeviceType)]
pub(crate) enum FormatKind {
    BF16,
    Fp8,
    Int4,
    Fp8PerHead,
}

impl CacheFormat {
    pub(crate) fn kind(self) -> FormatKind {
        match self {
            Self::BF16 => FormatKind::BF16,
            Self::Fp8 => FormatKind::Fp8,
            Self::Int4(_) => FormatKind::Int4,
            Self::Fp8PerHead => FormatKind::Fp8PerHead,
        }
    }
}

#[repr(C)]
#[derive(DeviceType)]
pub(crate) struct DeviceLayout {
    block_table: DeviceInts,
    format: FormatKind,
    head_dim: u32,
    kv_heads: u32,
    groups: u32,
    separate_scales: u32,
    row_bytes: u32,
    sequences: u32,
    capacity: u32,
    pages: u32,
    page_size: u32,
}

impl Layout<'_> {
    pub(crate) fn device(&self) -> DeviceLayout {
        DeviceLayout {
            block_table: DeviceInts::or_none(self.block_table.as_ref()),
            format: self.format.kind(),
            head_dim: self.head_dim as u32,
            kv_heads: self.kv_heads as u32,
            groups: self.groups as u32,
            separate_scales: self.separate_scales.into(),
            row_bytes: self.row_bytes as u32,
            sequences: self.sequences as u32,
            capacity: self.capacity as u32,
            pages: self.pages as u32,
            page_size: self.page_size as u32,
        }
    }
}

#[repr(C)]
#[derive(DeviceType)]
pub(crate) struct DevicePlaces {
    checks: Checks,
    positions: DeviceInts,
    sequences: DeviceInts,
    cache_positions: DeviceInts,
    valid_count: DeviceInts,
    scales_known: *const u8,
    max_sequences: usize,
}

impl CheckedPlaces<'_> {
    pub(crate) fn device(&self, op: &Operator<'_>, stream: &Stream<'_>) -> DevicePlaces {
        DevicePlaces {
            checks: checks(op, stream),
            positions: self.positions.device(),
            // Without the list a token's index is its sequence, and a bad one is still reported under this name.
            sequences: DeviceInts { name: name_id("batch"), ..DeviceInts::or_none(self.sequences.as_ref()) },
            cache_positions: self.cache_positions.as_ref().unwrap_or(&self.positions).device(),
            valid_count: DeviceInts::or_none(self.valid_count.as_ref()),
            scales_known: self.scales_known.as_ref().map_or(std::ptr::null(), |flags| flags.view().as_ptr()),
            max_sequences: self.max_sequences,
        }
    }
}

#[repr(C)]
#[derive(DeviceType)]
pub(crate) struct DeviceWriter {
    layout: DeviceLayout,
    rows: [*mut u8; 2],
    scales: [*mut u8; 2],
}

impl DeviceWriter {
    /// For a kernel that is told to store nothing.
    // SAFETY: all fields are numbers or pointers, but for the format, of which zero is a variant.
    pub(crate) const NONE: Self = unsafe { std::mem::zeroed() };
}

impl CacheWriter<'_> {
    pub(crate) fn device(&self) -> DeviceWriter {
        let addresses = |pointers: &[Shared<u8>; 2]| pointers.each_ref().map(|pointer| pointer.at(0));
        DeviceWriter { layout: self.layout.device(), rows: addresses(&self.rows), scales: addresses(&self.scales) }
    }
}
