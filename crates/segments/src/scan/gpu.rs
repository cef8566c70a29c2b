//! Launches `scan.cu`.

use super::Scan;
use crate::check::gpu::{checks, lock};
use crate::kernels::SCAN;
use crate::{DeviceInts, Operator};
use fbgemm_core::{DType, Device, Result, Tensor};
use fbgemm_gpu::{FaultSink, Grid, Stream};
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

const THREADS: u32 = 256;
const TILE: usize = 2048;
/// Up to this many tiles, a block adds up the terms before its own sooner than it could ask other blocks.
const FEW_TILES: usize = 4;
/// The most chunks of one scan that publish their totals. A block reads those before it in one or two steps.
const CHUNKS: usize = 512;
/// The ticket, and two words for each chunk of two scans.
const BOARD_WORDS: usize = 2 + 2 * 2 * CHUNKS;

#[repr(C)]
#[derive(Clone, Copy)]
struct Job {
    values: DeviceInts,
    picks: DeviceInts,
    picked: *mut u8,
    sums: *mut u8,
    len: usize,
    /// Of all rows together, and of each.
    chunks: usize,
    row_chunks: usize,
    chunk_len: usize,
    limit: i64,
    form: u32,
    wide_sums: u32,
}

#[repr(C)]
struct Params {
    checks: FaultSink,
    jobs: [Job; 2],
    board: *mut u64,
    tag: u32,
}

fn job(scan: &Scan<'_>) -> Job {
    let tiles = scan.len.div_ceil(TILE).max(1);
    let chunk_len = tiles.div_ceil((CHUNKS / scan.rows.max(1)).max(1)) * TILE;
    let row_chunks = scan.len.div_ceil(chunk_len).max(1);
    Job {
        values: scan.values.device(),
        picks: DeviceInts::or_none(scan.picks.map(|(picks, _)| picks)),
        picked: scan.picks.map_or(std::ptr::null_mut(), |(_, picked)| picked.data()),
        sums: scan.sums.data(),
        len: scan.len,
        chunks: scan.rows * row_chunks,
        row_chunks,
        chunk_len,
        limit: scan.limit.unwrap_or(-1),
        form: scan.form as u32,
        wide_sums: u32::from(scan.sums.dtype() == DType::I64),
    }
}

/// One scan, or two of one row each.
pub(super) fn run(op: &Operator<'_>, scans: &[Scan<'_>]) -> Result<()> {
    let first = job(&scans[0]);
    let jobs = [first, scans.get(1).map_or(Job { chunks: 0, ..first }, job)];
    let chunks = jobs[0].chunks + jobs[1].chunks;
    if chunks == 0 {
        return Ok(());
    }
    Stream::run(op, |stream| {
        let shares = jobs.iter().any(|job| job.row_chunks > 1 && job.len > FEW_TILES * TILE);
        let (board, tag, _scratch) = if shares { board(stream)? } else { (std::ptr::null_mut(), 0, None) };
        let params = Params { checks: checks(op, stream), jobs, board, tag };
        // SAFETY: the tensors have the sizes that `Scan` gives, and picks are checked before they are followed. If a
        // row has several chunks, a scan has at most `CHUNKS`: each has a block, and a place on the board.
        unsafe { stream.launch_untyped(SCAN.general(), "running_sums", Grid::covering(chunks, 1, THREADS), &params) }
    })
}

/// Where blocks publish their totals, and a tag that no word there has yet.
///
/// Launches on a stream run in turn, so each stream keeps one board, which saves allocating and clearing it. A captured
/// graph repeats its tag and can run on any stream, so it gets a board of its own and clears it.
fn board(stream: &Stream<'_>) -> Result<(*mut u64, u32, Option<Tensor>)> {
    /// The last tag of each kept board, by its device and address.
    static TAGS: LazyLock<Mutex<HashMap<(Device, usize), u32>>> = LazyLock::new(Mutex::default);
    let Some(board) = stream.kept("scan", BOARD_WORDS * 8)? else {
        let board = stream.context().zeros(DType::I64, &[BOARD_WORDS])?;
        return Ok((board.data(), 1, Some(board)));
    };
    let mut tags = lock(&TAGS);
    let tag = tags.entry((stream.context().device(), board.addr())).or_default();
    if *tag == u32::MAX {
        // SAFETY: the board has this size, and lives until the process ends.
        unsafe { stream.zero(board, BOARD_WORDS * 8)? };
        *tag = 0;
    }
    *tag += 1;
    Ok((board.cast(), *tag, None))
}
