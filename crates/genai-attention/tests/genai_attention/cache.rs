//! A cache for the tests of the writers, with a reference that reads its bytes by itself.

use fbgemm_core::{Context, DType, Tensor, bf16, f16};
use fbgemm_genai_attention::{CacheFormat, KvCache, KvCacheMut};
use fbgemm_testkit::{assert_close, integers, unit};

/// Three sequences of up to six positions, in pages of two if there are pages.
pub const SEQUENCES: usize = 3;
pub const CAPACITY: usize = 6;
const PAGES: [i64; 9] = [4, 0, 7, 8, 2, 1, 3, 6, 5];
pub const HEAD_SCALE: f32 = 1.0 / 32.0;

pub fn shaped(context: &Context, tensor: Tensor, shape: &[usize]) -> Tensor {
    context.copy(tensor.view().reshape(shape).unwrap()).unwrap()
}

pub fn bytes(context: &Context, tensor: &Tensor) -> Vec<u8> {
    let mut host = Context::cpu().zeros(tensor.dtype(), tensor.shape()).unwrap();
    context.copy_into(tensor, &mut host).unwrap();
    host.view().as_bytes().unwrap().to_vec()
}

pub fn from_e4m3(code: u8) -> f64 {
    let exponent = i32::from(code >> 3 & 15);
    let fraction = f64::from(code & 7) / 8.0;
    let magnitude = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f64.powi(exponent - 7) };
    if code < 128 { magnitude } else { -magnitude }
}

/// Half the gap between neighbours, relative to their magnitude.
pub const E4M3_ROUNDING: f64 = 1.0 / 16.0;
const F16_ROUNDING: f64 = 1.0 / 2048.0;
/// Half of E4M3's least subnormal.
pub const E4M3_UNDERFLOW: f64 = 1.0 / 1024.0;

/// What a cache holds.
#[derive(Clone, Copy, Default)]
pub struct Element {
    pub value: f64,
    /// How far its format lets it be from what was written: see "Accuracy" in `docs/attention.md`.
    tolerance: f64,
}

impl Element {
    /// `code_error` is how far the code may be from the exact one. `header_rounding` is relative.
    fn of_code(code: f64, code_error: f64, [scale, shift]: [f64; 2], header_rounding: f64) -> Self {
        let header_error = header_rounding * ((code.abs() + code_error) * scale + shift.abs());
        Self { value: code * scale + shift, tolerance: code_error * scale + header_error }
    }
}

/// A cache that starts as zeros.
pub struct Cache {
    pub format: CacheFormat,
    pub heads: usize,
    pub head_dim: usize,
    pub rows: [Tensor; 2],
    pub scales: Option<[Tensor; 2]>,
    pub table: Option<Tensor>,
}

impl Cache {
    pub fn new(
        context: &Context,
        format: CacheFormat,
        [capacity, heads, head_dim]: [usize; 3],
        separate_scales: bool,
        paged: bool,
    ) -> Self {
        let dtype = match format {
            CacheFormat::BF16 => DType::BF16,
            CacheFormat::Fp8PerHead => DType::F8E4M3,
            _ => DType::U8,
        };
        let codes = if let CacheFormat::Int4(_) = format { head_dim / 2 } else { head_dim };
        let groups =
            if let CacheFormat::Int4(groups) = format { groups } else { usize::from(format == CacheFormat::Fp8) };
        let [outer, positions] = if paged { [1, SEQUENCES * capacity] } else { [SEQUENCES, capacity] };
        let rows =
            || context.zeros(dtype, &[outer, positions, heads, codes + if separate_scales { 0 } else { 4 * groups }]);
        let scales = || match format {
            CacheFormat::Fp8PerHead => {
                context.copy(&(0..SEQUENCES * heads).map(|at| HEAD_SCALE * (1 + at) as f32).collect::<Vec<_>>()).ok()
            }
            _ => context
                .zeros(DType::I32, &[outer, positions, heads, groups])
                .ok()
                .filter(|_| separate_scales && groups > 0),
        };
        let table = paged.then(|| shaped(context, integers(context, DType::I32, &PAGES), &[3, 3]));
        Self {
            format,
            heads,
            head_dim,
            rows: [(); 2].map(|()| rows().unwrap()),
            scales: scales().zip(scales()).map(Into::into),
            table,
        }
    }

