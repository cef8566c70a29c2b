//! The writers of the key-value cache. The schemas are FBGEMM's, but they mark every argument that may be written.

use super::cache::{Cache, LOGICAL_FP8, both_or_neither, change_optional};
use crate::arguments::{OperatorName, TensorArgMut, size};
use fbgemm::genai::attention::{Append, CacheFormat, KvCacheMut, Places, QuantizePerHead, Rotation};
use fbgemm::{Context, Error, Result, Tensor, View};
use fbgemm_core::internal::validate::Dense;
use fbgemm_torch_macros::operator;

fn token_positions<'a>(
    seqpos: View<'a>,
    batch: Option<View<'a>>,
    cache_seqpos: Option<View<'a>>,
    actual_batch_size: Option<View<'a>>,
) -> Places<'a> {
    let mut tokens = Places::new(seqpos);
    if let Some(batch) = batch {
        tokens = tokens.with_sequences(batch);
    }
    if let Some(cache_seqpos) = cache_seqpos {
        tokens = tokens.with_cache_positions(cache_seqpos);
    }
    if let Some(actual_batch_size) = actual_batch_size {
        tokens = tokens.with_valid_count(actual_batch_size);
    }
    tokens
}

fn rope(
    theta: f64,
    scaling: bool,
    old_context_len: i64,
    scaling_factor: f64,
    lo_freq_factor: f64,
    hi_freq_factor: f64,
) -> Result<Rotation> {
    let rotation = Rotation::new(theta);
    if !scaling {
        return Ok(rotation);
    }
    let old_context_len = size("old_context_len", old_context_len)?;
    Ok(rotation.with_stretch(old_context_len, scaling_factor, (lo_freq_factor, hi_freq_factor)))
}

/// The arguments of a RoPE or NoPE writer, which may write its results back over the heads.
struct Writer<'a> {
    name: OperatorName,
    queries: TensorArgMut<'a>,
    keys: Option<TensorArgMut<'a>>,
    values: Option<View<'a>>,
    rotation: Option<Rotation>,
    k_norm: bool,
    update_kv: bool,
    write_k_back: bool,
    amax_qkv: Option<TensorArgMut<'a>>,
}

impl Writer<'_> {
    fn run(self, context: &Context, tokens: Places<'_>, cache: &Cache<'_, TensorArgMut<'_>>) -> Result<Tensor> {
        let queries = self.queries.read_only().view()?;
        let keys = self.keys.map(|keys| keys.read_only().view()).transpose()?;
        let keys_and_values = both_or_neither("XK", keys, "XV", self.values)?.filter(|_| self.update_kv);
        if self.update_kv && keys_and_values.is_none() {
            return Err(Error::bad_argument("XK", "`XK` must be given unless `update_kv` is False"));
        }
        let mut in_place = false;
        let appended = cache.write(context, &mut |mut cache, format| {
            change_optional(context, self.amax_qkv, |amax_qkv| {
                // `quantize_qkv_per_head` takes the heads from where they were given.
                in_place = format == CacheFormat::Fp8PerHead;
                let mut append = Append::new(queries, tokens)
                    .named(self.name)
                    .normalize(self.k_norm)
                    .return_keys(in_place || self.write_k_back);
                if let Some((keys, values)) = keys_and_values {
                    append = append.keys_and_values(keys, values);
                }
                if let Some(rotation) = self.rotation {
                    append = append.rotation(rotation);
                }
                if let Some(amax_qkv) = amax_qkv {
                    append = append.largest(amax_qkv);
                }
                append.run(context, &mut cache)
            })
        })?;
        if let Some(keys) = self.keys
            && let Some(new_keys) = appended.keys
        {
            keys.assign(new_keys)?;
        }
        if in_place {
            self.queries.assign(context.copy(&appended.queries)?)?;
        }
        Ok(appended.queries)
    }
}

