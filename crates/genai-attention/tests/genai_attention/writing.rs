//! The writers and the dequantizer. The reference reads the cache's bytes by itself.

use fbgemm_core::{Context, DType, ErrorKind, Result, Tensor, View, bf16, f16};
use fbgemm_genai_attention::{Append, CacheFormat, KvCache, KvCacheMut, Places, QuantizePerHead, Rotation, dequantize};
use fbgemm_testkit::{
    Suite, assert_close, assert_error, combinations, floats, integers, rounded, spread, to_f64, unit,
};
use std::f64::consts::TAU;

const FORMATS: [CacheFormat; 6] = {
    use CacheFormat::*;
    [BF16, Fp8, Fp8PerHead, Int4(1), Int4(4), Int4(8)]
};
/// Three sequences of up to six positions, in pages of two if there are pages.
const SEQUENCES: usize = 3;
const CAPACITY: usize = 6;
const PAGES: [i64; 9] = [4, 0, 7, 8, 2, 1, 3, 6, 5];
const HEAD_SCALE: f32 = 1.0 / 32.0;

pub fn add(suite: &mut Suite) {
    suite.on_devices("dequantizing_takes_any_address", dequantize_at_any_address);
    suite.on_devices("appended_tokens_match_the_reference", appended_tokens);
    suite.on_hardware("a_long_prefill_matches_the_reference", long_prefill);
    suite.on_devices("scales_per_head", scales_per_head);
    suite.on_devices("places_outside_the_cache", places_outside);
    suite.once("bad_settings_of_writers", bad_settings);
}

fn shaped(context: &Context, tensor: Tensor, shape: &[usize]) -> Tensor {
    context.copy(tensor.view().reshape(shape).unwrap()).unwrap()
}

fn draw(context: &Context, dtype: DType, shape: &[usize]) -> (Tensor, Vec<f64>) {
    let count = shape.iter().product();
    let mut random = fastrand::Rng::with_seed(shape[2] as u64);
    let values: Vec<_> = (0..count).map(|_| rounded(dtype, 6.0 * random.f64() - 2.0)).collect();
    (shaped(context, floats(context, dtype, &values), shape), values)
}

fn bytes(context: &Context, tensor: &Tensor) -> Vec<u8> {
    let mut host = Context::cpu().zeros(tensor.dtype(), tensor.shape()).unwrap();
    context.copy_into(tensor, &mut host).unwrap();
    host.view().as_bytes().unwrap().to_vec()
}

fn from_e4m3(code: u8) -> f64 {
    let exponent = i32::from(code >> 3 & 15);
    let fraction = f64::from(code & 7) / 8.0;
    let magnitude = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f64.powi(exponent - 7) };
    if code < 128 { magnitude } else { -magnitude }
}

/// A cache that starts as zeros.
struct Cache {
    format: CacheFormat,
    heads: usize,
    width: usize,
    rows: [Tensor; 2],
    scales: Option<[Tensor; 2]>,
    table: Option<Tensor>,
}

impl Cache {
    fn new(
        context: &Context,
        format: CacheFormat,
        [capacity, heads, width]: [usize; 3],
        apart: bool,
        paged: bool,
    ) -> Self {
        let (dtype, codes, groups) = match format {
            CacheFormat::BF16 => (DType::BF16, width, 0),
            CacheFormat::Fp8 => (DType::U8, width, 1),
            CacheFormat::Int4(groups) => (DType::U8, width / 2, groups),
            _ => (DType::F8E4M3, width, 0),
        };
        let [outer, positions] = if paged { [1, SEQUENCES * capacity] } else { [SEQUENCES, capacity] };
        let rows = || context.zeros(dtype, &[outer, positions, heads, codes + if apart { 0 } else { 4 * groups }]);
        let scales = || match format {
            CacheFormat::Fp8PerHead => {
                context.copy(&(0..SEQUENCES * heads).map(|at| HEAD_SCALE * (1 + at) as f32).collect::<Vec<_>>()).ok()
            }
            _ => context.zeros(DType::I32, &[outer, positions, heads, groups]).ok().filter(|_| apart && groups > 0),
        };
        let table = paged.then(|| shaped(context, integers(context, DType::I32, &PAGES), &[3, 3]));
        Self {
            format,
            heads,
            width,
            rows: [(); 2].map(|()| rows().unwrap()),
            scales: scales().zip(scales()).map(Into::into),
            table,
        }
    }

