//! The writers of the key-value cache, and its dequantizers.
//!
//! The schemas are FBGEMM's, but they mark every argument that may be written.

use super::cache::{Cache, both, change};
use crate::call::Call;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor as T;
use fbgemm::genai::attention::internal::dequantize_as;
use fbgemm::genai::attention::{Append, CacheFormat, KvCacheMut, Places, QuantizePerHead, Rotation};
use fbgemm::{DType, Error, Result, Tensor, View};
use fbgemm_core::internal::validate::{self, Dense};

/// The arguments that say where tokens belong.
struct Lists {
    positions: T,
    sequences: Option<T>,
    stored: Option<T>,
    valid: Option<T>,
    known: Option<T>,
}

impl Lists {
    fn places<'a>(&'a self, call: &Call) -> Result<Places<'a>> {
        let mut places = Places::new(call.view("seqpos", &self.positions)?);
        let options: [(_, _, fn(_, View<'a>) -> _); 4] = [
            ("batch", &self.sequences, Places::with_sequences),
            ("cache_seqpos", &self.stored, Places::with_cache_positions),
            ("actual_batch_size", &self.valid, Places::with_valid_count),
            ("scales_known", &self.known, Places::with_scales_known),
        ];
        for (name, tensor, with) in options {
            places = call.optional(name, tensor)?.map_or(places, |view| with(places, view));
        }
        Ok(places)
    }
}

/// The other arguments of a writer.
#[derive(Default)]
struct Options {
    rotation: Option<Rotation>,
    normalize: bool,
    queries_only: bool,
    write_back: bool,
    largest: Option<T>,
}

fn rotation(theta: f64, stretch: bool, context: i64, factor: f64, turns: (f64, f64)) -> Result<Rotation> {
    let plain = Rotation::new(theta);
    Ok(if stretch { plain.with_stretch(size("old_context_len", context)?, factor, turns) } else { plain })
}

fn append(
    name: &'static str,
    queries: T,
    [keys, values]: [Option<T>; 2],
    cache: Cache,
    lists: Lists,
    options: Options,
) -> Result<Tensor> {
    let call = Call::on("XQ", &queries)?;
    let (own, places) = (call.view("XQ", &queries)?, lists.places(&call)?);
    let stored = match both(["XK", "XV"], call.optional("XK", &keys)?, call.optional("XV", &values)?)? {
        _ if options.queries_only => None,
        None => return Err(Error::invalid("XK", "given unless `update_kv` is False", "None")),
        stored => stored,
    };
    let (mut new_keys, mut in_place) = (None, false);
    let result = cache.write(&call, &mut |mut cache, format| {
        change(&call, "amax_qkv", options.largest.as_ref(), |largest| {
            // `quantize_qkv_per_head` takes the heads from where they were given.
            in_place = format == CacheFormat::Fp8PerHead && !name.starts_with("xpos");
            let mut append = Append::new(own, places).named(name).normalize(options.normalize);
            append = append.return_keys(in_place || options.write_back);
            append = stored.into_iter().fold(append, |append, (keys, values)| append.keys_and_values(keys, values));
            append = options.rotation.into_iter().fold(append, Append::rotation);
            let appended = largest.into_iter().fold(append, Append::largest).run(&call.context, &mut cache)?;
            new_keys = appended.keys;
            Ok(appended.queries)
        })
    })?;
    if let Some((keys, new)) = keys.zip(new_keys) {
        keys.assign("XK", &new.into())?;
    }
    if in_place {
        queries.assign("XQ", &call.context.copy(&result)?.into())?;
    }
    Ok(result)
}

fn dequantize(name: &'static str, cache: &Cache, lengths: &T) -> Result<(Tensor, Tensor)> {
    let call = Call::on("cache_K", &cache.rows[0])?;
    let rows = call.view("cache_K", &cache.rows[0])?;
    validate::dtype("cache_K", &rows, if cache.logical == 1 { &[DType::U8, DType::F8E4M3] } else { &[DType::U8] })?;
    let plain = dequantize_as(name, &call.context, &cache.read(&call)?, call.view("kv_seqlen", lengths)?)?;
    Ok((plain.keys, plain.values))
}