#[operator(fbgemm, fake = like(XQ))]
fn rope_qkv_varseq_prefill(
    context: &Context,
    name: OperatorName,
    #[alias(q)] XQ: TensorArgMut,
    XK: Option<TensorArgMut>,
    XV: Option<View>,
    cache_K: TensorArgMut,
    cache_V: TensorArgMut,
    varseq_batch: View,
    varseq_seqpos: View,
    theta: f64,
    #[default(1)] num_groups: Option<i64>,
    #[default(None)] block_tables: Option<View>,
    #[default(64)] page_size: i64,
    #[default(None)] actual_batch_size: Option<View>,
    #[default(None)] varseq_cache_seqpos: Option<View>,
    #[default(0)] cache_logical_dtype_int: i64,
    #[default(false)] rope_scaling: bool,
    #[default(8192)] old_context_len: i64,
    #[default(16)] scaling_factor: f64,
    #[default(1)] lo_freq_factor: f64,
    #[default(32)] hi_freq_factor: f64,
    #[default(None)] qparam_k: Option<TensorArgMut>,
    #[default(None)] qparam_v: Option<TensorArgMut>,
    #[default(false)] write_k_back: bool,
    #[default(false)] k_norm: bool,
    #[default(true)] update_kv: bool,
    #[default(None)] amax_qkv: Option<TensorArgMut>,
    #[default(None)] kv_quant_scale_precomputed: Option<View>,
) -> Result<Tensor> {
    let plain = Cache::new(cache_K, cache_V, cache_logical_dtype_int);
    let cache = Cache { qparam_k, qparam_v, block_tables, page_size, num_groups, ..plain };
    let mut tokens = token_positions(varseq_seqpos, Some(varseq_batch), varseq_cache_seqpos, actual_batch_size);
    if let Some(precomputed) = kv_quant_scale_precomputed {
        tokens = tokens.with_scales_known(precomputed);
    }
    let rotation = rope(theta, rope_scaling, old_context_len, scaling_factor, lo_freq_factor, hi_freq_factor)?;
    let writer = Writer {
        name,
        queries: XQ,
        keys: XK,
        values: XV,
        rotation: Some(rotation),
        k_norm,
        update_kv,
        write_k_back,
        amax_qkv,
    };
    writer.run(context, tokens, &cache)
}

#[operator(fbgemm, fake = like(XQ))]
fn rope_qkv_decoding(
    context: &Context,
    name: OperatorName,
    #[alias(q)] XQ: TensorArgMut,
    #[alias(k)] XK: Option<TensorArgMut>,
    XV: Option<View>,
    cache_K: TensorArgMut,
    cache_V: TensorArgMut,
    seqpos: View,
    theta: f64,
    #[default(1)] num_groups: Option<i64>,
    #[default(None)] block_tables: Option<View>,
    #[default(64)] page_size: i64,
    #[default(None)] actual_batch_size: Option<View>,
    #[default(None)] batch: Option<View>,
    #[default(None)] cache_seqpos: Option<View>,
    #[default(0)] cache_logical_dtype_int: i64,
    #[default(false)] rope_scaling: bool,
    #[default(8192)] old_context_len: i64,
    #[default(16)] scaling_factor: f64,
    #[default(1)] lo_freq_factor: f64,
    #[default(32)] hi_freq_factor: f64,
    #[alias(d)]
    #[default(None)]
    qparam_k: Option<TensorArgMut>,
    #[alias(e)]
    #[default(None)]
    qparam_v: Option<TensorArgMut>,
    #[default(false)] k_norm: bool,
    #[default(true)] update_kv: bool,
    #[alias(f)]
    #[default(None)]
    amax_qkv: Option<TensorArgMut>,
) -> Result<Tensor> {
    let plain = Cache::new(cache_K, cache_V, cache_logical_dtype_int);
    let cache = Cache { qparam_k, qparam_v, block_tables, page_size, num_groups, ..plain };
    let tokens = token_positions(seqpos, batch, cache_seqpos, actual_batch_size);
    let rotation = rope(theta, rope_scaling, old_context_len, scaling_factor, lo_freq_factor, hi_freq_factor)?;
    let writer = Writer {
        name,
        queries: XQ,
        keys: XK,
        values: XV,
        rotation: Some(rotation),
        k_norm,
        update_kv,
        write_k_back: false,
        amax_qkv,
    };
    writer.run(context, tokens, &cache)
}

