//! Moving rows and entries between the table and the host in bulk, through pinned memory.
//!
//! There are two buffers, so that the host works on one round while the device works on another. Whatever lets the device
//! use them waits for it before it returns, so the host has them at all other times.

#[cfg(feature = "gpu")]
use super::gpu;
use super::params::{SlotEntry, TransferJob, TransferKind};
use super::{Table, cpu, host_zeros};
use crate::bags::next_version;
use fbgemm_core::internal::on_device;
use fbgemm_core::{Context, DType, Device, Result, Tensor, View};
use std::ops::Range;
use std::ptr::{null, null_mut};

/// The most bytes of a round: enough to hide the wait on a GPU, and to keep all threads busy on the CPU.
const GPU_BYTES: usize = 1 << 23;
const CPU_BYTES: usize = 1 << 21;
/// On the CPU a round has at most one slot in this many, since the buffers take RAM beside the limit.
const CPU_SHARE: usize = 16;
const ENTRY_BYTES: usize = size_of::<SlotEntry>();

/// The rows of one round.
pub struct Staged<'a> {
    pub entries: &'a mut [SlotEntry],
    pub bytes: &'a mut [u8],
    /// The distance between two rows' bytes.
    pub stride: usize,
}

pub(super) struct Staging {
    /// Each has the entries of a round, and then its rows' bytes.
    buffers: [Tensor; 2],
    /// The most of a round.
    rows: usize,
    stride: usize,
}

impl Staging {
    fn rounds(&self, count: usize) -> Vec<Range<usize>> {
        (0..count).step_by(self.rows).map(|first| first..count.min(first + self.rows)).collect()
    }

    /// # Safety
    /// The device must not be using this round's buffer.
    unsafe fn staged(&mut self, round: usize, count: usize) -> Staged<'_> {
        let buffer = &self.buffers[round % 2];
        // SAFETY: the caller's promise, and the buffer is aligned host memory that has been initialised.
        let all = unsafe { std::slice::from_raw_parts_mut(buffer.data::<u8>(), buffer.view().len()) };
        let (entries, bytes) = all.split_at_mut(self.rows * ENTRY_BYTES);
        let entries = &mut bytemuck::cast_slice_mut(entries)[..count];
        Staged { entries, bytes: &mut bytes[..count * self.stride], stride: self.stride }
    }

    fn lend(&self, round: usize, job: TransferJob) -> TransferJob {
        let buffer = &self.buffers[round % 2];
        TransferJob { staged: buffer.data(), bytes: buffer.data::<u8>().wrapping_add(self.rows * ENTRY_BYTES), ..job }
    }
}

impl Table {
    /// Runs `body`, and then waits for the device.
    fn with_staging(&mut self, body: impl FnOnce(&mut Self, &mut Staging) -> Result<()>) -> Result<()> {
        self.version = next_version();
        let slots = self.slots.plan.rows();
        let row_bytes = ENTRY_BYTES + self.stride;
        let rows = match self.context.device() {
            Device::Cpu => slots.div_ceil(CPU_SHARE).min(CPU_BYTES / row_bytes),
            _ => slots.div_ceil(2).min(GPU_BYTES / row_bytes),
        };
        let rows = rows.max(1);
        let mut staging = match self.staging.take() {
            Some(staging) if staging.rows >= rows => staging,
            _ => {
                let buffer = || host_zeros(&self.context, rows * row_bytes);
                Staging { buffers: [buffer()?, buffer()?], rows, stride: self.stride }
            }
        };
        let result = body(self, &mut staging);
        let waited = self.wait();
        self.staging = Some(staging);
        waited.and(result)
    }

    pub(super) fn job(&self, kind: TransferKind, count: usize) -> TransferJob {
        TransferJob {
            table: self.params(),
            slots: null(),
            staged: null_mut(),
            bytes: null_mut(),
            stride: self.stride,
            records: null(),
            time: 0,
            count: count as u32,
            kind,
        }
    }

    /// These slots as the device reads them, in host memory.
    pub fn slot_list(&self, slots: &[i32]) -> Result<Tensor> {
        let host: Context = on_device!(host_memory(&self.context))?;
        // SAFETY: the memory is the host's, has the list's size, and is written here.
        unsafe {
            let list = host.uninit(DType::I32, &[slots.len()])?;
            list.data::<i32>().copy_from_nonoverlapping(slots.as_ptr(), slots.len());
            Ok(list)
        }
    }

