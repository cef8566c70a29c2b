//! Packing 4-bit integers, and putting them in the order in which Hopper's tensor cores take them.

use crate::formats::Kind;
use crate::product::check::BYTES;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::Operator;

/// `shuffle.cu` has the same.
#[repr(u32)]
#[derive(Clone, Copy)]
enum Task {
    Pack,
    Shuffle,
    MakeTables,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Work {
    from: *const u8,
    to: *mut u8,
    /// Of the result.
    bytes: usize,
    /// The extents of one matrix of shuffled codes, and their kind.
    lines: usize,
    depth: usize,
    kind: Kind,
    task: Task,
}

fn transform(op: &Operator<'_>, task: Task, from: View<'_>, shape: &[usize], kind: Kind) -> Result<Tensor> {
    let dense = Dense::new(op, from)?;
    let &[lines, width] = shape.last_chunk().unwrap_or(&[0, 0]);
    // SAFETY: both back ends write every byte.
    let result = unsafe { op.uninit(from.dtype(), shape)? };
    let work = Work {
        from: dense.view().as_ptr(),
        to: result.data(),
        bytes: result.view().len(),
        lines,
        depth: 2 * width,
        kind,
        task,
    };
    // SAFETY: callers give the shape that the task makes of its input.
    unsafe { on_device!(run(op, &work)) }.map(|()| result)
}

/// Makes one byte of the low halves of each two neighbours along the last axis, with the first in its low half.
///
/// # Errors
/// Unless the codes are I8 or U8, and their width is even.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_genai_quantize::pack_int4;
///
/// let context = Context::cpu();
/// assert_eq!(pack_int4(&context, &[1i8, -1, 2, 3])?.view().as_bytes()?, [0xF1, 0x32]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn pack_int4<'a>(context: &Context, codes: impl Into<View<'a>>) -> Result<Tensor> {
    let codes = codes.into();
    Operator::run(context, "pack_int4", |op| {
        validate::device("codes", &codes, op)?;
        validate::dtype("codes", &codes, &[DType::I8, DType::U8])?;
        match codes.shape().split_last() {
            Some((width, leading)) if width % 2 == 0 => {
                transform(op, Task::Pack, codes, &[leading, &[width / 2]].concat(), Kind::Int4)
            }
            _ => Err(Error::invalid("codes", "of an even width", format_args!("of shape {:?}", codes.shape()))),
        }
    })
}

/// What [`shuffle_int4`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shuffled {
    /// The codes, in the shape that they had.
    pub codes: Tensor,
    /// Their scales.
    pub scales: Tensor,
}

/// The codes and scales of a [`Matrix::int4`](crate::Matrix::int4), or of a stack of them, as
/// [`Matrix::shuffled_int4`](crate::Matrix::shuffled_int4) takes them. This is FBGEMM's stored format.
///
/// E4M3 scales prepare the matrix for FP8 inputs: each becomes a table of its multiples, so that their shape is
/// `[groups, 8, rows]`. Other scales prepare it for BF16 inputs, and stay as they are.
///
/// # Errors
/// Unless the rows are a multiple of 16, and the columns of 16 for BF16 or of 32 for FP8.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_genai_quantize::{Matrix, Product, pack_int4, shuffle_int4};
///
/// let context = Context::cpu();
/// let (codes, ones) = (pack_int4(&context, View::from(&[3i8; 256]).reshape(&[16, 16])?)?, [fbgemm_core::bf16::ONE; 16]);
/// let ones = View::from(&ones).reshape(&[1, 16])?;
/// let shuffled = shuffle_int4(&context, &codes, ones)?;
/// let w = Matrix::shuffled_int4(&shuffled.codes, &shuffled.scales, None);
/// assert_eq!(context.to_vec::<f32>(&Product::new(Matrix::new(ones), w).run_as(&context, DType::F32)?)?, [48.0; 16]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn shuffle_int4<'a>(
    context: &Context,
    codes: impl Into<View<'a>>,
    scales: impl Into<View<'a>>,
) -> Result<Shuffled> {
    let codes = codes.into();
    let scales = scales.into();
    Operator::run(context, "shuffle_int4", |op| {
        validate::device("codes", &codes, op)?;
        validate::device("scales", &scales, op)?;
        validate::dtype("codes", &codes, BYTES)?;
        validate::dtype("scales", &scales, &[DType::F8E4M3, DType::BF16, DType::F16, DType::F32])?;
        let kind = if scales.dtype() == DType::F8E4M3 { Kind::Int4ForFp8 } else { Kind::Int4ForBf16 };
        let tile = kind.tile_width() / 2;
        let Some(&[lines, _]) =
            codes.shape().last_chunk().filter(|[lines, width]| lines % 16 == 0 && width % tile == 0)
        else {
            let expected = format_args!("made of tiles of 16 rows and {tile} bytes");
            return Err(Error::invalid("codes", expected, format_args!("of shape {:?}", codes.shape())));
        };
        let Some((_, leading)) = scales.shape().split_last().filter(|(last, _)| **last == lines) else {
            return Err(Error::invalid(
                "scales",
                format_args!("{lines} wide"),
                format_args!("of shape {:?}", scales.shape()),
            ));
        };
        let scales = match kind {
            Kind::Int4ForFp8 => transform(op, Task::MakeTables, scales, &[leading, &[8, lines]].concat(), kind)?,
            _ => op.copy(scales)?,
        };
        Ok((transform(op, Task::Shuffle, codes, codes.shape(), kind)?, scales))
    })
    .map(|(codes, scales)| Shuffled { codes, scales })
}

mod cpu {
    use super::*;

    /// # Safety
    /// The input and the result must be live on the CPU, with the sizes that the task needs.
    pub(super) unsafe fn run(op: &Operator<'_>, work: &Work) -> Result<()> {
        let from = Shared(work.from.cast_mut());
        let to = Shared(work.to);
        let Work { lines, depth, kind, task, .. } = *work;
        let encode = Kind::E4M3.encoder();
        // SAFETY: the caller's promise, and a task writes only its own bytes.
        op.parallel_ranges(work.bytes, 1 << 15, &|range| unsafe {
            let shuffled = |at: usize| {
                let (line, place) = kind.shuffled_place(lines, at % (lines * depth));
                let code =
                    from.at((at - at % (lines * depth) + line * depth + place) / 2).read() >> (place % 2 * 4) & 15;
                if kind == Kind::Int4ForFp8 && (1..8).contains(&code) { 8 - code } else { code }
            };
            for at in range {
                to.at(at).write(match task {
                    Task::Pack => from.at(2 * at).read() & 15 | from.at(2 * at + 1).read() << 4,
                    Task::Shuffle => shuffled(2 * at) | shuffled(2 * at + 1) << 4,
                    Task::MakeTables => encode(Kind::E4M3.read(from.at(0), at / 8) * ((at % 8) as f32 - 8.0)),
                });
            }
        });
        Ok(())
    }
}

#[cfg(feature = "gpu")]
mod gpu {
    use super::*;
    use fbgemm_gpu::{Grid, Stream};

    /// # Safety
    /// The input and the result must be live on the operator's GPU, with the sizes that the task needs.
    pub(super) unsafe fn run(op: &Operator<'_>, work: &Work) -> Result<()> {
        let kernel = crate::kernels::SHUFFLE.general();
        let grid = Grid::covering(work.bytes, 256, 256);
        // SAFETY: the caller's promise.
        Stream::run(op, |stream| unsafe { stream.launch_untyped(kernel, "rearrange", grid, work) })
    }
}
