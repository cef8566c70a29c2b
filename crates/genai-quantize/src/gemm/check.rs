//! Checks an operand and its scales, and says where their elements lie.

use super::matrix::{Blocks, Codes, Matrix};
use super::problem::{Operand, Scaling, Strided, Strides};
use crate::formats::{ElementType, PACKED_DTYPES};
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};

const PLAIN_DTYPES: &[DType] = &[DType::BF16, DType::F16, DType::F8E4M3, DType::F8E5M2, DType::I8];

/// Kernels count M, N and K in 32 bits.
const MAX_EXTENT: usize = 1 << 30;

/// What errors call an operand's tensors.
#[derive(Clone, Copy)]
pub(super) struct Names {
    pub codes: &'static str,
    pub scales: &'static str,
    pub zeros: &'static str,
}

/// An operand, and those of its extents that the problem holds for both.
pub(super) struct CheckedOperand {
    pub operand: Operand,
    pub k: usize,
    matrices: usize,
    names: Names,
}

/// Holds the contiguous copies that a problem points to.
pub(super) struct Checker<'a> {
    pub context: &'a Context,
    pub copies: Vec<Tensor>,
}

/// The one stride that steps through all these axes, if there is one.
fn merged_stride(shape: &[usize], strides: &[usize]) -> Option<usize> {
    let mut axes = shape.iter().zip(strides).rev().filter(|(extent, _)| **extent != 1);
    let Some((extent, &innermost)) = axes.next() else { return Some(0) };
    let mut expected = extent * innermost;
    for (extent, &stride) in axes {
        if stride != expected {
            return None;
        }
        expected *= extent;
    }
    Some(innermost)
}