    /// Shows `take` the rows in these slots, round by round. Then it does `then`, which is `Settle` or `Free`, to those
    /// that were taken, even if a later round has failed.
    ///
    /// # Safety
    /// The slots must be I32 on this device, distinct, and have rows.
    pub unsafe fn export(
        &mut self,
        slots: View<'_>,
        then: TransferKind,
        time: u64,
        mut take: impl FnMut(Staged<'_>) -> Result<()>,
    ) -> Result<()> {
        let first_slot = slots.as_ptr().cast::<u32>();
        self.with_staging(|table, staging| {
            let rounds = staging.rounds(slots.len());
            let start = |table: &Self, staging: &Staging, round: usize| {
                let Some(rows) = rounds.get(round) else { return Ok(()) };
                let job = staging.lend(round, table.job(TransferKind::Export, rows.len()));
                let job = TransferJob { slots: first_slot.wrapping_add(rows.start), ..job };
                // SAFETY: the caller's promise, and the round fits its buffer.
                unsafe { on_device!(transfer(&table.context, &job)) }
            };
            start(table, staging, 0)?;
            let mut taken = 0;
            let result = rounds.iter().enumerate().try_for_each(|(round, rows)| {
                table.wait()?;
                start(table, staging, round + 1)?;
                // SAFETY: the device has only the other buffer now.
                take(unsafe { staging.staged(round, rows.len()) })?;
                taken = rows.end;
                Ok(())
            });
            if taken > 0 {
                let job = TransferJob { slots: first_slot, time, ..table.job(then, taken) };
                // SAFETY: the caller's promise.
                unsafe { on_device!(transfer(&table.context, &job))? };
            }
            result
        })
    }

    /// Has `fill` stage `count` rows, round by round, and does each of `kinds` to them. `done` sees their entries after that.
    ///
    /// # Safety
    /// The rows that get flags must be distinct, of tables that exist, and as `kinds` say.
    pub unsafe fn import(
        &mut self,
        count: usize,
        kinds: &[TransferKind],
        mut fill: impl FnMut(Range<usize>, Staged<'_>) -> Result<()>,
        mut done: impl FnMut(Range<usize>, &[SlotEntry]),
    ) -> Result<()> {
        self.with_staging(|table, staging| {
            let rounds = staging.rounds(count);
            let mut finish = |table: &mut Self, staging: &mut Staging, next: usize| {
                let Some(round) = next.checked_sub(1) else { return Ok(()) };
                let rows = rounds[round].clone();
                // SAFETY: the device is idle after the wait.
                table.wait().map(|()| done(rows.clone(), unsafe { staging.staged(round, rows.len()) }.entries))
            };
            for (round, rows) in rounds.iter().enumerate() {
                // SAFETY: the device has at most the other buffer now.
                fill(rows.clone(), unsafe { staging.staged(round, rows.len()) })?;
                finish(table, staging, round)?;
                for &kind in kinds {
                    let job = staging.lend(round, table.job(kind, rows.len()));
                    // SAFETY: the caller's promise, and the round fits its buffer.
                    unsafe { on_device!(transfer(&table.context, &job))? };
                }
            }
            finish(table, staging, rounds.len())
        })
    }

    /// Shows `visit` the entries of these slots, in pieces, each with its first slot.
    pub fn visit_entries(
        &mut self,
        slots: Range<usize>,
        mut visit: impl FnMut(usize, &[SlotEntry]) -> Result<()>,
    ) -> Result<()> {
        self.with_staging(|table, staging| {
            let buffer = &mut staging.buffers[0];
            let room = buffer.view().len() / ENTRY_BYTES;
            for first in slots.clone().step_by(room) {
                let len = room.min(slots.end - first) * ENTRY_BYTES;
                let entries = table.slots.entries.view().narrow(0, first * ENTRY_BYTES, len)?;
                table.context.copy_into(entries, buffer.view_mut().slice(0, len)?)?;
                table.wait()?;
                // SAFETY: the buffer is aligned host memory with at least this length, and the device is idle.
                visit(first, unsafe { std::slice::from_raw_parts(buffer.data(), len / ENTRY_BYTES) })?;
            }
            Ok(())
        })
    }
}