    pub fn borrow(&mut self) -> KvCacheMut<'_> {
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

    pub fn slots(&self) -> usize {
        self.rows[0].shape()[0] * self.rows[0].shape()[1]
    }

    pub fn slot(&self, sequence: usize, position: usize) -> usize {
        let at = sequence * self.slots() / SEQUENCES + position;
        if self.table.is_some() { 2 * PAGES[at / 2] as usize + at % 2 } else { at }
    }

    /// Every element of the keys or the values.
    pub fn read(&self, context: &Context, kv: usize) -> Vec<Element> {
        let rows = bytes(context, &self.rows[kv]);
        let scales = self.scales.as_ref().map(|scales| bytes(context, &scales[kv]));
        let count = self.slots() * self.heads;
        let capacity = self.slots() / SEQUENCES;
        let mut found = vec![Element::default(); count * self.head_dim];
        for at in 0..count {
            let sequence = at / self.heads / capacity;
            let position = at / self.heads % capacity;
            let head = at % self.heads;
            let number = self.slot(sequence, position) * self.heads + head;
            let row = &rows[number * rows.len() / count..][..rows.len() / count];
            let header = |group: usize| {
                let headers = scales.as_ref().map_or(row, |scales| &scales[number * scales.len() / count..]);
                [0, 2].map(|at| f16::from_le_bytes([headers[4 * group + at], headers[4 * group + at + 1]]).to_f64())
            };
            let fp8 = |i: usize, header: [f64; 2], header_rounding: f64| {
                let code = from_e4m3(row[row.len() - self.head_dim + i]);
                Element::of_code(code, (code.abs() * E4M3_ROUNDING).max(E4M3_UNDERFLOW), header, header_rounding)
            };
            for (i, element) in found[number * self.head_dim..][..self.head_dim].iter_mut().enumerate() {
                *element = match self.format {
                    CacheFormat::BF16 => {
                        let value = bf16::from_le_bytes([row[2 * i], row[2 * i + 1]]).to_f64();
                        Element { value, tolerance: value.abs() * unit(DType::BF16) / 2.0 }
                    }
                    CacheFormat::Fp8 => fp8(i, header(0), F16_ROUNDING),
                    CacheFormat::Int4(groups) => {
                        let code = row[row.len() - self.head_dim / 2 + i / 2] >> (i % 2 * 4) & 15;
                        Element::of_code(code.into(), 0.5, header(i * groups / self.head_dim), F16_ROUNDING)
                    }
                    _ => {
                        let scale = &scales.as_ref().unwrap()[4 * (sequence * self.heads + head)..][..4];
                        fp8(i, [f32::from_le_bytes(scale.try_into().unwrap()).into(), 0.0], 0.0)
                    }
                };
            }
        }
        found
    }

    /// The keys or the values hold these elements, and their codes span no more than they do.
    #[track_caller]
    pub fn assert_holds(&self, context: &Context, kv: usize, expected: &[f64], what: &str) {
        let found = self.read(context, kv);
        for (at, (Element { value, tolerance }, expected)) in found.iter().zip(expected).enumerate() {
            // The rest is for the rotation in F32.
            assert!(
                (value - expected).abs() <= tolerance + 1e-5,
                "{what}: tensor {kv}[{at}] is {value}, not {expected}"
            );
        }
        let groups = match self.format {
            CacheFormat::Int4(groups) => groups,
            CacheFormat::Fp8 => 1,
            _ => return,
        };
        let ends = |group: &[f64]| [f64::min, f64::max].map(|pick| group.iter().copied().fold(f64::NAN, pick));
        let spans = |values: &[f64]| values.chunks(self.head_dim / groups).flat_map(ends).collect::<Vec<_>>();
        let found: Vec<_> = found.iter().map(|element| element.value).collect();
        assert_close(what, &spans(&found), &spans(expected), 0.0, 0.01);
    }
}