operators! {
    fbgemm "(Tensor(q!) XQ, Tensor(a!)? XK, Tensor? XV, Tensor(b!) cache_K, Tensor(c!) cache_V, Tensor varseq_batch, \
        Tensor varseq_seqpos, float theta, int? num_groups=1, Tensor? block_tables=None, int page_size=64, \
        Tensor? actual_batch_size=None, Tensor? varseq_cache_seqpos=None, int cache_logical_dtype_int=0, \
        bool rope_scaling=False, int old_context_len=8192, float scaling_factor=16, float lo_freq_factor=1, \
        float hi_freq_factor=32, Tensor(d!)? qparam_k=None, Tensor(e!)? qparam_v=None, bool write_k_back=False, \
        bool k_norm=False, bool update_kv=True, Tensor(f!)? amax_qkv=None, Tensor? kv_quant_scale_precomputed=None) -> Tensor"
    fn rope_qkv_varseq_prefill(
        q: T, k: Option<T>, v: Option<T>, keys: T, values: T, sequences: T, positions: T, theta: f64, groups: Option<i64>,
        table: Option<T>, page_size: i64, valid: Option<T>, stored: Option<T>, logical: i64, stretch: bool, context: i64,
        factor: f64, few: f64, many: f64, of_keys: Option<T>, of_values: Option<T>, write_back: bool, normalize: bool,
        update: bool, largest: Option<T>, known: Option<T>,
    ) -> Result<Tensor> {
        let cache = Cache { rows: [keys, values], scales: [of_keys, of_values], pages: (table, page_size), logical, groups };
        let rotation = Some(rotation(theta, stretch, context, factor, (few, many))?);
        let lists = Lists { positions, sequences: Some(sequences), stored, valid, known };
        append("rope_qkv_varseq_prefill", q, [k, v], cache, lists, Options { rotation, normalize, queries_only: !update, write_back, largest })
    }

    fbgemm "(Tensor(q!) XQ, Tensor(k!)? XK, Tensor? XV, Tensor(a!) cache_K, Tensor(b!) cache_V, Tensor seqpos, float theta, \
        int? num_groups=1, Tensor? block_tables=None, int page_size=64, Tensor? actual_batch_size=None, Tensor? batch=None, \
        Tensor? cache_seqpos=None, int cache_logical_dtype_int=0, bool rope_scaling=False, int old_context_len=8192, \
        float scaling_factor=16, float lo_freq_factor=1, float hi_freq_factor=32, Tensor(d!)? qparam_k=None, \
        Tensor(e!)? qparam_v=None, bool k_norm=False, bool update_kv=True, Tensor(f!)? amax_qkv=None) -> Tensor"
    fn rope_qkv_decoding(
        q: T, k: Option<T>, v: Option<T>, keys: T, values: T, positions: T, theta: f64, groups: Option<i64>, table: Option<T>,
        page_size: i64, valid: Option<T>, sequences: Option<T>, stored: Option<T>, logical: i64, stretch: bool, context: i64,
        factor: f64, few: f64, many: f64, of_keys: Option<T>, of_values: Option<T>, normalize: bool, update: bool, largest: Option<T>,
    ) -> Result<Tensor> {
        let cache = Cache { rows: [keys, values], scales: [of_keys, of_values], pages: (table, page_size), logical, groups };
        let rotation = Some(rotation(theta, stretch, context, factor, (few, many))?);
        let options = Options { rotation, normalize, queries_only: !update, write_back: false, largest };
        append("rope_qkv_decoding", q, [k, v], cache, Lists { positions, sequences, stored, valid, known: None }, options)
    }

    fbgemm "(Tensor(q!) XQ, Tensor(k!)? XK, Tensor? XV, Tensor(a!) cache_K, Tensor(b!) cache_V, Tensor varseq_batch, \
        Tensor varseq_seqpos, Tensor? block_tables=None, int page_size=64, Tensor? actual_batch_size=None, \
        Tensor? varseq_cache_seqpos=None, int cache_logical_dtype_int=0, int? num_groups=1, Tensor(d!)? qparam_k=None, \
        Tensor(e!)? qparam_v=None, bool k_norm=False, bool update_kv=True, Tensor(f!)? amax_qkv=None, \
        Tensor? kv_quant_scale_precomputed=None) -> Tensor"
    fn nope_qkv_varseq_prefill(
        q: T, k: Option<T>, v: Option<T>, keys: T, values: T, sequences: T, positions: T, table: Option<T>, page_size: i64,
        valid: Option<T>, stored: Option<T>, logical: i64, groups: Option<i64>, of_keys: Option<T>, of_values: Option<T>,
        normalize: bool, update: bool, largest: Option<T>, known: Option<T>,
    ) -> Result<Tensor> {
        let cache = Cache { rows: [keys, values], scales: [of_keys, of_values], pages: (table, page_size), logical, groups };
        let options = Options { normalize, queries_only: !update, largest, ..Options::default() };
        append("nope_qkv_varseq_prefill", q, [k, v], cache, Lists { positions, sequences: Some(sequences), stored, valid, known }, options)
    }

    fbgemm "(Tensor(q!) XQ, Tensor(k!)? XK, Tensor? XV, Tensor(a!) cache_K, Tensor(b!) cache_V, Tensor seqpos, \
        Tensor? block_tables=None, int page_size=64, Tensor? actual_batch_size=None, Tensor? batch=None, \
        Tensor? cache_seqpos=None, int cache_logical_dtype_int=0, int? num_groups=1, Tensor(d!)? qparam_k=None, \
        Tensor(e!)? qparam_v=None, bool k_norm=False, bool update_kv=True, Tensor(f!)? amax_qkv=None) -> Tensor"
    fn nope_qkv_decoding(
        q: T, k: Option<T>, v: Option<T>, keys: T, values: T, positions: T, table: Option<T>, page_size: i64, valid: Option<T>,
        sequences: Option<T>, stored: Option<T>, logical: i64, groups: Option<i64>, of_keys: Option<T>, of_values: Option<T>,
        normalize: bool, update: bool, largest: Option<T>,
    ) -> Result<Tensor> {
        let cache = Cache { rows: [keys, values], scales: [of_keys, of_values], pages: (table, page_size), logical, groups };
        let options = Options { normalize, queries_only: !update, largest, ..Options::default() };
        append("nope_qkv_decoding", q, [k, v], cache, Lists { positions, sequences, stored, valid, known: None }, options)
    }

    fbgemm "(Tensor XQ, Tensor XK, Tensor XV, Tensor(a!) cache_K, Tensor(b!) cache_V, Tensor varseq_batch, Tensor varseq_seqpos, \
        float theta, float gamma, float scale_base, float exponent_offset, int? num_groups=1, Tensor? block_tables=None, \
        int page_size=64, Tensor? actual_batch_size=None, Tensor? varseq_cache_seqpos=None, int cache_logical_dtype_int=0, \
        bool rope_scaling=False, int old_context_len=8192, float scaling_factor=16, float lo_freq_factor=1, \
        float hi_freq_factor=32, Tensor(d!)? qparam_k=None, Tensor(e!)? qparam_v=None) -> Tensor"
    fn xpos_qkv_varseq_prefill(
        q: T, k: T, v: T, keys: T, values: T, sequences: T, positions: T, theta: f64, gamma: f64, base: f64, offset: f64,
        groups: Option<i64>, table: Option<T>, page_size: i64, valid: Option<T>, stored: Option<T>, logical: i64, stretch: bool,
        context: i64, factor: f64, few: f64, many: f64, of_keys: Option<T>, of_values: Option<T>,
    ) -> Result<Tensor> {
        let cache = Cache { rows: [keys, values], scales: [of_keys, of_values], pages: (table, page_size), logical, groups };
        let rotation = Some(rotation(theta, stretch, context, factor, (few, many))?.with_decay(gamma, base, offset));
        let lists = Lists { positions, sequences: Some(sequences), stored, valid, known: None };
        append("xpos_qkv_varseq_prefill", q, [Some(k), Some(v)], cache, lists, Options { rotation, ..Options::default() })
    }

    fbgemm "(Tensor XQ, Tensor XK, Tensor XV, Tensor(a!) cache_K, Tensor(b!) cache_V, Tensor seqpos, float theta, float gamma, \
        float scale_base, float exponent_offset, int? num_groups=1, Tensor? block_tables=None, int page_size=64, \
        Tensor? actual_batch_size=None, Tensor? batch=None, Tensor? cache_seqpos=None, int cache_logical_dtype_int=0, \
        bool rope_scaling=False, int old_context_len=8192, float scaling_factor=16, float lo_freq_factor=1, \
        float hi_freq_factor=32, Tensor(d!)? qparam_k=None, Tensor(e!)? qparam_v=None) -> Tensor"
    fn xpos_qkv_decoding(
        q: T, k: T, v: T, keys: T, values: T, positions: T, theta: f64, gamma: f64, base: f64, offset: f64, groups: Option<i64>,
        table: Option<T>, page_size: i64, valid: Option<T>, sequences: Option<T>, stored: Option<T>, logical: i64, stretch: bool,
        context: i64, factor: f64, few: f64, many: f64, of_keys: Option<T>, of_values: Option<T>,
    ) -> Result<Tensor> {
        let cache = Cache { rows: [keys, values], scales: [of_keys, of_values], pages: (table, page_size), logical, groups };
        let rotation = Some(rotation(theta, stretch, context, factor, (few, many))?.with_decay(gamma, base, offset));
        let lists = Lists { positions, sequences, stored, valid, known: None };
        append("xpos_qkv_decoding", q, [Some(k), Some(v)], cache, lists, Options { rotation, ..Options::default() })
    }

    fbgemm "(Tensor amax, Tensor XQKV, Tensor varseq_seqpos, Tensor? varseq_batch, Tensor? is_precalculated_qparam, \
        Tensor(a!) cache_K, Tensor(b!) cache_V, Tensor(c!) XQ_O, int B, Tensor(d!)? qparam_k=None, Tensor(e!)? qparam_v=None) -> Tensor"
    fn quantize_qkv_per_head(
        largest: T, heads: T, positions: T, sequences: Option<T>, known: Option<T>, keys: T, values: T, codes: T, count: i64,
        of_keys: Option<T>, of_values: Option<T>,
    ) -> Result<Tensor> {
        let (call, lists) = (Call::on("XQKV", &heads)?, Lists { positions, sequences, stored: None, valid: None, known });
        let (largest, places) = (call.view("amax", &largest)?, lists.places(&call)?);
        let (heads, count) = (Dense::new(&call.context, call.view("XQKV", &heads)?)?, size("B", count)?);
        let run = |cache: Option<KvCacheMut<'_>>| {
            call.change("XQ_O", &codes, |codes| {
                // A token's heads may come as one row.
                let heads = match (heads.view().shape(), codes.view().shape()) {
                    (&[tokens, row], &[_, _, width]) if width > 0 && row % width == 0 => heads.view().reshape(&[tokens, row / width, width])?,
                    _ => heads.view(),
                };
                let quantize = QuantizePerHead::new(heads, largest, places).sequences(count);
                cache.into_iter().fold(quantize, QuantizePerHead::cache).run_into(&call.context, codes)
            })
        };
        if of_keys.is_none() && of_values.is_none() {
            return run(None);
        }
        let cache = Cache { rows: [keys, values], scales: [of_keys, of_values], pages: (None, 0), logical: 1, groups: None };
        cache.write(&call, &mut |cache, _| run(Some(cache)))
    }

    fbgemm "(Tensor cache_K, Tensor cache_V, Tensor kv_seqlen, int? num_groups=1, Tensor? qparam_k=None, Tensor? qparam_v=None) \
        -> (Tensor, Tensor)"
    fn dequantize_int4_cache(
        keys: T, values: T, lengths: T, groups: Option<i64>, of_keys: Option<T>, of_values: Option<T>,
    ) -> Result<(Tensor, Tensor)> {
        let cache = Cache { rows: [keys, values], scales: [of_keys, of_values], pages: (None, 0), logical: 2, groups };
        dequantize("dequantize_int4_cache", &cache, &lengths)
    }

    fbgemm "(Tensor cache_K, Tensor cache_V, Tensor kv_seqlen, Tensor? qparam_k=None, Tensor? qparam_v=None, \
        Tensor? block_tables=None, int page_size=64) -> (Tensor, Tensor)"
    fn dequantize_fp8_cache(
        keys: T, values: T, lengths: T, of_keys: Option<T>, of_values: Option<T>, table: Option<T>, page_size: i64,
    ) -> Result<(Tensor, Tensor)> {
        let cache = Cache { rows: [keys, values], scales: [of_keys, of_values], pages: (table, page_size), logical: 1, groups: None };
        dequantize("dequantize_fp8_cache", &cache, &lengths)
    }
}
