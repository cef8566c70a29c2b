//! The writers and the dequantizer.

use crate::cache::{CAPACITY, Cache, E4M3_ROUNDING, E4M3_UNDERFLOW, HEAD_SCALE, SEQUENCES, bytes, from_e4m3, shaped};
use fbgemm_core::{Context, DType, ErrorKind, Result, Tensor, View};
use fbgemm_genai_attention::{Append, CacheFormat, KvCache, Places, QuantizePerHead, Rotation, dequantize};
use fbgemm_testkit::{
    Suite, assert_close, assert_error, combinations, floats, integers, rounded, spread, to_f64, unit,
};
use std::f64::consts::TAU;

const FORMATS: [CacheFormat; 6] = {
    use CacheFormat::*;
    [BF16, Fp8, Fp8PerHead, Int4(1), Int4(4), Int4(8)]
};

pub fn add(suite: &mut Suite) {
    suite.on_devices("dequantizing_takes_any_address", dequantize_at_any_address);
    suite.on_devices("appended_tokens_match_the_reference", appended_tokens);
    suite.on_hardware("a_long_prefill_matches_the_reference", long_prefill);
    suite.on_devices("scales_per_head", scales_per_head);
    suite.on_devices("places_outside_the_cache", places_outside);
    suite.once("bad_settings_of_writers", bad_settings);
}

fn draw(context: &Context, dtype: DType, shape: &[usize]) -> (Tensor, Vec<f64>) {
    let count = shape.iter().product();
    let mut random = fastrand::Rng::with_seed(shape[2] as u64);
    let values: Vec<_> = (0..count).map(|_| rounded(dtype, 6.0 * random.f64() - 2.0)).collect();
    (shaped(context, floats(context, dtype, &values), shape), values)
}

/// No rotation, RoPE, with RoPE scaling, and with xPos too.
fn rotation(kind: usize) -> Option<Rotation> {
    let plain = Rotation::new(10_000.0);
    let stretched = plain.with_stretch(512, 8.0, (2.0, 16.0));
    [None, Some(plain), Some(stretched), Some(stretched.with_decay(0.4, 2e6, 5e5))][kind]
}

fn rotated(kind: usize, head: &[f64], position: f64, is_key: bool) -> Vec<f64> {
    let pair = |(i, pair): (usize, &[f64])| {
        let share = (2 * i) as f64 / head.len() as f64;
        let mut angle = if kind > 0 { 10_000f64.powf(-share) } else { 0.0 };
        if kind > 1 {
            let kept = ((512.0 * angle / TAU - 2.0) / 14.0).clamp(0.0, 1.0);
            angle = (1.0 - kept) * angle / 8.0 + kept * angle;
        }
        let power = if kind > 2 { (position - 5e5) / if is_key { -2e6 } else { 2e6 } } else { 0.0 };
        let (sine, cosine) = (angle * position).sin_cos();
        let decay = ((share + 0.4) / 1.4).powf(power);
        [decay * (pair[0] * cosine - pair[1] * sine), decay * (pair[1] * cosine + pair[0] * sine)]
    };
    head.chunks(2).enumerate().flat_map(pair).collect()
}

/// The queries, keys and values within one tensor.
fn split(all: &Tensor, heads: usize) -> [View<'_>; 3] {
    let queries = all.shape()[1] - 2 * heads;
    [(0, queries), (queries, heads), (queries + heads, heads)]
        .map(|(start, len)| all.view().narrow(1, start, len).unwrap())
}

