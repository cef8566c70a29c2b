//! How kernels report bad data without making the host wait. `faults.cuh` is the other side.
//!
//! Calls take the slots of a mailbox round-robin. The first thread of a call to meet bad data claims that slot in device
//! memory, then writes its record in mapped host memory, which every later call looks at. So a call's fault is kept
//! while the host runs ahead or reports an earlier one. Errors and warnings have a mailbox each, so that no flood of
//! warnings hides an error.

use crate::driver::outside_capture;
use crate::{Runtime, Stream, lock};
use fbgemm_codegen::{DeviceType, header};
use fbgemm_core::internal::backend::{Allocation, Shared};
use fbgemm_core::{Error, Result};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, AtomicU32, Ordering};

header!("prelude/faults.cuh", types(FaultSink, FaultRecord));

const FAULT_SLOTS: usize = 256;
/// Set in every call's number, since a free slot's claim is zero.
const CALL_TAG: u32 = 1 << 31;

/// Makes an error of the four numbers that a kernel passed to `report`.
pub type Describe = fn([i64; 4]) -> Error;

/// An operator that can meet bad data.
#[derive(Clone, Copy)]
struct FaultSite {
    operator: &'static str,
    describe: Describe,
}

/// A kernel parameter that says where to record bad data. The host works out the addresses, since code in
/// `report` costs every kernel registers, and so occupancy, even if it never runs.
#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub struct FaultSink {
    claim: *mut u32,
    #[device(as = "volatile FaultRecord*")]
    record: *const FaultRecord,
    #[device(as = "volatile u32*")]
    has_mail: *const AtomicU32,
    site: u32,
    call: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct FaultRecord {
    details: [AtomicI64; 4],
    call: AtomicU32,
    /// One more than the site's index in `SITES`, written last. Zero while there is nothing to report.
    site: AtomicU32,
}

#[repr(C)]
struct FaultMailbox {
    records: [FaultRecord; FAULT_SLOTS],
    has_mail: AtomicU32,
}

/// Sites are told apart by the addresses of a literal and a function, so there are only so many.
static SITES: Mutex<Vec<FaultSite>> = Mutex::new(Vec::new());

/// A fault that has been taken from its mailbox.
struct Fault {
    call: u32,
    error: Error,
}

impl FaultRecord {
    fn take(&self) -> Option<Fault> {
        let site = self.site.load(Ordering::Acquire);
        let site = *lock(&SITES).get(site.checked_sub(1)? as usize)?;
        let details = self.details.each_ref().map(|detail| detail.load(Ordering::Relaxed));
        let call = self.call.load(Ordering::Relaxed);
        // Of several threads that have come this far, one reports it.
        let is_mine = self.site.swap(0, Ordering::AcqRel) != 0;
        is_mine.then(|| Fault { call, error: (site.describe)(details).deferred(site.operator) })
    }
}

impl FaultMailbox {
    /// The recorded faults, in the order of their calls.
    fn take(&self) -> Vec<Fault> {
        if self.has_mail.load(Ordering::Relaxed) == 0 || self.has_mail.swap(0, Ordering::SeqCst) == 0 {
            return Vec::new();
        }
        let mut faults: Vec<_> = self.records.iter().filter_map(FaultRecord::take).collect();
        faults.sort_by_key(|fault| fault.call);
        faults
    }
}

/// The mailboxes of dropped contexts. Mapped memory is costly to get and to give back, so it is used again.
#[derive(Default)]
pub(crate) struct Mailboxes(Vec<Shared<[FaultMailbox; 2]>>);

pub(crate) struct Faults {
    runtime: &'static Runtime,
    /// A word for each slot of each mailbox. Only `drop` takes it.
    claims: Option<Allocation>,
    /// That of warnings, and that of errors.
    mailboxes: &'static [FaultMailbox; 2],
    calls: AtomicU32,
}

impl Faults {
    pub(crate) fn new(runtime: &'static Runtime) -> Result<Self> {
        let claims = runtime.upload_now(&[0; 2 * FAULT_SLOTS * size_of::<u32>()])?;
        let driver = &*runtime.driver;
        let mailboxes = match lock(&runtime.mailboxes).0.pop() {
            Some(mailboxes) => mailboxes.0,
            None => outside_capture(driver, || driver.allocate_mapped(size_of::<[FaultMailbox; 2]>()))?.cast(),
        };
        // SAFETY: mapped memory is never freed, nothing else uses this piece, and zeros are valid atomics.
        let mailboxes = unsafe {
            mailboxes.write_bytes(0, 1);
            &*mailboxes
        };
        Ok(Self { runtime, claims: Some(claims), mailboxes, calls: AtomicU32::new(0) })
    }

    fn claims(&self, fatal: bool) -> *mut u32 {
        let claims = self.claims.as_ref().expect("only `drop` takes the claims");
        claims.data().cast::<u32>().wrapping_add(usize::from(fatal) * FAULT_SLOTS)
    }

    pub(crate) fn sink(&self, operator: &'static str, describe: Describe, fatal: bool) -> FaultSink {
        let mut sites = lock(&SITES);
        let is_this = |site: &FaultSite| ptr::eq(site.operator, operator) && ptr::fn_addr_eq(site.describe, describe);
        let index = sites.iter().position(is_this).unwrap_or_else(|| {
            sites.push(FaultSite { operator, describe });
            sites.len() - 1
        });
        let call = self.calls.fetch_add(1, Ordering::Relaxed) | CALL_TAG;
        let slot = call as usize % FAULT_SLOTS;
        let mailbox = &self.mailboxes[usize::from(fatal)];
        FaultSink {
            claim: self.claims(fatal).wrapping_add(slot),
            record: &mailbox.records[slot],
            has_mail: &mailbox.has_mail,
            site: index as u32 + 1,
            call,
        }
    }

    /// Returns the first recorded error, and logs the warnings and the other errors, each once. Does not wait.
    pub(crate) fn report(&self, stream: &Stream<'_>) -> Result<()> {
        let mut first = None;
        for fatal in [false, true] {
            for Fault { call, error } in self.mailboxes[usize::from(fatal)].take() {
                match (fatal, &first) {
                    (false, _) => log::warn!("{error}"),
                    (true, None) => first = Some(error),
                    (true, Some(_)) => log::error!("{error}"),
                }
                // A graph replays with the same number, and must be able to claim the slot again.
                let claim = self.claims(fatal).wrapping_add(call as usize % FAULT_SLOTS);
                // SAFETY: the claim is one of the words of `claims`.
                if let Err(error) = unsafe { stream.zero(claim.cast(), size_of::<u32>()) } {
                    first.get_or_insert(error);
                }
            }
        }
        first.map_or(Ok(()), Err)
    }
}

impl Drop for Faults {
    fn drop(&mut self) {
        // Freeing waits for the device, so no kernel writes the records afterwards.
        drop(self.claims.take());
        let [warnings, errors] = self.mailboxes;
        warnings.take().iter().for_each(|fault| log::warn!("{}", fault.error));
        errors.take().iter().for_each(|fault| log::error!("{}", fault.error));
        lock(&self.runtime.mailboxes).0.push(Shared(ptr::from_ref(self.mailboxes).cast_mut()));
    }
}
