//! The operators of fbgemm-layout.

mod combine;
mod gather;
mod permute;
mod regroup;
