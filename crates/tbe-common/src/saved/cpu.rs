//! Making and reading saved lookups on the CPU.

use super::{ByteOffsets, GradientRow, Layout, MergeOffsets, Saved, SavedHeader, cpu_sort};
use crate::Plan;
use crate::batch::{HostBatch, is_sorted};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::sort::{Key, Pair, RadixSort};
use fbgemm_core::{Context, Error, Result};
use std::ops::Range;

/// The sorted keys, in either width.
#[derive(Clone, Copy)]
pub enum Keys<'a> {
    Narrow(&'a [u32]),
    Wide(&'a [u64]),
}

impl Keys<'_> {
    #[inline(always)]
    pub fn get(self, at: usize) -> usize {
        match self {
            Self::Narrow(keys) => keys[at] as usize,
            Self::Wide(keys) => keys[at] as usize,
        }
    }

    pub(super) fn is_sorted(self, context: &Context) -> bool {
        match self {
            Self::Narrow(keys) => is_sorted(context, keys),
            Self::Wide(keys) => is_sorted(context, keys),
        }
    }

    /// Where each run of equal keys starts in `range`, counted from its start, and then the range's length.
    pub fn run_offsets(self, range: Range<usize>) -> Vec<u32> {
        fn offsets<K: PartialEq>(keys: &[K]) -> Vec<u32> {
            let mut offsets = vec![0; keys.len() + 1];
            let mut runs = keys.len().min(1);
            // A branch on the end of a run would be mispredicted about once per run.
            for (position, pair) in (1..).zip(keys.windows(2)) {
                offsets[runs] = position;
                runs += usize::from(pair[0] != pair[1]);
            }
            offsets[runs] = keys.len() as u32;
            offsets.truncate(runs + 1);
            offsets
        }
        match self {
            Self::Narrow(keys) => offsets(&keys[range]),
            Self::Wide(keys) => offsets(&keys[range]),
        }
    }

    /// The first index in `range` whose key is not `before`, or the range's end.
    pub fn partition_point(self, range: Range<usize>, before: impl Fn(usize) -> bool) -> usize {
        range.start
            + match self {
                Self::Narrow(keys) => keys[range].partition_point(|&key| before(key as usize)),
                Self::Wide(keys) => keys[range].partition_point(|&key| before(key as usize)),
            }
    }
}

impl GradientRow {
    #[inline(always)]
    pub(super) fn new(start: usize, scale: f32) -> Self {
        Self { start, scale, padding: 0 }
    }
}

/// The parts of saved lookups on the CPU.
pub struct HostSaved<'a> {
    pub header: SavedHeader,
    pub gradient_rows: &'a [GradientRow],
    pub keys: Keys<'a>,
    pub positions: &'a [u32],
}

#[doc(hidden)]
impl Saved<'_> {
    pub fn on_host(&self) -> Result<HostSaved<'_>> {
        let bytes = self.data.view().as_bytes()?;
        let ByteOffsets { gradient_rows, keys, positions, .. } = self.layout.byte_offsets();
        let key_bytes = &bytes[keys..positions];
        Ok(HostSaved {
            header: *bytemuck::from_bytes(&bytes[..gradient_rows]),
            gradient_rows: bytemuck::cast_slice(&bytes[gradient_rows..keys]),
            keys: match self.layout.has_wide_keys() {
                true => Keys::Wide(bytemuck::cast_slice(key_bytes)),
                false => Keys::Narrow(bytemuck::cast_slice(key_bytes)),
            },
            positions: bytemuck::cast_slice(&bytes[positions..]),
        })
    }

    /// Sorts a batch's lookups on the CPU.
    pub fn from_host_batch(context: &Context, batch: &HostBatch<'_>, step: i64) -> Result<Saved<'static>> {
        // SAFETY: the sort gets what has just been made for the batch, and writes every part of it.
        unsafe {
            let saved = Saved::for_batch(context, batch.checked)?;
            match saved.layout.has_wide_keys() {
                true => cpu_sort::sort::<u64>(context, batch, &saved, step)?,
                false => cpu_sort::sort::<u32>(context, batch, &saved, step)?,
            }
            Ok(saved)
        }
    }

    /// The same lookups on the CPU in the tables of `plan`, where each key has become its entry in `keys`. One that is
    /// beyond those tables means no row.
    pub fn renumbered(&self, context: &Context, plan: &Plan, keys: &[u32]) -> Result<Saved<'static>> {
        let layout = Layout { no_row: plan.rows(), ..self.layout };
        if keys.len() != self.layout.no_row || layout.has_wide_keys() {
            let rows = self.layout.no_row;
            let sentence = format_args!("there are {} `keys` for {rows} rows, and both must be below 2^32", keys.len());
            return Err(Error::bad_argument("keys", sentence));
        }
        let old = self.on_host()?;
        // SAFETY: the writer fills every part.
        let saved = unsafe { Saved::uninit(context, plan, layout, self.output_shape.clone())? };
        Writer::<u32>::run(context, &saved, old.header, |writer| {
            // SAFETY: the layouts have as many gradient rows.
            unsafe { writer.gradient_rows.0.copy_from(old.gradient_rows.as_ptr(), old.gradient_rows.len()) };
            context.parallel_ranges(layout.lookups, 1 << 14, &|range| {
                for at in range {
                    let key = keys.get(old.keys.get(at)).map_or(layout.no_row, |&key| layout.no_row.min(key as usize));
                    // SAFETY: the ranges are disjoint, and cover the lookups.
                    unsafe { writer.pair(at, key, old.positions[at] as usize) };
                }
            });
            Ok(())
        })?;
        Ok(saved)
    }
}

