//! Decode attention.

use crate::call::Call;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor as T;
use fbgemm::genai::attention::{Attention, CacheFormat, KvCache};
use fbgemm::{DType, Error, Result, Tensor};

/// The format of a cache of this type. Bytes are FP8 if `logical` is 1, and else INT4.
pub(super) fn format(dtype: DType, logical: i64, groups: Option<i64>) -> Result<CacheFormat> {
    match (dtype, logical, groups.unwrap_or(1)) {
        _ if !(0..=2).contains(&logical) => Err(Error::invalid("cache_logical_dtype_int", "0, 1 or 2", logical)),
        (DType::BF16, ..) => Ok(CacheFormat::BF16),
        (DType::F8E4M3, ..) => Ok(CacheFormat::Fp8PerHead),
        (DType::U8, 1, 1) => Ok(CacheFormat::Fp8),
        (DType::U8, 1, groups) => Err(Error::invalid("num_groups", "1 for an FP8 cache", groups)),
        (DType::U8, _, groups) => size("num_groups", groups).map(CacheFormat::Int4),
        _ => Err(Error::invalid("cache_K", "of type bf16, u8 or f8e4m3", dtype)),
    }
}

/// A cache to read. `scales` and `table` may be absent.
pub(super) fn cache<'a>(
    call: &Call,
    [keys, values]: [&'a T; 2],
    (logical, groups): (i64, Option<i64>),
    scales: [&'a Option<T>; 2],
    (table, page_size): (&'a Option<T>, i64),
) -> Result<KvCache<'a>> {
    let keys = call.view("cache_K", keys)?;
    let cache = KvCache::new(keys, call.view("cache_V", values)?, format(keys.dtype(), logical, groups)?);
    let cache = match (call.optional("qparam_k", scales[0])?, call.optional("qparam_v", scales[1])?) {
        (Some(keys), Some(values)) => cache.with_scales(keys, values),
        (None, None) => cache,
        _ => return Err(Error::invalid("qparam_k", "given together with `qparam_v`, or neither", "not so")),
    };
    match call.optional("block_tables", table)? {
        Some(table) => Ok(cache.with_pages(table, size("page_size", page_size)?)),
        None => Ok(cache),
    }
}

operators! {
    fbgemm "(Tensor XQ, Tensor cache_K, Tensor cache_V, Tensor seq_positions, float qk_scale, int num_split_ks, \
        int kv_cache_quant_num_groups=1, bool use_tensor_cores=True, int cache_logical_dtype_int=0, *, \
        Tensor? block_tables=None, int page_size=64) -> (Tensor, Tensor, Tensor)"
    fn gqa_attn_splitk(
        queries: T, keys: T, values: T, positions: T, scale: f64, splits: i64, groups: i64, _tensor_cores: bool,
        logical: i64, table: Option<T>, page_size: i64,
    ) -> Result<(Tensor, Tensor, Tensor)> {
        let call = Call::on("XQ", &queries)?;
        let cache = cache(&call, [&keys, &values], (logical, Some(groups)), [&None; 2], (&table, page_size))?;
        let attention = Attention::new(call.view("XQ", &queries)?, cache, call.view("seq_positions", &positions)?);
        let splits = attention.scale(scale as f32).named("gqa_attn_splitk").run_in_splits(&call.context, size("num_split_ks", splits)?)?;
        Ok((splits.output, splits.sums, splits.statistics))
    }

    fbgemm "(Tensor XQ, Tensor cache_K, Tensor cache_V, Tensor seq_positions, float qk_scale, int? num_groups=1, \
        int cache_logical_dtype_int=0, Tensor? qparam_k=None, Tensor? qparam_v=None, *, Tensor? block_tables=None, \
        int page_size=64) -> Tensor"
    fn mqa_attn(
        queries: T, keys: T, values: T, positions: T, scale: f64, groups: Option<i64>, logical: i64,
        key_scales: Option<T>, value_scales: Option<T>, table: Option<T>, page_size: i64,
    ) -> Result<Tensor> {
        let call = Call::on("XQ", &queries)?;
        let cache = cache(&call, [&keys, &values], (logical, groups), [&key_scales, &value_scales], (&table, page_size))?;
        let attention = Attention::new(call.view("XQ", &queries)?, cache, call.view("seq_positions", &positions)?);
        attention.scale(scale as f32).named("mqa_attn").run(&call.context)
    }
}
