//! Checks an operand and its scales, and says where their elements lie.

use super::layout::{Numbers, Operand, Scaling};
use super::matrix::{Blocks, Codes, Matrix};
use crate::formats::Kind;
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};

const ELEMENTS: &[DType] = &[DType::BF16, DType::F16, DType::F8E4M3, DType::F8E5M2, DType::I8];
pub(crate) const BYTES: &[DType] = &[DType::U8, DType::I8, DType::F4E2M1X2];

/// Kernels count lines and places in 32 bits.
const MAX_EXTENT: usize = 1 << 30;

/// What errors call an operand, its scale, the scales of its blocks and their zero points.
pub(super) type Names = [&'static str; 4];

/// Holds the dense copies that a layout points to.
pub(super) struct Checker<'a> {
    pub context: &'a Context,
    pub copies: Vec<Tensor>,
}

/// The one stride that steps through all these axes, if there is one.
fn merged(shape: &[usize], strides: &[usize]) -> Option<usize> {
    let mut axes = shape.iter().zip(strides).rev().filter(|(extent, _)| **extent != 1);
    let Some((extent, &stride)) = axes.next() else { return Some(0) };
    axes.try_fold(extent * stride, |due, (extent, &stride)| (stride == due).then_some(due * extent)).map(|_| stride)
}

