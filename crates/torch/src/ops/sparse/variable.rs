//! FBGEMM's descriptions of a variable batch, in which a word holds a bag's feature above its sample.

use crate::tensor::TorchTensor;
use fbgemm::sparse::internal::{VariableBatch, Widths, describe_bags};
use fbgemm::{Context, Error, Result, Tensor, View};
use fbgemm_torch_macros::operator;

/// The bits of that word that `T` features leave for the sample, and their mask.
#[operator(fbgemm, composite)]
fn get_infos_metadata(_unused: &TorchTensor, B: i64, T: i64) -> Result<(i64, i64)> {
    if !(1..1 << 31).contains(&T) {
        return Err(Error::invalid("T", "at least 1 and below 2^31", T));
    }
    let bits = (T as u32).leading_zeros();
    let mask = (1 << bits) - 1;
    if !(1..=mask).contains(&B) {
        return Err(Error::invalid("B", format_args!("from 1 to {mask}, beside {T} features"), B));
    }
    Ok((bits.into(), mask))
}

#[operator(fbgemm, fake = (empty(B_offsets, [total_B], int64), empty(B_offsets, [total_B], int32)))]
fn generate_vbe_metadata(
    context: &Context,
    B_offsets: View,
    B_offsets_rank_per_feature: View,
    output_offsets_feature_rank: View,
    D_offsets: View,
    D: i64,
    nobag: bool,
    #[symbolic] _max_B_feature_rank: i64,
    info_B_num_bits: u32,
    #[symbolic] total_B: usize,
    #[default(None)] vbe_output_offsets: Option<View>,
) -> Result<(Tensor, Tensor)> {
    let batch = VariableBatch {
        first_bags: B_offsets,
        first_samples: B_offsets_rank_per_feature,
        first_outputs: match vbe_output_offsets {
            Some(offsets) => ("vbe_output_offsets", offsets),
            None => ("output_offsets_feature_rank", output_offsets_feature_rank),
        },
        widths: if nobag { Widths::Alike(D) } else { Widths::Offsets(D_offsets) },
        sample_bits: info_B_num_bits,
        bags: total_B,
    };
    describe_bags(context, &batch)
}