    fn borrow(&mut self) -> KvCacheMut<'_> {
        let [keys, values] = &mut self.rows;
        let mut cache = KvCache::new_mut(keys, values, self.format);
        if let Some([keys, values]) = &mut self.scales {
            cache = cache.with_scales(keys, values);
        }
        match &self.table {
            Some(table) => cache.with_pages(table, 2),
            None => cache,
        }
    }

    fn slots(&self) -> usize {
        self.rows[0].shape()[0] * self.rows[0].shape()[1]
    }

    fn slot(&self, sequence: usize, position: usize) -> usize {
        let at = sequence * self.slots() / SEQUENCES + position;
        if self.table.is_some() { 2 * PAGES[at / 2] as usize + at % 2 } else { at }
    }

    /// Every element of the keys or the values, with how far its format lets it be from what was written.
    fn read(&self, context: &Context, part: usize) -> Vec<(f64, f64)> {
        let rows = bytes(context, &self.rows[part]);
        let scales = self.scales.as_ref().map(|scales| bytes(context, &scales[part]));
        let count = self.slots() * self.heads;
        let capacity = self.slots() / SEQUENCES;
        let mut found = vec![(0.0, 0.0); count * self.width];
        for (sequence, position, head) in
            (0..count).map(|at| (at / self.heads / capacity, at / self.heads % capacity, at % self.heads))
        {
            let number = self.slot(sequence, position) * self.heads + head;
            let row = &rows[number * rows.len() / count..][..rows.len() / count];
            let header = |group: usize| {
                let headers = scales.as_ref().map_or(row, |scales| &scales[number * scales.len() / count..]);
                [0, 2].map(|at| f16::from_le_bytes([headers[4 * group + at], headers[4 * group + at + 1]]).to_f64())
            };
            let fp8 = |i: usize, [scale, shift]: [f64; 2]| {
                let value = from_e4m3(row[row.len() - self.width + i]) * scale;
                (value + shift, value.abs() / 15.0 + scale / 512.0 + shift.abs() / 1024.0)
            };
            for (i, element) in found[number * self.width..][..self.width].iter_mut().enumerate() {
                *element = match self.format {
                    CacheFormat::BF16 => {
                        let value = bf16::from_le_bytes([row[2 * i], row[2 * i + 1]]).to_f64();
                        (value, value.abs() / 256.0)
                    }
                    CacheFormat::Fp8 => fp8(i, header(0)),
                    CacheFormat::Int4(groups) => {
                        let [scale, shift] = header(i * groups / self.width);
                        let code = row[row.len() - self.width / 2 + i / 2] >> (i % 2 * 4) & 15;
                        (f64::from(code) * scale + shift, 0.51 * scale + shift.abs() / 1024.0)
                    }
                    _ => {
                        let scale = &scales.as_ref().unwrap()[4 * (sequence * self.heads + head)..][..4];
                        fp8(i, [f32::from_le_bytes(scale.try_into().unwrap()).into(), 0.0])
                    }
                };
            }
        }
        found
    }

    /// A part holds these elements, and its codes span no more than they do.
    #[track_caller]
    fn assert_holds(&self, context: &Context, part: usize, expected: &[f64], what: &str) {
        let found = self.read(context, part);
        for (at, ((found, error), expected)) in found.iter().zip(expected).enumerate() {
            assert!((found - expected).abs() <= error + 1e-5, "{what}: part {part}[{at}] is {found}, not {expected}");
        }
        let groups = match self.format {
            CacheFormat::Int4(groups) => groups,
            CacheFormat::Fp8 => 1,
            _ => return,
        };
        let ends = |group: &[f64]| [f64::min, f64::max].map(|pick| group.iter().copied().fold(f64::NAN, pick));
        let spans = |values: &[f64]| values.chunks(self.width / groups).flat_map(ends).collect::<Vec<_>>();
        let found: Vec<_> = found.iter().map(|element| element.0).collect();
        assert_close(what, &spans(&found), &spans(expected), 0.0, 0.01);
    }
}

