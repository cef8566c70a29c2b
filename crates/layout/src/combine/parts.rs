//! Checks the shapes of the batches, and works out which words of which result each list fills.

use fbgemm_core::internal::validate::{self, INDICES};
use fbgemm_core::{DType, Device, Error, Result, View};
use fbgemm_segments::check::Violation;
use fbgemm_segments::{Ints, Operator};

/// What a list holds.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) enum ListKind {
    Indices,
    Offsets,
    Lengths,
    Weights,
}

impl ListKind {
    const ALL: [Self; 4] = [Self::Indices, Self::Offsets, Self::Lengths, Self::Weights];

    fn argument(self) -> &'static str {
        match self {
            Self::Indices => "indices_list",
            Self::Offsets => "offsets_list",
            Self::Lengths => "lengths_list",
            Self::Weights => "per_sample_weights",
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
    WrongSum,
}

/// One list, and the words of a result that it fills. Those run up to the next part's first.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) struct Part {
    #[cfg_attr(feature = "gpu", device(as = "const void*"))]
    pub from: usize,
    #[cfg_attr(feature = "gpu", device(as = "u32*"))]
    pub to: usize,
    pub stride: usize,
    /// The elements of the list.
    pub count: usize,
    /// The elements that are copied: all but a closing offset. The other words get the filler.
    pub copied: usize,
    /// The words of the parts before this one.
    pub first: usize,
    /// The number of the batch's indices.
    pub batch_indices: usize,
    /// A [`ListKind`].
    pub kind: u32,
    /// Whether the elements are `i64`.
    pub wide: u32,
    pub batch: u32,
    /// Added to each element.
    pub shift: u32,
    pub filler: u32,
    pub unused: u32,
}

impl Part {
    pub fn kind(&self) -> ListKind {
        ListKind::ALL[self.kind as usize]
    }

    pub fn error(&self, fault: ListFault, position: usize, found: i64, bound: i64) -> Error {
        let what = i64::from(self.batch) << 8 | i64::from(self.kind) << 4 | fault as i64;
        describe([what, position as i64, found, bound])
    }
}

/// The error for a fault report, whose first number is `batch << 8 | kind << 4 | fault`.
pub(super) fn describe([what, position, found, bound]: [i64; 4]) -> Error {
    let kind = ListKind::ALL[(what >> 4 & 3) as usize];
    let name = format!("{}[{}]", kind.argument(), what >> 8);
    let fault = what & 15;
    if fault == ListFault::WrongSum as i64 {
        return Error::bad_argument(
            &name,
            format_args!("`{name}` adds up to {found}, but its batch has {bound} indices"),
        );
    }
    let violation = if fault == ListFault::TooLow as i64 { Violation::AtLeast } else { Violation::AtMost };
    violation.error(&name, position as usize, found, bound)
}

/// The parts of one result, whose `first` count from its start, and its length.
#[derive(Default)]
pub(super) struct PlannedOutput {
    pub parts: Vec<Part>,
    pub len: usize,
}

impl PlannedOutput {
    fn push(&mut self, part: Part, words: usize) {
        self.parts.push(Part { first: self.len, ..part });
        self.len = self.len.saturating_add(words);
    }
}

#[derive(Default)]
pub(super) struct Plan {
    pub indices: PlannedOutput,
    pub bags: PlannedOutput,
    pub weights: PlannedOutput,
}

/// The arguments, with a list for each batch.
pub(super) struct Batches<'a> {
    pub indices: &'a [View<'a>],
    /// Offsets if there is `include_last_offsets`, and else lengths.
    pub bags: &'a [View<'a>],
    pub weights: &'a [View<'a>],
    pub include_last_offsets: Option<&'a [bool]>,
    pub batch_size: Option<usize>,
}