impl Checker<'_> {
    /// The elements in row-major order, under these strides.
    fn contiguous(&mut self, view: View<'_>, strides: Strides) -> Result<Strided> {
        self.aligned(view, strides, 1)
    }

    /// As `contiguous`, from an address that is a multiple of `bytes`.
    fn aligned(&mut self, view: View<'_>, strides: Strides, bytes: usize) -> Result<Strided> {
        if view.is_contiguous() && view.as_ptr().addr().is_multiple_of(bytes) {
            return Ok(Strided::new(view, strides));
        }
        let copy = self.context.copy(view)?;
        let strided = Strided::new(copy.view(), strides);
        self.copies.push(copy);
        Ok(strided)
    }

    /// Floats of any shape: one, or one for each row, or one for each row of each matrix.
    pub fn per_row(&mut self, name: &str, view: Option<View<'_>>, matrices: usize, rows: usize) -> Result<Strided> {
        let Some(view) = view else { return Ok(Strided::NONE) };
        validate::device(name, &view, self.context)?;
        validate::dtype(name, &view, FLOATS)?;
        let strides = match view.len() {
            1 => Strides::ZERO,
            len if len == rows => Strides { group: 0, row: 1, k: 0 },
            _ => {
                validate::len(name, &view, matrices * rows)?;
                Strides { group: rows, row: 1, k: 0 }
            }
        };
        self.contiguous(view, strides)
    }

    /// A batch of matrices if `batched`. Otherwise all leading axes count rows.
    pub fn operand(&mut self, names: Names, matrix: &Matrix<'_>, batched: bool) -> Result<CheckedOperand> {
        let name = names.codes;
        let view = matrix.view;
        let shape = view.shape();
        validate::device(name, &view, self.context)?;
        validate::dtype(name, &view, if matches!(matrix.codes, Codes::Plain) { PLAIN_DTYPES } else { PACKED_DTYPES })?;
        let element_type = match matrix.codes {
            Codes::Plain => ElementType::of(view.dtype()),
            Codes::Fp4 => ElementType::E2M1,
            Codes::Int4 { shuffled: false, .. } => ElementType::Int4,
            Codes::Int4 { scales, .. } => ElementType::shuffled_for(scales.dtype()),
        };
        let (&width, leading) = shape.split_last().ok_or_else(|| Error::invalid(name, "a matrix", "a scalar"))?;
        let matrices = if batched { validate::axes::<3>(name, &view)?[0] } else { 1 };
        let row_axes = usize::from(batched)..leading.len();
        let rows = shape[row_axes.clone()].iter().product::<usize>();
        let k = width * element_type.packing();
        if rows.max(k) >= MAX_EXTENT {
            let sentence = format_args!("`{name}` must have fewer than 2^30 rows and columns, but has shape {shape:?}");
            return Err(Error::bad_argument(name, sentence));
        }
        if element_type.is_shuffled() {
            element_type.check_shuffled_tiles(name, shape, rows, width)?;
        }
        let strides = view.strides();
        let group_stride = |stride| if batched { stride } else { 0 };
        let codes = match merged_stride(&shape[row_axes.clone()], &strides[row_axes]) {
            Some(row) if !element_type.is_shuffled() => {
                Strided::new(view, Strides { group: group_stride(strides[0]), row, k: strides[leading.len()] })
            }
            _ => self.aligned(view, Strides { group: group_stride(rows * width), row: width, k: 1 }, ALIGNMENT)?,
        };
        let operand = Operand {
            codes: Strided { element_type, ..codes },
            scales: Strided::NONE,
            zeros: Strided::NONE,
            row_scales: self.per_row(names.scales, matrix.scale, matrices, rows)?,
            rows,
            block_rows: 1,
            block_k: 1,
            scale_count: 0,
            scaling: Scaling::None,
            scales_name: 0,
        };
        let mut checked = CheckedOperand { operand, k, matrices, names };
        match (matrix.codes, matrix.blocks) {
            (Codes::Int4 { scales, zeros, .. }, Blocks::None) => self.int4_scales(&mut checked, scales, zeros)?,
            (Codes::Int4 { .. }, _) => {
                let sentence = format_args!("`{name}` holds 4-bit integers, which cannot also have block scales");
                return Err(Error::bad_argument(name, sentence));
            }
            (_, Blocks::Strided { scales, size, by_group }) => {
                self.block_scales(&mut checked, scales, size, by_group)?
            }
            (_, Blocks::Micro { scales, columns, .. }) => self.micro_scales(&mut checked, scales, columns)?,
            (_, Blocks::None) => {}
        }
        if !batched {
            checked.operand.row_scales.strides.group = 0;
            checked.operand.scales.strides.group = 0;
            checked.operand.zeros.strides.group = 0;
        }
        Ok(checked)
    }

    /// The scales and zero points of 4-bit integers.
    fn int4_scales(&mut self, checked: &mut CheckedOperand, scales: View<'_>, zeros: Option<View<'_>>) -> Result<()> {
        let CheckedOperand { ref mut operand, k, matrices, names } = *checked;
        let name = names.scales;
        let are_tables = operand.codes.element_type == ElementType::Int4ForFp8;
        let rows = operand.rows;
        validate::device(name, &scales, self.context)?;
        validate::dtype(name, &scales, if are_tables { &[DType::F8E4M3] } else { FLOATS })?;
        let per_k_group = matrices * rows * if are_tables { 8 } else { 1 };
        let k_groups = scales.len().checked_div(per_k_group).unwrap_or(1);
        let group_size = k.checked_div(k_groups).unwrap_or(0);
        let fits = k_groups * per_k_group == scales.len()
            && k_groups * group_size == k
            && scales.shape().last() == Some(&rows);
        if !fits || (per_k_group > 0 && !group_size.is_multiple_of(8)) {
            let sentence = format_args!(
                "`{name}` must be [groups, {rows}], for groups that divide K = {k} and whose size is a multiple of 8, \
                 but has shape {:?}",
                scales.shape()
            );
            return Err(Error::bad_argument(name, sentence));
        }
        let strides = Strides { group: k_groups * rows, row: 1, k: rows };
        operand.scales = self.aligned(scales, strides, ALIGNMENT)?;
        operand.block_k = group_size.max(1);
        operand.scaling = if are_tables { Scaling::Tables } else { Scaling::Affine };
        if let Some(zeros) = zeros {
            validate::device(names.zeros, &zeros, self.context)?;
            if are_tables {
                let sentence = format_args!("`{}` cannot be given together with FP8 scales", names.zeros);
                return Err(Error::bad_argument(names.zeros, sentence));
            }
            validate::dtype(names.zeros, &zeros, &[scales.dtype()])?;
            validate::shape(names.zeros, &zeros, scales.shape())?;
            operand.zeros = self.aligned(zeros, strides, ALIGNMENT)?;
        }
        Ok(())
    }

    fn block_scales(
        &mut self,
        checked: &mut CheckedOperand,
        scales: View<'_>,
        size: [usize; 2],
        by_group: bool,
    ) -> Result<()> {
        let CheckedOperand { ref mut operand, k, matrices, names } = *checked;
        let name = names.scales;
        validate::device(name, &scales, self.context)?;
        validate::dtype(name, &scales, FLOATS)?;
        if size.contains(&0) {
            return Err(Error::invalid("block size", "at least 1", format_args!("{size:?}")));
        }
        let [block_rows, block_k] = size;
        operand.block_rows = block_rows.min(MAX_EXTENT);
        operand.block_k = block_k.min(MAX_EXTENT);
        let row_blocks = operand.rows.div_ceil(block_rows);
        let k_blocks = k.div_ceil(block_k);
        let strides = scales.strides();
        operand.scaling = if by_group { Scaling::BlocksByGroup } else { Scaling::Blocks };
        operand.scales = if by_group {
            validate::len(name, &scales, row_blocks * k_blocks)?;
            self.contiguous(scales, Strides { group: 0, row: k_blocks, k: 1 })?
        } else if matrices == 1 && strides.len() != 3 {
            validate::shape(name, &scales, &[row_blocks, k_blocks])?;
            Strided::new(scales, Strides { group: 0, row: strides[0], k: strides[1] })
        } else {
            validate::shape(name, &scales, &[matrices, row_blocks, k_blocks])?;
            Strided::new(scales, Strides { group: strides[0], row: strides[1], k: strides[2] })
        };
        Ok(())
    }

    fn micro_scales(&mut self, checked: &mut CheckedOperand, scales: View<'_>, columns: Option<usize>) -> Result<()> {
        let CheckedOperand { ref mut operand, k, matrices, names } = *checked;
        let name = names.scales;
        validate::device(name, &scales, self.context)?;
        validate::dtype(name, &scales, &[DType::F8E8M0, DType::F8E4M3])?;
        if operand.codes.element_type.float().is_some() {
            let sentence = format_args!("`{name}` holds micro scales, which 16-bit elements cannot have");
            return Err(Error::bad_argument(name, sentence));
        }
        operand.block_k = columns.unwrap_or(if scales.dtype() == DType::F8E8M0 { 32 } else { 16 });
        if !matches!(operand.block_k, 16 | 32) {
            return Err(Error::invalid("block size", "16 or 32", operand.block_k));
        }
        let per_matrix = operand.rows.next_multiple_of(128) * k.div_ceil(operand.block_k).next_multiple_of(4);
        if scales.len() < matrices.saturating_mul(per_matrix) {
            validate::len(name, &scales, matrices.saturating_mul(per_matrix))?;
        }
        operand.scaling = Scaling::Micro;
        operand.scale_count = scales.len();
        operand.scales = self.contiguous(scales, Strides { group: per_matrix, row: 0, k: 0 })?;
        Ok(())
    }
}
