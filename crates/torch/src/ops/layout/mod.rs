//! The operators of fbgemm-layout.

mod combine;
mod permute;
mod regroup;
