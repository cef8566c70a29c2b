//! Checks the shapes of the batches, and works out where each goes in the results.

use fbgemm_core::internal::validate::{self, INDICES};
use fbgemm_core::{DType, Error, Result, Tensor, View};
use fbgemm_segments::Operator;
use fbgemm_segments::check::Violation;

const INDICES_LIST: &str = "indices_list";
const WEIGHTS: &str = "per_sample_weights";
/// The most indices of all batches, and the most bags.
const LIMIT: usize = i32::MAX as usize;

/// What a list of integers holds.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) enum ListKind {
    Indices,
    Offsets,
    Lengths,
}

impl ListKind {
    fn argument(self) -> &'static str {
        match self {
            Self::Indices => INDICES_LIST,
            Self::Offsets => "offsets_list",
            Self::Lengths => "lengths_list",
        }
    }
}

/// What is wrong with a list.
#[repr(u32)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) enum ListFault {
    TooLow,
    TooHigh,
    SumTooHigh,
}

impl ListFault {
    /// The error for this fault in a list of a batch.
    pub fn error(self, kind: ListKind, batch: usize, position: usize, found: i64, bound: i64) -> Error {
        describe([(batch as i64) << 8 | (kind as i64) << 4 | self as i64, position as i64, found, bound])
    }
}

/// The error for a fault report, whose first number is `batch << 8 | kind << 4 | fault`.
pub(super) fn describe([what, position, found, bound]: [i64; 4]) -> Error {
    let kind = [ListKind::Indices, ListKind::Offsets, ListKind::Lengths][(what >> 4 & 3) as usize];
    let name = format!("{}[{}]", kind.argument(), what >> 8);
    let fault = what & 15;
    if fault == ListFault::SumTooHigh as i64 {
        return Error::bad_argument(
            &name,
            format_args!("`{name}` adds up to {found}, but its batch has {bound} indices"),
        );
    }
    let violation = if fault == ListFault::TooLow as i64 { Violation::AtLeast } else { Violation::AtMost };
    violation.error(&name, position as usize, found, bound)
}

// The bits of `Batch::flags`.
pub(super) const WIDE_INDICES: u32 = 1;
pub(super) const WIDE_BAGS: u32 = 2;
/// A closing offset follows those of the bags.
pub(super) const CLOSED: u32 = 4;

/// One batch's contiguous lists. It is small, since a GPU gets it in a kernel's parameter.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) struct Batch {
    pub indices: *const u8,
    /// Offsets or lengths.
    pub bags: *const u8,
    /// Null stands for ones.
    pub weights: *const f32,
    /// The indices of the batches before this one.
    pub first_index: u32,
    pub index_count: u32,
    /// Where its bags start in the result.
    pub first_bag: u32,
    pub bag_count: u32,
    pub flags: u32,
    /// For a GPU: the blocks of the launch that earlier batches take.
    pub first_block: u32,
}

// SAFETY: the lists are only read.
unsafe impl Sync for Batch {}

/// The arguments, with a list for each batch.
pub(super) struct Lists<'a> {
    pub indices: &'a [View<'a>],
    /// Offsets if there is `include_last_offsets`, and else lengths.
    pub bags: &'a [View<'a>],
    pub weights: &'a [View<'a>],
    pub include_last_offsets: Option<&'a [bool]>,
    pub batch_size: Option<usize>,
}

/// The batches, and what they have in all.
#[derive(Default)]
pub(super) struct Plan {
    pub batches: Vec<Batch>,
    pub indices: usize,
    pub bags: usize,
    pub is_weighted: bool,
    /// Of the lists that have strides.
    copies: Vec<Tensor>,
}

impl Plan {
    fn address(&mut self, op: &Operator<'_>, list: &View<'_>) -> Result<*const u8> {
        if list.is_contiguous() {
            return Ok(list.as_ptr());
        }
        let copy = op.copy(*list)?;
        let address = copy.view().as_ptr();
        self.copies.push(copy);
        Ok(address)
    }
}

