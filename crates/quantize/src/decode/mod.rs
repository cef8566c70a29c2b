//! Dequantizing.

mod cpu;

use crate::Format;
use crate::codec::{Codec, Kind};
#[cfg(feature = "gpu")]
use crate::gpu;
use crate::layout::{GroupOffsets, Layout, bad_width, rows_and_width, with_width};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, check, offsets_of};

pub(crate) const NAME: &str = "dequantize";

/// Contiguous tensors with the sizes that the layout has.
pub(crate) struct Job<'a> {
    pub(crate) layout: Layout,
    pub(crate) codec: Codec,
    pub(crate) bytes: View<'a>,
    /// Uninitialised.
    pub(crate) values: &'a Tensor,
    pub(crate) offsets: Option<&'a GroupOffsets<'a>>,
}

pub(crate) fn bad_padding(record: usize, padding: i64, group_size: usize) -> Error {
    let sentence =
        format_args!("`input` has a padding of {padding} in its record {record}, but a group has {group_size} values");
    Error::bad_argument("input", sentence)
}

/// The values of a quantized tensor, which may have any strides, as F32, F16 or BF16. [`Format::msfp`] gives only F32.
///
/// Under [`Format::fp8_padded`] the width depends on the data, so this waits for a GPU.
///
/// # Errors
/// If the tensor's type, shape or device does not fit the format and the context.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_quantize::{Format, dequantize};
///
/// let context = Context::cpu();
/// // Two codes, a scale of 2 and a bias of 1.
/// let row = [&[0u8, 5][..], &2f32.to_le_bytes(), &1f32.to_le_bytes()].concat();
/// let values = dequantize(&context, View::from(&row).reshape(&[1, 10])?, &Format::int8(), DType::F32)?;
/// assert_eq!(context.to_vec::<f32>(&values)?, [1.0, 11.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn dequantize<'a>(context: &Context, input: impl Into<View<'a>>, format: &Format, dtype: DType) -> Result<Tensor> {
    Operator::run(context, NAME, |op| run(op, input.into(), format, dtype, None))
}

/// As [`dequantize`], for a caller who knows the width of the result. Another width is an error, and no GPU is waited for.
///
/// # Errors
/// As for [`dequantize`], and if the width is wrong.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_quantize::{Format, Fp8, dequantize_to_width, quantize};
///
/// let context = Context::cpu();
/// let format = Format::fp8_padded(Fp8::Forward, 4)?;
/// let bytes = quantize(&context, View::from(&[1.0f32; 6]).reshape(&[1, 6])?, &format)?;
/// assert_eq!(dequantize_to_width(&context, &bytes, &format, DType::F32, 6)?.shape(), [1, 6]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn dequantize_to_width<'a>(
    context: &Context,
    input: impl Into<View<'a>>,
    format: &Format,
    dtype: DType,
    width: usize,
) -> Result<Tensor> {
    Operator::run(context, NAME, |op| run(op, input.into(), format, dtype, Some(width)))
}

/// The inverse of [`quantize_mixed`](crate::quantize_mixed), with the same offsets.
///
/// # Errors
/// If the offsets do not fit the input's columns.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_quantize::{dequantize_mixed, quantize_mixed};
///
/// let context = Context::cpu();
/// let bytes = quantize_mixed(&context, View::from(&[0.0f32, 255.0, 7.0]).reshape(&[1, 3])?, &[0, 10, 19])?;
/// assert_eq!(context.to_vec::<f32>(&dequantize_mixed(&context, &bytes, &[0, 10, 19], DType::F32)?)?, [0.0, 255.0, 7.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn dequantize_mixed<'a, 'b>(
    context: &Context,
    input: impl Into<View<'a>>,
    offsets: impl Into<View<'b>>,
    dtype: DType,
) -> Result<Tensor> {
    Operator::run(context, NAME, |op| {
        let format = Format::int8();
        let list = Ints::offsets(op, "D_offsets", offsets.into())?;
        let bytes = dense_bytes(op, input.into(), &format, dtype)?;
        let (rows, row_bytes) = rows_and_width(bytes.view().shape());
        let groups = list.len() - 1;
        let Some(width) = row_bytes.checked_sub(8 * groups).filter(|&width| groups > 0 || width == 0) else {
            let sentence = format_args!(
                "`input` has rows of {row_bytes} bytes, which do not fit the {groups} records of `D_offsets`"
            );
            return Err(Error::bad_argument("input", sentence));
        };
        let offsets = GroupOffsets { list: &list, skew: 8 };
        allocate_and_decode(op, Layout::mixed(rows, width, groups), format.codec, bytes.view(), dtype, Some(&offsets))
    })
}

fn dense_bytes<'a>(op: &Operator<'_>, input: View<'a>, format: &Format, dtype: DType) -> Result<Dense<'a>> {
    validate::device("input", &input, op)?;
    validate::dtype("input", &input, &[format.dtype()])?;
    validate::one_of("output_dtype", dtype, if format.codec.kind == Kind::Msfp { &[DType::F32] } else { FLOATS })?;
    Dense::new(op, input)
}

fn run(op: &Operator<'_>, input: View<'_>, format: &Format, dtype: DType, width: Option<usize>) -> Result<Tensor> {
    let bytes = dense_bytes(op, input, format, dtype)?;
    let codec = format.codec;
    let bytes = bytes.view();
    let layout = Layout::of_codes(format, input.shape())?;
    if codec.records_padding != 0 && !bytes.is_empty() {
        let mut counts = op.zeros(DType::I32, &[layout.groups])?;
        on_device!(count_values(op, layout, codec, bytes, &mut counts))?;
        let list = offsets_of(op, &Ints::owned(op, "input", counts)?, usize::MAX)?;
        let width = check::total(op, &list, "output_last_dim", width)?.value;
        return allocate_and_decode(
            op,
            Layout { width, ..layout },
            codec,
            bytes,
            dtype,
            Some(&GroupOffsets { list: &list, skew: 0 }),
        );
    }
    match width {
        // Without a row, nothing says what the padding is.
        Some(width) if codec.records_padding != 0 && layout.rows == 0 => {
            op.zeros(dtype, &with_width(input.shape(), width))
        }
        Some(width) if width != layout.width => Err(bad_width(layout.width as i64, width as i64)),
        _ if codec.kind == Kind::Msfp => op.copy(bytes),
        _ => allocate_and_decode(op, layout, codec, bytes, dtype, None),
    }
}

fn allocate_and_decode(
    op: &Operator<'_>,
    layout: Layout,
    codec: Codec,
    bytes: View<'_>,
    dtype: DType,
    offsets: Option<&GroupOffsets<'_>>,
) -> Result<Tensor> {
    // SAFETY: the groups cover every row, also after bad offsets, and both back ends write all their values or fail.
    let values = unsafe { op.uninit(dtype, &with_width(bytes.shape(), layout.width))? };
    if !bytes.is_empty() {
        on_device!(decode(op, &Job { layout: layout.simplified(codec.kind), codec, bytes, values: &values, offsets }))?;
    }
    Ok(values)
}