/// Appends tokens, each a position, a sequence and a position in the cache. The last is beyond the valid count.
fn check_append(context: &Context, cache: &mut Cache, tokens: &[[i64; 3]], dtype: DType, kind: usize, normalize: bool) {
    let heads = cache.heads;
    let head_dim = cache.head_dim;
    let columns = 3 + 2 * cache.heads;
    let what = format!("{:?} of {heads} x {head_dim}, {dtype}, rotation {kind}, {normalize}", cache.format);
    let (all, given) = draw(context, dtype, &[tokens.len(), columns, head_dim]);
    let list = |i: usize, dtype| integers(context, dtype, &tokens.iter().map(|token| token[i]).collect::<Vec<_>>());
    let lists = [list(0, DType::I32), list(1, DType::I64), list(2, DType::I32)];
    let valid = tokens.len() - 1;
    let count = integers(context, DType::I64, &[valid as i64]);
    let places =
        Places::new(&lists[0]).with_sequences(&lists[1]).with_cache_positions(&lists[2]).with_valid_count(&count);
    let mut amax = vec![-1.0; SEQUENCES * columns];
    amax[0] = 100.0;
    let mut largest = shaped(context, floats(context, DType::F32, &amax), &[SEQUENCES, columns]);

    let [queries, keys, values] = split(&all, heads);
    let mut append = Append::new(queries, places).keys_and_values(keys, values).normalize(normalize);
    if let Some(rotation) = rotation(kind) {
        append = append.rotation(rotation);
    }
    let appended = append.return_keys(true).largest(&mut largest).run(context, &mut cache.borrow()).unwrap();

    let mut returned = [vec![], vec![], vec![]];
    let mut stored = [(); 2].map(|()| vec![0.0; cache.slots() * heads * head_dim]);
    for (at, head) in given.chunks(head_dim).enumerate() {
        let [position, sequence, cache_position] = tokens[at / columns];
        let column = at % columns;
        let qkv = column.checked_sub(3).map_or(0, |at| 1 + at / heads);
        let is_live = position >= 0 && at / columns < valid;
        let mut head = if is_live && qkv < 2 { rotated(kind, head, position as f64, qkv == 1) } else { head.to_vec() };
        if is_live && qkv < 2 && normalize {
            let size = (head.iter().map(|value| value * value).sum::<f64>() / head_dim as f64).sqrt();
            head.iter_mut().for_each(|value| *value /= size);
        }
        returned[qkv].extend(&head);
        if is_live && qkv == 0 {
            let amax = &mut amax[sequence as usize * columns + column];
            *amax = head.iter().fold(*amax, |amax, value| value.abs().max(amax));
        }
        if is_live && qkv > 0 {
            let row = cache.slot(sequence as usize, cache_position as usize) * heads + (column - 3) % heads;
            stored[qkv - 1][row * head_dim..][..head_dim].copy_from_slice(&head);
        }
    }
    assert_close(&what, &to_f64(context, &appended.queries), &returned[0], unit(dtype) / 2.0, 5e-6);
    assert_close(&what, &to_f64(context, &appended.keys.unwrap()), &returned[1], unit(dtype) / 2.0, 5e-6);
    assert_close(&what, &to_f64(context, &largest), &amax, 0.0, 5e-6);

    let lengths = [cache.slots() / SEQUENCES, 0, 3];
    let list = integers(context, DType::I32, &lengths.map(|length| length as i64));
    let plain = dequantize(context, &cache.borrow().view(), &list).unwrap();
    for (kv, plain) in [plain.keys, plain.values].iter().enumerate() {
        cache.assert_holds(context, kv, &stored[kv], &what);
        let read = cache.read(context, kv);
        let mut expected = vec![0.0; stored[kv].len()];
        for slot in (0..SEQUENCES).flat_map(|b| (0..lengths[b]).map(move |t| (b, t))).map(|(b, t)| cache.slot(b, t)) {
            (slot * heads * head_dim..(slot + 1) * heads * head_dim).for_each(|at| expected[at] = read[at].value);
        }
        assert_close(&what, &to_f64(context, plain), &expected, unit(DType::BF16) / 2.0, 1e-6);
    }
}