impl Batches<'_> {
    pub fn plan(&self, op: &Operator<'_>) -> Result<Plan> {
        self.check_counts()?;
        let weighted = self.weights.iter().any(|weights| !weights.is_empty());
        let name = ListKind::Indices.argument();
        let total = self.indices.iter().fold(0usize, |total, indices| total.saturating_add(indices.len()));
        if total > i32::MAX as usize {
            return Err(Error::bad_argument(
                name,
                format_args!("`{name}` has {total} indices in all, over the limit of 2^31 - 1"),
            ));
        }
        let mut plan = Plan::default();
        let mut paddings = Vec::new();
        for (batch, indices) in self.indices.iter().enumerate() {
            validate::vector(name, indices, INDICES, op)?;
            let used = self.used_indices(op, batch)?;
            let indices_before = plan.indices.len;
            plan.indices.push(self.whole_list(ListKind::Indices, batch, &indices.narrow(0, 0, used)?), used);
            if used < indices.len() {
                paddings.push((batch, indices.narrow(0, used, indices.len() - used)?));
            }

            self.plan_bags(op, batch, indices_before, used, &mut plan.bags)?;

            let weights = &self.weights[batch];
            if !weights.is_empty() {
                validate::vector(ListKind::Weights.argument(), weights, &[DType::F32], op)?;
                validate::len(ListKind::Weights.argument(), weights, indices.len())?;
            }
            let count = weights.len().min(used);
            let whole = self.whole_list(ListKind::Weights, batch, weights);
            let part = Part { filler: 1f32.to_bits(), count, copied: count, ..whole };
            plan.weights.push(part, if weighted { used } else { 0 });
        }
        for (batch, padding) in paddings {
            plan.indices.push(self.whole_list(ListKind::Indices, batch, &padding), padding.len());
        }
        // The last batch's filler runs on through the padding.
        if weighted {
            plan.weights.len = total;
        }
        Ok(plan)
    }

    /// The indices of a batch that are no padding. A closing offset that is out of range is reported with the others.
    fn used_indices(&self, op: &Operator<'_>, batch: usize) -> Result<usize> {
        let all = self.indices[batch].len();
        let offsets = self.bags[batch];
        let is_closed = self.include_last_offsets.is_some_and(|closed| closed[batch]);
        // Reading a GPU's offsets would wait once for each batch, so there padding is reported as a bad closing offset.
        let may_be_padded = is_closed && self.batch_size.is_none() && op.device() == Device::Cpu;
        if !may_be_padded || offsets.is_empty() {
            return Ok(all);
        }
        let closing = Ints::vector(op, ListKind::Offsets.argument(), offsets)?.read(op, offsets.len() - 1)?;
        Ok(usize::try_from(closing).map_or(all, |closing| closing.min(all)))
    }

    fn bags_kind(&self) -> ListKind {
        if self.include_last_offsets.is_some() { ListKind::Offsets } else { ListKind::Lengths }
    }

    fn check_counts(&self) -> Result<()> {
        let batches = self.indices.len();
        if batches == 0 {
            return Err(Error::bad_argument("indices_list", "`indices_list` needs at least one tensor, but is empty"));
        }
        let one_per_batch = |name: &str, len: usize| {
            if len == batches {
                return Ok(());
            }
            Err(Error::bad_argument(name, format_args!("`{name}` has {len} entries, but `indices_list` has {batches}")))
        };
        one_per_batch(self.bags_kind().argument(), self.bags.len())?;
        one_per_batch(ListKind::Weights.argument(), self.weights.len())?;
        one_per_batch("include_last_offsets", self.include_last_offsets.map_or(batches, <[bool]>::len))
    }

    fn plan_bags(
        &self,
        op: &Operator<'_>,
        batch: usize,
        indices_before: usize,
        indices: usize,
        output: &mut PlannedOutput,
    ) -> Result<()> {
        let kind = self.bags_kind();
        let name = kind.argument();
        let list = &self.bags[batch];
        validate::vector(name, list, INDICES, op)?;
        let is_closed = self.include_last_offsets.is_some_and(|closed| closed[batch]);
        let bags = list.len().saturating_sub(is_closed.into());
        let mut words = self.batch_size.unwrap_or(bags);
        if words < bags {
            return Err(Error::invalid("batch_size", format_args!("at least {bags}"), words));
        }
        if bags == 0 && indices > 0 {
            return Err(Error::bad_argument(
                name,
                format_args!("`{name}[{batch}]` has no bag for its {indices} indices"),
            ));
        }
        let mut part = Part { copied: bags, batch_indices: indices, ..self.whole_list(kind, batch, list) };
        if kind == ListKind::Offsets {
            part.shift = indices_before as u32;
            part.filler = (indices_before + indices) as u32;
            // The last batch also writes the closing offset.
            words = words.saturating_add((batch + 1 == self.indices.len()).into());
        }
        output.push(part, words);
        Ok(())
    }

    /// A part that copies all of `list` unchanged, and has no destination yet.
    fn whole_list(&self, kind: ListKind, batch: usize, list: &View<'_>) -> Part {
        Part {
            from: list.as_ptr().expose_provenance(),
            to: 0,
            stride: list.strides().first().copied().unwrap_or(1),
            count: list.len(),
            copied: list.len(),
            first: 0,
            batch_indices: self.indices[batch].len(),
            kind: kind as u32,
            wide: (list.dtype() == DType::I64).into(),
            batch: batch as u32,
            shift: 0,
            filler: 0,
            unused: 0,
        }
    }
}
