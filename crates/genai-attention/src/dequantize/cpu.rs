//! Finds how far each page is in use, since sequences may share one, and then gives tasks runs of positions.

use super::Part;
use crate::CacheFormat;
use crate::decode::decode_row;
use crate::layout::{HEADER, Layout, MAX_WIDTH};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result};
use fbgemm_segments::check::within;
use fbgemm_segments::{Ints, Operator};
use fbgemm_simd::{Task, Vector, dispatch, load, store};
use std::ops::Range;

/// The elements that a task should have.
const SHARE: usize = 1 << 16;

/// The keys or the values at some positions of the pool. Only `run` makes one, from checked tensors.
struct Run<'a> {
    layout: &'a Layout<'a>,
    /// The positions that each page has in use, and a sequence that has it.
    pages: &'a [(usize, usize)],
    slots: Range<usize>,
    rows: &'a [u8],
    scales: &'a [u8],
    result: *mut u8,
}

impl Task for Run<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        let &Layout { heads, width, page_size, .. } = self.layout;
        let mut values = [0.0f32; MAX_WIDTH];
        for slot in self.slots {
            let (used, sequence) = self.pages[slot / page_size];
            for head in (0..heads).take_while(|_| slot % page_size < used) {
                let row = slot * heads + head;
                let scales = self.scales.as_ptr();
                // SAFETY: the layout has checked the tensors' lengths, and no other task has this row.
                unsafe {
                    let headers = scales.wrapping_add(row * self.layout.groups * HEADER);
                    decode_row::<V>(
                        self.layout,
                        self.rows[row * self.layout.row_bytes..].as_ptr(),
                        headers,
                        values.as_mut_ptr(),
                    );
                    let scale = match self.layout.format {
                        CacheFormat::Fp8PerHead => scales.cast::<f32>().add(sequence * heads + head).read(),
                        _ => 1.0,
                    };
                    for at in (0..width).step_by(V::LANES) {
                        let some: V = load(DType::F32, values.as_ptr().add(at).cast(), width - at);
                        store(some * V::splat(scale), DType::BF16, self.result.add(2 * (row * width + at)), width - at);
                    }
                }
            }
        }
    }
}

pub(super) fn run(op: &Operator<'_>, layout: &Layout<'_>, lengths: &Ints<'_>, parts: &[Part<'_>; 2]) -> Result<()> {
    let table = layout.host_table()?;
    let size = layout.page_size;
    let mut pages = vec![(0, 0); if size > 0 { layout.pages } else { 0 }];
    for sequence in 0..lengths.len() {
        let length = within(lengths.name(), sequence, lengths.host()?.get(sequence), 0, layout.capacity)?;
        for position in (0..length).step_by(size.max(1)) {
            let page = &mut pages[layout.page(table, sequence, position)?];
            *page = (length - position, sequence).max(*page);
        }
    }
    for part in parts {
        let rows = part.rows.view().as_bytes()?;
        let result = Shared(part.result.data());
        let scales = part.scales.as_ref().map_or(Ok(&[][..]), |scales| scales.view().as_bytes())?;
        op.parallel_ranges(pages.len() * size, SHARE.div_ceil(layout.heads * layout.width), &|slots| {
            dispatch(op, Run { layout, pages: &pages, slots, rows, scales, result: result.at(0) });
        });
    }
    Ok(())
}
