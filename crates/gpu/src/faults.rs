//! How kernels report bad data without making the host wait. `faults.cuh` is the other side.
//!
//! The first thread to meet bad data claims a word in device memory, then writes a record in mapped host memory,
//! which every later call looks at. Errors and warnings have a record each, so that a warning hides no error.

use crate::driver::outside_capture;
use crate::{Queue, Runtime, lock};
use fbgemm_core::internal::backend::{Allocation, Shared};
use fbgemm_core::{Error, Result};
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, AtomicU32, Ordering};

/// An operator that can meet bad data.
pub struct FaultSite {
    pub operator: &'static str,
    /// Words the four numbers that the kernel passed to `report`.
    pub describe: fn([i64; 4]) -> Error,
}

/// A kernel parameter that says where to record bad data.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct FaultSink {
    claim: *mut u32,
    record: *const Record,
    site: u32,
}

#[repr(C)]
struct Record {
    details: [AtomicI64; 4],
    /// One more than the site's place in `SITES`, written last. Zero while there is nothing to report.
    site: AtomicU32,
}

static SITES: Mutex<Vec<&'static FaultSite>> = Mutex::new(Vec::new());

struct Mailbox {
    claims: Allocation,
    records: &'static [Record; 2],
}

/// The mailboxes of dropped contexts. Mapped memory is costly to get and to give back, so it is used again.
#[derive(Default)]
pub(crate) struct Mailboxes(Vec<Shared<[Record; 2]>>);

pub(crate) struct Faults {
    runtime: &'static Runtime,
    mailbox: Option<Mailbox>,
}

impl Faults {
    pub(crate) fn new(runtime: &'static Runtime) -> Result<Self> {
        let claims = runtime.upload_now(&[0; 8])?;
        let driver = &*runtime.driver;
        let records = match lock(&runtime.mailboxes).0.pop() {
            Some(records) => records.0,
            None => outside_capture(driver, || driver.allocate_mapped(size_of::<[Record; 2]>()))?.cast(),
        };
        // SAFETY: mapped memory is never freed, nothing else uses this piece, and zeros are valid atomics.
        let records = unsafe {
            records.write_bytes(0, 1);
            &*records
        };
        Ok(Self { runtime, mailbox: Some(Mailbox { claims, records }) })
    }

    fn slot(&self, fatal: bool) -> (*mut u32, &Record) {
        let mailbox = self.mailbox.as_ref().expect("only `drop` takes the mailbox");
        (mailbox.claims.data().cast::<u32>().wrapping_add(fatal.into()), &mailbox.records[usize::from(fatal)])
    }

    pub(crate) fn sink(&self, site: &'static FaultSite, fatal: bool) -> FaultSink {
        let mut sites = lock(&SITES);
        let place = sites.iter().position(|known| std::ptr::eq(*known, site)).unwrap_or_else(|| {
            sites.push(site);
            sites.len() - 1
        });
        let (claim, record) = self.slot(fatal);
        FaultSink { claim, record, site: place as u32 + 1 }
    }

    /// Logs a recorded warning and returns a recorded error, each once. Does not wait.
    pub(crate) fn report(&self, queue: &Queue<'_>) -> Result<()> {
        for fatal in [false, true] {
            let (claim, record) = self.slot(fatal);
            if record.site.load(Ordering::Relaxed) == 0 {
                continue;
            }
            let place = record.site.swap(0, Ordering::Acquire).checked_sub(1);
            let Some(site) = place.and_then(|place| lock(&SITES).get(place as usize).copied()) else { continue };
            let details = record.details.each_ref().map(|detail| detail.load(Ordering::Relaxed));
            let error = (site.describe)(details).deferred(site.operator);
            // SAFETY: the claim is one of the two words of `claims`.
            unsafe { queue.zero(claim.cast(), size_of::<u32>())? };
            if fatal {
                return Err(error);
            }
            log::warn!("{error}");
        }
        Ok(())
    }
}

impl Drop for Faults {
    fn drop(&mut self) {
        if let Some(Mailbox { claims, records }) = self.mailbox.take() {
            // Freeing waits for the device, so no kernel writes the records afterwards.
            drop(claims);
            lock(&self.runtime.mailboxes).0.push(Shared(std::ptr::from_ref(records).cast_mut()));
        }
    }
}
