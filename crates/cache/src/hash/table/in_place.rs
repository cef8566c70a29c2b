//! Having a GPU move rows to and from their records in the store's pinned RAM. The host only lists their addresses.
//!
//! It lists them piece by piece, while the GPU moves the rows of the pieces before. Every call ends with a wait, so the
//! host has the lists and the records at all other times.

use super::params::{SlotEntry, TransferJob, TransferKind};
use super::{Table, gpu, host_zeros};
use crate::bags::next_version;
use crate::hash::keys::Key;
use crate::store::{Pin, Pinner};
use fbgemm_core::{Context, Device, Result, View};
use fbgemm_gpu::Stream;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

/// The most rows between two waits.
const ROUND_ROWS: usize = 1 << 18;
/// The GPU has nothing to do during a round's first piece, so that is small. Each of the others is twice the one
/// before, since the host is about twice as fast.
const FIRST_PIECE: usize = 1 << 13;
/// A row's entry or key, and its address.
const ROW_BYTES: usize = size_of::<SlotEntry>() + size_of::<usize>();

fn pieces(count: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = std::iter::successors(Some(0), |start| Some(2 * start + FIRST_PIECE));
    starts.take_while(move |&start| start < count).map(move |start| start..count.min(2 * start + FIRST_PIECE))
}

/// It is a GPU's.
struct ContextPinner(Context);

impl Pinner for ContextPinner {
    unsafe fn pin(&self, data: *mut u8, bytes: usize) -> Option<Pin> {
        // SAFETY: the caller's promise.
        Some(Box::new(unsafe { Stream::open(&self.0).ok()?.pin(data, bytes)? }))
    }
}

impl Table {
    /// What lets this table's device reach a store's records, if it is a GPU.
    pub fn pinner(&self) -> Option<impl Pinner + use<>> {
        (self.context.device() != Device::Cpu).then(|| ContextPinner(self.context.clone()))
    }

    /// Calls `body` on each round of `count` rows, with host memory for their entries and addresses, until it returns
    /// false.
    fn in_rounds(
        &mut self,
        count: usize,
        mut body: impl FnMut(&mut Self, Range<usize>, *mut SlotEntry, *mut usize) -> Result<bool>,
    ) -> Result<()> {
        self.version = next_version();
        let rows = count.next_power_of_two().min(ROUND_ROWS);
        if self.address_lists.as_ref().is_none_or(|lists| lists.view().len() < rows * ROW_BYTES) {
            self.address_lists = Some(host_zeros(&self.context, rows * ROW_BYTES)?);
        }
        let entries = self.address_lists.as_ref().map_or(std::ptr::null_mut(), |lists| lists.data::<SlotEntry>());
        for first in (0..count).step_by(rows) {
            let goes_on = body(self, first..count.min(first + rows), entries, entries.wrapping_add(rows).cast());
            self.wait()?;
            if !goes_on? {
                break;
            }
        }
        Ok(())
    }

    /// Writes the rows in these slots to the records whose addresses `claim` gives for their keys, and frees them. The
    /// keys' tags are their entries' flags. It stops where `claim` returns false, and returns how many are done.
    ///
    /// # Safety
    /// As for [`Table::export`]. Each address must be zero, or that of the row's pinned record.
    pub unsafe fn free_to_records(
        &mut self,
        slots: View<'_>,
        time: u64,
        mut claim: impl FnMut(&[Key], &mut [usize]) -> Result<bool>,
    ) -> Result<usize> {
        let first_slot = slots.as_ptr().cast::<u32>();
        let mut done = 0;
        // SAFETY: the caller's promise. The lists have room for a round, and the device reads only the earlier pieces.
        self.in_rounds(slots.len(), |table, round, entries, addresses| unsafe {
            let keys = entries.cast::<Key>();
            let job =
                TransferJob { slots: first_slot.add(round.start), time, ..table.job(TransferKind::Free, round.len()) };
            gpu::list_keys(&table.context, &job, keys)?;
            table.wait()?;
            for piece in pieces(round.len()) {
                let records = addresses.add(piece.start);
                if !claim(from_raw_parts(keys.add(piece.start), piece.len()), from_raw_parts_mut(records, piece.len()))?
                {
                    return Ok(false);
                }
                let count = piece.len() as u32;
                gpu::transfer(&table.context, &TransferJob { slots: first_slot.add(done), records, count, ..job })?;
                done += piece.len();
            }
            Ok(true)
        })?;
        Ok(done)
    }

    /// Has `locate` give `count` rows their entries and the addresses of their records, and adds those with flags as
    /// far as there is room. Their usage comes from the records.
    ///
    /// # Safety
    /// The rows that get flags must be distinct, not here, and of tables that exist, and their records must be pinned.
    pub unsafe fn insert_from_records(
        &mut self,
        count: usize,
        mut locate: impl FnMut(Range<usize>, &mut [SlotEntry], &mut [usize]),
    ) -> Result<()> {
        // SAFETY: the caller's promise. The lists have room for a round, and the device reads only the earlier pieces.
        self.in_rounds(count, |table, round, entries, addresses| unsafe {
            for piece in pieces(round.len()) {
                let staged = entries.add(piece.start);
                let records = addresses.add(piece.start);
                let rows = round.start + piece.start..round.start + piece.end;
                locate(rows, from_raw_parts_mut(staged, piece.len()), from_raw_parts_mut(records, piece.len()));
                let job = TransferJob { staged, records, ..table.job(TransferKind::Insert, piece.len()) };
                gpu::transfer(&table.context, &job)?;
            }
            Ok(true)
        })
    }
}