fn appended_tokens(context: &Context) {
    let tokens = [[0, 0, 5], [1_000_003, 2, 2], [-1, 9, 9], [77, 0, 0], [131_071, 2, 3], [5, 1, 1], [-7, 9, 9]];
    for choice in combinations(&[FORMATS.len(), 4, 4, 3, 2, 2, 2, 2]) {
        let [format, head_dim, kind, dtype, heads, separate_scales, paged, normalize] = choice[..] else {
            unreachable!()
        };
        let shape = [CAPACITY, [1, 3][heads], [64, 128, 256, 192][head_dim]];
        let mut cache = Cache::new(context, FORMATS[format], shape, separate_scales > 0, paged > 0);
        check_append(context, &mut cache, &tokens, [DType::BF16, DType::F16, DType::F32][dtype], kind, normalize > 0);
    }
}

/// A GPU's groups then take several heads each, and the CPU has many tasks.
fn long_prefill(context: &Context) {
    let capacity = if context.device() == fbgemm_core::Device::Cpu { 50 } else { 2500 };
    let tokens: Vec<_> = (0..3 * capacity).map(|at| [at, at % 3, at / 3]).collect();
    let mut cache = Cache::new(context, CacheFormat::Fp8, [capacity as usize, 2, 136], false, false);
    check_append(context, &mut cache, &tokens, DType::BF16, 2, true);
}

/// Sequence 2 goes on with the scales that it has, and sequence 0 gets new ones.
fn scales_per_head(context: &Context) {
    let heads = 2;
    let head_dim = 64;
    let columns = 7;
    let mut cache = Cache::new(context, CacheFormat::Fp8PerHead, [CAPACITY, heads, head_dim], true, true);
    let (all, given) = draw(context, DType::BF16, &[4, columns, head_dim]);
    let positions = [0, 1, -1, 4];
    let sequences = [0, 0, 1, 2];
    let lists = [positions, sequences].map(|list| integers(context, DType::I32, &list));
    let known = context.copy(&[0u8, 0, 0, 1]).unwrap();
    let places = Places::new(&lists[0]).with_sequences(&lists[1]).with_scales_known(&known);
    let mut largest = context.zeros(DType::F32, &[3, columns]).unwrap();
    let [queries, keys, values] = split(&all, heads);
    let stored = |cache: &Cache, kv: usize, tokens: &[usize]| {
        let mut stored = vec![0.0; cache.slots() * heads * head_dim];
        let len = heads * head_dim;
        for &token in tokens {
            let slot = cache.slot(sequences[token] as usize, positions[token] as usize);
            let from = token * columns + 3 + kv * heads;
            stored[slot * len..][..len].copy_from_slice(&given[from * head_dim..][..len]);
        }
        stored
    };
    Append::new(queries, places)
        .keys_and_values(keys, values)
        .largest(&mut largest)
        .run(context, &mut cache.borrow())
        .unwrap();
    (0..2).for_each(|kv| cache.assert_holds(context, kv, &stored(&cache, kv, &[3]), "appended"));

    let mut codes = context
        .copy(View::from(&[1u8; 4 * 3 * 64]).reshape(&[4, 3, 64]).unwrap().reinterpret(DType::F8E4M3).unwrap())
        .unwrap();
    let scales =
        QuantizePerHead::new(&all, &largest, places).cache(cache.borrow()).run_into(context, &mut codes).unwrap();
    let largest = to_f64(context, &largest);
    let scales = to_f64(context, &scales);
    let amax = |column: usize| {
        let heads = [0, 1].map(|token| &given[(token * columns + column) * head_dim..][..head_dim]);
        heads.concat().iter().fold(0.0, |amax, value| value.abs().max(amax))
    };
    assert_eq!(largest[..columns], (0..columns).map(amax).collect::<Vec<_>>());
    let shared = |sequence: usize| [largest[sequence * columns..][..3].iter().copied().fold(0.0, f64::max) / 448.0; 2];
    assert_close("scales", &scales, &[shared(0), [0.0; 2], shared(2)].concat(), 1e-6, 0.0);
    for (token, codes) in bytes(context, &codes).chunks(3 * head_dim).enumerate() {
        let scale = scales[2 * sequences[token] as usize];
        let found: Vec<_> = codes.iter().map(|&code| from_e4m3(code) * scale).collect();
        match positions[token] {
            -1 => assert!(codes.iter().all(|&code| code == 0)),
            _ => assert_close(
                "queries",
                &found,
                &given[token * columns * head_dim..][..3 * head_dim],
                E4M3_ROUNDING,
                scale * E4M3_UNDERFLOW,
            ),
        }
    }
    for kv in 0..2 {
        cache.assert_holds(context, kv, &stored(&cache, kv, &[0, 1, 3]), "quantized");
        let mut expected: Vec<_> = (1..=6).map(|at| f64::from(HEAD_SCALE) * f64::from(at)).collect();
        (0..heads).for_each(|head| expected[head] = 64.0 * largest[3 + kv * heads + head] / 448.0);
        assert_close("scales", &to_f64(context, &cache.scales.as_ref().unwrap()[kv]), &expected, 1e-6, 0.0);
    }
}