/// Writes the parts of a new `Saved`, which nothing else can reach yet.
struct Writer<K> {
    gradient_rows: Shared<GradientRow>,
    pairs: Shared<Pair<K>>,
}

impl<K: Key> Writer<K> {
    /// `fill` must write every gradient row and every pair, or fail.
    fn run(
        context: &Context,
        saved: &Saved<'_>,
        header: SavedHeader,
        fill: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let offsets = saved.layout.byte_offsets();
        let sort = RadixSort::<K>::new(context, saved.layout.lookups)?;
        fill(&Self { gradient_rows: Shared(saved.pointer(offsets.gradient_rows)), pairs: sort.input() })?;
        // SAFETY: the parts have the layout's sizes, and `fill` has written the pairs.
        unsafe {
            saved.pointer::<SavedHeader>(0).write(header);
            let keys = Shared(saved.pointer::<K>(offsets.keys));
            sort.run(context, saved.layout.key_bits(), keys, Shared(saved.pointer(offsets.positions)));
        }
        Ok(())
    }

    /// # Safety
    /// `at` must be below the number of gradient rows, and no other thread may write it.
    #[inline(always)]
    unsafe fn gradient_row(&self, at: usize, start: usize, scale: f32) {
        // SAFETY: the caller's promise.
        unsafe { self.gradient_rows.at(at).write(GradientRow::new(start, scale)) }
    }

    /// # Safety
    /// `at` must be below the number of lookups, and no other thread may write it.
    #[inline(always)]
    unsafe fn pair(&self, at: usize, key: usize, position: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.pairs.at(at).write(Pair { key: K::new(key), value: position as u32 }) }
    }
}

pub(super) fn merge(context: &Context, merged: &Saved<'_>, parts: &[(&Saved<'_>, MergeOffsets)]) -> Result<()> {
    let parts = parts.iter().map(|(saved, offsets)| Ok((saved.on_host()?, *offsets))).collect::<Result<Vec<_>>>()?;
    match merged.layout.has_wide_keys() {
        true => merge_as::<u64>(context, merged, &parts),
        false => merge_as::<u32>(context, merged, &parts),
    }
}

fn merge_as<K: Key>(context: &Context, merged: &Saved<'_>, parts: &[(HostSaved<'_>, MergeOffsets)]) -> Result<()> {
    let step = parts.last().map_or(0, |(part, _)| part.header.step);
    let refused = parts.iter().all(|(part, _)| part.header.refused != 0).into();
    let no_row = merged.layout.no_row;
    Writer::<K>::run(context, merged, SavedHeader { step, refused }, |writer| {
        context.parallel_for(parts.len(), &|i| {
            let (part, offsets) = &parts[i];
            // SAFETY: the parts' offsets tile the merged lists.
            unsafe {
                for (at, row) in part.gradient_rows.iter().enumerate() {
                    writer.gradient_row(
                        offsets.gradient_rows + at,
                        offsets.elements.wrapping_add(row.start),
                        row.scale,
                    );
                }
                for (at, &position) in part.positions.iter().enumerate() {
                    // The sort looks only at the bits of `no_row`, so it would leave a larger key out of order.
                    let key = if part.header.refused == 0 { part.keys.get(at).min(no_row) } else { no_row };
                    writer.pair(offsets.lookups + at, key, offsets.gradient_rows + position as usize);
                }
            }
        });
        Ok(())
    })
}
