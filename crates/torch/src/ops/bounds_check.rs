//! `bounds_check_indices`.

use super::read_integers;
use crate::arguments::{TensorArg, TensorArgMut};
use fbgemm::tbe::{BoundsCheck, ops};
use fbgemm::{Context, Error, Result, View, ViewMut};
use fbgemm_core::internal::validate;
use fbgemm_torch_macros::operator;

/// The number of bags of each feature. On a GPU this waits.
fn batch_sizes(context: &Context, bag_offsets: View<'_>, features: usize) -> Result<Vec<usize>> {
    validate::len("B_offsets", &bag_offsets, features + 1)?;
    let offsets = read_integers(context, "B_offsets", bag_offsets)?;
    let batch_size = |pair: &[i64]| {
        usize::try_from(pair[1].saturating_sub(pair[0])).map_err(|_| {
            Error::bad_argument("B_offsets", format_args!("`B_offsets` falls from {} to {}", pair[0], pair[1]))
        })
    };
    offsets.windows(2).map(batch_size).collect()
}

/// `weights` are only read. The arguments after `B_offsets` tune FBGEMM's kernels or describe its scratch memory, and
/// change no result.
#[operator(fbgemm, device = indices, fake = ())]
fn bounds_check_indices(
    context: &Context,
    rows_per_table: View,
    indices: TensorArgMut,
    offsets: TensorArgMut,
    bounds_check_mode: i64,
    warning: ViewMut,
    #[written]
    #[default(None)]
    weights: Option<View>,
    #[default(None)] B_offsets: Option<View>,
    #[symbolic]
    #[default(-1)]
    _max_B: i64,
    #[default(None)] _b_t_map: Option<TensorArg>,
    #[default(-1)] _info_B_num_bits: i64,
    #[default(-1)] _info_B_mask: i64,
    #[default(1)] _bounds_check_version: i64,
    #[default(false)] _prefetch_pipeline: bool,
) -> Result<()> {
    let mode = match bounds_check_mode {
        0 | 6 => BoundsCheck::Fatal,
        1 | 5 => BoundsCheck::Warning,
        2 | 4 => BoundsCheck::Ignore,
        3 => BoundsCheck::None,
        _ => return Err(Error::invalid("bounds_check_mode", "from 0 to 6", bounds_check_mode)),
    };
    let sizes = B_offsets.map(|bag_offsets| batch_sizes(context, bag_offsets, rows_per_table.len())).transpose()?;
    indices.change(context, |indices| {
        if let Some(weights) = weights
            && !weights.is_empty()
        {
            validate::len("weights", &weights, indices.view().len())?;
        }
        offsets.change(context, |offsets| {
            ops::bounds_check_indices(context, rows_per_table, indices, offsets, sizes.as_deref(), mode, Some(warning))
        })
    })
}
