//! Work that may rewrite all rows in their tables, where only the GPU knows whether it will.

use super::params::{Cache, PinnedRows, THREADS, blocks_for};
use super::{Call, RowCache, Storage};
use bytemuck::Zeroable;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{Context, Result, Tensor};
use fbgemm_gpu::Stream;

#[derive(Kernel)]
#[kernel(file = "rewrite.cu")]
#[entry(cache_flush_if(Conditional), threads = THREADS)]
#[entry(cache_reload_if(Conditional), threads = THREADS)]
#[entry(cache_reload_spilled_if(Conditional), threads = THREADS)]
struct RewriteKernel;

#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
struct Conditional {
    condition: *const u32,
    cache: Cache,
    /// Only for spill rows.
    pinned: PinnedRows,
}

/// What [`RowCache::rewrite`] runs.
pub(super) trait Rewrite {
    /// One I32 on the GPU, which is other than zero if `run` will change the tables.
    fn condition(&mut self) -> Result<Tensor>;

    fn run(self, storage: Storage<'_>) -> Result<()>;
}

impl RowCache {
    /// If the work's condition holds, the tables are current when it runs, and all copies of their rows are made anew
    /// after it. Batches keep their pins.
    pub(super) fn rewrite(
        &mut self,
        context: &Context,
        mut storage: Storage<'_>,
        mut work: impl Rewrite,
    ) -> Result<()> {
        let stream = Stream::open(context)?;
        let Call { cache, .. } = self.call(&stream, &mut storage)?;
        // Most launches return at once, so their grids are small.
        let blocks = |items: usize| blocks_for(items).min(8 * stream.info().num_sms);
        let line_blocks = blocks(self.layout.lines());
        self.batches.stream_ordered(&stream, |batches| {
            batches.settle(&stream, &cache)?;
            let condition = work.condition()?;
            let params = Conditional { condition: condition.data(), cache, pinned: Zeroable::zeroed() };
            // SAFETY: `call` has checked the storage, and the condition is one word.
            unsafe { stream.launch(RewriteKernel.cache_flush_if(), line_blocks, &params)? };
            // An error can come after the rows have changed, so they are read again either way.
            let result = work.run(storage);
            // SAFETY: as above, and every batch's slots were made for its own spill rows.
            unsafe {
                stream.launch(RewriteKernel.cache_reload_if(), line_blocks, &params)?;
                for memory in batches.with_current_copies() {
                    let params = Conditional { pinned: memory.params(), ..params };
                    stream.launch(RewriteKernel.cache_reload_spilled_if(), blocks(memory.count), &params)?;
                }
            }
            result
        })
    }
}
