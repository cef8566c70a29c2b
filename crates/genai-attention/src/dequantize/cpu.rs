//! Finds how far each page is in use, since sequences may share one, and then gives tasks ranges of slots.

use super::Operand;
use crate::CacheFormat;
use crate::layout::{HEADER_BYTES, Layout, MAX_HEAD_DIM};
use crate::reader::read_row;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result};
use fbgemm_segments::check::within;
use fbgemm_segments::{Ints, Operator};
use fbgemm_simd::{Task, Vector, dispatch, load, store};
use std::ops::Range;

const ELEMENTS_PER_TASK: usize = 1 << 16;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct PageUse {
    /// The positions in use. It may exceed the page size.
    len: usize,
    /// The sequence that uses most of the page.
    sequence: usize,
}

/// The keys or the values in a range of slots. Only `run` makes one, from checked tensors.
struct DequantizeSlots<'a> {
    layout: &'a Layout<'a>,
    pages: &'a [PageUse],
    slots: Range<usize>,
    rows: &'a [u8],
    scales: &'a [u8],
    result: *mut u8,
}

impl Task for DequantizeSlots<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        let &Layout { kv_heads, head_dim, page_size, .. } = self.layout;
        let mut values = [0.0f32; MAX_HEAD_DIM];
        for slot in self.slots {
            let PageUse { len, sequence } = self.pages[slot / page_size];
            if slot % page_size >= len {
                continue;
            }
            for head in 0..kv_heads {
                let row = slot * kv_heads + head;
                let scales = self.scales.as_ptr();
                // SAFETY: the layout has checked the tensors' lengths, and no other task has this row.
                unsafe {
                    let headers = scales.wrapping_add(row * self.layout.groups * HEADER_BYTES);
                    let stored = self.rows[row * self.layout.row_bytes..].as_ptr();
                    read_row::<V>(self.layout, stored, headers, values.as_mut_ptr());
                    let scale = match self.layout.format {
                        CacheFormat::Fp8PerHead => scales.cast::<f32>().add(sequence * kv_heads + head).read(),
                        _ => 1.0,
                    };
                    for at in (0..head_dim).step_by(V::LANES) {
                        let vector: V = load(DType::F32, values.as_ptr().add(at).cast(), head_dim - at);
                        let to = self.result.add(2 * (row * head_dim + at));
                        store(vector * V::splat(scale), DType::BF16, to, head_dim - at);
                    }
                }
            }
        }
    }
}

pub(super) fn run(
    op: &Operator<'_>,
    layout: &Layout<'_>,
    lengths: &Ints<'_>,
    operands: &[Operand<'_>; 2],
) -> Result<()> {
    let block_table = layout.host_block_table()?;
    let page_size = layout.page_size;
    let mut pages = vec![PageUse::default(); if page_size > 0 { layout.pages } else { 0 }];
    for sequence in 0..lengths.len() {
        let length = within(lengths.name(), sequence, lengths.host()?.get(sequence), 0, layout.capacity)?;
        for position in (0..length).step_by(page_size.max(1)) {
            let page = &mut pages[layout.page(block_table, sequence, position)?];
            *page = PageUse { len: length - position, sequence }.max(*page);
        }
    }
    let slots_per_task = ELEMENTS_PER_TASK.div_ceil(layout.kv_heads * layout.head_dim);
    for operand in operands {
        let rows = operand.rows.view().as_bytes()?;
        let result = Shared(operand.result.data());
        let scales = operand.scales.as_ref().map_or(Ok(&[][..]), |scales| scales.view().as_bytes())?;
        op.parallel_ranges(pages.len() * page_size, slots_per_task, &|slots| {
            dispatch(op, DequantizeSlots { layout, pages: &pages, slots, rows, scales, result: result.at(0) });
        });
    }
    Ok(())
}
