//! The groups of the rows that an NVFP4 quantizer reads. `stacked.cuh` is the GPU's side.

use crate::stack::{RowPlaces, scale_rows};
use fbgemm_core::{Error, Result, View};
#[cfg(feature = "gpu")]
use fbgemm_segments::DeviceInts;
use fbgemm_segments::check::{index, within};
use fbgemm_segments::{Ints, Operator};

/// Lists of the right lengths, whose values are checked as they are read.
pub(super) struct Stack<'a> {
    places: RowPlaces<Ints<'a>>,
    /// The rows of the swizzled scales.
    pub scale_rows: usize,
    /// 0 if all groups have one global scale, and else 1.
    global_stride: usize,
}

impl<'a> Stack<'a> {
    pub fn new(op: &Operator<'_>, places: RowPlaces<View<'a>>, rows: usize, global_scales: usize) -> Result<Self> {
        let starts = Ints::offsets(op, "starting_row_after_padding", places.starts)?;
        let groups = Ints::new(op, "belong_indices", places.groups)?;
        let within = Ints::new(op, "row_within_tensor", places.within)?;
        groups.require_len(rows)?;
        within.require_len(rows)?;
        let count = starts.len() - 1;
        if global_scales != 1 && global_scales != count.max(1) {
            let expected = format_args!("one number, or one for each of the {count} groups");
            return Err(Error::invalid("global_scale", expected, format_args!("{global_scales} numbers")));
        }
        Ok(Self {
            places: RowPlaces { starts, groups, within },
            scale_rows: scale_rows(rows, count)?,
            global_stride: usize::from(global_scales > 1),
        })
    }

    pub fn group_of(&self, row: usize) -> Result<usize> {
        let groups = &self.places.groups;
        index(groups.name(), row, groups.host()?.get(row), self.places.starts.len())
    }

    /// Which global scale a group has. The rows after the last group have none.
    pub fn global_index(&self, group: usize) -> Option<usize> {
        (group + 1 < self.places.starts.len()).then_some(group * self.global_stride)
    }

    pub fn scale_row(&self, group: usize, row: usize) -> Result<usize> {
        let RowPlaces { starts, within: offsets, .. } = &self.places;
        let last = self.scale_rows - 1;
        let start = within(starts.name(), group, starts.host()?.get(group), 0, last)?;
        Ok(start + within(offsets.name(), row, offsets.host()?.get(row), 0, last - start)?)
    }

    #[cfg(feature = "gpu")]
    pub fn device(&self) -> DeviceStack {
        DeviceStack {
            starts: self.places.starts.device(),
            groups: self.places.groups.device(),
            within: self.places.within.device(),
            scale_rows: self.scale_rows as u32,
            global_stride: self.global_stride as u32,
        }
    }
}

#[cfg(feature = "gpu")]
#[repr(C)]
#[derive(fbgemm_codegen::DeviceType)]
pub(super) struct DeviceStack {
    starts: DeviceInts,
    groups: DeviceInts,
    within: DeviceInts,
    scale_rows: u32,
    global_stride: u32,
}

#[cfg(feature = "gpu")]
impl DeviceStack {
    pub const NONE: Self = Self {
        starts: DeviceInts::NONE,
        groups: DeviceInts::NONE,
        within: DeviceInts::NONE,
        scale_rows: 0,
        global_stride: 0,
    };
}
