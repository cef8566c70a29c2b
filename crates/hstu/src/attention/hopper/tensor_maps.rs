//! A call's tensors as TMA sees them.
//!
//! A box that reaches past a sequence's end must not read the next sequence, which may hold NaN, nor write it. TMA only
//! clips at the end of an axis. So a *ragged* map has two axes with the pitch of a token: the second counts
//! [`WINDOW`] tokens, and the third says before which token that window ends. The fifth takes the window's length off
//! the address again, by wrapping around 2^64. Moving the base instead faults: TMA touches it for the rows that it clips.

use super::config::{BOX, WARP_ROWS};
use crate::attention::problem::{Bias, Problem};
use crate::attention::sequences::Batch;
use crate::rows::Rows;
use fbgemm_codegen::DeviceType;
use fbgemm_core::Result;
use fbgemm_gpu::Stream;
use fbgemm_gpu::hopper::{OuterAxis, TensorMap, TmaDescriptor};

pub(super) const WINDOW: usize = 1 << 29;
/// A box of a page is at least one period of the swizzle.
const LEAST_PAGE_ROWS: usize = 8;

#[repr(C)]
#[derive(DeviceType)]
pub(super) struct TensorMaps {
    queries: TensorMap,
    keys: TensorMap,
    values: TensorMap,
    output_gradient: TensorMap,
    /// The output, or the values' gradient.
    weight_sums: TensorMap,
    query_gradient: TensorMap,
    key_gradient: TensorMap,
    key_pages: TensorMap,
    value_pages: TensorMap,
    bias: TensorMap,
    bias_gradient: TensorMap,
    /// The pitch of pages, counted in those of tokens.
    tokens_between_pages: i32,
    page_box_rows: u32,
}

impl TensorMaps {
    /// `None` if TMA cannot address one of the tensors.
    pub fn new(stream: &Stream<'_>, problem: &Problem, batch: &Batch<'_>) -> Result<Option<Self>> {
        let pages = &problem.pages;
        let mut encoder = Encoder { stream, heads: problem.heads as usize, is_complete: true };
        let tokens_between_pages = pages.page_pitch.checked_div(pages.keys.token_pitch).unwrap_or(0);
        let page_box_rows = 1 << (pages.page_size() | BOX).trailing_zeros();
        let page_tokens = pages.pages.saturating_sub(1).saturating_mul(tokens_between_pages) + pages.page_size();
        let is_regular = |half: &Rows| tokens_between_pages * half.token_pitch == pages.page_pitch;
        if page_box_rows < LEAST_PAGE_ROWS || !is_regular(&pages.keys) || !is_regular(&pages.values) {
            return Ok(None);
        }
        let weight_sums = if problem.is_backward() { &problem.value_gradient } else { &problem.output };
        let maps = Self {
            queries: encoder.rows(&problem.queries, BOX)?,
            keys: encoder.rows(&problem.keys, BOX)?,
            values: encoder.rows(&problem.values, BOX)?,
            output_gradient: encoder.rows(&problem.output_gradient, BOX)?,
            weight_sums: encoder.rows(weight_sums, WARP_ROWS)?,
            query_gradient: encoder.rows(&problem.query_gradient, WARP_ROWS)?,
            key_gradient: encoder.rows(&problem.key_gradient, WARP_ROWS)?,
            key_pages: encoder.ragged(&pages.keys, page_tokens, page_box_rows)?,
            value_pages: encoder.ragged(&pages.values, page_tokens, page_box_rows)?,
            bias: encoder.bias(&problem.bias, batch, BOX)?,
            bias_gradient: encoder.bias(&problem.bias_gradient, batch, WARP_ROWS)?,
            tokens_between_pages: tokens_between_pages as i32,
            page_box_rows: page_box_rows as u32,
        };
        Ok(encoder.is_complete.then_some(maps))
    }
}

struct Encoder<'a> {
    stream: &'a Stream<'a>,
    heads: usize,
    /// Whether TMA could address every tensor so far.
    is_complete: bool,
}

impl Encoder<'_> {
    fn rows(&mut self, rows: &Rows, box_rows: usize) -> Result<TensorMap> {
        self.ragged(rows, rows.tokens as usize, box_rows)
    }

    /// The axes are the element, the token within the window, the window's end, the head and the rewind.
    fn ragged(&mut self, rows: &Rows, tokens: usize, box_rows: usize) -> Result<TensorMap> {
        if rows.dim == 0 {
            return Ok(TensorMap::UNUSED);
        }
        self.is_complete &= (1..=WINDOW).contains(&tokens);
        let extents = [rows.dim as usize, WINDOW, tokens + 1];
        let heads = OuterAxis { extent: self.heads, pitch: rows.head_pitch };
        // `WINDOW` times this pitch is 2^64, less `WINDOW` tokens.
        let rewind = OuterAxis { extent: WINDOW + 1, pitch: (1usize << 35).saturating_sub(rows.token_pitch) };
        self.encode(rows.data, extents, [rows.token_pitch; 2], [heads, rewind], box_rows)
    }

    /// The axes are the key, the query's position, the head and the sequence. The first two end where the longest
    /// sequence may.
    fn bias(&mut self, bias: &Bias, batch: &Batch<'_>, box_rows: usize) -> Result<TensorMap> {
        if bias.data.is_null() {
            return Ok(TensorMap::UNUSED);
        }
        let (heads, head_pitch) =
            if bias.head_pitch == 0 { (1, bias.row_pitch) } else { (self.heads, bias.head_pitch) };
        let sequences = OuterAxis { extent: batch.len(), pitch: bias.sequence_pitch };
        let outer = [sequences, OuterAxis { extent: 1, ..sequences }];
        self.encode(bias.data, [batch.longest, batch.longest, heads], [bias.row_pitch, head_pitch], outer, box_rows)
    }

    fn encode(
        &mut self,
        data: *const u8,
        extents: [usize; 3],
        pitches: [usize; 2],
        outer: [OuterAxis; 2],
        box_rows: usize,
    ) -> Result<TensorMap> {
        let tile = [BOX as u32, box_rows as u32];
        let descriptor = TmaDescriptor { data, element: 2, extents, pitches, tile, swizzled: true };
        self.is_complete &= descriptor.is_addressable() && outer.iter().all(OuterAxis::is_addressable);
        if self.is_complete { self.stream.tensor_map_5d(&descriptor, outer) } else { Ok(TensorMap::UNUSED) }
    }
}
