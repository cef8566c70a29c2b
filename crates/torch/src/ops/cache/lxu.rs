//! FBGEMM's cache operators.

use crate::call::Call;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::cache::internal::lxu::{self, Features, Replacement, Reset, Split, Tables};
use fbgemm::{Error, Result, Tensor, ViewMut};
use fbgemm_segments::Operator;

type T = TorchTensor;

fn on<'a>(call: &'a Call, name: &'static str) -> Operator<'a> {
    Operator { context: &call.context, name }
}

fn wanted<'a>(call: &Call, name: &'static str, wanted: bool, tensor: &'a Option<T>) -> Result<Option<ViewMut<'a>>> {
    match tensor {
        Some(tensor) if wanted => call.view_mut(name, tensor).map(Some),
        None if wanted => Err(Error::invalid(name, "a tensor, since it is asked for", "None")),
        _ => Ok(None),
    }
}

/// The tensors are in the order of the schemas, and `quantized` has the types and the alignment.
fn tables<'a>(call: &Call, tensors: [&'a T; 7], quantized: Option<(&'a T, i64)>) -> Result<Tables<'a>> {
    let [weights, first_keys, feature_of_key, starts, columns, tags, lines] = tensors;
    let quantized = quantized.map(|(types, alignment)| {
        Result::<_>::Ok((call.view("weights_tys", types)?, size("row_alignment", alignment)?))
    });
    Ok(Tables {
        weights: call.view_mut("weights", weights)?,
        first_keys: call.view("cache_hash_size_cumsum", first_keys)?,
        feature_of_key: call.view("cache_index_table_map", feature_of_key)?,
        starts: call.view("weights_offsets", starts)?,
        columns: call.view("D_offsets", columns)?,
        quantized: quantized.transpose()?,
        tags: call.view_mut("lxu_cache_state", tags)?,
        lines: call.view_mut("lxu_cache_weights", lines)?,
    })
}

/// What decides which rows make room, as tensors.
enum By<'a> {
    /// The lines' times, the time now, and whether to pin lines with which counts.
    Age(&'a T, i64, bool, &'a Option<T>),
    Uses(&'a T),
}

fn populate(
    name: &'static str,
    (tensors, quantized): ([&T; 7], Option<(&T, i64)>),
    (keys, total): (&T, i64),
    by: By<'_>,
    (gather, stats): (bool, &Option<T>),
) -> Result<()> {
    let call = Call::on("linear_cache_indices", keys)?;
    let replacement = match by {
        By::Age(times, now, lock, pins) => {
            let pins = wanted(&call, "lxu_cache_locking_counter", lock, pins)?;
            Replacement::Lru(call.view_mut("lru_state", times)?, now, pins)
        }
        By::Uses(uses) => Replacement::Lfu(call.view_mut("lfu_state", uses)?),
    };
    let (keys, stats) = (call.view("linear_cache_indices", keys)?, wanted(&call, "uvm_cache_stats", gather, stats)?);
    let (tables, total) = (tables(&call, tensors, quantized)?, size("total_cache_hash_size", total)?);
    lxu::populate(&on(&call, name), tables, total, keys, replacement, stats)
}

fn unique(name: &'static str, keys: &T, largest: i64) -> Result<lxu::Unique> {
    let call = Call::on("linear_indices", keys)?;
    lxu::unique(&on(&call, name), call.view("linear_indices", keys)?, size("max_indices", largest)?)
}

operators! {
    fbgemm "(Tensor linear_indices, int max_indices, bool compute_count) -> (Tensor, Tensor, Tensor?)"
    fn get_unique_indices(keys: T, largest: i64, count: bool) -> Result<(Tensor, Tensor, Option<Tensor>)> {
        unique("get_unique_indices", &keys, largest).map(|found| (found.keys, found.length, count.then_some(found.counts)))
    }

    fbgemm "(Tensor linear_indices, int max_indices, bool compute_count, bool compute_inverse_indices=False) \
        -> (Tensor, Tensor, Tensor?, Tensor?)"
    fn get_unique_indices_with_inverse(
        keys: T, largest: i64, count: bool, inverse: bool,
    ) -> Result<(Tensor, Tensor, Option<Tensor>, Option<Tensor>)> {
        let found = unique("get_unique_indices_with_inverse", &keys, largest)?;
        Ok((found.keys, found.length, count.then_some(found.counts), inverse.then_some(found.order)))
    }

    fbgemm "(Tensor cache_hash_size_cumsum, Tensor indices, Tensor offsets, Tensor? B_offsets=None, int max_B=-1, \
        int indices_base_offset=0) -> Tensor"
    fn linearize_cache_indices(first_keys: T, indices: T, offsets: T, first_bags: Option<T>, _max_bags: i64, base: i64) -> Result<Tensor> {
        let call = Call::on("indices", &indices)?;
        let features = Features::Bags(call.view("offsets", &offsets)?, call.optional("B_offsets", &first_bags)?, base);
        let (first_keys, indices) = (call.view("cache_hash_size_cumsum", &first_keys)?, call.view("indices", &indices)?);
        lxu::linearize(&on(&call, "linearize_cache_indices"), first_keys, indices, features)
    }

    fbgemm "(Tensor cache_hash_size_cumsum, Tensor update_table_indices, Tensor update_row_indices) -> Tensor"
    fn linearize_cache_indices_from_row_idx(first_keys: T, tables: T, rows: T) -> Result<Tensor> {
        let call = Call::on("update_row_indices", &rows)?;
        let features = Features::Listed(call.view("update_table_indices", &tables)?);
        let (first_keys, rows) = (call.view("cache_hash_size_cumsum", &first_keys)?, call.view("update_row_indices", &rows)?);
        lxu::linearize(&on(&call, "linearize_cache_indices_from_row_idx"), first_keys, rows, features)
    }

    // A cache has the type of its tables, so nothing is ever rounded.
    fbgemm "(Tensor(f!) weights, Tensor hash_size_cumsum, int total_cache_hash_size, Tensor cache_index_table_map, \
        Tensor weights_offsets, Tensor D_offsets, Tensor linear_cache_indices, Tensor(a!) lxu_cache_state, \
        Tensor(b!) lxu_cache_weights, int time_stamp, Tensor(c!) lru_state, bool stochastic_rounding, \
        bool gather_cache_stats=False, Tensor(d!)? uvm_cache_stats=None, bool lock_cache_line=False, \
        Tensor(e!)? lxu_cache_locking_counter=None) -> ()"
    fn lru_cache_populate(
        weights: T, first_keys: T, total: i64, map: T, starts: T, columns: T, keys: T, tags: T, lines: T, now: i64, times: T,
        _rounding: bool, gather: bool, stats: Option<T>, lock: bool, pins: Option<T>,
    ) -> Result<()> {
        let tables = ([&weights, &first_keys, &map, &starts, &columns, &tags, &lines], None);
        populate("lru_cache_populate", tables, (&keys, total), By::Age(&times, now, lock, &pins), (gather, &stats))
    }

    fbgemm "(Tensor weights, Tensor hash_size_cumsum, int total_cache_hash_size, Tensor cache_index_table_map, \
        Tensor weights_offsets, Tensor weights_tys, Tensor D_offsets, Tensor linear_cache_indices, Tensor(a!) lxu_cache_state, \
        Tensor(b!) lxu_cache_weights, int time_stamp, Tensor(c!) lru_state, int row_alignment=16, \
        bool gather_cache_stats=False, Tensor(d!)? uvm_cache_stats=None) -> ()"
    fn lru_cache_populate_byte(
        weights: T, first_keys: T, total: i64, map: T, starts: T, types: T, columns: T, keys: T, tags: T, lines: T, now: i64,
        times: T, alignment: i64, gather: bool, stats: Option<T>,
    ) -> Result<()> {
        let tables = ([&weights, &first_keys, &map, &starts, &columns, &tags, &lines], Some((&types, alignment)));
        populate("lru_cache_populate_byte", tables, (&keys, total), By::Age(&times, now, false, &None), (gather, &stats))
    }

    // A set of one way is all that makes a cache direct-mapped.
    fbgemm "(Tensor weights, Tensor hash_size_cumsum, int total_cache_hash_size, Tensor cache_index_table_map, \
        Tensor weights_offsets, Tensor weights_tys, Tensor D_offsets, Tensor linear_cache_indices, Tensor(a!) lxu_cache_state, \
        Tensor(b!) lxu_cache_weights, int time_stamp, Tensor(c!) lru_state, Tensor(d!) lxu_cache_miss_timestamp, \
        int row_alignment=16, bool gather_cache_stats=False, Tensor(e!)? uvm_cache_stats=None) -> ()"
    fn direct_mapped_lru_cache_populate_byte(
        weights: T, first_keys: T, total: i64, map: T, starts: T, types: T, columns: T, keys: T, tags: T, lines: T, now: i64,
        times: T, _scratch: T, alignment: i64, gather: bool, stats: Option<T>,
    ) -> Result<()> {
        let tables = ([&weights, &first_keys, &map, &starts, &columns, &tags, &lines], Some((&types, alignment)));
        populate("direct_mapped_lru_cache_populate_byte", tables, (&keys, total), By::Age(&times, now, false, &None), (gather, &stats))
    }

    fbgemm "(Tensor(d!) weights, Tensor cache_hash_size_cumsum, int total_cache_hash_size, Tensor cache_index_table_map, \
        Tensor weights_offsets, Tensor D_offsets, Tensor linear_cache_indices, Tensor(a!) lxu_cache_state, \
        Tensor(b!) lxu_cache_weights, Tensor(c!) lfu_state, bool stochastic_rounding) -> ()"
    fn lfu_cache_populate(
        weights: T, first_keys: T, total: i64, map: T, starts: T, columns: T, keys: T, tags: T, lines: T, uses: T, _rounding: bool,
    ) -> Result<()> {
        let tables = ([&weights, &first_keys, &map, &starts, &columns, &tags, &lines], None);
        populate("lfu_cache_populate", tables, (&keys, total), By::Uses(&uses), (false, &None))
    }

    fbgemm "(Tensor weights, Tensor cache_hash_size_cumsum, int total_cache_hash_size, Tensor cache_index_table_map, \
        Tensor weights_offsets, Tensor weights_tys, Tensor D_offsets, Tensor linear_cache_indices, Tensor(a!) lxu_cache_state, \
        Tensor(b!) lxu_cache_weights, Tensor(c!) lfu_state, int row_alignment=16) -> ()"
    fn lfu_cache_populate_byte(
        weights: T, first_keys: T, total: i64, map: T, starts: T, types: T, columns: T, keys: T, tags: T, lines: T, uses: T,
        alignment: i64,
    ) -> Result<()> {
        let tables = ([&weights, &first_keys, &map, &starts, &columns, &tags, &lines], Some((&types, alignment)));
        populate("lfu_cache_populate_byte", tables, (&keys, total), By::Uses(&uses), (false, &None))
    }

    fbgemm "(Tensor(a!) uvm_weights, Tensor cache_hash_size_cumsum, Tensor cache_index_table_map, Tensor weights_offsets, \
        Tensor D_offsets, int total_D, Tensor(b!) lxu_cache_state, Tensor(c!) lxu_cache_weights, bool stochastic_rounding) -> ()"
    fn lxu_cache_flush(
        weights: T, first_keys: T, map: T, starts: T, columns: T, _width: i64, tags: T, lines: T, _rounding: bool,
    ) -> Result<()> {
        let call = Call::on("lxu_cache_state", &tags)?;
        lxu::flush(&on(&call, "lxu_cache_flush"), tables(&call, [&weights, &first_keys, &map, &starts, &columns, &tags, &lines], None)?)
    }

    // Python hands `output` back, which a native operator cannot.
    fbgemm_rs "(Tensor keys, Tensor state, int invalid, bool gather, Tensor(a!)? stats, Tensor? count, Tensor(b!) output) -> ()"
    fn lxu_cache_lookup(keys: T, tags: T, invalid: i64, gather: bool, stats: Option<T>, count: Option<T>, output: T) -> Result<()> {
        let call = Call::on("linear_cache_indices", &keys)?;
        let keys = (call.view("linear_cache_indices", &keys)?, call.optional("num_uniq_cache_indices", &count)?);
        let (tags, stats) = (call.view("lxu_cache_state", &tags)?, wanted(&call, "uvm_cache_stats", gather, &stats)?);
        lxu::lookup(&on(&call, "lxu_cache_lookup"), keys, tags, invalid, stats, call.view_mut("lxu_cache_locations_output", &output)?)
    }

    fbgemm "(Tensor(a!) lxu_cache_locking_counter, Tensor lxu_cache_locations) -> ()"
    fn lxu_cache_locking_counter_decrement(pins: T, locations: T) -> Result<()> {
        let call = Call::on("lxu_cache_locking_counter", &pins)?;
        let (pins, locations) = (call.view_mut("lxu_cache_locking_counter", &pins)?, call.view("lxu_cache_locations", &locations)?);
        lxu::unlock(&on(&call, "lxu_cache_locking_counter_decrement"), pins, locations)
    }

    fbgemm "(Tensor(a!) lxu_cache_locations, Tensor lxu_cache_locations_new, Tensor? num_uniq_cache_indices=None) -> ()"
    fn lxu_cache_locations_update(locations: T, newer: T, count: Option<T>) -> Result<()> {
        let call = Call::on("lxu_cache_locations", &locations)?;
        let (newer, count) = (call.view("lxu_cache_locations_new", &newer)?, call.optional("num_uniq_cache_indices", &count)?);
        lxu::merge_locations(&on(&call, "lxu_cache_locations_update"), call.view_mut("lxu_cache_locations", &locations)?, newer, count)
    }

    fbgemm "(Tensor(a!) dev_weights, Tensor(b!) uvm_weights, Tensor(c!) lxu_cache_weights, Tensor weights_placements, \
        Tensor weights_offsets, Tensor(d!) momentum1_dev, Tensor(e!) momentum1_uvm, Tensor momentum1_placements, \
        Tensor momentum1_offsets, Tensor D_offsets, Tensor pruned_indices, Tensor pruned_indices_offsets, \
        Tensor logical_table_ids, Tensor buffer_ids, Tensor cache_hash_size_cumsum, Tensor lxu_cache_state, \
        int total_cache_hash_size) -> ()"
    fn reset_weight_momentum(
        device: T, host: T, lines: T, placements: T, starts: T, state_device: T, state_host: T, state_placements: T,
        state_starts: T, columns: T, rows: T, row_offsets: T, features: T, buffers: T, first_keys: T, tags: T, total: i64,
    ) -> Result<()> {
        let call = Call::on("D_offsets", &columns)?;
        let cache = || Result::<_>::Ok((
            call.view("lxu_cache_state", &tags)?, call.view_mut("lxu_cache_weights", &lines)?, call.view("cache_hash_size_cumsum", &first_keys)?,
        ));
        let reset = Reset {
            weights: Split {
                buffers: [call.view_mut("dev_weights", &device)?, call.view_mut("uvm_weights", &host)?],
                placements: call.view("weights_placements", &placements)?,
                starts: call.view("weights_offsets", &starts)?,
            },
            momentum: Split {
                buffers: [call.view_mut("momentum1_dev", &state_device)?, call.view_mut("momentum1_uvm", &state_host)?],
                placements: call.view("momentum1_placements", &state_placements)?,
                starts: call.view("momentum1_offsets", &state_starts)?,
            },
            columns: call.view("D_offsets", &columns)?,
            rows: call.view("pruned_indices", &rows)?,
            row_offsets: call.view("pruned_indices_offsets", &row_offsets)?,
            features: call.view("logical_table_ids", &features)?,
            buffers: call.view("buffer_ids", &buffers)?,
            cache: (total > 0).then(cache).transpose()?,
        };
        lxu::reset_rows(&on(&call, "reset_weight_momentum"), reset)
    }

    fbgemm "(Tensor t) -> ()"
    fn copy_to_shared(pattern: T) -> Result<()> {
        let call = Call::on("t", &pattern)?;
        lxu::fill_shared_memory(&on(&call, "copy_to_shared"), call.view("t", &pattern)?)
    }
}
