//! The operators on lists of keys and of lines.

use crate::kernels::LXU;
use crate::lines::params::grid;
use fbgemm_core::internal::validate;
use fbgemm_core::{DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_gpu::Stream;
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator};

/// One number on the device, which says how much of a list is in use.
pub(super) fn count<'a>(op: &Operator<'_>, count: Option<View<'a>>) -> Result<Option<Ints<'a>>> {
    let count = count.map(|count| Ints::new(op, "num_uniq_cache_indices", count)).transpose()?;
    count.iter().try_for_each(|count| count.require_len(1)).map(|()| count)
}

/// Which feature each index belongs to.
pub enum Features<'a> {
    /// By the bags' offsets, each feature's first bag if their batch sizes differ, and the position of the first index.
    Bags(View<'a>, Option<View<'a>>, i64),
    Listed(View<'a>),
}

#[repr(C)]
struct Linearize {
    checks: Checks,
    /// The first keys, the indices, the offsets, the first bags and the listed features.
    lists: [DeviceInts; 5],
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
        return Err(Error::invalid(first_keys.name(), "of 1 to 2^32 features", format_args!("of {count}")));
    }
    let (offsets, first_bags, listed, base) = match features {
        Features::Bags(offsets, first_bags, base) => {
            let first_bags = first_bags.map(|bags| Ints::vector(op, "B_offsets", bags)).transpose()?;
            first_bags.iter().try_for_each(|bags| bags.require_len(count + 1))?;
            (Some(Ints::offsets(op, "offsets", offsets)?), first_bags, None, base)
        }
        Features::Listed(tables) => (None, None, Some(Ints::vector(op, "update_table_indices", tables)?), 0),
    };
    listed.iter().try_for_each(|listed| listed.require_len(indices.len()))?;
    let keys = op.zeros(if listed.is_some() { indices.dtype() } else { DType::I64 }, &[indices.len()])?;
    let lists = [Some(&first_keys), Some(&indices), offsets.as_ref(), first_bags.as_ref(), listed.as_ref()];
    Stream::run(op, |stream| {
        let lists = lists.map(DeviceInts::or_none);
        let wide = (keys.dtype() == DType::I64).into();
        let params = Linearize { checks: checks(op, stream), lists, keys: keys.data(), base, wide };
        // SAFETY: the kernel checks each number that it follows, and writes a key per index.
        unsafe { stream.launch_untyped(LXU.general(), "lxu_linearize", grid(indices.len()), &params) }
    })?;
    Ok(keys)
}

#[repr(C)]
struct Unlock {
    checks: Checks,
    locations: DeviceInts,
    pins: *mut u8,
    seen: *mut u8,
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
        let pins = pins.as_mut_ptr();
        let params = Unlock { checks, locations: locations.device(), pins, seen: seen.data(), lines };
        // SAFETY: the kernel checks each location against the length of both lists.
        unsafe { stream.launch_untyped(LXU.general(), "lxu_unlock", grid(locations.len()), &params) }
    })
}

#[repr(C)]
struct Merge {
    newer: DeviceInts,
    count: DeviceInts,
    locations: *mut u8,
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
    let params =
        Merge { newer: newer.device(), count: DeviceInts::or_none(used.as_ref()), locations: locations.as_mut_ptr() };
    // SAFETY: both lists have one length.
    Stream::run(op, |stream| unsafe { stream.launch_untyped(LXU.general(), "lxu_merge", grid(newer.len()), &params) })
}

/// Repeats a tensor's bytes over much of every multiprocessor's shared memory, to show up kernels that read it unwritten.
pub fn fill_shared_memory(op: &Operator<'_>, pattern: View<'_>) -> Result<()> {
    validate::device("t", &pattern, op)?;
    let pattern = validate::Dense::new(op, pattern)?;
    let params = [pattern.view().as_ptr().expose_provenance(), pattern.view().len() * pattern.view().dtype().size()];
    Stream::run(op, |stream| {
        let grid = fbgemm_gpu::Grid { blocks: if params[1] > 0 { 8 * stream.info().num_sms } else { 0 }, ..grid(0) };
        // SAFETY: the kernel reads those bytes, and writes only shared memory.
        unsafe { stream.launch_untyped(LXU.general(), "fill_shared", grid, &params) }
    })
}
