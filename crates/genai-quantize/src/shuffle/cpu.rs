//! A task takes a range of the result's bytes.

use super::{ShuffleParams, Transform};
use crate::formats::{ElementType, e4m3_encoder};
use fbgemm_core::Result;
use fbgemm_core::internal::backend::Shared;
use fbgemm_segments::Operator;

const BYTES_PER_TASK: usize = 1 << 15;

/// # Safety
/// The input and the result must be live on the CPU, with the sizes that the transform needs.
pub(super) unsafe fn run(op: &Operator<'_>, params: &ShuffleParams) -> Result<()> {
    let from = Shared(params.from.cast_mut());
    let to = Shared(params.to);
    let ShuffleParams { n, k, element_type, transform, .. } = *params;
    let encode = e4m3_encoder();
    // SAFETY: the caller's promise, and a task writes only its own bytes.
    op.parallel_ranges(params.bytes, BYTES_PER_TASK, &|range| unsafe {
        let shuffled_code = |nibble: usize| {
            let in_matrix = nibble % (n * k);
            let source = nibble - in_matrix + element_type.unshuffled_index(n, k, in_matrix);
            let code = from.at(source / 2).read() >> (source % 2 * 4) & 15;
            if element_type == ElementType::Int4ForFp8 && (1..8).contains(&code) { 8 - code } else { code }
        };
        for at in range {
            to.at(at).write(match transform {
                Transform::Pack => from.at(2 * at).read() & 15 | from.at(2 * at + 1).read() << 4,
                Transform::Shuffle => shuffled_code(2 * at) | shuffled_code(2 * at + 1) << 4,
                Transform::MakeTables => encode(ElementType::E4M3.read(from.at(0), at / 8) * ((at % 8) as f32 - 8.0)),
            });
        }
    });
    Ok(())
}
