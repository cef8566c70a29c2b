//! A task takes whole patches.

use super::{PatchParams, Sweep};
use fbgemm_core::Result;
use fbgemm_segments::Operator;

const BYTES_PER_TASK: usize = 1 << 16;

impl Sweep {
    /// Takes this axis's stop off the end of a patch's number. Gives where each tap reads, unless that is padding.
    fn taps(self, patch: &mut usize) -> impl Iterator<Item = Option<usize>> + Clone + use<> {
        let stop = (*patch % self.stops as usize) as u32;
        *patch /= self.stops as usize;
        (0..self.taps).map(move |tap| {
            let at = (stop * self.stride + tap * self.dilation).wrapping_sub(self.padding);
            (at < self.extent).then(|| at as usize * self.pitch)
        })
    }
}

/// # Safety
/// The parameters must describe live memory on the CPU, and patches that nothing else uses.
pub(super) unsafe fn run(op: &Operator<'_>, p: &PatchParams) -> Result<()> {
    if p.patch_bytes == 0 {
        return Ok(());
    }
    // SAFETY: the caller's promise. A task writes only its own patches, and reads only inside the input's extents.
    op.parallel_ranges(p.count, BYTES_PER_TASK.div_ceil(p.patch_bytes), &|rows| unsafe {
        for row in rows {
            let mut to = p.patches.add(row * p.patch_bytes);
            to.write_bytes(0, p.patch_bytes);
            let mut rest = p.first + row;
            let columns = p.width.taps(&mut rest);
            let lines = p.height.taps(&mut rest);
            for plane in p.depth.taps(&mut rest) {
                for line in lines.clone() {
                    for column in columns.clone() {
                        if let (Some(plane), Some(line), Some(column)) = (plane, line, column) {
                            copy_channels(p, p.input.add(rest * p.batch_pitch + plane + line + column), to);
                        }
                        to = to.add(p.channels);
                    }
                }
            }
        }
    });
    Ok(())
}

/// # Safety
/// `from` must be a position of the input, and `to` must have room for its channels.
unsafe fn copy_channels(p: &PatchParams, from: *const u8, to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe {
        if p.channel_pitch == 1 {
            return to.copy_from_nonoverlapping(from, p.channels);
        }
        (0..p.channels).for_each(|channel| to.add(channel).write(from.add(channel * p.channel_pitch).read()));
    }
}
