//! One checked call as plain addresses and numbers, which the CPU loops and every kernel take.

use super::mask::MaskRule;
use super::sequences::Sequence;
use crate::rows::Rows;
use fbgemm_core::{DType, View};

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("problem.cuh", types(Problem, Score));

/// What turns `alpha * (q . k + bias)` into a weight, which `scale` then multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[repr(u32)]
pub(crate) enum Score {
    Silu,
    Softmax,
}

/// `[sequences, heads, rows, columns]` in the type of the queries. Pitches count bytes, and that of a shared head is 0.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct Bias {
    /// Null if there is none.
    pub data: *mut u8,
    pub sequence_pitch: usize,
    pub head_pitch: usize,
    pub row_pitch: usize,
}

impl Bias {
    pub const NONE: Self = Self { data: std::ptr::null_mut(), sequence_pitch: 0, head_pitch: 0, row_pitch: 0 };

    /// A view of four axes, of which the last is contiguous.
    pub fn of(view: &View<'_>) -> Self {
        let pitch = |axis: usize| if view.shape()[axis] > 1 { view.strides()[axis] * view.dtype().size() } else { 0 };
        Self { data: view.as_ptr().cast_mut(), sequence_pitch: pitch(0), head_pitch: pitch(1), row_pitch: pitch(2) }
    }

    /// The row of a query, whose elements belong to the sequence's keys.
    pub fn row(&self, sequence: &Sequence, head: usize, query: usize) -> *mut u8 {
        let position = query + sequence.shift().max(0) as usize;
        let matrix = sequence.index as usize * self.sequence_pitch + head * self.head_pitch;
        self.data.wrapping_add(matrix + position * self.row_pitch)
    }
}

/// The paged cache that holds each sequence's keys and values before its targets.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct PageTable {
    /// Those of page 0, whose `tokens` is the page size. That is 0 if there is no cache.
    pub keys: Rows,
    pub values: Rows,
    pub page_pitch: usize,
    pub pages: usize,
    pub ids: *const u8,
    pub wide_ids: bool,
}

impl PageTable {
    pub const NONE: Self =
        Self { keys: Rows::NONE, values: Rows::NONE, page_pitch: 0, pages: 0, ids: std::ptr::null(), wide_ids: false };

    pub fn page_size(&self) -> usize {
        self.keys.tokens as usize
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct Problem {
    pub queries: Rows,
    pub keys: Rows,
    pub values: Rows,
    /// The forward pass writes it. Only the backward pass of a softmax reads it.
    pub output: Rows,
    pub output_gradient: Rows,
    pub query_gradient: Rows,
    pub key_gradient: Rows,
    pub value_gradient: Rows,
    /// For a softmax, `[heads, query tokens]`: the natural logarithm of each query's sum of exponentials, which is minus
    /// infinity if it sees no key. The forward pass writes it.
    pub log_sums: *mut f32,
    /// Null, or the gradient of `log_sums`.
    pub log_sum_gradient: *const f32,
    /// In the backward pass of a softmax on a GPU, `[heads, query tokens]`. The gradient of `q . k` is then
    /// `alpha * scale * softmax * (output_gradient . v - delta)`.
    pub deltas: *mut f32,
    pub bias: Bias,
    /// It starts as zeros, and has every head even if the bias is shared.
    pub bias_gradient: Bias,
    pub pages: PageTable,
    pub rule: MaskRule,
    /// Null, or a further factor of each query token's weights. A softmax has none.
    pub query_scales: *const f32,
    /// In elements. It is 0 if all queries share one factor.
    pub query_scale_stride: usize,
    pub alpha: f32,
    pub scale: f32,
    pub heads: u32,
    pub dtype: DType,
    pub score: Score,
}

impl Problem {
    pub fn has_bias(&self) -> bool {
        !self.bias.data.is_null()
    }

    #[cfg(feature = "gpu")]
    pub fn has_intervals(&self) -> bool {
        !self.rule.bounds.is_null()
    }

    pub fn is_paged(&self) -> bool {
        self.pages.page_size() > 0
    }

    /// The log sums, as a tensor of `F32` with a dim of 1.
    pub fn log_sum_rows(&self) -> Rows {
        let tokens = self.queries.tokens;
        let token_pitch = size_of::<f32>();
        Rows { data: self.log_sums.cast(), token_pitch, head_pitch: tokens as usize * token_pitch, tokens, dim: 1 }
    }

    pub fn is_backward(&self) -> bool {
        !self.output_gradient.data.is_null()
    }

    /// Whether every row of every operand and result starts and ends on a multiple of 16 bytes.
    #[cfg(feature = "gpu")]
    pub fn is_aligned(&self) -> bool {
        let inputs = [&self.queries, &self.keys, &self.values, &self.pages.keys, &self.pages.values];
        let others =
            [&self.output, &self.output_gradient, &self.query_gradient, &self.key_gradient, &self.value_gradient];
        self.pages.page_pitch.is_multiple_of(16) && inputs.iter().chain(&others).all(|rows| rows.is_aligned(self.dtype))
    }
}
