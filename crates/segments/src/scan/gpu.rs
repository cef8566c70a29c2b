//! Launches `scan.cu`.

use super::{Scan, ScanKind};
use crate::check::gpu::{Checks, checks};
use crate::{DeviceInts, Operator};
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::internal::lock;
use fbgemm_core::{DType, Device, Result, Tensor};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex};

pub(crate) const THREADS: usize = 256;
const ITEMS: usize = 8;
const TILE: usize = THREADS * ITEMS;
/// Up to this many tiles, a block adds up the terms before its own sooner than it could ask other blocks.
const FEW_TILES: usize = 4;
/// The most chunks of one scan that publish their totals. A block reads those before it in one or two steps.
const CHUNKS: usize = 512;
/// The ticket and a gap, and two words for each chunk of two scans.
const LOOK_BACK_WORDS: usize = 2 + 2 * 2 * CHUNKS;

header!("prefix_sum.cuh", types(DeviceScan), constants(SCAN_THREADS = THREADS, SCAN_ITEMS = ITEMS, SCAN_TILE = TILE));

#[derive(Kernel)]
#[kernel(file = "scan.cu", common = common)]
#[entry(scan_lists(DeviceScan), threads = THREADS)]
struct ScanKernel {
    /// Whether a scan may gather or check its terms. That is most of the kernel's code, which a plain sum would wait for.
    #[constant(general = true)]
    checked: bool,
}

fn common() -> Vec<ScanKernel> {
    vec![ScanKernel { checked: false }]
}

/// A [`Scan`], cut into chunks.
#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub(crate) struct ScanJob {
    values: DeviceInts,
    indices: DeviceInts,
    gathered: *mut u8,
    sums: *mut u8,
    len: usize,
    /// Of all rows together.
    chunks: usize,
    row_chunks: usize,
    chunk_len: usize,
    /// Negative unless the terms are lengths.
    limit: i64,
    kind: ScanKind,
    wide_sums: u32,
}

impl ScanJob {
    /// The complete sums of one row of `len` terms, which the kernel computes.
    pub(crate) fn complete(len: usize, sums: &Tensor) -> Self {
        Self::without_terms(1, len, ScanKind::Complete, sums)
    }

    fn without_terms(rows: usize, len: usize, kind: ScanKind, sums: &Tensor) -> Self {
        let tiles = len.div_ceil(TILE).max(1);
        let chunk_len = tiles.div_ceil((CHUNKS / rows.max(1)).max(1)) * TILE;
        let row_chunks = len.div_ceil(chunk_len).max(1);
        Self {
            values: DeviceInts::NONE,
            indices: DeviceInts::NONE,
            gathered: null_mut(),
            sums: sums.data(),
            len,
            chunks: rows * row_chunks,
            row_chunks,
            chunk_len,
            limit: -1,
            kind,
            wide_sums: u32::from(sums.dtype() == DType::I64),
        }
    }

    fn new(scan: &Scan<'_>) -> Self {
        Self {
            values: scan.values.device(),
            indices: DeviceInts::or_none(scan.gather.map(|gather| gather.indices)),
            gathered: scan.gather.map_or(null_mut(), |gather| gather.terms.data()),
            limit: scan.limit.unwrap_or(-1),
            ..Self::without_terms(scan.rows, scan.len, scan.kind, scan.sums)
        }
    }
}

/// What `prefix_sums` takes.
#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub(crate) struct DeviceScan {
    checks: Checks,
    jobs: [ScanJob; 2],
    /// A ticket, a gap, and for each chunk the halves of its total, each under the tag. It may be null.
    look_back: *mut u64,
    tag: u32,
}

/// A scan that is ready to launch. It must live until then.
pub(crate) struct ScanLaunch {
    pub scan: DeviceScan,
    pub blocks: usize,
    _look_back: LookBack,
}

impl DeviceScan {
    /// If there are two jobs, each must have one row.
    pub(crate) fn prepare(
        op: &Operator<'_>,
        stream: &Stream<'_>,
        first: ScanJob,
        second: Option<ScanJob>,
    ) -> Result<ScanLaunch> {
        let jobs = [first, second.unwrap_or(ScanJob { chunks: 0, ..first })];
        let looks_back = jobs.iter().any(|job| job.row_chunks > 1 && job.len > FEW_TILES * TILE);
        let look_back = if looks_back { LookBack::new(stream)? } else { LookBack::NONE };
        let scan = Self { checks: checks(op, stream), jobs, look_back: look_back.words, tag: look_back.tag };
        let blocks = grid_stride_blocks(jobs[0].chunks + jobs[1].chunks, 1);
        Ok(ScanLaunch { scan, blocks, _look_back: look_back })
    }
}

/// One scan, or two of one row each.
pub(super) fn run(op: &Operator<'_>, scans: &[Scan<'_>]) -> Result<()> {
    if scans[0].rows == 0 {
        return Ok(());
    }
    let kernel = ScanKernel { checked: scans.iter().any(|scan| scan.gather.is_some() || scan.limit.is_some()) };
    Stream::run(op, |stream| {
        let launch = DeviceScan::prepare(op, stream, ScanJob::new(&scans[0]), scans.get(1).map(ScanJob::new))?;
        // SAFETY: the tensors have the sizes that `Scan` gives, and indices are checked before they are followed. If a
        // row has several chunks, a scan has at most `CHUNKS`: each has a block, and a slot in the look-back buffer.
        // The kernel first waits for the one before it.
        unsafe { stream.launch_pdl(kernel.scan_lists(), launch.blocks, 0, &launch.scan) }
    })
}

/// Where blocks publish their totals, and a tag that no word there has yet.
struct LookBack {
    words: *mut u64,
    tag: u32,
    _owner: Option<Tensor>,
}

impl LookBack {
    const NONE: Self = Self { words: null_mut(), tag: 0, _owner: None };

    /// Launches are stream-ordered, so each stream keeps one buffer, which saves allocating and clearing it. A captured
    /// graph repeats its tag and can run on any stream, so it gets a buffer of its own and clears it.
    fn new(stream: &Stream<'_>) -> Result<Self> {
        /// The last tag of each kept buffer, by its device and address.
        static TAGS: LazyLock<Mutex<HashMap<(Device, usize), u32>>> = LazyLock::new(Mutex::default);
        let Some(words) = stream.persistent_workspace("scan", LOOK_BACK_WORDS * 8)? else {
            let owner = stream.context().zeros(DType::I64, &[LOOK_BACK_WORDS])?;
            return Ok(Self { words: owner.data(), tag: 1, _owner: Some(owner) });
        };
        let mut tags = lock(&TAGS);
        let tag = tags.entry((stream.context().device(), words.addr())).or_default();
        if *tag == u32::MAX {
            // SAFETY: the buffer has this size, and lives until the process ends.
            unsafe { stream.zero(words, LOOK_BACK_WORDS * 8)? };
            *tag = 0;
        }
        *tag += 1;
        Ok(Self { words: words.cast(), tag: *tag, _owner: None })
    }
}
