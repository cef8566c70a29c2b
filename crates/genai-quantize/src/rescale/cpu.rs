//! A task takes whole rows, each through a buffer of `f32`.

use super::RescaleParams;
use crate::formats::ElementType;
use fbgemm_core::{DType, Result};
use fbgemm_segments::Operator;
use fbgemm_simd::narrow;

const ELEMENTS_PER_TASK: usize = 1 << 15;

/// # Safety
/// The parameters must describe live memory on the CPU, and a result that nothing else uses.
pub(super) unsafe fn run(op: &Operator<'_>, p: &RescaleParams) -> Result<()> {
    let RescaleParams { width, block_rows, block_columns, code_type, block_scale_type, column_scale_type, .. } = *p;
    let dtype = p.result_type.float().unwrap_or(DType::F32);
    let blocks_per_row = width.div_ceil(block_columns);
    // SAFETY: the caller's promise, and a task writes only its own rows.
    op.parallel_ranges(p.rows, ELEMENTS_PER_TASK.div_ceil(width), &|rows| unsafe {
        let scale =
            |data: *const u8, of_type: ElementType, at| if data.is_null() { 1.0 } else { of_type.read(data, at) };
        let mut values = vec![0.0; width];
        for row in rows {
            for (block, in_block) in values.chunks_mut(block_columns).enumerate() {
                let block_scale = scale(p.block_scales, block_scale_type, row / block_rows * blocks_per_row + block);
                for (value, column) in in_block.iter_mut().zip(block * block_columns..) {
                    let column_scale = scale(p.column_scales, column_scale_type, column);
                    *value = code_type.read(p.codes, row * width + column) * block_scale * column_scale;
                }
            }
            narrow(op, &values, dtype, p.result.add(row * width * dtype.size()));
        }
    });
    Ok(())
}
