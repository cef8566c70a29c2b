//! What is fixed for a training module, as an operator's argument.
//!
//! A schema cannot hold an object, so it goes by a number. That is a hash of the description, so that compiled graphs
//! which another process has cached still mean the same tables. It is never stored.

use crate::handles::Handles;
use fbgemm::tbe::{Optimizer, Plan};
use fbgemm::{Error, Result};
use fbgemm_tbe_common::internal::Placement;
use std::sync::Arc;

pub static STEPS: Handles<Description> = Handles::new();

pub struct Description {
    pub plan: Plan,
    pub optimizer: Optimizer,
    /// Which tables are in the second buffer, if there are two.
    pub placement: Option<Placement>,
    /// Whether state with a value per element is divided in the same way.
    pub splits_state: bool,
    /// What it was made from, to tell it from another with the same hash.
    pub text: String,
}

pub fn find(handle: i64) -> Result<Arc<Description>> {
    STEPS.find(handle).ok_or_else(|| Error::invalid("step", "the handle of a module that still exists", handle))
}
