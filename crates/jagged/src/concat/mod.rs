//! Joins two jagged tensors segment by segment, and cuts one in two. Each is the other's gradient.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::offsets::Offsets;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Operator, rows_of, with_rows};

/// What [`concat()`] returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct Concatenated {
    /// Each left segment, followed by its right one.
    pub values: Tensor,
    /// The sums of the two sides' offsets, in the type of the first that were given.
    pub offsets: Tensor,
}

/// What [`split`] returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct Split {
    /// The first part of each segment.
    pub left: Tensor,
    /// The rest of each.
    pub right: Tensor,
}

/// The segments of one of the two tensors.
struct Side<'a> {
    /// Without them, every segment has `length` rows.
    offsets: Option<Offsets<'a>>,
    length: usize,
    rows: usize,
}

/// The left side and the right, which have equally many segments.
struct Sides<'a> {
    each: [Side<'a>; 2],
    segments: usize,
    offsets_type: DType,
}

impl<'a> Sides<'a> {
    fn new(op: &Operator<'_>, offsets: [Option<View<'a>>; 2], rows: [usize; 2]) -> Result<Self> {
        const NAMES: [&str; 2] = ["offsets_left", "offsets_right"];
        let Some(first) = offsets[0].or(offsets[1]) else {
            return Err(Error::invalid(NAMES[0], "given if `offsets_right` is not", "missing"));
        };
        let segments = first.len().saturating_sub(1);
        let side = |at: usize| {
            let (name, rows) = (NAMES[at], rows[at]);
            if let Some(offsets) = offsets[at] {
                let offsets = Offsets::new(op, name, offsets, rows)?;
                offsets.list.require_len(segments + 1)?;
                return Ok(Side { offsets: Some(offsets), length: 0, rows });
            }
            if !rows.is_multiple_of(segments) {
                let expected = format_args!("given, since {segments} segments cannot share {rows} rows equally");
                return Err(Error::invalid(name, expected, "missing"));
            }
            Ok(Side { offsets: None, length: rows / segments.max(1), rows })
        };
        Ok(Self { each: [side(0)?, side(1)?], segments, offsets_type: first.dtype() })
    }

    fn rows(&self) -> usize {
        self.each[0].rows + self.each[1].rows
    }
}

/// Contiguous tensors with rows of `row_bytes`. Either the joined one is new and is written, or the two parts are.
struct Job<'a> {
    sides: &'a Sides<'a>,
    parts: [*mut u8; 2],
    joined: *mut u8,
    row_bytes: usize,
    /// The joined tensor's offsets, which are written with it. `None` for a split.
    offsets: Option<&'a Tensor>,
}

/// Puts each segment of `values_right` after the same segment of `values_left`. The two have one type and row shape.
///
/// ```text
/// left     a b | c        right    x | y z        result   a b x | c y z
/// ```
///
/// One side may go without offsets, and then its segments share its rows equally. The result has the rows of both
/// sides. Those outside its segments are zero.
///
/// # Errors
/// If the [offsets](crate#offsets) are bad, or the sides differ in their segments' number, their type or their rows' shape.
///
/// ```
/// use fbgemm_core::{Context, View};
///
/// let context = Context::cpu();
/// let joined = fbgemm_jagged::concat(&context, &[1, 2, 3], Some(View::from(&[0, 2, 3])), &[8, 9], None)?;
/// assert_eq!(context.to_vec::<i32>(&joined.values)?, [1, 2, 8, 3, 9]);
/// assert_eq!(context.to_vec::<i32>(&joined.offsets)?, [0, 3, 5]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "concat_2D_jagged", alias = "join")]
pub fn concat<'a>(
    context: &Context,
    values_left: impl Into<View<'a>>,
    offsets_left: Option<View<'_>>,
    values_right: impl Into<View<'a>>,
    offsets_right: Option<View<'_>>,
) -> Result<Concatenated> {
    let left = values_left.into();
    let right = values_right.into();
    Operator::run(context, "concat_2D_jagged", |op| {
        let (left_rows, width) = rows_of(op, "values_left", &left)?;
        let (right_rows, _) = rows_of(op, "values_right", &right)?;
        validate::dtype("values_right", &right, &[left.dtype()])?;
        validate::shape("values_right", &right, &with_rows(left.shape(), right_rows))?;
        let sides = &Sides::new(op, [offsets_left, offsets_right], [left_rows, right_rows])?;
        if sides.offsets_type == DType::I32 && sides.rows() > i32::MAX as usize {
            let name = if offsets_left.is_some() { "offsets_left" } else { "offsets_right" };
            return Err(Error::invalid(name, format_args!("of type i64 for {} rows", sides.rows()), DType::I32));
        }
        let dense = [Dense::new(op, left)?, Dense::new(op, right)?];
        // SAFETY: both back ends write every row, inside a segment or not, or fail.
        let values = unsafe { op.uninit(left.dtype(), &with_rows(left.shape(), sides.rows()))? };
        // SAFETY: and every offset.
        let offsets = unsafe { op.uninit(sides.offsets_type, &[sides.segments + 1])? };
        let parts = dense.each_ref().map(|part| part.view().as_ptr().cast_mut());
        let row_bytes = width * left.dtype().size();
        on_device!(run(op, &Job { sides, parts, joined: values.data(), row_bytes, offsets: Some(&offsets) }))?;
        Ok(Concatenated { values, offsets })
    })
}

/// The inverse of [`concat()`]: the two tensors with these offsets, of which the left has `total_len_left` rows and the
/// right the others. Rows outside their segments are zero.
///
/// # Errors
/// If the [offsets](crate#offsets) are bad or differ in length, or `values` has fewer rows than `total_len_left`.
///
/// ```
/// use fbgemm_core::{Context, View};
///
/// let context = Context::cpu();
/// let parts = fbgemm_jagged::split(&context, &[1, 2, 8, 3, 9], Some(View::from(&[0, 2, 3])), None, 3)?;
/// assert_eq!(context.to_vec::<i32>(&parts.left)?, [1, 2, 3]);
/// assert_eq!(context.to_vec::<i32>(&parts.right)?, [8, 9]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "split_2D_jagged")]
pub fn split<'a>(
    context: &Context,
    values: impl Into<View<'a>>,
    offsets_left: Option<View<'_>>,
    offsets_right: Option<View<'_>>,
    total_len_left: usize,
) -> Result<Split> {
    let values = values.into();
    Operator::run(context, "split_2D_jagged", |op| {
        let (rows, width) = rows_of(op, "values", &values)?;
        let Some(right_rows) = rows.checked_sub(total_len_left) else {
            return Err(Error::invalid("total_len_left", format_args!("at most the {rows} rows"), total_len_left));
        };
        let sides = &Sides::new(op, [offsets_left, offsets_right], [total_len_left, right_rows])?;
        let dense = Dense::new(op, values)?;
        // SAFETY: both back ends write every row, inside a segment or not, or fail.
        let part = |rows| unsafe { op.uninit(values.dtype(), &with_rows(values.shape(), rows)) };
        let left = part(total_len_left)?;
        let right = part(right_rows)?;
        let joined = dense.view().as_ptr().cast_mut();
        let row_bytes = width * values.dtype().size();
        on_device!(run(op, &Job { sides, parts: [left.data(), right.data()], joined, row_bytes, offsets: None }))?;
        Ok(Split { left, right })
    })
}
