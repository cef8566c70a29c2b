//! The operators that `fbgemm bench ops` times, each with its input and a formula for any element of its result.

mod attention;
#[cfg(feature = "gpu")]
mod collectives;
mod genai;
mod rows;
mod segmented;

use anyhow::Result;
use fbgemm::{Context, DType, Tensor, ViewMut};
use std::cell::RefCell;

const DIM: usize = 128;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub samples: usize,
    /// Of jagged values.
    pub dtype: DType,
    pub seed: u64,
}

pub enum Call<'a> {
    Fresh(&'a dyn Fn() -> fbgemm::Result<Tensor>),
    /// The result is this tensor after the first call.
    InPlace(&'a RefCell<Tensor>, &'a dyn Fn(ViewMut<'_>) -> fbgemm::Result<()>),
}

pub struct Case<'a> {
    pub call: Call<'a>,
    /// The bytes that any implementation must read, and write beside the result.
    pub read: usize,
    pub expected: &'a dyn Fn(usize) -> f64,
    pub tolerance: f64,
}

/// Takes one case for each of a group's operators.
type Visitor<'a> = &'a mut dyn FnMut(&[Case<'_>]) -> Result<()>;

#[derive(Clone, Copy)]
pub struct Group {
    pub module: &'static str,
    pub operators: &'static [&'static str],
    pub cases: fn(&Context, Sizes, Visitor<'_>) -> Result<()>,
}

/// The one module that needs an NVIDIA GPU.
pub const COLLECTIVES: &str = "genai-comm";

pub const GROUPS: &[Group] = &[
    Group {
        module: "jagged",
        operators: &[
            "to_padded_dense",
            "dense_to_jagged",
            "elementwise_add",
            "index_select",
            "softmax",
            "dense_bmm",
            "jagged_bmm",
        ],
        cases: segmented::jagged_cases,
    },
    Group {
        module: "sparse",
        operators: &["complete_cumsum", "permute_2D", "permute_1D", "block_bucketize", "offsets_range", "segment_sum"],
        cases: segmented::sparse_cases,
    },
    Group { module: "layout", operators: &["permute_pooled_embs"], cases: segmented::layout_cases },
    Group {
        module: "quantize",
        operators: &["to_int8", "from_int8", "to_int4", "from_int4"],
        cases: rows::quantize_cases,
    },
    Group { module: "metrics", operators: &["auc"], cases: rows::metrics_cases },
    Group {
        module: "pruning",
        operators: &["find_slots", "take_slots", "remap_indices", "count_uses", "prune_rows"],
        cases: rows::pruning_cases,
    },
    Group {
        module: "genai-quantize",
        operators: &["fp8_per_row", "fp8_product_decode", "int4_product_decode", "fp8_product_prefill"],
        cases: genai::gemm_cases,
    },
    Group {
        module: "genai-moe",
        operators: &["route", "gather", "silu_mul", "scatter_add"],
        cases: genai::expert_cases,
    },
    Group {
        module: "genai-attention",
        operators: &["attend_bf16", "attend_fp8", "attend_int4", "dequantize_int4", "rope_append"],
        cases: attention::cases,
    },
    #[cfg(feature = "gpu")]
    Group { module: COLLECTIVES, operators: &["one_shot_one_rank", "two_shot_one_rank"], cases: collectives::cases },
];

fn case<'a>(
    read: usize,
    tolerance: f64,
    call: &'a dyn Fn() -> fbgemm::Result<Tensor>,
    expected: &'a dyn Fn(usize) -> f64,
) -> Case<'a> {
    Case { call: Call::Fresh(call), read, expected, tolerance }
}

fn in_place<'a>(
    read: usize,
    tolerance: f64,
    target: &'a RefCell<Tensor>,
    call: &'a dyn Fn(ViewMut<'_>) -> fbgemm::Result<()>,
    expected: &'a dyn Fn(usize) -> f64,
) -> Case<'a> {
    Case { call: Call::InPlace(target, call), read, expected, tolerance }
}
