//! Rows of a table, and the rows that indices pair with them. `paired.cuh` is the other side.

use fbgemm_core::{DType, Result, View};
use fbgemm_segments::{Ints, Operator};

/// A list of one number that says how many rows matter, if there is such a list.
pub(crate) struct Valid<'a>(pub Option<Ints<'a>>);

impl<'a> Valid<'a> {
    pub fn new(op: &Operator<'_>, view: Option<View<'a>>) -> Result<Self> {
        let list = view.map(|view| Ints::new(op, "valid_token_count", view)).transpose()?;
        list.iter().try_for_each(|list| list.require_len(1)).map(|()| Self(list))
    }

    /// How many of `count` rows matter. The list must be on the CPU.
    pub fn count(&self, count: usize) -> Result<usize> {
        self.0.as_ref().map_or(Ok(count), |list| Ok(list.host()?.get(0).clamp(0, count as i64) as usize))
    }
}

/// `table[indices[i]]` goes with `chosen[sources[i]]`, or with `chosen[i]`. Both have contiguous rows of floats.
pub(crate) struct Rows<'a> {
    pub indices: &'a Ints<'a>,
    pub valid: &'a Valid<'a>,
    /// They are in range, as far as they are valid.
    pub sources: Option<&'a Ints<'a>>,
    pub table: *mut u8,
    pub chosen: *mut u8,
    pub rows: usize,
    pub width: usize,
    pub dtype: DType,
}

// SAFETY: only `unsafe` functions follow the pointers, and their tasks write apart.
unsafe impl Sync for Rows<'_> {}

#[cfg(feature = "gpu")]
pub(crate) mod gpu {
    use crate::kernels::BULK;
    use fbgemm_core::Result;
    use fbgemm_gpu::Stream;
    use fbgemm_gpu::hopper::Clusters;
    use fbgemm_segments::check::gpu::{Checks, checks};
    use fbgemm_segments::{DeviceInts, Operator};

    /// The most bytes of a piece of a row, and of all pieces of a block.
    const PIECE: usize = 1024;
    const BLOCK: usize = 8192;

    #[repr(C)]
    #[derive(Clone, Copy)]
    pub(crate) struct Rows {
        checks: Checks,
        indices: DeviceInts,
        valid: DeviceInts,
        sources: DeviceInts,
        table: *mut u8,
        chosen: *mut u8,
        rows: usize,
        width: usize,
        dtype: u32,
    }

    #[repr(C)]
    struct Bulk {
        rows: Rows,
        piece: u32,
        lanes: u32,
        adds: u32,
    }

    impl super::Rows<'_> {
        pub fn device(&self, op: &Operator<'_>, stream: &Stream<'_>) -> Rows {
            let Self { table, chosen, rows, width, .. } = *self;
            let [valid, sources] = [self.valid.0.as_ref(), self.sources].map(DeviceInts::or_none);
            let checks = checks(op, stream);
            let indices = self.indices.device();
            Rows { checks, indices, valid, sources, table, chosen, rows, width, dtype: self.dtype as u32 }
        }

        /// Whether the copy engine can move these rows on this GPU.
        pub fn suit_bulk(&self, stream: &Stream<'_>) -> bool {
            let pitch = self.width * self.dtype.size();
            let aligned = (pitch | self.table.addr() | self.chosen.addr()).is_multiple_of(16);
            aligned
                && pitch > 0
                && (1..1 << 40).contains(&(self.indices.len() * pitch))
                && stream.can_run(BULK.general())
        }

        /// Launches `bulk.cu`, to add the chosen rows to the table, or else to gather them.
        ///
        /// # Safety
        /// The rows must suit it and be live on this GPU, and nothing else may use those that are written.
        pub unsafe fn move_in_bulk(&self, op: &Operator<'_>, stream: &Stream<'_>, adds: bool) -> Result<()> {
            let pitch = self.width * self.dtype.size();
            let piece = pitch.div_ceil(pitch.div_ceil(PIECE)).next_multiple_of(128).min(pitch);
            let lanes = (BLOCK / piece).clamp(1, 32);
            let count = (self.indices.len().div_ceil(lanes) * pitch.div_ceil(piece)) as u32;
            let grid = Clusters { count, blocks: 1, threads: 32, shared: (lanes * piece + 8) as u32, early: true };
            let params =
                Bulk { rows: self.device(op, stream), piece: piece as u32, lanes: lanes as u32, adds: adds.into() };
            // SAFETY: the caller's promise, and the kernel checks each index.
            unsafe { stream.launch_clusters_untyped(BULK.general(), "move_rows", grid, &params) }
        }
    }
}