impl Checker<'_> {
    /// The elements in row-major order, under these strides.
    fn dense(&mut self, view: View<'_>, strides: [usize; 3]) -> Result<Numbers> {
        self.aligned(view, strides, 1)
    }

    /// As `dense`, from an address that is a multiple of `bytes`.
    fn aligned(&mut self, view: View<'_>, strides: [usize; 3], bytes: usize) -> Result<Numbers> {
        if view.is_contiguous() && view.as_ptr().addr().is_multiple_of(bytes) {
            return Ok(Numbers::new(view, strides));
        }
        let copy = self.context.copy(view)?;
        let numbers = Numbers::new(copy.view(), strides);
        self.copies.push(copy);
        Ok(numbers)
    }

    /// Floats of any shape: one, or one for each line, or one for each line of each matrix.
    pub fn per_line(&mut self, name: &str, view: Option<View<'_>>, matrices: usize, lines: usize) -> Result<Numbers> {
        let Some(view) = view else { return Ok(Numbers::NONE) };
        validate::device(name, &view, self.context)?;
        validate::dtype(name, &view, FLOATS)?;
        let strides = match view.len() {
            1 => [0, 0, 0],
            len if len == matrices * lines => [lines, 1, 0],
            len if len == lines => [0, 1, 0],
            _ => return validate::len(name, &view, matrices * lines).map(|()| Numbers::NONE),
        };
        self.dense(view, strides)
    }

    /// A stack of matrices if `stack`. Otherwise all leading axes count lines. Also returns the depth.
    pub fn operand(&mut self, names: Names, matrix: &Matrix<'_>, stack: bool) -> Result<(Operand, usize)> {
        let name = names[0];
        let view = matrix.view;
        validate::device(name, &view, self.context)?;
        validate::dtype(name, &view, if matches!(matrix.codes, Codes::Plain) { ELEMENTS } else { BYTES })?;
        let kind = match matrix.codes {
            Codes::Plain => Kind::of(view.dtype()),
            Codes::Fp4 => Kind::E2M1,
            Codes::Int4 { shuffled: false, .. } => Kind::Int4,
            Codes::Int4 { scales, .. } if scales.dtype() == DType::F8E4M3 => Kind::Int4ForFp8,
            Codes::Int4 { .. } => Kind::Int4ForBf16,
        };
        let shape = || format!("of shape {:?}", view.shape());
        let (&width, leading) =
            view.shape().split_last().ok_or_else(|| Error::invalid(name, "a matrix", "a scalar"))?;
        let (matrices, first) = if stack { (validate::axes::<3>(name, &view)?[0], 1) } else { (1, 0) };
        let lines = leading[first..].iter().product::<usize>();
        let depth = width * kind.packing();
        if lines.max(depth) >= MAX_EXTENT {
            return Err(Error::invalid(name, "below 2^30 rows and columns", shape()));
        }
        let shuffled = kind > Kind::Int4;
        if shuffled && !(lines.is_multiple_of(16) && depth.is_multiple_of(kind.tile_width())) {
            let expected = format_args!("made of tiles of 16 rows and {} bytes", kind.tile_width() / 2);
            return Err(Error::invalid(name, expected, shape()));
        }
        let strides = view.strides();
        let last = leading.len();
        let group = |stride| if stack { stride } else { 0 };
        let codes = match merged(&leading[first..], &strides[first..last]) {
            Some(line) if !shuffled => Numbers::new(view, [group(strides[0]), line, strides[last]]),
            _ => self.aligned(view, [group(lines * width), width, 1], ALIGNMENT)?,
        };
        let mut operand = Operand {
            codes: Numbers { kind, ..codes },
            scales: Numbers::NONE,
            zeros: Numbers::NONE,
            outer: self.per_line(names[1], matrix.scale, matrices, lines)?,
            lines,
            block_lines: 1,
            block_places: 1,
            scale_count: 0,
            scaling: Scaling::None,
            name: 0,
        };
        match (matrix.codes, matrix.blocks) {
            (Codes::Int4 { scales, zeros, .. }, Blocks::None) => {
                self.runs(names, &mut operand, scales, zeros, [matrices, depth])?
            }
            (Codes::Int4 { .. }, _) => {
                return Err(Error::invalid(name, "without block scales", "of 4-bit integers with them"));
            }
            (_, Blocks::Strided { scales, size, by_group }) => {
                self.blocks(names[2], &mut operand, scales, size, by_group, [matrices, depth])?;
            }
            (_, Blocks::Micro { scales, .. }) => self.micro(names[2], &mut operand, scales, [matrices, depth])?,
            (_, Blocks::None) => {}
        }
        if !stack {
            (operand.outer.group, operand.scales.group, operand.zeros.group) = (0, 0, 0);
        }
        Ok((operand, depth))
    }

    /// The scales and zero points of 4-bit integers.
    fn runs(
        &mut self,
        [.., name, zeros_name]: Names,
        operand: &mut Operand,
        scales: View<'_>,
        zeros: Option<View<'_>>,
        [matrices, depth]: [usize; 2],
    ) -> Result<()> {
        let tables = operand.codes.kind == Kind::Int4ForFp8;
        let lines = operand.lines;
        validate::device(name, &scales, self.context)?;
        validate::dtype(name, &scales, if tables { &[DType::F8E4M3] } else { FLOATS })?;
        let each = matrices * lines * if tables { 8 } else { 1 };
        let runs = scales.len().checked_div(each).unwrap_or(1);
        let size = depth.checked_div(runs).unwrap_or(0);
        let fits = runs * each == scales.len() && runs * size == depth && scales.shape().last() == Some(&lines);
        if !fits || (each > 0 && !size.is_multiple_of(8)) {
            let expected = format_args!("{lines} wide, with rows for equal groups of 8n among {depth} columns");
            return Err(Error::invalid(name, expected, format_args!("of shape {:?}", scales.shape())));
        }
        let strides = [runs * lines, 1, lines];
        (operand.scales, operand.block_places) = (self.aligned(scales, strides, ALIGNMENT)?, size.max(1));
        operand.scaling = if tables { Scaling::Tables } else { Scaling::Affine };
        if let Some(zeros) = zeros {
            validate::device(zeros_name, &zeros, self.context)?;
            if tables {
                return Err(Error::invalid(zeros_name, "absent beside FP8 scales", "present"));
            }
            validate::dtype(zeros_name, &zeros, &[scales.dtype()])?;
            validate::shape(zeros_name, &zeros, scales.shape())?;
            operand.zeros = self.aligned(zeros, strides, ALIGNMENT)?;
        }
        Ok(())
    }

    fn blocks(
        &mut self,
        name: &str,
        operand: &mut Operand,
        scales: View<'_>,
        size: [usize; 2],
        by_group: bool,
        [matrices, depth]: [usize; 2],
    ) -> Result<()> {
        validate::device(name, &scales, self.context)?;
        validate::dtype(name, &scales, FLOATS)?;
        if size.contains(&0) {
            return Err(Error::invalid("block size", "at least 1", format_args!("{size:?}")));
        }
        [operand.block_lines, operand.block_places] = size.map(|extent| extent.min(MAX_EXTENT));
        let down = operand.lines.div_ceil(size[0]);
        let across = depth.div_ceil(size[1]);
        (operand.scaling, operand.scales) = match *scales.strides() {
            _ if by_group => {
                validate::len(name, &scales, down * across)?;
                (Scaling::BlocksByGroup, self.dense(scales, [0, across, 1])?)
            }
            [line, place] if matrices == 1 => {
                validate::shape(name, &scales, &[down, across])?;
                (Scaling::Blocks, Numbers::new(scales, [0, line, place]))
            }
            ref strides => {
                let shape = [matrices, down, across];
                validate::shape(name, &scales, &shape[usize::from(matrices == 1 && strides.len() != 3)..])?;
                (Scaling::Blocks, Numbers::new(scales, [strides[0], strides[1], strides[2]]))
            }
        };
        Ok(())
    }

    fn micro(
        &mut self,
        name: &str,
        operand: &mut Operand,
        scales: View<'_>,
        [matrices, depth]: [usize; 2],
    ) -> Result<()> {
        validate::device(name, &scales, self.context)?;
        validate::dtype(name, &scales, &[DType::F8E8M0, DType::F8E4M3])?;
        if operand.codes.kind.float().is_some() {
            return Err(Error::invalid(name, "absent for 16-bit elements", "present"));
        }
        operand.block_places = if scales.dtype() == DType::F8E8M0 { 32 } else { 16 };
        let each = operand.lines.next_multiple_of(128) * depth.div_ceil(operand.block_places).next_multiple_of(4);
        if scales.len() < matrices.saturating_mul(each) {
            validate::len(name, &scales, matrices.saturating_mul(each))?;
        }
        (operand.scaling, operand.scale_count) = (Scaling::Micro, scales.len());
        operand.scales = self.dense(scales, [each, 0, 0])?;
        Ok(())
    }
}
