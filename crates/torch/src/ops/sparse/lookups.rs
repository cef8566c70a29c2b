//! Unary embeddings, grouped linear layers, and lookups sorted by row.

use super::with;
use crate::call::Call;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::sparse::internal::Origin;
use fbgemm::sparse::{self, UnaryLookups};
use fbgemm::{Error, Result, Tensor};

fn bits(name: &str, value: i64) -> Result<u32> {
    u32::try_from(value).map_err(|_| Error::invalid(name, "a number of bits", value))
}

operators! {
    fbgemm "(Tensor weight, Tensor table_offsets, Tensor offsets, Tensor indices) -> Tensor"
    fn batched_unary_embeddings(
        weight: TorchTensor, tables: TorchTensor, offsets: TorchTensor, indices: TorchTensor,
    ) -> Result<Tensor> {
        let arguments = [("weight", &weight), ("table_offsets", &tables), ("offsets", &offsets), ("indices", &indices)];
        with(arguments, |context, [weight, tables, offsets, indices]| {
            sparse::unary_embeddings(context, weight, &UnaryLookups::new(tables, offsets, indices))
        })
    }

    fbgemm_rs "(Tensor gradient, Tensor table_offsets, Tensor offsets, Tensor indices, SymInt rows) -> Tensor"
    fn batched_unary_embeddings_backward(
        gradient: TorchTensor, tables: TorchTensor, offsets: TorchTensor, indices: TorchTensor, rows: i64,
    ) -> Result<Tensor> {
        let arguments = [("gradient", &gradient), ("table_offsets", &tables), ("offsets", &offsets), ("indices", &indices)];
        with(arguments, |context, [gradient, tables, offsets, indices]| {
            sparse::unary_embeddings_backward(context, gradient, &UnaryLookups::new(tables, offsets, indices), size("rows", rows)?)
        })
    }

    fbgemm "(Tensor bias, Tensor A, Tensor B) -> Tensor"
    fn permute102_baddbmm_permute102(bias: TorchTensor, input: TorchTensor, weights: TorchTensor) -> Result<Tensor> {
        with([("A", &input), ("B", &weights), ("bias", &bias)], |context, [input, weights, bias]| {
            sparse::grouped_linear(context, input, weights, bias)
        })
    }

    // The mask follows from the bits, and the last two arguments size FBGEMM's launches.
    fbgemm "(Tensor hash_size_cumsum, int total_hash_size_bits, Tensor indices, Tensor offsets, bool nobag=False, \
        Tensor? vbe_b_t_map=None, int info_B_num_bits=26, int info_B_mask=0, int total_unique_indices=-1, \
        bool is_index_select=False, Tensor? total_L_offsets=None, int fixed_L_per_warp=0, int num_warps_per_feature=0) \
        -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    fn transpose_embedding_input(
        first_rows: TorchTensor, row_bits: i64, indices: TorchTensor, offsets: TorchTensor, unpooled: bool,
        map: Option<TorchTensor>, sample_bits: i64, _mask: i64, room: i64, selects: bool, ends: Option<TorchTensor>,
        _share: i64, _warps: i64,
    ) -> Result<(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)> {
        let call = Call::on("indices", &indices)?;
        let offsets = match call.optional("total_L_offsets", &ends)? {
            Some(ends) if selects => ends,
            None if selects => return Err(Error::invalid("total_L_offsets", "a tensor under `is_index_select`", "None")),
            _ => call.view("offsets", &offsets)?,
        };
        let origin = match call.optional("vbe_b_t_map", &map)? {
            _ if selects => Origin::PositionInBag,
            _ if unpooled => Origin::Position,
            Some(map) => Origin::MappedBag { bits: bits("info_B_num_bits", sample_bits)?, map },
            None => Origin::Bag { bits: bits("info_B_num_bits", sample_bits)? },
        };
        let (first_rows, indices) = (call.view("hash_size_cumsum", &first_rows)?, call.view("indices", &indices)?);
        let (row_bits, room) = (bits("total_hash_size_bits", row_bits)?, usize::try_from(room).ok());
        let all = sparse::internal::transpose_lookups(&call.context, first_rows, row_bits, indices, offsets, origin, room)?;
        Ok((all.rows, all.sorted_rows, all.origins, all.distinct_rows, all.run_lengths, all.runs, all.run_offsets))
    }
}
