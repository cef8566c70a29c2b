//! Zero-collision hashing, and pruning.

use super::{number, size};
use crate::call::Call;
use crate::slots::ScalarType;
use crate::stack::{Operator, operators};
use crate::tensor::TorchTensor;
use fbgemm::pruning::{self, Eviction, Feature, Keep, Probing, Pruned, Slots};
use fbgemm::{Context, DType, Error, Result, Tensor};
use fbgemm_segments::Ints;

pub static GROUPS: &[&[Operator]] = &[OPERATORS];

type T = TorchTensor;

/// `flags` say whether to wrap, to fall back, and to name ids by their remainder.
fn probing<'a>(
    call: &Call,
    [reach, reserved]: [i64; 2],
    flags: [bool; 3],
    [starts, sizes]: &'a [Option<T>; 2],
) -> Result<Probing<'a>> {
    let probing = Probing::new(size("max_probe", reach)?)
        .with_reserved(size("num_reserved_slots", reserved)?)
        .by_remainder(flags[2]);
    let probing = if flags[0] { probing } else { probing.without_wrapping() };
    let probing = if flags[1] { probing } else { probing.without_fallback() };
    Ok(probing.with_parts(call.optional("offsets", starts)?, call.optional("local_sizes", sizes)?))
}

/// The sizes in a tensor on the CPU.
fn listed(call: &Call, name: &'static str, tensor: &T) -> Result<Vec<usize>> {
    let op = fbgemm_segments::Operator { context: &Context::cpu(), name };
    Ints::vector(&op, name, call.view(name, tensor)?)?.to_vec(&op)?.into_iter().map(|value| size(name, value)).collect()
}

