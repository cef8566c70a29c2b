//! Opens a model so that it stays whole while it is in use.

use fbgemm::inference::{Attachments, EmbeddingBags};
use fbgemm::{Context, Result};
use fbgemm_core::internal::backend::memory_limit;
use std::path::Path;

/// A model is loaded if this many of its size fit in memory.
const ROOM: u64 = 4;

/// The model is verified, and is a copy, so nothing that later happens to the file changes a score.
pub fn open(context: &Context, path: &Path) -> Result<(EmbeddingBags, Attachments)> {
    if path.metadata().is_ok_and(|file| file.len() > memory_limit() / ROOM) {
        return EmbeddingBags::map_copy_with(context, path);
    }
    EmbeddingBags::load_with(context, path)
}
