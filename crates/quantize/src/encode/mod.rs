//! Quantizing.

mod cpu;

use crate::Format;
use crate::codec::Codec;
#[cfg(feature = "gpu")]
use crate::gpu;
use crate::layout::{GroupOffsets, Layout, rows_and_width, with_width};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::{Ints, Operator};

pub(crate) const NAME: &str = "quantize";

/// Contiguous tensors with the sizes that the layout has.
pub(crate) struct Job<'a> {
    pub(crate) layout: Layout,
    pub(crate) codec: Codec,
    pub(crate) values: View<'a>,
    /// Perhaps uninitialised.
    pub(crate) bytes: ViewMut<'a>,
    pub(crate) offsets: Option<&'a GroupOffsets<'a>>,
    pub(crate) ranges: Option<View<'a>>,
}

pub(crate) fn overflow(row: usize, low: f32, high: f32) -> Error {
    let sentence =
        format_args!("`input` has values from {low:e} to {high:e} in row {row}, whose scale or bias overflows f16");
    Error::bad_argument("input", sentence)
}

/// Quantizes the last axis of an F32, F16 or BF16 tensor, which may have any strides. Every device gives the same bytes.
///
/// # Errors
/// If the tensor's type, shape or device does not fit the format and the context, or a row does not fit
/// [`Format::nbit`].
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_quantize::{Format, quantize};
///
/// let context = Context::cpu();
/// let bytes = quantize(&context, View::from(&[0.0f32, 2.0, 510.0]).reshape(&[1, 3])?, &Format::int8())?;
/// // The codes, and then the scale and the bias as `f32`.
/// assert_eq!(bytes.view().as_bytes()?[..7], [0, 1, 255, 0, 0, 0, 0x40]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn quantize<'a>(context: &Context, input: impl Into<View<'a>>, format: &Format) -> Result<Tensor> {
    allocate_and_run(context, input.into(), None, format)
}

/// As [`quantize`] with [`Format::nbit`], taking each row's minimum and maximum from `ranges`.
///
/// `ranges` is `[rows, 2]`, in the type of the input. Values outside their range get its nearer end.
///
/// # Errors
/// As for [`quantize`], and if the format is another.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_quantize::{Format, quantize_with_ranges};
///
/// let context = Context::cpu();
/// let row = View::from(&[3.0f32, 99.0]).reshape(&[1, 2])?;
/// let range = View::from(&[0.0f32, 15.0]).reshape(&[1, 2])?;
/// let bytes = quantize_with_ranges(&context, row, range, &Format::nbit(4)?)?;
/// assert_eq!(bytes.view().as_bytes()?[0], 0xF3);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn quantize_with_ranges<'a, 'b>(
    context: &Context,
    input: impl Into<View<'a>>,
    ranges: impl Into<View<'b>>,
    format: &Format,
) -> Result<Tensor> {
    allocate_and_run(context, input.into(), Some(ranges.into()), format)
}

/// As [`quantize`], into a tensor with [`Format::quantized_shape`] whose type has the size of [`Format::dtype`].
///
/// # Errors
/// As for [`quantize`], and if `output` does not fit.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_quantize::{Format, quantize_into};
///
/// let context = Context::cpu();
/// let mut bytes = context.zeros(DType::U8, &Format::int8().quantized_shape(&[1, 3])?)?;
/// quantize_into(&context, View::from(&[0.0f32, 1.0, 255.0]).reshape(&[1, 3])?, &Format::int8(), &mut bytes)?;
/// assert_eq!(bytes.view().as_bytes()?[..3], [0, 1, 255]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn quantize_into<'a, 'b>(
    context: &Context,
    input: impl Into<View<'a>>,
    format: &Format,
    output: impl Into<ViewMut<'b>>,
) -> Result<()> {
    Operator::run(context, NAME, |op| run(op, input.into(), None, format, output.into()))
}