operators! {
    // Python's `zero_collision_hash` calls one of these two.
    fbgemm_rs "(Tensor input, Tensor identities, int max_probe, int reserved, bool wraps, bool fallback, bool by_remainder, \
        Tensor? offsets, Tensor? local_sizes) -> Tensor"
    fn zch_find(
        ids: T, identities: T, reach: i64, reserved: i64, wraps: bool, fallback: bool, by_remainder: bool, starts: Option<T>,
        sizes: Option<T>,
    ) -> Result<Tensor> {
        let (call, parts) = (Call::on("input", &ids)?, [starts, sizes]);
        let probing = probing(&call, [reach, reserved], [wraps, fallback, by_remainder], &parts)?;
        pruning::find_slots(&call.context, call.view("identities", &identities)?, call.view("input", &ids)?, probing)
    }

    fbgemm_rs "(Tensor input, Tensor(a!) identities, int max_probe, int reserved, bool wraps, bool fallback, bool by_remainder, \
        Tensor? offsets, Tensor? local_sizes, Tensor(b!)? metadata, Tensor? input_metadata, int threshold, bool oldest, \
        Tensor? draws, int bound, Tensor(c!)? counts) -> (Tensor, Tensor)"
    fn zch_take(
        ids: T, identities: T, reach: i64, reserved: i64, wraps: bool, fallback: bool, by_remainder: bool, starts: Option<T>,
        sizes: Option<T>, stamps: Option<T>, given: Option<T>, threshold: i64, oldest: bool, draws: Option<T>, bound: i64,
        counts: Option<T>,
    ) -> Result<(Tensor, Tensor)> {
        let (call, parts) = (Call::on("input", &ids)?, [starts, sizes]);
        let mut slots = Slots::new(call.view_mut("identities", &identities)?);
        if let Some((stamps, given)) = stamps.as_ref().zip(call.optional("input_metadata", &given)?) {
            let order = if oldest { Eviction::Oldest } else { Eviction::FirstExpired };
            slots = slots.with_expiry(call.view_mut("metadata", stamps)?, given, number("eviction_threshold", threshold)?, order);
        }
        if let Some(draws) = call.optional("opt_in_rands", &draws)? {
            slots = slots.with_admission(draws, bound);
        }
        if let Some(counts) = &counts {
            slots = slots.with_counts(call.view_mut("runtime_meta", counts)?);
        }
        let probing = probing(&call, [reach, reserved], [wraps, fallback, by_remainder], &parts)?;
        pruning::take_slots(&call.context, slots, call.view("input", &ids)?, probing).map(|taken| (taken.slots, taken.evicted))
    }

    // As in FBGEMM, one id gives a scalar.
    fbgemm "(Tensor input, int y, int seed) -> Tensor"
    fn murmur_hash3(ids: T, y: i64, seed: i64) -> Result<Tensor> {
        let call = Call::on("input", &ids)?;
        let ids = call.view("input", &ids)?;
        pruning::murmur_hash3(&call.context, if ids.len() == 1 { ids.reshape(&[])? } else { ids }, y as u64, seed as u64)
    }

    fbgemm "(Tensor(a!) address_lookups, Tensor buffer_offsets, Tensor emb_sizes) -> ()"
    fn init_address_lookup(addresses: T, offsets: T, rows: T) -> Result<()> {
        let call = Call::on("address_lookups", &addresses)?;
        let (offsets, rows) = (call.view("buffer_offsets", &offsets)?, call.view("emb_sizes", &rows)?);
        pruning::init_addresses(&call.context, call.view_mut("address_lookups", &addresses)?, offsets, rows)
    }

    // As in FBGEMM, uses fade once the first interval is over, and no rows come as one zero.
    fbgemm "(int iter, int pruning_interval, Tensor(a!) address_lookups, Tensor(b!) row_utils, Tensor buffer_offsets, \
        Tensor emb_sizes) -> (Tensor, Tensor, int)"
    fn prune_embedding_tables(step: i64, interval: i64, addresses: T, utilities: T, offsets: T, rows: T) -> Result<(Tensor, Tensor, i64)> {
        let (call, decay) = (Call::on("address_lookups", &addresses)?, if step > interval { 0.98 } else { 1.0 });
        let (addresses, utilities) = (call.view_mut("address_lookups", &addresses)?, call.view_mut("row_utils", &utilities)?);
        let (offsets, rows) = (call.view("buffer_offsets", &offsets)?, call.view("emb_sizes", &rows)?);
        let found = pruning::reassign_rows(&call.context, addresses, utilities, offsets, rows, number("iter", step)?, decay)?;
        let count = found.rows.view().len();
        Ok((if count == 0 { call.context.zeros(DType::I64, &[1])? } else { found.rows }, found.offsets, count as i64))
    }

    fbgemm "(int iter, Tensor buffer_idx, Tensor feature_lengths, Tensor feature_offsets, Tensor values, Tensor address_lookup, \
        Tensor(a!) row_util, Tensor buffer_offsets, Tensor[]? full_values_list=None, bool? update_util=None) -> Tensor"
    fn remap_indices_update_utils(
        step: i64, tables: T, lengths: T, starts: T, indices: T, addresses: T, utilities: T, offsets: T, full: Option<Vec<T>>,
        update: Option<bool>,
    ) -> Result<Tensor> {
        let call = Call::on("values", &indices)?;
        let tables = listed(&call, "buffer_idx", &tables)?;
        let (lengths, starts) = (listed(&call, "feature_lengths", &lengths)?, listed(&call, "feature_offsets", &starts)?);
        let counts = [lengths.len(), starts.len(), full.as_ref().map_or(tables.len(), Vec::len)];
        if counts != [tables.len(); 3] {
            let names = "feature_lengths, feature_offsets, full_values_list";
            return Err(Error::invalid(names, format_args!("{} long", tables.len()), format_args!("{counts:?} long")));
        }
        let features: Vec<_> = (0..tables.len()).map(|f| Feature::new(tables[f], starts[f]..starts[f] + lengths[f])).collect();
        let (context, indices, offsets) = (&call.context, call.view("values", &indices)?, call.view("buffer_offsets", &offsets)?);
        let rows = pruning::remap_indices(context, indices, &features, call.view("address_lookup", &addresses)?, offsets)?;
        let mut utilities = call.view_mut("row_util", &utilities)?;
        // FBGEMM's schedule counts often at first.
        match (update.unwrap_or(step < 10 || (step < 100 && step % 19 == 18) || step % 39 == 38), &full) {
            (false, _) => {}
            (true, None) => pruning::count_uses(context, indices, &features, utilities, offsets)?,
            (true, Some(full)) => for (indices, table) in call.views("full_values_list", full)?.into_iter().zip(tables) {
                pruning::count_uses(context, indices, &[Feature::new(table, 0..indices.len())], utilities.reborrow(), offsets)?;
            },
        }
        Ok(rows)
    }

    // As in FBGEMM, a table that would not shrink to `min_save_ratio` of its size stays whole, with the places `[0]`.
    fbgemm "(Tensor weight, Tensor indicator, float threshold, ScalarType compressed_indices_dtype, bool abs=True, \
        SymInt min_num_rows=0, float? min_save_ratio=1.0) -> (Tensor, Tensor)"
    fn embedding_bag_rowwise_prune(
        table: T, indicators: T, threshold: f64, dtype: ScalarType, by_magnitude: bool, least: i64, ratio: Option<f64>,
    ) -> Result<(Tensor, Tensor)> {
        let (call, dtype) = (Call::on("weight", &table)?, dtype.dtype("compressed_indices_dtype")?);
        let keep = if by_magnitude { Keep::magnitude_above(threshold as f32) } else { Keep::above(threshold as f32) };
        let (table, indicators) = (call.view("weight", &table)?, call.view("indicator", &indicators)?);
        let keep = keep.with_min_rows(size("min_num_rows", least)?);
        let Pruned { rows: kept, places, .. } = pruning::prune_rows(&call.context, table, indicators, keep, dtype)?;
        let (before, after) = (table.len() * table.dtype().size(), kept.view().len() * table.dtype().size() + 4 * kept.shape()[0]);
        if ratio.is_some_and(|ratio| after as f64 >= before as f64 * ratio) {
            return Ok((call.context.copy(table)?, call.context.zeros(dtype, &[1])?));
        }
        Ok((kept, places))
    }
}