#[operator(fbgemm, fake = like(XQ))]
fn nope_qkv_varseq_prefill(
    context: &Context,
    name: OperatorName,
    #[alias(q)] XQ: TensorArgMut,
    #[alias(k)] XK: Option<TensorArgMut>,
    XV: Option<View>,
    cache_K: TensorArgMut,
    cache_V: TensorArgMut,
    varseq_batch: View,
    varseq_seqpos: View,
    #[default(None)] block_tables: Option<View>,
    #[default(64)] page_size: i64,
    #[default(None)] actual_batch_size: Option<View>,
    #[default(None)] varseq_cache_seqpos: Option<View>,
    #[default(0)] cache_logical_dtype_int: i64,
    #[default(1)] num_groups: Option<i64>,
    #[alias(d)]
    #[default(None)]
    qparam_k: Option<TensorArgMut>,
    #[alias(e)]
    #[default(None)]
    qparam_v: Option<TensorArgMut>,
    #[default(false)] k_norm: bool,
    #[default(true)] update_kv: bool,
    #[alias(f)]
    #[default(None)]
    amax_qkv: Option<TensorArgMut>,
    #[default(None)] kv_quant_scale_precomputed: Option<View>,
) -> Result<Tensor> {
    let plain = Cache::new(cache_K, cache_V, cache_logical_dtype_int);
    let cache = Cache { qparam_k, qparam_v, block_tables, page_size, num_groups, ..plain };
    let mut tokens = token_positions(varseq_seqpos, Some(varseq_batch), varseq_cache_seqpos, actual_batch_size);
    if let Some(precomputed) = kv_quant_scale_precomputed {
        tokens = tokens.with_scales_known(precomputed);
    }
    let writer = Writer {
        name,
        queries: XQ,
        keys: XK,
        values: XV,
        rotation: None,
        k_norm,
        update_kv,
        write_k_back: false,
        amax_qkv,
    };
    writer.run(context, tokens, &cache)
}

#[operator(fbgemm, fake = like(XQ))]
fn nope_qkv_decoding(
    context: &Context,
    name: OperatorName,
    #[alias(q)] XQ: TensorArgMut,
    #[alias(k)] XK: Option<TensorArgMut>,
    XV: Option<View>,
    cache_K: TensorArgMut,
    cache_V: TensorArgMut,
    seqpos: View,
    #[default(None)] block_tables: Option<View>,
    #[default(64)] page_size: i64,
    #[default(None)] actual_batch_size: Option<View>,
    #[default(None)] batch: Option<View>,
    #[default(None)] cache_seqpos: Option<View>,
    #[default(0)] cache_logical_dtype_int: i64,
    #[default(1)] num_groups: Option<i64>,
    #[alias(d)]
    #[default(None)]
    qparam_k: Option<TensorArgMut>,
    #[alias(e)]
    #[default(None)]
    qparam_v: Option<TensorArgMut>,
    #[default(false)] k_norm: bool,
    #[default(true)] update_kv: bool,
    #[alias(f)]
    #[default(None)]
    amax_qkv: Option<TensorArgMut>,
) -> Result<Tensor> {
    let plain = Cache::new(cache_K, cache_V, cache_logical_dtype_int);
    let cache = Cache { qparam_k, qparam_v, block_tables, page_size, num_groups, ..plain };
    let tokens = token_positions(seqpos, batch, cache_seqpos, actual_batch_size);
    let writer = Writer {
        name,
        queries: XQ,
        keys: XK,
        values: XV,
        rotation: None,
        k_norm,
        update_kv,
        write_k_back: false,
        amax_qkv,
    };
    writer.run(context, tokens, &cache)
}

#[operator(fbgemm, fake = like(XQ))]
fn xpos_qkv_varseq_prefill(
    context: &Context,
    name: OperatorName,
    XQ: View,
    XK: View,
    XV: View,
    cache_K: TensorArgMut,
    cache_V: TensorArgMut,
    varseq_batch: View,
    varseq_seqpos: View,
    theta: f64,
    gamma: f64,
    scale_base: f64,
    exponent_offset: f64,
    #[default(1)] num_groups: Option<i64>,
    #[default(None)] block_tables: Option<View>,
    #[default(64)] page_size: i64,
    #[default(None)] actual_batch_size: Option<View>,
    #[default(None)] varseq_cache_seqpos: Option<View>,
    #[default(0)] cache_logical_dtype_int: i64,
    #[default(false)] rope_scaling: bool,
    #[default(8192)] old_context_len: i64,
    #[default(16)] scaling_factor: f64,
    #[default(1)] lo_freq_factor: f64,
    #[default(32)] hi_freq_factor: f64,
    #[alias(d)]
    #[default(None)]
    qparam_k: Option<TensorArgMut>,
    #[alias(e)]
    #[default(None)]
    qparam_v: Option<TensorArgMut>,
) -> Result<Tensor> {
    xpos_qkv_decoding(
        context,
        name,
        XQ,
        XK,
        XV,
        cache_K,
        cache_V,
        varseq_seqpos,
        theta,
        gamma,
        scale_base,
        exponent_offset,
        num_groups,
        block_tables,
        page_size,
        actual_batch_size,
        Some(varseq_batch),
        varseq_cache_seqpos,
        cache_logical_dtype_int,
        rope_scaling,
        old_context_len,
        scaling_factor,
        lo_freq_factor,
        hi_freq_factor,
        qparam_k,
        qparam_v,
    )
}

