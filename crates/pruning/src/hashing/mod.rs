//! Zero-collision hashing: a hash table with linear probing gives each id a slot of its own while there is room.
//!
//! New ids take slots as if they came one by one: in the batch's order, except that those whose own timestamp is below
//! the threshold come last, the newest first. No slot changes hands twice in a call. So no thread's timing decides anything.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, INDICES};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::{Ints, Operator};

/// How an id finds its slot: it probes up to `reach` consecutive slots from its hash on, and wraps around at the end.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Probing<'a> {
    max_probe: usize,
    wraps: bool,
    fallback: bool,
    by_remainder: bool,
    reserved: usize,
    part_starts: Option<View<'a>>,
    part_sizes: Option<View<'a>>,
}

impl<'a> Probing<'a> {
    /// An id that has no slot of its own shares the one of its hash.
    #[doc(alias = "max_probe")]
    pub fn new(reach: usize) -> Self {
        Self {
            max_probe: reach,
            wraps: true,
            fallback: true,
            by_remainder: false,
            reserved: 0,
            part_starts: None,
            part_sizes: None,
        }
    }

    /// Stops at the end of the table.
    #[doc(alias = "circular_probe")]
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

    /// Confines each id to a part of the table, which has its own reserved slots. The defaults are 0 and the table's
    /// size.
    #[doc(alias("buckets", "local_sizes"))]
    pub fn with_parts(self, starts: Option<View<'a>>, sizes: Option<View<'a>>) -> Self {
        Self { part_starts: starts, part_sizes: sizes, ..self }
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

/// Which slot a new id takes from another. A slot has expired if its timestamp is below the threshold and the new id's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Eviction {
    /// The first that is empty or has expired.
    FirstExpired,
    /// The first that is empty, or else the one that has expired with the least timestamp.
    Oldest,
}

/// The table that [`take_slots`] changes.
#[derive(Debug)]
#[must_use]
pub struct Slots<'a> {
    identities: ViewMut<'a>,
    expiry: Option<Expiry<'a>>,
    counts: Option<ViewMut<'a>>,
    admission: Option<Admission<'a>>,
}

#[derive(Debug)]
struct Expiry<'a> {
    timestamps: ViewMut<'a>,
    input_timestamps: View<'a>,
    threshold: i32,
    order: Eviction,
}

#[derive(Debug)]
struct Admission<'a> {
    draws: View<'a>,
    bound: i64,
}

impl<'a> Slots<'a> {
    /// The I32 or I64 id in each slot, or -1. So the id -1 never gets a slot of its own.
    pub fn new(identities: impl Into<ViewMut<'a>>) -> Self {
        Self { identities: identities.into(), expiry: None, counts: None, admission: None }
    }

    /// Lets slots expire. Each has an I32 timestamp: the largest that its id has come with. `given` has one for each id
    /// of the batch, or one for all.
    #[doc(alias("TTL", "timestamps"))]
    pub fn with_expiry(
        self,
        stamps: impl Into<ViewMut<'a>>,
        given: impl Into<View<'a>>,
        threshold: i32,
        order: Eviction,
    ) -> Self {
        let expiry = Expiry { timestamps: stamps.into(), input_timestamps: given.into(), threshold, order };
        Self { expiry: Some(expiry), ..self }
    }

    /// Keeps an I64 for each slot with the lookups of its id since that took it.
    pub fn with_counts(self, counts: impl Into<ViewMut<'a>>) -> Self {
        Self { counts: Some(counts.into()), ..self }
    }

    /// Gives a slot only to those new ids whose integer in `draws` is below `bound`. The others share the reserved
    /// slots.
    #[doc(alias = "opt_in")]
    pub fn with_admission(self, draws: impl Into<View<'a>>, bound: i64) -> Self {
        Self { admission: Some(Admission { draws: draws.into(), bound }), ..self }
    }
}

/// The identity in a slot that no id has.
const EMPTY: i64 = -1;
/// I64 ids are reduced by this for an I32 table.
const IDENTITY_MODULUS: i64 = i32::MAX as i64;
/// The word that follows an id for [`Identity::SecondHash`].
const SECOND_HASH_SALT: u64 = 0x17;

/// Checked arguments. The lists have an element for each id, but the timestamps may have one for all.
struct Call<'a> {
    ids: Ints<'a>,
    part_starts: Option<Ints<'a>>,
    part_sizes: Option<Ints<'a>>,
    input_timestamps: Option<Ints<'a>>,
    admission_draws: Option<Ints<'a>>,
    table: HashTable,
}