/// No rotation, RoPE, with a stretch, and with a decay too.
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
    let width = cache.width;
    let columns = 3 + 2 * cache.heads;
    let what = format!("{:?} of {heads} x {width}, {dtype}, rotation {kind}, {normalize}", cache.format);
    let (all, given) = draw(context, dtype, &[tokens.len(), columns, width]);
    let list = |i: usize, dtype| integers(context, dtype, &tokens.iter().map(|token| token[i]).collect::<Vec<_>>());
    let lists = [list(0, DType::I32), list(1, DType::I64), list(2, DType::I32)];
    let valid = tokens.len() - 1;
    let count = integers(context, DType::I64, &[valid as i64]);
    let places =
        Places::new(&lists[0]).with_sequences(&lists[1]).with_cache_positions(&lists[2]).with_valid_count(&count);
    let mut most = vec![-1.0; SEQUENCES * columns];
    most[0] = 100.0;
    let mut largest = shaped(context, floats(context, DType::F32, &most), &[SEQUENCES, columns]);

    let [queries, keys, values] = split(&all, heads);
    let mut append = Append::new(queries, places).keys_and_values(keys, values).normalize(normalize);
    if let Some(rotation) = rotation(kind) {
        append = append.rotation(rotation);
    }
    let appended = append.return_keys(true).largest(&mut largest).run(context, &mut cache.borrow()).unwrap();

    let mut returned = [vec![], vec![], vec![]];
    let mut stored = [(); 2].map(|()| vec![0.0; cache.slots() * heads * width]);
    for (at, head) in given.chunks(width).enumerate() {
        let [position, sequence, cache_position] = tokens[at / columns];
        let column = at % columns;
        let part = column.checked_sub(3).map_or(0, |at| 1 + at / heads);
        let is_live = position >= 0 && at / columns < valid;
        let mut head =
            if is_live && part < 2 { rotated(kind, head, position as f64, part == 1) } else { head.to_vec() };
        if is_live && part < 2 && normalize {
            let size = (head.iter().map(|value| value * value).sum::<f64>() / width as f64).sqrt();
            head.iter_mut().for_each(|value| *value /= size);
        }
        returned[part].extend(&head);
        if is_live && part == 0 {
            let most = &mut most[sequence as usize * columns + column];
            *most = head.iter().fold(*most, |most, value| value.abs().max(most));
        }
        if is_live && part > 0 {
            let row = cache.slot(sequence as usize, cache_position as usize) * heads + (column - 3) % heads;
            stored[part - 1][row * width..][..width].copy_from_slice(&head);
        }
    }
    assert_close(&what, &to_f64(context, &appended.queries), &returned[0], unit(dtype) / 2.0, 5e-6);
    assert_close(&what, &to_f64(context, &appended.keys.unwrap()), &returned[1], unit(dtype) / 2.0, 5e-6);
    assert_close(&what, &to_f64(context, &largest), &most, 0.0, 5e-6);

    let lengths = [cache.slots() / SEQUENCES, 0, 3];
    let list = integers(context, DType::I32, &lengths.map(|length| length as i64));
    let plain = dequantize(context, &cache.borrow().view(), &list).unwrap();
    for (part, plain) in [plain.keys, plain.values].iter().enumerate() {
        cache.assert_holds(context, part, &stored[part], &what);
        let read = cache.read(context, part);
        let mut expected = vec![0.0; stored[part].len()];
        for slot in (0..SEQUENCES).flat_map(|b| (0..lengths[b]).map(move |t| (b, t))).map(|(b, t)| cache.slot(b, t)) {
            (slot * heads * width..(slot + 1) * heads * width).for_each(|at| expected[at] = read[at].0);
        }
        assert_close(&what, &to_f64(context, plain), &expected, unit(DType::BF16) / 2.0, 1e-6);
    }
}

