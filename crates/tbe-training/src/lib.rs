//! The training step, written once, wherever the rows live. Internal to the fbgemm-rs crates.
//!
//! ```text
//! EmbeddingBags     StoredBags     the PyTorch modules      own the tensors
//!        \              |              /
//!                     Step                                  decay, lookup, gradients, periodic work, update
//!        /              |              \
//!    Resident        Cached          Stored                 sources of rows: `ReadRows` and `WriteRows`
//! ```
//!
//! A source finds a batch's rows and their optimizer state, and hands them to the step as kernels reach them. It knows
//! nothing of optimizers, and the step nothing of where rows are. [`Training`] owns all else that training carries
//! forward.
#![doc(hidden)]
#![allow(missing_docs)]

mod average;
mod resident;
mod source;
mod step;
mod training;

pub use average::Average;
pub use fbgemm_tbe_common::internal::saved::Hold;
pub use fbgemm_tbe_training_backward::internal::{Extent, Hyper, Progress, Slots, Upcoming};
pub use resident::{Resident, ResidentMut};
pub use source::{Access, Backward, ReadRows, Reading, WriteRows, Writing};
pub use step::{Carried, Step};
pub use training::{Counts, Training};