/// What a table stores for an id.
#[repr(u32)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
enum Identity {
    Id,
    /// These two are for I64 ids in an I32 table.
    SecondHash,
    Remainder,
}

/// The table and how it is probed. The pointers are written through only if `inserts`.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct HashTable {
    identities: *mut u8,
    /// May be null, as may the next.
    timestamps: *mut i32,
    counts: *mut i64,
    len: usize,
    max_probe: usize,
    reserved: usize,
    admission_bound: i64,
    threshold: i32,
    /// Whether the identities have 64 bits.
    wide: u32,
    identity: Identity,
    wraps: u32,
    fallback: u32,
    evicts_oldest: u32,
    inserts: u32,
}

impl<'a> Call<'a> {
    fn new(op: &Operator<'_>, identities: View<'_>, ids: View<'a>, probing: Probing<'a>) -> Result<Self> {
        let ids = Ints::vector(op, "input", ids)?;
        let len = identities.len();
        let reserved = probing.reserved;
        validate::dtype("identities", &identities, INDICES)?;
        validate::storage("identities", &identities, identities.dtype(), len, op)?;
        if ids.len() >= 1 << 30 {
            let sentence = format_args!("`input` has {} ids, but must have fewer than 2^30", ids.len());
            return Err(Error::bad_argument("input", sentence));
        }
        if len <= reserved && !ids.is_empty() {
            let sentence =
                format_args!("`identities` has {len} slots, but needs more than the {reserved} reserved ones");
            return Err(Error::bad_argument("identities", sentence));
        }
        let per_id = |name, view: Option<View<'a>>| -> Result<_> {
            let Some(view) = view else { return Ok(None) };
            let list = Ints::new(op, name, view)?;
            list.require_len(ids.len())?;
            Ok(Some(list))
        };
        let identity = match (ids.dtype(), identities.dtype()) {
            (DType::I64, DType::I32) if probing.by_remainder => Identity::Remainder,
            (DType::I64, DType::I32) => Identity::SecondHash,
            _ => Identity::Id,
        };
        let table = HashTable {
            identities: identities.as_ptr().cast_mut(),
            timestamps: std::ptr::null_mut(),
            counts: std::ptr::null_mut(),
            len,
            max_probe: probing.max_probe,
            reserved,
            admission_bound: 0,
            threshold: 0,
            wide: (identities.dtype() == DType::I64).into(),
            identity,
            wraps: probing.wraps.into(),
            fallback: probing.fallback.into(),
            evicts_oldest: 0,
            inserts: 0,
        };
        Ok(Self {
            part_starts: per_id("offsets", probing.part_starts)?,
            part_sizes: per_id("local_sizes", probing.part_sizes)?,
            input_timestamps: None,
            admission_draws: None,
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
        on_device!(run(op, &call)).map(|taken| taken.slots)
    })
}

/// What [`take_slots`] gives, as I64.
#[derive(Debug)]
#[non_exhaustive]
pub struct Taken {
    /// The slot of each id.
    pub slots: Tensor,
    /// The slots that other ids have lost, ascending. Their embedding rows should be reset.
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
/// let mut identities = [10i64];
/// let mut stamps = [1];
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
        table.inserts = 1;
        if let Some(expiry) = &mut slots.expiry {
            let given = expiry.input_timestamps;
            validate::storage("metadata", &expiry.timestamps.view(), DType::I32, table.len, op)?;
            validate::dtype("input_metadata", &given, &[DType::I32])?;
            validate::len("input_metadata", &given, if given.len() == 1 { 1 } else { count })?;
            call.input_timestamps = Some(Ints::new(op, "input_metadata", given)?);
            table.timestamps = expiry.timestamps.as_mut_ptr().cast();
            table.threshold = expiry.threshold;
            table.evicts_oldest = (expiry.order == Eviction::Oldest).into();
        }
        if let Some(counts) = &mut slots.counts {
            validate::storage("runtime_meta", &counts.view(), DType::I64, table.len, op)?;
            table.counts = counts.as_mut_ptr().cast();
        }
        if let Some(Admission { draws, bound }) = slots.admission {
            validate::len("opt_in_rands", &draws, count)?;
            if table.reserved == 0 {
                let sentence = "`num_reserved_slots` is 0, but ids that are not admitted need reserved slots to share";
                return Err(Error::bad_argument("num_reserved_slots", sentence));
            }
            call.admission_draws = Some(Ints::new(op, "opt_in_rands", draws)?);
            table.admission_bound = bound;
        }
        on_device!(run(op, &call))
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
        on_device!(hash_all(op, &ids, y, seed, &mut hashes))?;
        Ok(hashes)
    })
}
