//! Multiplying codes by their scales.

use crate::formats::Kind;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::Operator;
use fbgemm_simd::narrow;

const CODES: &[DType] = &[DType::F8E4M3, DType::F8E5M2, DType::I8, DType::F32, DType::F16, DType::BF16];

/// `rescale.cu` has the same. Scales may be absent.
#[repr(C)]
struct Work {
    codes: *const u8,
    scales: *const u8,
    column_scales: *const u8,
    result: *mut u8,
    rows: usize,
    width: usize,
    block: [usize; 2],
    /// Of the codes, both scales and the result.
    kinds: [Kind; 4],
}

// SAFETY: only the functions below follow the pointers, and their tasks write apart.
unsafe impl Sync for Work {}

/// Each code times the scale of its block, as F32, F16 or BF16. All axes but the last count rows.
///
/// `scales` has an element for each block of `block[0]` rows and `block[1]` columns, in row-major order. A block may be
/// larger than the codes, as `[1, usize::MAX]` is for a scale in each row.
///
/// # Errors
/// If a tensor's type, shape or device does not fit.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_genai_quantize::dequantize;
///
/// let context = Context::cpu();
/// let codes = View::from(&[1i8, 2, 3, 4]).reshape(&[2, 2])?;
/// let values = dequantize(&context, codes, &[0.5f32, 10.0], [1, usize::MAX], DType::F32)?;
/// assert_eq!(context.to_vec::<f32>(&values)?, [0.5, 1.0, 30.0, 40.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn dequantize<'a>(
    context: &Context,
    codes: impl Into<View<'a>>,
    scales: impl Into<View<'a>>,
    block: [usize; 2],
    dtype: DType,
) -> Result<Tensor> {
    rescale(context, codes.into(), [Some(scales.into()), None], block, dtype)
}

/// As [`dequantize`], with a second scale for each column. Either may be absent.
pub fn rescale(
    context: &Context,
    codes: View<'_>,
    scales: [Option<View<'_>>; 2],
    block: [usize; 2],
    dtype: DType,
) -> Result<Tensor> {
    Operator::run(context, "dequantize", |op| {
        validate::device("codes", &codes, op)?;
        validate::dtype("codes", &codes, CODES)?;
        validate::one_of("dtype", dtype, FLOATS)?;
        if block.contains(&0) {
            return Err(Error::invalid("block size", "at least 1", format_args!("{block:?}")));
        }
        let (&width, leading) = codes.shape().split_last().unwrap_or((&1, &[]));
        let rows: usize = leading.iter().product();
        let checked = |view: Option<View<'_>>, len| {
            let Some(view) = view.filter(|_| !codes.is_empty()) else { return Ok(()) };
            validate::device("scales", &view, op)?;
            validate::dtype("scales", &view, FLOATS)?;
            validate::len("scales", &view, len)
        };
        checked(scales[0], rows.div_ceil(block[0]) * width.div_ceil(block[1]))?;
        checked(scales[1], width)?;
        // SAFETY: both back ends write every element.
        let result = unsafe { op.uninit(dtype, codes.shape())? };
        if codes.is_empty() {
            return Ok(result);
        }
        let [a, b, c] =
            [Some(codes), scales[0], scales[1]].map(|view| view.map(|view| Dense::new(op, view)).transpose());
        let dense = [a?, b?, c?];
        let [a, b, c] = dense.each_ref().map(|dense| dense.as_ref().map(Dense::view));
        let [codes, scales, column_scales] = [a, b, c].map(|view| view.map_or(std::ptr::null(), |view| view.as_ptr()));
        let kinds = [a, b, c, Some(result.view())].map(|view| view.map_or(Kind::F32, |view| Kind::of(view.dtype())));
        let block = [block[0].min(rows), block[1].min(width)];
        on_device!(run(op, &Work { codes, scales, column_scales, result: result.data(), rows, width, block, kinds }))
            .map(|()| result)
    })
}

mod cpu {
    use super::*;

    pub(super) fn run(op: &Operator<'_>, work: &Work) -> Result<()> {
        let Work { width, block, kinds, .. } = *work;
        let dtype = kinds[3].float().unwrap_or(DType::F32);
        // SAFETY: `rescale` has checked that each tensor has these elements, and a task writes only its own rows.
        op.parallel_ranges(work.rows, (1usize << 15).div_ceil(width), &|rows| unsafe {
            let scale = |data: *const u8, kind: Kind, at| if data.is_null() { 1.0 } else { kind.read(data, at) };
            let mut values = vec![0.0; width];
            for row in rows {
                for (across, run) in values.chunks_mut(block[1]).enumerate() {
                    let of_block = scale(work.scales, kinds[1], row / block[0] * width.div_ceil(block[1]) + across);
                    for (value, column) in run.iter_mut().zip(across * block[1]..) {
                        *value = kinds[0].read(work.codes, row * width + column)
                            * of_block
                            * scale(work.column_scales, kinds[2], column);
                    }
                }
                narrow(op, &values, dtype, work.result.add(row * width * dtype.size()));
            }
        });
        Ok(())
    }
}

#[cfg(feature = "gpu")]
mod gpu {
    use super::*;
    use fbgemm_gpu::{Grid, Stream};

    pub(super) fn run(op: &Operator<'_>, work: &Work) -> Result<()> {
        let kernel = crate::kernels::RESCALE.with(&[work.kinds[0] as u32]);
        let grid = Grid::covering(work.rows * work.width.div_ceil(8), 256, 256);
        // SAFETY: `rescale` has checked that each tensor has the elements that the kernel reaches.
        Stream::run(op, |stream| unsafe { stream.launch_untyped(kernel, "rescale", grid, work) })
    }
}
