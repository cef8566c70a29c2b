//! Checkpoints: one safetensors file, which `docs/checkpoints.md` describes.

mod read;
mod write;

use super::{EmbeddingBags, Optimizer, Plan, PlanBuilder, Slot};
use fbgemm_core::{Context, DType, Error, ErrorKind, Result, Tensor, validate};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;

/// The key of the file's metadata that holds its [`Description`].
const KEY: &str = "fbgemm-rs";
const KIND: &str = "embedding_bags";
const VERSION: u64 = 1;
const ATTACHMENT_PREFIX: &str = "attachments.";
/// The elements that pass through the host at a time.
const STAGE: usize = 1 << 22;

/// Named bytes of your own, such as a vocabulary, that are saved in the same file as a module.
pub type Attachments = BTreeMap<String, Vec<u8>>;

#[derive(Serialize, Deserialize)]
struct Description {
    kind: String,
    version: u64,
    plan: PlanBuilder,
    optimizer: Optimizer,
}

/// Which of the module's tensors a stored one is a part of.
#[derive(Clone, Copy)]
enum Owner {
    Step,
    Rounding,
    LearningRate,
    /// By its place among the module's slots.
    Slot(usize),
    Tables,
}

/// One tensor of the file.
struct Part {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    owner: Owner,
    start: usize,
}

impl Part {
    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn stored_dtype(&self) -> Dtype {
        match self.dtype {
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::BF16,
            DType::I64 => Dtype::I64,
            _ => Dtype::F32,
        }
    }

    /// The start in the owner and the length of each piece that is staged on the host.
    fn pieces(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.len()).step_by(STAGE).map(|done| (self.start + done, STAGE.min(self.len() - done)))
    }
}

/// The file's tensors, those with larger elements first, so that each is aligned.
fn parts(plan: &Plan, optimizer: &Optimizer) -> Vec<Part> {
    let whole =
        |name: &str, dtype, len, owner| Part { name: name.to_owned(), dtype, shape: vec![len], owner, start: 0 };
    let mut parts = vec![
        whole("step", DType::I64, 1, Owner::Step),
        whole("rounding", DType::I64, 2, Owner::Rounding),
        whole("learning_rate", DType::F32, 1, Owner::LearningRate),
    ];
    let per_table = |name: &str, dtype, owner, per_element: bool| {
        let part = |(t, table): (usize, &fbgemm_tbe_common::TableLayout)| {
            let (shape, start) = if per_element {
                (vec![table.rows, table.dim], table.start)
            } else {
                (vec![table.rows], table.first_row)
            };
            Part { name: format!("tables.{t}.{name}"), dtype, shape, owner, start }
        };
        plan.table_layouts().iter().enumerate().map(part).collect::<Vec<_>>()
    };
    let slots = Slot::ALL.iter().filter_map(|&slot| Some((slot, optimizer.slot_len(slot, plan)?)));
    for (i, (slot, len)) in slots.enumerate() {
        match slot {
            Slot::MaxCounter => parts.push(whole(slot.name(), DType::F32, 1, Owner::Slot(i))),
            _ => parts.extend(per_table(slot.name(), DType::F32, Owner::Slot(i), len != plan.rows())),
        }
    }
    parts.extend(per_table("weights", plan.table_dtype(), Owner::Tables, true));
    parts
}

fn io_error(action: &str, path: &Path, error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format_args!("cannot {action} {}: {error}", path.display()))
}

impl EmbeddingBags {
    /// Saves the plan, the tables and all optimizer state, so that training resumes bit for bit.
    ///
    /// The file is written beside `path` and renamed over it once it is on disk: `path` always holds a whole checkpoint.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &Attachments::new())
    }

    /// As [`EmbeddingBags::save`], with attachments.
    pub fn save_with(&self, path: impl AsRef<Path>, attachments: &Attachments) -> Result<()> {
        validate::operator("save", || write::write(self, path.as_ref(), attachments))
    }

    /// Loads a checkpoint onto the context's device, whichever device saved it.
    ///
    /// # Errors
    /// [`ErrorKind::Format`] if the file is cut short, is not such a checkpoint, or is from a newer release.
    pub fn load(context: &Context, path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(context, path).map(|(bags, _)| bags)
    }

    /// As [`EmbeddingBags::load`], and also returns the attachments.
    pub fn load_with(context: &Context, path: impl AsRef<Path>) -> Result<(Self, Attachments)> {
        validate::operator("load", || read::read(context, path.as_ref()))
    }

    fn owned(&self, owner: Owner) -> &Tensor {
        match owner {
            Owner::Step => &self.step,
            Owner::Rounding => &self.rounding,
            Owner::LearningRate => &self.learning_rate,
            Owner::Slot(i) => &self.slots[i].1,
            Owner::Tables => &self.tables,
        }
    }

    fn owned_mut(&mut self, owner: Owner) -> &mut Tensor {
        match owner {
            Owner::Step => &mut self.step,
            Owner::Rounding => &mut self.rounding,
            Owner::LearningRate => &mut self.learning_rate,
            Owner::Slot(i) => &mut self.slots[i].1,
            Owner::Tables => &mut self.tables,
        }
    }
}
