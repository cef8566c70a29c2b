//! Padding of segments that are given by their lengths.

use super::{Operation, Padding, pad, unpad};
use crate::offsets::{Offsets, row_count};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::Operator;

/// As [`to_padded`](super::to_padded), for one level that is given by its lengths.
///
/// # Errors
/// If a length is negative, the lengths add up to more than the rows of `t_in`, or the type cannot hold the padding.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::{Padding, pack_segments};
///
/// let context = Context::cpu();
/// let packed = pack_segments(&context, &[1, 2, 3, 4], &[1, 3], 2, Padding::ZERO)?;
/// assert_eq!(context.to_vec::<i32>(&packed)?, [1, 0, 2, 3]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn pack_segments<'a>(
    context: &Context,
    t_in: impl Into<View<'a>>,
    lengths: impl Into<View<'a>>,
    max_length: usize,
    padding_value: Padding,
) -> Result<Tensor> {
    let t_in = t_in.into();
    let lengths = lengths.into();
    Operator::run(context, "pack_segments", |op| {
        let offsets = Offsets::of_lengths(op, lengths, row_count(op, "t_in", &t_in)?)?;
        pad(op, &[offsets], &[max_length], Some(t_in), None, padding_value)
    })
}

/// Which rows of the result of [`pack_segments`] are not padding, as a matrix of [`DType::Bool`](fbgemm_core::DType).
///
/// # Errors
/// If a length is negative.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::presence_mask;
///
/// let context = Context::cpu();
/// let mask = presence_mask(&context, &[1, 3], 2)?;
/// assert_eq!(mask.view().as_bytes()?, [1, 0, 1, 1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn presence_mask<'a>(context: &Context, lengths: impl Into<View<'a>>, max_length: usize) -> Result<Tensor> {
    let lengths = lengths.into();
    Operator::run(context, "pack_segments_v2", |op| {
        pad(op, &[Offsets::of_lengths(op, lengths, isize::MAX as usize)?], &[max_length], None, None, Padding::ZERO)
    })
}

/// The `total_length` rows that [`pack_segments`] took, with zeros for those that it cut off. This is its gradient.
///
/// # Errors
/// If a length is negative, the lengths add up to more than `total_length`, or `packed` has another number of segments.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::unpack_segments;
///
/// let context = Context::cpu();
/// let values = unpack_segments(&context, View::from(&[1, 0, 2, 3]).reshape(&[2, 2])?, &[1, 3], 4)?;
/// assert_eq!(context.to_vec::<i32>(&values)?, [1, 2, 3, 0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn unpack_segments<'a>(
    context: &Context,
    packed: impl Into<View<'a>>,
    lengths: impl Into<View<'a>>,
    total_length: usize,
) -> Result<Tensor> {
    let packed = packed.into();
    let lengths = lengths.into();
    Operator::run(context, "unpack_segments", |op| {
        unpad(op, "packed", &[Offsets::of_lengths(op, lengths, total_length)?], None, &[packed], Operation::Copy)
    })
}

/// [`pack_segments`] for each key: key `k` has row `k` of `lengths`, and the rows of `values` from `offset_per_key[k]`
/// to the next such offset.
///
/// # Errors
/// As for [`pack_segments`], and if the two lists do not fit the keys or `offset_per_key` falls or leaves `values`.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::{Padding, pack_keyed_segments};
///
/// let context = Context::cpu();
/// // Two keys of two samples.
/// let lengths = View::from(&[1, 0, 2, 1]).reshape(&[2, 2])?;
/// let packed = pack_keyed_segments(&context, &[1, 2, 3, 4], lengths, &[0, 1, 4], &[1, 2], Padding::ZERO)?;
/// assert_eq!(context.to_vec::<i32>(&packed[0])?, [1, 0]);
/// assert_eq!(context.to_vec::<i32>(&packed[1])?, [2, 3, 4, 0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "stacked_jagged_to_dense")]
pub fn pack_keyed_segments<'a>(
    context: &Context,
    values: impl Into<View<'a>>,
    lengths: impl Into<View<'a>>,
    offset_per_key: &[usize],
    max_lengths_per_key: &[usize],
    padding_value: Padding,
) -> Result<Vec<Tensor>> {
    let values = values.into();
    let lengths = lengths.into();
    Operator::run(context, "stacked_jagged_to_dense", |op| {
        let rows = row_count(op, "values", &values)?;
        let [keys, batch] = validate::axes("lengths", &lengths)?;
        if max_lengths_per_key.len() != keys {
            let sentence = format_args!(
                "`max_lengths_per_key` must have an entry for each of {keys} keys, but is {max_lengths_per_key:?}"
            );
            return Err(Error::bad_argument("max_lengths_per_key", sentence));
        }
        if offset_per_key.len() != keys + 1 || !offset_per_key.is_sorted() || offset_per_key[keys] > rows {
            let expected = format_args!("{} non-decreasing numbers up to {rows}", keys + 1);
            return Err(Error::invalid("offset_per_key", expected, format_args!("{offset_per_key:?}")));
        }
        validate::device("lengths", &lengths, op)?;
        let lengths = validate::Dense::new(op, lengths)?;
        let pad_key = |key: usize| {
            let start = offset_per_key[key];
            let len = offset_per_key[key + 1] - offset_per_key[key];
            let offsets = Offsets::of_lengths(op, lengths.view().narrow(0, key, 1)?.reshape(&[batch])?, len)?;
            let key_values = values.narrow(0, start, len)?;
            pad(op, &[offsets], &[max_lengths_per_key[key]], Some(key_values), None, padding_value)
        };
        (0..keys).map(pad_key).collect()
    })
}