#[operator(fbgemm, fake = like(XQ))]
fn xpos_qkv_decoding(
    context: &Context,
    name: OperatorName,
    XQ: View,
    XK: View,
    XV: View,
    cache_K: TensorArgMut,
    cache_V: TensorArgMut,
    seqpos: View,
    theta: f64,
    gamma: f64,
    scale_base: f64,
    exponent_offset: f64,
    #[default(1)] num_groups: Option<i64>,
    #[default(None)] block_tables: Option<View>,
    #[default(64)] page_size: i64,
    #[default(None)] actual_batch_size: Option<View>,
    #[default(None)] batch: Option<View>,
    #[default(None)] cache_seqpos: Option<View>,
    #[default(0)] cache_logical_dtype_int: i64,
    #[default(false)] rope_scaling: bool,
    #[default(8192)] old_context_len: i64,
    #[default(16)] scaling_factor: f64,
    #[default(1)] lo_freq_factor: f64,
    #[default(32)] hi_freq_factor: f64,
    #[alias(d)]
    #[default(None)]
    qparam_k: Option<TensorArgMut>,
    #[alias(e)]
    #[default(None)]
    qparam_v: Option<TensorArgMut>,
) -> Result<Tensor> {
    let plain = Cache::new(cache_K, cache_V, cache_logical_dtype_int);
    let cache = Cache { qparam_k, qparam_v, block_tables, page_size, num_groups, ..plain };
    let tokens = token_positions(seqpos, batch, cache_seqpos, actual_batch_size);
    let rotation = rope(theta, rope_scaling, old_context_len, scaling_factor, lo_freq_factor, hi_freq_factor)?;
    let rotation = rotation.with_decay(gamma, scale_base, exponent_offset);
    cache.write(context, &mut |mut cache, _| {
        let append = Append::new(XQ, tokens).named(name).keys_and_values(XK, XV).rotation(rotation);
        Ok(append.run(context, &mut cache)?.queries)
    })
}

#[operator(fbgemm, device = XQKV, fake = empty(amax, [B, (amax.shape[1] - XQ_O.shape[1]) / 2]))]
fn quantize_qkv_per_head(
    context: &Context,
    amax: View,
    XQKV: View,
    varseq_seqpos: View,
    varseq_batch: Option<View>,
    is_precalculated_qparam: Option<View>,
    cache_K: TensorArgMut,
    cache_V: TensorArgMut,
    XQ_O: TensorArgMut,
    B: usize,
    #[default(None)] qparam_k: Option<TensorArgMut>,
    #[default(None)] qparam_v: Option<TensorArgMut>,
) -> Result<Tensor> {
    let mut tokens = token_positions(varseq_seqpos, varseq_batch, None, None);
    if let Some(precalculated) = is_precalculated_qparam {
        tokens = tokens.with_scales_known(precalculated);
    }
    let heads = Dense::new(context, XQKV)?;
    let run = |cache: Option<KvCacheMut<'_>>| {
        XQ_O.change(context, |codes| {
            let mut heads = heads.view();
            // A token's heads may come as one row.
            if let &[rows, columns] = heads.shape()
                && let &[_, _, head_dim] = codes.view().shape()
                && head_dim > 0
                && columns % head_dim == 0
            {
                heads = heads.reshape(&[rows, columns / head_dim, head_dim])?;
            }
            let mut quantize = QuantizePerHead::new(heads, amax, tokens).sequences(B);
            if let Some(cache) = cache {
                quantize = quantize.cache(cache);
            }
            quantize.run_into(context, codes)
        })
    };
    if qparam_k.is_none() && qparam_v.is_none() {
        return run(None);
    }
    let cache = Cache { qparam_k, qparam_v, ..Cache::new(cache_K, cache_V, LOGICAL_FP8) };
    cache.write(context, &mut |cache, _| run(Some(cache)))
}