fn places_outside(context: &Context) {
    let (all, _) = draw(context, DType::BF16, &[1, 3, 64]);
    let [queries, keys, values] = split(&all, 1);
    let largest = context.zeros(DType::F32, &[3, 3]).unwrap();
    let unknown = context.copy(&[0u8]).unwrap();
    let mut cache = Cache::new(context, CacheFormat::Fp8PerHead, [CAPACITY, 1, 64], true, true);
    cache.table = Some(shaped(context, integers(context, DType::I64, &[0, 1, 2, 3, 9, 5, -1, 7, 8]), &[3, 3]));
    let before = bytes(context, &cache.scales.as_ref().unwrap()[0]);
    for (position, sequence, message) in [
        (6, 0, "`seqpos[0]` must be at least 0 and below 6, but is 6"),
        (1 << 32, 0, "but is 4294967296"),
        (-2, 0, "`seqpos[0]` must be at least 0, but is -2"),
        (0, 3, "`batch[0]` must be at least 0 and below 3, but is 3"),
        (0, -1, "but is -1"),
        (3, 1, "`block_tables[4]` must be at least 0 and below 9, but is 9"),
        (1, 2, "`block_tables[6]`"),
    ] {
        let lists = [position, sequence].map(|number| integers(context, DType::I64, &[number]));
        let places = Places::new(&lists[0]).with_sequences(&lists[1]);
        let appended = Append::new(queries, places).keys_and_values(keys, values).run(context, &mut cache.borrow());
        assert_error(appended, ErrorKind::OutOfBounds, &["append", message]);
        let quantize = QuantizePerHead::new(&all, &largest, places.with_scales_known(&unknown)).cache(cache.borrow());
        let mut codes = context.zeros(DType::F8E4M3, &[1, 1, 64]).unwrap();
        assert_error(quantize.run_into(context, &mut codes), ErrorKind::OutOfBounds, &["per_head", message]);
    }
    assert!(cache.rows.iter().all(|rows| bytes(context, rows).iter().all(|&byte| byte == 0)));
    assert_eq!(bytes(context, &cache.scales.as_ref().unwrap()[0]), before);

    let mut read =
        |lengths: &[i64]| dequantize(context, &cache.borrow().view(), &integers(context, DType::I32, lengths));
    read(&[6, 2, 0]).unwrap();
    read(&[]).unwrap();
    assert_error(read(&[7]), ErrorKind::OutOfBounds, &["`kv_seqlen[0]` must be at most 6"]);
    assert_error(read(&[0, -1]), ErrorKind::OutOfBounds, &["`kv_seqlen[1]` must be at least 0"]);
    assert_error(read(&[0, 3]), ErrorKind::OutOfBounds, &["`block_tables[4]`"]);
    assert_error(read(&[0; 4]), ErrorKind::InvalidArgument, &["`kv_seqlen`", "3 sequences"]);
}

