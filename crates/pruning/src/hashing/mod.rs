//! Zero-collision hashing: an open-addressed table gives each id a slot of its own while there is room.
//!
//! New ids take their slots in rounds. In each, every one of them bids for the best slot within its reach, and of the
//! bids that meet in a small hashed list the earliest in the batch wins. So no thread's timing decides anything.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, INDICES};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::{Ints, Operator};

/// How an id finds its slot: it tries `reach` slots from its hash on, and wraps around at the end.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Probing<'a> {
    reach: usize,
    wraps: bool,
    fallback: bool,
    by_remainder: bool,
    reserved: usize,
    parts: [Option<View<'a>>; 2],
}

impl<'a> Probing<'a> {
    /// An id that has no slot of its own shares the one of its hash.
    pub fn new(reach: usize) -> Self {
        Self { reach, wraps: true, fallback: true, by_remainder: false, reserved: 0, parts: [None; 2] }
    }

    /// Stops at the end of the table.
    pub fn without_wrapping(self) -> Self {
        Self { wraps: false, ..self }
    }

    /// An id that has no slot of its own gets -1.
    pub fn without_fallback(self) -> Self {
        Self { fallback: false, ..self }
    }

    /// The last `slots` slots belong to no id. They are what ids without a slot of their own share.
    pub fn with_reserved(self, slots: usize) -> Self {
        Self { reserved: slots, ..self }
    }

    /// Confines each id to a part of the table, which has its own reserved slots. The defaults are 0 and the table's size.
    pub fn with_parts(self, starts: Option<View<'a>>, sizes: Option<View<'a>>) -> Self {
        Self { parts: [starts, sizes], ..self }
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl<'a> Probing<'a> {
    /// An I32 table knows an I64 id by its remainder, instead of by a second hash.
    pub fn by_remainder(self, by_remainder: bool) -> Self {
        Self { by_remainder, ..self }
    }
}

/// Which slot a new id takes from another. A slot has expired if its stamp is below the threshold and the new id's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Eviction {
    /// The first that is empty or has expired.
    FirstExpired,
    /// The first that is empty, or else the one that has expired with the least stamp.
    Oldest,
}

/// The table that [`take_slots`] changes.
#[derive(Debug)]
#[must_use]
pub struct Slots<'a> {
    identities: ViewMut<'a>,
    expiry: Option<(ViewMut<'a>, View<'a>, i32, Eviction)>,
    counts: Option<ViewMut<'a>>,
    admission: Option<(View<'a>, i64)>,
}

impl<'a> Slots<'a> {
    /// The I32 or I64 id in each slot, or -1. So the id -1 never gets a slot of its own.
    pub fn new(identities: impl Into<ViewMut<'a>>) -> Self {
        Self { identities: identities.into(), expiry: None, counts: None, admission: None }
    }

    /// Lets slots expire. Each has an I32 stamp: the largest that its id has come with. `given` has one for each id of
    /// the batch, or one for all.
    pub fn with_expiry(
        self,
        stamps: impl Into<ViewMut<'a>>,
        given: impl Into<View<'a>>,
        threshold: i32,
        order: Eviction,
    ) -> Self {
        Self { expiry: Some((stamps.into(), given.into(), threshold, order)), ..self }
    }

    /// Keeps an I64 for each slot with the lookups of its id since that took it.
    pub fn with_counts(self, counts: impl Into<ViewMut<'a>>) -> Self {
        Self { counts: Some(counts.into()), ..self }
    }

    /// Gives a slot only to those new ids whose integer in `draws` is below `bound`. The others share the reserved slots.
    pub fn with_admission(self, draws: impl Into<View<'a>>, bound: i64) -> Self {
        Self { admission: Some((draws.into(), bound)), ..self }
    }
}

/// Checked arguments. The pointers are to the table's lists, and are written only if `taking`.
struct Call<'a> {
    ids: Ints<'a>,
    /// The starts, the sizes, the given stamps and the draws.
    lists: [Option<Ints<'a>>; 4],
    table: Table,
}

/// `Table` in `hashing.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Table {
    identities: *mut u8,
    stamps: *mut i32,
    counts: *mut i64,
    len: usize,
    reach: usize,
    reserved: usize,
    bound: i64,
    threshold: i32,
    wide: u32,
    /// How an id is stored: 0 as it is, 1 by a second hash, 2 by its remainder.
    naming: u32,
    wraps: u32,
    fallback: u32,
    oldest: u32,
    taking: u32,
    /// One less than the length of the list that bids meet in.
    bid_mask: u32,
}

impl<'a> Call<'a> {
    fn new(op: &Operator<'_>, identities: View<'_>, ids: View<'a>, probing: Probing<'a>) -> Result<Self> {
        let ids = Ints::vector(op, "input", ids)?;
        let len = identities.len();
        validate::dtype("identities", &identities, INDICES)?;
        validate::storage("identities", &identities, identities.dtype(), len, op)?;
        if ids.len() >= 1 << 30 {
            return Err(Error::invalid("input", "shorter than 2^30", ids.len()));
        }
        if len <= probing.reserved && !ids.is_empty() {
            return Err(Error::invalid("identities", format_args!("longer than {}", probing.reserved), len));
        }
        let list = |name, view: Option<View<'a>>| {
            view.map(|view| Ints::new(op, name, view).and_then(|list| list.require_len(ids.len()).map(|()| list)))
                .transpose()
        };
        let narrowed = (ids.dtype(), identities.dtype()) == (DType::I64, DType::I32);
        let table = Table {
            identities: identities.as_ptr().cast_mut(),
            stamps: std::ptr::null_mut(),
            counts: std::ptr::null_mut(),
            len,
            reach: probing.reach,
            reserved: probing.reserved,
            bound: 0,
            threshold: 0,
            wide: (identities.dtype() == DType::I64).into(),
            naming: u32::from(narrowed) * (1 + u32::from(probing.by_remainder)),
            wraps: probing.wraps.into(),
            fallback: probing.fallback.into(),
            oldest: 0,
            taking: 0,
            bid_mask: (2 * ids.len()).next_power_of_two() as u32 - 1,
        };
        Ok(Self {
            lists: [list("offsets", probing.parts[0])?, list("local_sizes", probing.parts[1])?, None, None],
            ids,
            table,
        })
    }
}