fn appended_tokens(context: &Context) {
    let tokens = [[0, 0, 5], [1_000_003, 2, 2], [-1, 9, 9], [77, 0, 0], [131_071, 2, 3], [5, 1, 1], [-7, 9, 9]];
    for choice in combinations(&[FORMATS.len(), 4, 4, 3, 2, 2, 2, 2]) {
        let [format, width, kind, dtype, heads, apart, paged, normalize] = choice[..] else { unreachable!() };
        let shape = [CAPACITY, [1, 3][heads], [64, 128, 256, 192][width]];
        let mut cache = Cache::new(context, FORMATS[format], shape, apart > 0, paged > 0);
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
    let width = 64;
    let columns = 7;
    let mut cache = Cache::new(context, CacheFormat::Fp8PerHead, [CAPACITY, heads, width], true, true);
    let (all, given) = draw(context, DType::BF16, &[4, columns, width]);
    let positions = [0, 1, -1, 4];
    let sequences = [0, 0, 1, 2];
    let lists = [positions, sequences].map(|list| integers(context, DType::I32, &list));
    let known = context.copy(&[0u8, 0, 0, 1]).unwrap();
    let places = Places::new(&lists[0]).with_sequences(&lists[1]).with_scales_known(&known);
    let mut largest = context.zeros(DType::F32, &[3, columns]).unwrap();
    let [queries, keys, values] = split(&all, heads);
    let stored = |cache: &Cache, part: usize, tokens: &[usize]| {
        let mut stored = vec![0.0; cache.slots() * heads * width];
        let len = heads * width;
        for &token in tokens {
            let slot = cache.slot(sequences[token] as usize, positions[token] as usize);
            let from = token * columns + 3 + part * heads;
            stored[slot * len..][..len].copy_from_slice(&given[from * width..][..len]);
        }
        stored
    };
    Append::new(queries, places)
        .keys_and_values(keys, values)
        .largest(&mut largest)
        .run(context, &mut cache.borrow())
        .unwrap();
    (0..2).for_each(|part| cache.assert_holds(context, part, &stored(&cache, part, &[3]), "appended"));

    let mut codes = context
        .copy(View::from(&[1u8; 4 * 3 * 64]).reshape(&[4, 3, 64]).unwrap().reinterpret(DType::F8E4M3).unwrap())
        .unwrap();
    let scales =
        QuantizePerHead::new(&all, &largest, places).cache(cache.borrow()).run_into(context, &mut codes).unwrap();
    let largest = to_f64(context, &largest);
    let scales = to_f64(context, &scales);
    let most = |column: usize| {
        let heads = [0, 1].map(|token| &given[(token * columns + column) * width..][..width]);
        heads.concat().iter().fold(0.0, |most, value| value.abs().max(most))
    };
    assert_eq!(largest[..columns], (0..columns).map(most).collect::<Vec<_>>());
    let shared = |sequence: usize| [largest[sequence * columns..][..3].iter().copied().fold(0.0, f64::max) / 448.0; 2];
    assert_close("scales", &scales, &[shared(0), [0.0; 2], shared(2)].concat(), 1e-6, 0.0);
    for (token, codes) in bytes(context, &codes).chunks(3 * width).enumerate() {
        let scale = scales[2 * sequences[token] as usize];
        let found: Vec<_> = codes.iter().map(|&code| from_e4m3(code) * scale).collect();
        match positions[token] {
            -1 => assert!(codes.iter().all(|&code| code == 0)),
            _ => assert_close(
                "queries",
                &found,
                &given[token * columns * width..][..3 * width],
                1.0 / 16.0,
                scale / 512.0,
            ),
        }
    }
    for part in 0..2 {
        cache.assert_holds(context, part, &stored(&cache, part, &[0, 1, 3]), "quantized");
        let mut expected: Vec<_> = (1..=6).map(|at| f64::from(HEAD_SCALE) * f64::from(at)).collect();
        (0..heads).for_each(|head| expected[head] = 64.0 * largest[3 + part * heads + head] / 448.0);
        assert_close("scales", &to_f64(context, &cache.scales.as_ref().unwrap()[part]), &expected, 1e-6, 0.0);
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

/// A cache that starts off a word's border, with fewer lengths than sequences, gives what an aligned one does.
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

    // Of two tokens with one place the later counts, and a head of zeros has no size to divide by.
    let (_, given) = draw(&context, DType::BF16, &[2, 3, 64]);
    let zeros = context.zeros(DType::BF16, &[2, 1, 64]).unwrap();
    let twice = Places::new(&[0i32; 2]).with_sequences(&[0i32; 2]);
    let appended = run(Append::new(&zeros, twice).keys_and_values(&zeros, values).normalize(true)).unwrap();
    assert_eq!(to_f64(&context, &appended.queries), [0.0; 128]);
    cache.assert_holds(&context, 1, &[&given[5 * 64..], &[0.0; 17 * 64]].concat(), "the later token");
}