/// A cache that starts off a word boundary, with fewer lengths than sequences, gives what an aligned one does.
fn dequantize_at_any_address(context: &Context) {
    let tokens = [[0, 0, 0], [1, 0, 1], [4, 1, 0], [9, 2, 0]];
    for format in FORMATS {
        let mut cache = Cache::new(context, format, [CAPACITY, 3, 192], false, false);
        check_append(context, &mut cache, &tokens, DType::BF16, 0, false);
        let shape = cache.rows[0].shape().to_vec();
        let len = cache.rows[0].view().len();
        let longer = cache.rows.each_ref().map(|rows| {
            let mut longer = context.zeros(rows.dtype(), &[1 + len]).unwrap();
            context.copy_into(rows, longer.view_mut().slice(1, len).unwrap().reshape(&shape).unwrap()).unwrap();
            longer
        });
        let [keys, values] = longer.each_ref().map(|longer| spread(longer, 1, 1).reshape(&shape).unwrap());
        let lengths = integers(context, DType::I32, &[2, 1]);
        let expected = dequantize(context, &cache.borrow().view(), &lengths).unwrap();
        let mut moved = KvCache::new(keys, values, format);
        if let Some([keys, values]) = &cache.scales {
            moved = moved.with_scales(keys, values);
        }
        let found = dequantize(context, &moved, &lengths).unwrap();
        for (found, expected) in [(found.keys, expected.keys), (found.values, expected.values)] {
            let found = to_f64(context, &found);
            assert_eq!(found, to_f64(context, &expected), "{format:?}");
            let (used, unused) = found.split_at(found.len() / SEQUENCES * 2);
            assert!(used.iter().any(|&value| value != 0.0) && unused.iter().all(|&value| value == 0.0), "{format:?}");
        }
    }
}

fn bad_settings() {
    let context = Context::cpu();
    let (all, _) = draw(&context, DType::BF16, &[2, 3, 64]);
    let places = Places::new(&[0i32, 1]);
    let [queries, keys, values] = split(&all, 1);
    let plain = Rotation::new(1e4);
    let mut cache = Cache::new(&context, CacheFormat::Int4(1), [CAPACITY, 1, 64], false, false);
    let mut run = |append: Append<'_>| -> Result<_> { append.run(&context, &mut cache.borrow()) };
    let new = || Append::new(queries, places);
    let mut narrow = context.zeros(DType::F32, &[3, 2]).unwrap();
    for (append, argument) in [
        (new().rotation(Rotation::new(0.0)), "`theta`"),
        (new().rotation(plain.with_stretch(8, f64::NAN, (1.0, 2.0))), "`scaling_factor`"),
        (new().rotation(plain.with_stretch(8, 2.0, (2.0, 1.0))), "`hi_freq_factor`"),
        (new().rotation(plain.with_decay(0.4, 0.0, 0.0)), "`scale_base`"),
        (new().keys_and_values(all.view(), values), "`XK`"),
        (new().keys_and_values(keys, values.reinterpret(DType::F16).unwrap()), "`XV`"),
        (new().largest(&mut narrow), "`amax_qkv`"),
        (Append::new(queries.narrow(2, 0, 32).unwrap(), places), "`XQ`"),
        (Append::new(queries, Places::new(&[0i32])), "`seqpos`"),
    ] {
        assert_error(run(append), ErrorKind::InvalidArgument, &[argument]);
    }

    // Of two tokens with one slot the later counts, and a head of zeros has no size to divide by.
    let (_, given) = draw(&context, DType::BF16, &[2, 3, 64]);
    let zeros = context.zeros(DType::BF16, &[2, 1, 64]).unwrap();
    let twice = Places::new(&[0i32; 2]).with_sequences(&[0i32; 2]);
    let appended = run(Append::new(&zeros, twice).keys_and_values(&zeros, values).normalize(true)).unwrap();
    assert_eq!(to_f64(&context, &appended.queries), [0.0; 128]);
    cache.assert_holds(&context, 1, &[&given[5 * 64..], &[0.0; 17 * 64]].concat(), "the later token");
}
