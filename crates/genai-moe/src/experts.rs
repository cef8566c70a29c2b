//! The experts that a call is about.

use fbgemm_core::{Error, Result};
use std::ops::Range;

/// The chosen ones among `count`, or else all.
pub(crate) fn kept(chosen: Option<&Range<usize>>, count: usize) -> Result<Range<usize>> {
    let kept = chosen.cloned().unwrap_or(0..count);
    if kept.start > kept.end || kept.end > count {
        return Err(Error::invalid("experts", format_args!("within 0..{count}"), format_args!("{kept:?}")));
    }
    Ok(kept)
}