impl Lists<'_> {
    pub fn bags_kind(&self) -> ListKind {
        if self.include_last_offsets.is_some() { ListKind::Offsets } else { ListKind::Lengths }
    }

    pub fn plan(&self, op: &Operator<'_>) -> Result<Plan> {
        self.check_counts()?;
        let mut plan = Plan { batches: Vec::with_capacity(self.indices.len()), ..Plan::default() };
        for number in 0..self.indices.len() {
            self.add_batch(op, number, &mut plan)?;
        }
        Ok(plan)
    }

    fn check_counts(&self) -> Result<()> {
        let batches = self.indices.len();
        if batches == 0 {
            return Err(Error::bad_argument(INDICES_LIST, "`indices_list` needs at least one tensor, but is empty"));
        }
        let one_per_batch = |name: &str, len: usize| {
            if len == batches {
                return Ok(());
            }
            Err(Error::bad_argument(name, format_args!("`{name}` has {len} entries, but `indices_list` has {batches}")))
        };
        one_per_batch(self.bags_kind().argument(), self.bags.len())?;
        one_per_batch(WEIGHTS, self.weights.len())?;
        one_per_batch("include_last_offsets", self.include_last_offsets.map_or(batches, <[bool]>::len))?;
        let total = self.indices.iter().fold(0usize, |total, indices| total.saturating_add(indices.len()));
        if total > LIMIT {
            let sentence = format_args!("`{INDICES_LIST}` has {total} indices in all, over the limit of 2^31 - 1");
            return Err(Error::bad_argument(INDICES_LIST, sentence));
        }
        Ok(())
    }

    fn add_batch(&self, op: &Operator<'_>, number: usize, plan: &mut Plan) -> Result<()> {
        let name = self.bags_kind().argument();
        let indices = &self.indices[number];
        let bags = &self.bags[number];
        let weights = &self.weights[number];
        validate::vector(INDICES_LIST, indices, INDICES, op)?;
        validate::vector(name, bags, INDICES, op)?;
        if !weights.is_empty() {
            validate::vector(WEIGHTS, weights, &[DType::F32], op)?;
            validate::len(WEIGHTS, weights, indices.len())?;
        }
        if self.bags_kind() == ListKind::Offsets && bags.is_empty() && !indices.is_empty() {
            let sentence = format_args!("`{name}[{number}]` has no bag for its {} indices", indices.len());
            return Err(Error::bad_argument(name, sentence));
        }
        let is_closed = !bags.is_empty() && self.include_last_offsets.is_some_and(|closed| closed[number]);
        let bag_count = bags.len() - usize::from(is_closed);
        let padded_bags = self.batch_size.unwrap_or(bag_count);
        if padded_bags < bag_count {
            return Err(Error::invalid("batch_size", format_args!("at least {bag_count}"), padded_bags));
        }
        if padded_bags > LIMIT - plan.bags {
            let name = if self.batch_size.is_some() { "batch_size" } else { name };
            let sentence = format_args!("`{name}` gives batch {number} {padded_bags} bags, and all may have 2^31 - 1");
            return Err(Error::bad_argument(name, sentence));
        }

        let flag = |bit: u32, is_set: bool| if is_set { bit } else { 0 };
        let batch = Batch {
            indices: plan.address(op, indices)?,
            bags: plan.address(op, bags)?,
            weights: if weights.is_empty() { std::ptr::null() } else { plan.address(op, weights)?.cast() },
            first_index: plan.indices as u32,
            index_count: indices.len() as u32,
            first_bag: plan.bags as u32,
            bag_count: bag_count as u32,
            flags: flag(WIDE_INDICES, indices.dtype() == DType::I64)
                | flag(WIDE_BAGS, bags.dtype() == DType::I64)
                | flag(CLOSED, is_closed),
            first_block: 0,
        };
        plan.batches.push(batch);
        plan.indices += indices.len();
        plan.bags += padded_bags;
        plan.is_weighted |= !weights.is_empty();
        Ok(())
    }
}
