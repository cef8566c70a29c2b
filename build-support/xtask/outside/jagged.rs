//! A project that depends on `fbgemm-jagged` alone.

use fbgemm_jagged::fbgemm_core::{Context, Result, View};
use fbgemm_jagged::{Padding, to_padded};

fn main() -> Result<()> {
    let context = Context::cpu();
    let offsets = View::from(&[0i64, 3, 3, 4]);
    let padded = to_padded(&context, &[1.0f32, 2.0, 3.0, 4.0], &[offsets], &[2], Padding::ZERO)?;
    assert_eq!(context.to_vec::<f32>(&padded)?, [1.0, 2.0, 0.0, 0.0, 4.0, 0.0]);
    Ok(())
}