/// Quantizes ranges of columns separately, as [`Format::int8`] would, and lays their records side by side.
///
/// ```text
/// input    [ a a a a | b b ]
/// result   [ a a a a scale bias | b b scale bias ]
/// offsets    0                    12               22
/// ```
///
/// `offsets` are I32 or I64, and say where each record starts in a row of the result and where the last one ends.
///
/// # Errors
/// If the offsets do not fit the input's columns.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_quantize::quantize_mixed;
///
/// let context = Context::cpu();
/// let bytes = quantize_mixed(&context, View::from(&[0.0f32, 255.0, 7.0]).reshape(&[1, 3])?, &[0, 10, 19])?;
/// assert_eq!(bytes.shape(), [1, 19]);
/// assert_eq!(bytes.view().as_bytes()?[..2], [0, 255]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn quantize_mixed<'a, 'b>(
    context: &Context,
    input: impl Into<View<'a>>,
    offsets: impl Into<View<'b>>,
) -> Result<Tensor> {
    Operator::run(context, NAME, |op| {
        let values = dense_values(op, input.into())?;
        let list = Ints::offsets(op, "D_offsets", offsets.into())?;
        let values = values.view();
        let offsets = GroupOffsets { list: &list, skew: 8 };
        let (rows, width) = rows_and_width(values.shape());
        if list.len() == 1 && width > 0 {
            return Err(Error::bad_argument(
                "D_offsets",
                format_args!("`D_offsets` has no range for the {width} columns of `input`"),
            ));
        }
        let layout = Layout::mixed(rows, width, list.len() - 1);
        // Bad offsets on a GPU can leave bytes out.
        let mut bytes = op.zeros(DType::U8, &with_width(values.shape(), layout.row_bytes))?;
        let codec = Format::int8().codec;
        on_device!(encode(
            op,
            &Job { layout, codec, values, bytes: bytes.view_mut(), offsets: Some(&offsets), ranges: None }
        ))?;
        Ok(bytes)
    })
}

fn dense_values<'a>(op: &Operator<'_>, input: View<'a>) -> Result<Dense<'a>> {
    validate::device("input", &input, op)?;
    validate::dtype("input", &input, FLOATS)?;
    Dense::new(op, input)
}

fn allocate_and_run(context: &Context, input: View<'_>, ranges: Option<View<'_>>, format: &Format) -> Result<Tensor> {
    Operator::run(context, NAME, |op| {
        // SAFETY: both back ends write every byte of every record, or the tensor is dropped unread.
        let mut bytes = unsafe { op.uninit(format.dtype(), &format.quantized_shape(input.shape())?)? };
        run(op, input, ranges, format, bytes.view_mut())?;
        Ok(bytes)
    })
}

fn run(
    op: &Operator<'_>,
    input: View<'_>,
    ranges: Option<View<'_>>,
    format: &Format,
    bytes: ViewMut<'_>,
) -> Result<()> {
    let layout = Layout::of_values(format, input.shape())?;
    let codec = format.codec;
    let output = bytes.view();
    validate::device("output", &output, op)?;
    validate::shape("output", &output, &with_width(input.shape(), layout.row_bytes / format.dtype().size()))?;
    if output.dtype().size() != format.dtype().size() {
        return Err(Error::invalid("output", format_args!("of type {}", format.dtype()), output.dtype()));
    }
    if let Some(ranges) = &ranges {
        if !codec.kind.is_half() {
            let sentence = format_args!("`rowwise_min_max` needs an n-bit `format`, not {:?}", codec.kind);
            return Err(Error::bad_argument("format", sentence));
        }
        validate::device("rowwise_min_max", ranges, op)?;
        validate::dtype("rowwise_min_max", ranges, &[input.dtype()])?;
        validate::shape("rowwise_min_max", ranges, &[layout.rows, 2])?;
    }
    let values = dense_values(op, input)?;
    let ranges = ranges.map(|ranges| Dense::new(op, ranges)).transpose()?;
    if output.is_empty() {
        return Ok(());
    }
    let layout = layout.simplified(codec.kind);
    let ranges = ranges.as_ref().map(Dense::view);
    on_device!(encode(op, &Job { layout, codec, values: values.view(), bytes, offsets: None, ranges }))
}