/// The I64 slot of each id in a table that [`take_slots`] has filled. It changes nothing.
///
/// # Errors
/// If a tensor's type, shape or device does not fit, or a part lies outside the table.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_pruning::{Probing, find_slots};
///
/// let context = Context::cpu();
/// // A reach of the whole table finds an id wherever it is.
/// let slots = find_slots(&context, &[30i64, 10, 20], &[20i64, 99], Probing::new(3).without_fallback())?;
/// assert_eq!(context.to_vec::<i64>(&slots)?, [2, -1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "zero_collision_hash")]
pub fn find_slots<'a>(
    context: &Context,
    identities: impl Into<View<'a>>,
    ids: impl Into<View<'a>>,
    probing: Probing<'a>,
) -> Result<Tensor> {
    Operator::run(context, "zero_collision_hash", |op| {
        let identities = validate::Dense::new(op, identities.into())?;
        let call = Call::new(op, identities.view(), ids.into(), probing)?;
        on_device!(run(op, &call)).map(|(slots, _)| slots)
    })
}

/// What [`take_slots`] gives, as I64.
#[derive(Debug)]
#[non_exhaustive]
pub struct Taken {
    /// The slot of each id.
    pub slots: Tensor,
    /// The slots that other ids have lost, ascending. Their embedding rows should start anew.
    pub evicted: Tensor,
}

/// As [`find_slots`], after new ids have taken the slots that they can.
///
/// The number of evicted slots depends on the data, so with expiry a GPU is waited for.
///
/// # Errors
/// As for [`find_slots`].
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_pruning::{Eviction, Probing, Slots, take_slots};
///
/// let context = Context::cpu();
/// let (mut identities, mut stamps) = ([10i64], [1]);
/// let slots = Slots::new(&mut identities).with_expiry(&mut stamps, &[9], 5, Eviction::Oldest);
/// let taken = take_slots(&context, slots, &[20i64], Probing::new(1))?;
/// assert_eq!(context.to_vec::<i64>(&taken.evicted)?, [0]);
/// assert_eq!((identities, stamps), ([20], [9]));
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "zero_collision_hash")]
pub fn take_slots<'a>(
    context: &Context,
    mut slots: Slots<'a>,
    ids: impl Into<View<'a>>,
    probing: Probing<'a>,
) -> Result<Taken> {
    Operator::run(context, "zero_collision_hash", |op| {
        let mut call = Call::new(op, slots.identities.view(), ids.into(), probing)?;
        let table = &mut call.table;
        let count = call.ids.len();
        table.taking = 1;
        if let Some((stamps, given, threshold, order)) = &mut slots.expiry {
            validate::storage("metadata", &stamps.view(), DType::I32, table.len, op)?;
            validate::dtype("input_metadata", given, &[DType::I32])?;
            validate::len("input_metadata", given, if given.len() == 1 { 1 } else { count })?;
            call.lists[2] = Some(Ints::new(op, "input_metadata", *given)?);
            (table.stamps, table.threshold) = (stamps.as_mut_ptr().cast(), *threshold);
            table.oldest = (*order == Eviction::Oldest).into();
        }
        if let Some(counts) = &mut slots.counts {
            validate::storage("runtime_meta", &counts.view(), DType::I64, table.len, op)?;
            table.counts = counts.as_mut_ptr().cast();
        }
        if let Some((draws, bound)) = slots.admission {
            validate::len("opt_in_rands", &draws, count)?;
            if table.reserved == 0 {
                return Err(Error::invalid("num_reserved_slots", "above 0 for ids that are not admitted", 0));
            }
            (call.lists[3], table.bound) = (Some(Ints::new(op, "opt_in_rands", draws)?), bound);
        }
        on_device!(run(op, &call)).map(|(slots, evicted)| Taken { slots, evicted })
    })
}

/// The 128-bit MurmurHash3 of each id followed by `y`, with its halves joined by exclusive or, as I64.
///
/// # Errors
/// If the ids are not I32 or I64 on the context's device.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_pruning::murmur_hash3;
///
/// let context = Context::cpu();
/// let hashes = context.to_vec::<i64>(&murmur_hash3(&context, &[7, 8, 7], 0, 0)?)?;
/// assert!(hashes[0] == hashes[2] && hashes[0] != hashes[1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn murmur_hash3<'a>(context: &Context, ids: impl Into<View<'a>>, y: u64, seed: u64) -> Result<Tensor> {
    Operator::run(context, "murmur_hash3", |op| {
        let ids = Ints::new(op, "input", ids.into())?;
        let mut hashes = op.zeros(DType::I64, ids.view().shape())?;
        on_device!(hash_all(op, &ids, [y, seed], &mut hashes)).map(|()| hashes)
    })
}
