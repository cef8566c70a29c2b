//! The checkpoints of training.

use super::module::Location;
use super::{Attachments, EmbeddingBags, Optimizer, Plan, PlanBuilder, Slot};
use crate::file::{Entry, Kind, Reader, Writer};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Result, Tensor};
use fbgemm_tbe_common::internal::table_types::row_len;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::path::Path;

const KIND: Kind = Kind { name: "embedding_bags", version: 1 };

#[derive(Serialize, Deserialize)]
struct Description {
    plan: PlanBuilder,
    optimizer: Optimizer,
}

/// Which of the module's tensors a stored one is a part of.
#[derive(Clone, Copy)]
enum Owner {
    Step,
    Rounding,
    LearningRate,
    /// By its index among the module's slots.
    Slot(usize),
    Tables,
}

/// One tensor of the file.
struct Part {
    entry: Entry,
    owner: Owner,
    start: usize,
}

/// The file's tensors, those with larger elements first, so that each is aligned.
fn parts(plan: &Plan, optimizer: &Optimizer) -> Vec<Part> {
    let whole = |name: &str, dtype, len, owner| Part {
        entry: Entry { name: name.to_owned(), dtype, shape: vec![len] },
        owner,
        start: 0,
    };
    let mut parts = vec![
        whole("step", DType::I64, 1, Owner::Step),
        whole("rounding", DType::I64, 2, Owner::Rounding),
        whole("learning_rate", DType::F32, 1, Owner::LearningRate),
    ];
    let per_table = |name: &str, dtype, owner, per_element: bool| {
        let part = |(t, table): (usize, &fbgemm_tbe_common::internal::TableLayout)| {
            let shape = if per_element { vec![table.rows, row_len(dtype, table.dim)] } else { vec![table.rows] };
            let start = if per_element { table.start_in(dtype) } else { table.first_row };
            Part { entry: Entry { name: format!("tables.{t}.{name}"), dtype, shape }, owner, start }
        };
        plan.table_layouts().iter().enumerate().map(part).collect::<Vec<_>>()
    };
    let slots = Slot::ALL.iter().filter_map(|&slot| Some((slot, optimizer.slot_len(slot, plan)?)));
    for (i, (slot, len)) in slots.enumerate() {
        match slot {
            Slot::MaxCounter => parts.push(whole(slot.name(), DType::F32, 1, Owner::Slot(i))),
            _ => parts.extend(per_table(slot.name(), optimizer.slot_dtype(slot), Owner::Slot(i), len != plan.rows())),
        }
    }
    parts.extend(per_table("weights", plan.table_dtype(), Owner::Tables, true));
    parts.sort_by_key(|part| Reverse(part.entry.dtype.size()));
    parts
}

/// What a file has been found to hold.
struct Contents {
    plan: Plan,
    optimizer: Optimizer,
    /// Each tensor, and its number in the file.
    parts: Vec<(Part, usize)>,
}

fn contents(reader: &Reader) -> Result<Contents> {
    reader.describe(&KIND, |Description { plan, optimizer }| {
        let plan = optimizer.check().and_then(|()| plan.build()).map_err(|error| reader.damaged(error))?;
        let mut found = Vec::new();
        for part in parts(&plan, &optimizer) {
            let number = reader.find(&part.entry)?;
            found.push((part, number));
        }
        Ok(Contents { plan, optimizer, parts: found })
    })
}

/// What serving reads of a checkpoint of training.
#[cfg(feature = "tbe-inference")]
pub(crate) struct Trained {
    pub(crate) plan: Plan,
    pub(crate) optimizer: Optimizer,
    pub(crate) step: i64,
    /// The number of each table's tensor.
    pub(crate) tensors: Vec<usize>,
}

#[cfg(feature = "tbe-inference")]
pub(crate) fn trained(reader: &Reader) -> Result<Trained> {
    let Contents { plan, optimizer, parts } = contents(reader)?;
    let mut step = [0i64];
    let mut tensors = Vec::new();
    for (part, number) in parts {
        match part.owner {
            Owner::Step => reader.load(number, &Context::cpu(), (&mut step[..]).into())?,
            Owner::Tables => tensors.push(number),
            _ => {}
        }
    }
    Ok(Trained { plan, optimizer, step: step[0], tensors })
}

impl EmbeddingBags {
    /// Saves the plan, the tables and all optimizer state, so that training resumes bit for bit.
    ///
    /// The file is written beside `path` and renamed over it once it is on disk: `path` always holds a whole
    /// checkpoint.
    ///
    /// # Errors
    /// Also with bad data that a GPU has met and not yet reported. Nothing is written then, and the next call saves.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &Attachments::new())
    }

    /// As [`EmbeddingBags::save`], with attachments.
    pub fn save_with(&self, path: impl AsRef<Path>, attachments: &Attachments) -> Result<()> {
        validate::named("save", || {
            self.flush()?;
            self.context.check()?;
            let with_view = |Part { entry, owner, start }| {
                self.owned(owner).view().narrow(0, start, entry.len()).map(|view| (entry, view))
            };
            let tensors = parts(&self.plan, &self.optimizer).into_iter().map(with_view).collect::<Result<_>>()?;
            let description = Description { plan: self.plan.to_builder(), optimizer: self.optimizer };
            Writer::save(path.as_ref(), &KIND, description, &self.context, tensors, attachments)
        })
    }

    /// Loads a checkpoint onto the context's device, whichever device saved it.
    ///
    /// # Errors
    /// [`ErrorKind::Format`](crate::ErrorKind::Format) if the file is damaged or cut short, is not such a checkpoint,
    /// or is from a newer release.
    pub fn load(context: &Context, path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(context, path).map(|(bags, _)| bags)
    }

    /// As [`EmbeddingBags::load`], and also returns the attachments.
    pub fn load_with(context: &Context, path: impl AsRef<Path>) -> Result<(Self, Attachments)> {
        Self::read_from(context, path.as_ref(), Location::Device)
    }

    pub(super) fn read_from(context: &Context, path: &Path, location: Location) -> Result<(Self, Attachments)> {
        validate::named("load", || {
            let reader = Reader::open(path)?;
            let Contents { plan, optimizer, parts } = contents(&reader)?;
            let mut bags = Self::zeros(context, plan, optimizer, location)?;
            let mut read: Vec<_> = reader.attached().into_iter().map(|(_, number)| number).collect();
            for (Part { entry, owner, start }, number) in parts {
                reader.load(number, context, bags.owned_mut(owner).view_mut().slice(start, entry.len())?)?;
                read.push(number);
            }
            reader.verify_except(read)?;
            Ok((bags, reader.attachments()?))
        })
    }

    fn owned(&self, owner: Owner) -> &Tensor {
        match owner {
            Owner::Step => &self.training.step,
            Owner::Rounding => &self.training.rounding,
            Owner::LearningRate => &self.training.learning_rate,
            Owner::Slot(i) => &self.slots[i].values,
            Owner::Tables => &self.tables,
        }
    }

    fn owned_mut(&mut self, owner: Owner) -> &mut Tensor {
        match owner {
            Owner::Step => &mut self.training.step,
            Owner::Rounding => &mut self.training.rounding,
            Owner::LearningRate => &mut self.training.learning_rate,
            Owner::Slot(i) => &mut self.slots[i].values,
            Owner::Tables => &mut self.tables,
        }
    }
}
