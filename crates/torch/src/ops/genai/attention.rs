//! Decode attention, and the dequantizers of the key-value cache.

use super::cache::{Cache, LOGICAL_FP8, LOGICAL_INT4};
use crate::arguments::OperatorName;
use fbgemm::genai::attention::Attention;
use fbgemm::genai::attention::internal::dequantize_as;
use fbgemm::{Context, DType, Result, Tensor, View};
use fbgemm_core::internal::validate;
use fbgemm_torch_macros::operator;

#[operator(fbgemm, fake = (
    like(XQ),
    empty(XQ, [XQ.shape[0], num_split_ks, XQ.shape[-2], XQ.shape[-1]], float32),
    empty(XQ, [XQ.shape[0], 2, num_split_ks, XQ.shape[-2]], float32),
))]
fn gqa_attn_splitk(
    context: &Context,
    name: OperatorName,
    XQ: View,
    cache_K: View,
    cache_V: View,
    seq_positions: View,
    qk_scale: f64,
    num_split_ks: usize,
    #[default(1)] kv_cache_quant_num_groups: i64,
    #[default(true)] _use_tensor_cores: bool,
    #[default(0)] cache_logical_dtype_int: i64,
    #[keyword_only]
    #[default(None)]
    block_tables: Option<View>,
    #[default(64)] page_size: i64,
) -> Result<(Tensor, Tensor, Tensor)> {
    let num_groups = Some(kv_cache_quant_num_groups);
    let cache = Cache { block_tables, page_size, num_groups, ..Cache::new(cache_K, cache_V, cache_logical_dtype_int) };
    let attention = Attention::new(XQ, cache.read()?, seq_positions).scale(qk_scale as f32).named(name);
    let splits = attention.run_in_splits(context, num_split_ks)?;
    Ok((splits.output, splits.sums, splits.statistics))
}

#[operator(fbgemm, fake = like(XQ))]
fn mqa_attn(
    context: &Context,
    name: OperatorName,
    XQ: View,
    cache_K: View,
    cache_V: View,
    seq_positions: View,
    qk_scale: f64,
    #[default(1)] num_groups: Option<i64>,
    #[default(0)] cache_logical_dtype_int: i64,
    #[default(None)] qparam_k: Option<View>,
    #[default(None)] qparam_v: Option<View>,
    #[keyword_only]
    #[default(None)]
    block_tables: Option<View>,
    #[default(64)] page_size: i64,
) -> Result<Tensor> {
    let plain = Cache::new(cache_K, cache_V, cache_logical_dtype_int);
    let cache = Cache { qparam_k, qparam_v, block_tables, page_size, num_groups, ..plain };
    Attention::new(XQ, cache.read()?, seq_positions).scale(qk_scale as f32).named(name).run(context)
}

#[operator(fbgemm)]
fn dequantize_int4_cache(
    context: &Context,
    name: OperatorName,
    cache_K: View,
    cache_V: View,
    kv_seqlen: View,
    #[default(1)] num_groups: Option<i64>,
    #[default(None)] qparam_k: Option<View>,
    #[default(None)] qparam_v: Option<View>,
) -> Result<(Tensor, Tensor)> {
    validate::dtype("cache_K", &cache_K, &[DType::U8])?;
    let cache = Cache { qparam_k, qparam_v, num_groups, ..Cache::new(cache_K, cache_V, LOGICAL_INT4) };
    let dequantized = dequantize_as(name, context, &cache.read()?, kv_seqlen)?;
    Ok((dequantized.keys, dequantized.values))
}

#[operator(fbgemm)]
fn dequantize_fp8_cache(
    context: &Context,
    name: OperatorName,
    cache_K: View,
    cache_V: View,
    kv_seqlen: View,
    #[default(None)] qparam_k: Option<View>,
    #[default(None)] qparam_v: Option<View>,
    #[default(None)] block_tables: Option<View>,
    #[default(64)] page_size: i64,
) -> Result<(Tensor, Tensor)> {
    validate::dtype("cache_K", &cache_K, &[DType::U8, DType::F8E4M3])?;
    let cache = Cache { qparam_k, qparam_v, block_tables, page_size, ..Cache::new(cache_K, cache_V, LOGICAL_FP8) };
    let dequantized = dequantize_as(name, context, &cache.read()?, kv_seqlen)?;
    Ok((dequantized.keys, dequantized.values))
}
