//! The operators on lists of keys and of lines.

use crate::lines::params::blocks_for;
use crate::lxu::LxuKernel;
use fbgemm_codegen::DeviceType;
use fbgemm_core::internal::validate;
use fbgemm_core::{DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_gpu::Stream;
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator};

/// One number on the device, which says how much of a list is in use.
pub(super) fn count<'a>(op: &Operator<'_>, count: Option<View<'a>>) -> Result<Option<Ints<'a>>> {
    let Some(count) = count else { return Ok(None) };
    let count = Ints::new(op, "num_uniq_cache_indices", count)?;
    count.require_len(1)?;
    Ok(Some(count))
}

/// Which feature each index belongs to.
pub enum Features<'a> {
    Bags {
        offsets: View<'a>,
        /// Each feature's first bag, if their batch sizes differ.
        first_bags: Option<View<'a>>,
        /// The position of the first index.
        base: i64,
    },
    Listed(View<'a>),
}

#[repr(C)]
#[derive(DeviceType)]
pub(super) struct Linearize {
    checks: Checks,
    first_keys: DeviceInts,
    indices: DeviceInts,
    /// Either these two, of which the second is optional, or `tables` says which feature an index belongs to.
    offsets: DeviceInts,
    first_bags: DeviceInts,
    tables: DeviceInts,
    keys: *mut u8,
    base: i64,
    wide: u32,
}

/// Each index plus its feature's first key, or the last of `first_keys` if either is negative.
pub fn linearize(op: &Operator<'_>, first_keys: View<'_>, indices: View<'_>, features: Features<'_>) -> Result<Tensor> {
    let first_keys = Ints::offsets(op, "cache_hash_size_cumsum", first_keys)?;
    let indices = Ints::vector(op, "indices", indices)?;
    let count = first_keys.len() - 1;
    if !(1..=u32::MAX as usize).contains(&count) {
        let sentence = format_args!("`cache_hash_size_cumsum` is for {count} features, but there must be 1 to 2^32");
        return Err(Error::bad_argument(first_keys.name(), sentence));
    }
    let mut offsets = None;
    let mut first_bags = None;
    let mut tables = None;
    let mut base = 0;
    match features {
        Features::Bags { offsets: bag_offsets, first_bags: bags, base: first_position } => {
            if let Some(bags) = bags {
                first_bags.insert(Ints::vector(op, "B_offsets", bags)?).require_len(count + 1)?;
            }
            offsets = Some(Ints::offsets(op, "offsets", bag_offsets)?);
            base = first_position;
        }
        Features::Listed(listed) => {
            tables.insert(Ints::vector(op, "update_table_indices", listed)?).require_len(indices.len())?;
        }
    }
    let keys = op.zeros(if tables.is_some() { indices.dtype() } else { DType::I64 }, &[indices.len()])?;
    Stream::run(op, |stream| {
        let params = Linearize {
            checks: checks(op, stream),
            first_keys: first_keys.device(),
            indices: indices.device(),
            offsets: DeviceInts::or_none(offsets.as_ref()),
            first_bags: DeviceInts::or_none(first_bags.as_ref()),
            tables: DeviceInts::or_none(tables.as_ref()),
            keys: keys.data(),
            base,
            wide: (keys.dtype() == DType::I64).into(),
        };
        // SAFETY: the kernel checks each number that it follows, and writes a key per index.
        unsafe { stream.launch(LxuKernel.lxu_linearize(), blocks_for(indices.len()), &params) }
    })?;
    Ok(keys)
}

#[repr(C)]
#[derive(DeviceType)]
pub(super) struct Unlock {
    checks: Checks,
    locations: DeviceInts,
    pins: *mut i32,
    /// Zeros.
    seen: *mut u32,
    lines: usize,
}

/// Takes one from the pins of each line that is among the locations, however often it is.
pub fn unlock(op: &Operator<'_>, mut pins: ViewMut<'_>, locations: View<'_>) -> Result<()> {
    let lines = pins.view().len();
    let locations = Ints::new(op, "lxu_cache_locations", locations)?;
    validate::storage("lxu_cache_locking_counter", &pins.view(), DType::I32, lines, op)?;
    let seen = op.zeros(DType::I32, &[lines])?;
    Stream::run(op, |stream| {
        let checks = checks(op, stream);
        let pins = pins.as_mut_ptr().cast();
        let params = Unlock { checks, locations: locations.device(), pins, seen: seen.data(), lines };
        // SAFETY: the kernel checks each location against the length of both lists.
        unsafe { stream.launch(LxuKernel.lxu_unlock(), blocks_for(locations.len()), &params) }
    })
}

#[repr(C)]
#[derive(DeviceType)]
pub(super) struct Merge {
    newer: DeviceInts,
    count: DeviceInts,
    locations: *mut i32,
}

/// Among the first `used` locations, replaces each -1 by the newer one.
pub fn merge_locations(
    op: &Operator<'_>,
    mut locations: ViewMut<'_>,
    newer: View<'_>,
    used: Option<View<'_>>,
) -> Result<()> {
    let newer = Ints::new(op, "lxu_cache_locations_new", newer)?;
    let used = count(op, used)?;
    validate::storage("lxu_cache_locations", &locations.view(), DType::I32, newer.len(), op)?;
    let params = Merge {
        newer: newer.device(),
        count: DeviceInts::or_none(used.as_ref()),
        locations: locations.as_mut_ptr().cast(),
    };
    // SAFETY: both lists have one length.
    Stream::run(op, |stream| unsafe { stream.launch(LxuKernel.lxu_merge(), blocks_for(newer.len()), &params) })
}

#[repr(C)]
#[derive(DeviceType)]
pub(super) struct FillShared {
    pattern: *const u8,
    bytes: usize,
}

/// Repeats a tensor's bytes over much of every SM's shared memory, to show up kernels that read it unwritten.
pub fn fill_shared_memory(op: &Operator<'_>, pattern: View<'_>) -> Result<()> {
    validate::device("t", &pattern, op)?;
    let pattern = validate::Dense::new(op, pattern)?;
    let pattern = pattern.view();
    let params = FillShared { pattern: pattern.as_ptr(), bytes: pattern.len() * pattern.dtype().size() };
    Stream::run(op, |stream| {
        let blocks = if params.bytes > 0 { 8 * stream.info().num_sms } else { 0 };
        // SAFETY: the kernel reads those bytes, and writes only shared memory.
        unsafe { stream.launch(LxuKernel.fill_shared(), blocks, &params) }
    })
}
