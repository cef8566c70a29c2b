//! FBGEMM's lookups in the cache, which return their output.

use super::lxu::if_enabled;
use crate::arguments::{OperatorName, TensorArg, TensorArgMut};
use crate::borrows::Borrows;
use crate::shim;
use crate::tensor::TorchTensor;
use fbgemm::cache::internal::lxu;
use fbgemm::{Context, DType, Error, Result, View};
use fbgemm_segments::Operator;
use fbgemm_torch_macros::operator;
use std::num::NonZeroU64;

/// The location of a key that the cache lacks.
const MISSING: i32 = -1;

fn all_missing(keys: TensorArg) -> Result<TorchTensor> {
    let shape = keys.tensor.geometry(keys.name)?.shape;
    TorchTensor::full(keys.tensor.torch_device(keys.name)?, shim::code(DType::I32)?, &shape, MISSING)
}

#[operator(fbgemm)]
fn lxu_cache_lookup(
    context: &Context,
    name: OperatorName,
    borrows: &Borrows,
    linear_cache_indices: TensorArg,
    lxu_cache_state: View,
    #[default(-1)] invalid_index: i64,
    #[default(false)] gather_cache_stats: bool,
    #[default(None)] uvm_cache_stats: Option<TensorArgMut>,
    #[default(None)] num_uniq_cache_indices: Option<View>,
    #[default(None)] lxu_cache_locations_output: Option<TensorArgMut>,
) -> Result<TorchTensor> {
    let keys = linear_cache_indices.view()?;
    let stats = if_enabled(gather_cache_stats, "uvm_cache_stats", uvm_cache_stats)?;
    let output = match lxu_cache_locations_output {
        Some(given) => given.tensor.try_clone()?,
        None => all_missing(linear_cache_indices)?,
    };
    let locations = borrows.view_mut("lxu_cache_locations_output", &output)?;
    let op = Operator { context, name };
    lxu::lookup(&op, keys, num_uniq_cache_indices, lxu_cache_state, invalid_index, stats, locations)?;
    Ok(output)
}

#[operator(fbgemm)]
fn direct_mapped_lxu_cache_lookup(
    context: &Context,
    name: OperatorName,
    borrows: &Borrows,
    linear_cache_indices: TensorArg,
    lxu_cache_state: View,
    #[default(-1)] invalid_index: i64,
    #[default(false)] gather_cache_stats: bool,
    #[default(None)] uvm_cache_stats: Option<TensorArgMut>,
) -> Result<TorchTensor> {
    let keys = linear_cache_indices;
    let stats = uvm_cache_stats;
    lxu_cache_lookup(
        context,
        name,
        borrows,
        keys,
        lxu_cache_state,
        invalid_index,
        gather_cache_stats,
        stats,
        None,
        None,
    )
}

/// The set that a key belongs to, among `C`.
#[operator(fbgemm, composite)]
fn lxu_cache_slot(h_in: i64, C: i64) -> Result<i64> {
    let sets = u64::try_from(C).ok().and_then(NonZeroU64::new).ok_or_else(|| Error::invalid("C", "at least 1", C))?;
    Ok(lxu::set_of(h_in, sets) as i64)
}
