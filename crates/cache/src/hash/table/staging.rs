//! Moving rows and entries between the table and the host in bulk, through pinned memory.
//!
//! Whatever lets the device use that memory waits for it before it returns, so the host has it at all other times.

#[cfg(feature = "gpu")]
use super::gpu;
use super::params::{SlotEntry, StagedRow, TransferJob, TransferKind};
use super::{Table, cpu, host_zeros};
use fbgemm_core::internal::on_device;
use fbgemm_core::{Device, Result, Tensor};
use std::ops::Range;

/// The most bytes of rows at a time: enough to hide the wait on a GPU, and to keep all threads busy on the CPU.
const GPU_BYTES: usize = 1 << 24;
const CPU_BYTES: usize = 1 << 22;
/// On the CPU it holds one slot in this many, since it takes RAM beside the limit.
const CPU_SHARE: usize = 8;
/// There is at most a staged row for each so many bytes.
const BYTES_PER_ROW: usize = 64;

pub struct Staging {
    rows: Tensor,
    bytes: Tensor,
}

impl Staging {
    /// The staged rows, and the room for their bytes.
    pub fn parts(&mut self) -> (&mut [StagedRow], &mut [u8]) {
        let rows = self.rows.view().len() / size_of::<StagedRow>();
        // SAFETY: both are aligned host memory that has been initialised, and which the device is not using.
        unsafe {
            let bytes = std::slice::from_raw_parts_mut(self.bytes.data(), self.bytes.view().len());
            (std::slice::from_raw_parts_mut(self.rows.data(), rows), bytes)
        }
    }
}

impl Table {
    /// It has room for at least one row of any class.
    pub fn staging(&mut self) -> Result<&mut Staging> {
        // No part of a row has more than four bytes for each element.
        let widest = (4 * self.slots.parts.len() * self.slots.plan.max_dim()).next_multiple_of(BYTES_PER_ROW);
        let slots = self.slots.plan.rows().max(1);
        let bytes = match self.context.device() {
            Device::Cpu => (widest * slots.div_ceil(CPU_SHARE)).min(CPU_BYTES),
            _ => (widest * slots).min(GPU_BYTES),
        };
        let bytes = bytes.max(widest);
        let staging = match self.staging.take() {
            Some(staging) if staging.bytes.view().len() >= bytes => staging,
            _ => Staging {
                rows: host_zeros(&self.context, slots.min(bytes / BYTES_PER_ROW) * size_of::<StagedRow>())?,
                bytes: host_zeros(&self.context, bytes)?,
            },
        };
        Ok(self.staging.insert(staging))
    }

    /// Works on the first `count` staged rows, and waits for that.
    ///
    /// # Safety
    /// They must be distinct and as `kind` says, with their bytes inside the staged ones.
    pub unsafe fn transfer(&mut self, kind: TransferKind, count: usize) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let table = self.params();
        let staging = self.staging()?;
        let job =
            TransferJob { table, staged: staging.rows.data(), bytes: staging.bytes.data(), count: count as u32, kind };
        // SAFETY: the caller's promise.
        let launched = unsafe { on_device!(transfer(&self.context, &job)) };
        self.wait().and(launched)
    }

    /// The entries of the first of these slots: as many as the staging holds, and at least one.
    pub fn entries(&mut self, slots: Range<usize>) -> Result<&[SlotEntry]> {
        const SIZE: usize = size_of::<SlotEntry>();
        let len = slots.len().min(self.staging()?.bytes.view().len() / SIZE) * SIZE;
        if let Some(staging) = &mut self.staging {
            let entries = self.slots.entries.view().narrow(0, slots.start * SIZE, len)?;
            self.context.copy_into(entries, staging.bytes.view_mut().slice(0, len)?)?;
        }
        self.wait()?;
        let (_, bytes) = self.staging()?.parts();
        Ok(bytemuck::cast_slice(&bytes[..len]))
    }
}
