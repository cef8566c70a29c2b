//! Unary embeddings, grouped linear layers, and lookups sorted by row.

use crate::arguments::TensorArg;
use fbgemm::sparse::internal::Origin;
use fbgemm::sparse::{self, UnaryLookups};
use fbgemm::{Context, Error, Result, Tensor, View};
use fbgemm_torch_macros::operator;

#[operator(fbgemm, fake = empty(weight, [
    weight.shape[0],
    (offsets.numel() - 1) / max(table_offsets.numel() - 1, 1),
    table_offsets.numel() - 1,
]))]
fn batched_unary_embeddings(
    context: &Context,
    weight: View,
    table_offsets: View,
    offsets: View,
    indices: View,
) -> Result<Tensor> {
    sparse::unary_embeddings(context, weight, &UnaryLookups::new(table_offsets, offsets, indices))
}

#[operator(fbgemm_rs, fake = empty(gradient, [gradient.shape[0], rows]))]
fn batched_unary_embeddings_backward(
    context: &Context,
    gradient: View,
    table_offsets: View,
    offsets: View,
    indices: View,
    #[symbolic] rows: usize,
) -> Result<Tensor> {
    sparse::unary_embeddings_backward(context, gradient, &UnaryLookups::new(table_offsets, offsets, indices), rows)
}

#[operator(fbgemm, device = A, fake = empty(A, [*A.shape[..2], B.shape[2]]))]
fn permute102_baddbmm_permute102(context: &Context, bias: View, A: View, B: View) -> Result<Tensor> {
    sparse::grouped_linear(context, A, B, bias)
}

/// The mask follows from the bits, and the last two arguments size FBGEMM's launches.
#[operator(fbgemm, device = indices)]
fn transpose_embedding_input(
    context: &Context,
    hash_size_cumsum: View,
    total_hash_size_bits: u32,
    indices: View,
    offsets: TensorArg,
    #[default(false)] nobag: bool,
    #[default(None)] vbe_b_t_map: Option<View>,
    #[default(26)] info_B_num_bits: i64,
    #[default(0)] _info_B_mask: i64,
    #[default(-1)] total_unique_indices: i64,
    #[default(false)] is_index_select: bool,
    #[default(None)] total_L_offsets: Option<View>,
    #[default(0)] _fixed_L_per_warp: i64,
    #[default(0)] _num_warps_per_feature: i64,
) -> Result<(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)> {
    let offsets = if is_index_select {
        total_L_offsets.ok_or_else(|| Error::invalid("total_L_offsets", "a tensor under `is_index_select`", "None"))?
    } else {
        offsets.view()?
    };
    let origin = if is_index_select {
        Origin::PositionInBag
    } else if nobag {
        Origin::Position
    } else {
        let bits = u32::try_from(info_B_num_bits)
            .map_err(|_| Error::invalid("info_B_num_bits", "a number of bits", info_B_num_bits))?;
        vbe_b_t_map.map_or(Origin::Bag { bits }, |map| Origin::MappedBag { bits, map })
    };
    let max_unique = usize::try_from(total_unique_indices).ok();
    let all = sparse::internal::transpose_lookups(
        context,
        hash_size_cumsum,
        total_hash_size_bits,
        indices,
        offsets,
        origin,
        max_unique,
    )?;
    Ok((all.rows, all.sorted_rows, all.origins, all.distinct_rows, all.run_lengths, all.runs, all.run_offsets))
}
