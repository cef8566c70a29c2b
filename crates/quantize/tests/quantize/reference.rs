//! The formats, written from their descriptions: floats are found by search among all codes.

use fbgemm_core::f16;
use fbgemm_quantize::{ExponentRounding, Format, Fp8, Minifloat};

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Int8 { padded: bool },
    Nbit { bits: u32, first: bool },
    Fp8 { forward: bool, group: Option<usize> },
    Hfp8,
    Bf16,
    Msfp { group: usize },
    Mx4 { group: usize, exponent_bits: u32, rounding: ExponentRounding },
}

/// The magnitudes of a float type, by code.
fn magnitudes(exponent_bits: u32, mantissa_bits: u32, bias: i32) -> Vec<f64> {
    let value = |code: i32| {
        let exponent = code >> mantissa_bits;
        let fraction = f64::from(code % (1 << mantissa_bits)) / f64::from(1 << mantissa_bits);
        if exponent == 0 { fraction * 2f64.powi(1 - bias) } else { (1.0 + fraction) * 2f64.powi(exponent - bias) }
    };
    (0..1 << (exponent_bits + mantissa_bits)).map(value).collect()
}

/// The nearest code, and its value. Ties go to the even code, or else up.
fn nearest(table: &[f64], value: f64, limit: f64, even: bool) -> (u32, f32) {
    let distance =
        |code: usize| ((table[code] - value.abs().min(limit)).abs(), if even { code % 2 } else { table.len() - code });
    let code = (0..table.len()).min_by(|&a, &b| distance(a).partial_cmp(&distance(b)).unwrap()).unwrap();
    ((code + table.len() * usize::from(value.is_sign_negative())) as u32, table[code].copysign(value) as f32)
}

fn packed(codes: &[(u32, f32)], bits: usize, slots: usize) -> Vec<u8> {
    let mut bytes = vec![0; slots * bits / 8];
    for (i, (code, _)) in codes.iter().enumerate() {
        (0..bits).for_each(|bit| bytes[(i * bits + bit) / 8] |= ((code >> bit & 1) as u8) << ((i * bits + bit) % 8));
    }
    bytes
}

impl Kind {
    pub fn format(self) -> Format {
        let fp8 = |forward| if forward { Fp8::Forward } else { Fp8::Backward };
        match self {
            Self::Int8 { padded: false } => Format::int8(),
            Self::Int8 { padded: true } => Format::int8_padded(),
            Self::Nbit { bits, first: false } => Format::nbit(bits).unwrap(),
            Self::Nbit { bits, first: true } => Format::nbit(bits).unwrap().with_parameters_first(),
            Self::Fp8 { forward, group: None } => Format::fp8_rowwise(fp8(forward)),
            Self::Fp8 { forward, group: Some(group) } => Format::fp8_padded(fp8(forward), group).unwrap(),
            Self::Hfp8 => Format::hfp8(Minifloat::new(4, 7).unwrap().with_limit(100.0).unwrap()),
            Self::Bf16 => Format::bf16(),
            Self::Msfp { group } => Format::msfp(group, 4, 5, 50.0).unwrap(),
            Self::Mx4 { group, exponent_bits, rounding } => Format::mx4(group, exponent_bits, rounding).unwrap(),
        }
    }

    /// The bytes of one of several rows of finite values, and the values that come back.
    pub fn row(self, row: &[f32]) -> (Vec<u8>, Vec<f32>) {
        let size = match self {
            Self::Fp8 { group: Some(group), .. } | Self::Msfp { group } | Self::Mx4 { group, .. } => group,
            _ => row.len(),
        };
        let groups = row.chunks(size).enumerate().map(|(k, group)| self.group(group, row.len() - k * size));
        let (bytes, values): (Vec<_>, Vec<_>) = groups.unzip();
        (bytes.concat(), values.concat())
    }

    /// `rest` counts the row's values from this group on.
    fn group(self, values: &[f32], rest: usize) -> (Vec<u8>, Vec<f32>) {
        let low = values.iter().copied().min_by(f32::total_cmp).unwrap();
        let high = values.iter().copied().max_by(f32::total_cmp).unwrap();
        let largest = high.abs().max(low.abs());
        let len = values.len();
        let each = |code: &dyn Fn(f32) -> (u32, f32)| values.iter().map(|&value| code(value)).collect::<Vec<_>>();
        let finish = |codes: Vec<(u32, f32)>, bits, slots, parameters: &[u8], padding: Option<f32>| {
            let mut back: Vec<_> = codes.iter().map(|code| code.1).collect();
            padding.inspect(|&padding| back.resize(slots, padding));
            ([&packed(&codes, bits, slots), parameters].concat(), back)
        };
        let affine = |code: f32, scale: f32, bias| (code as u32, code.mul_add(scale, bias));
        match self {
            Self::Int8 { padded } => {
                let scale = (high - low) / 255.0;
                let factor = 255.0 / (high - low + if padded { 1e-20 } else { 1e-8 });
                let codes = each(&|value| affine(((value - low) * factor).round_ties_even(), scale, low));
                let slots = if padded { len.next_multiple_of(4) } else { len };
                finish(codes, 8, slots, &[scale.to_le_bytes(), low.to_le_bytes()].concat(), Some(low))
            }
            Self::Nbit { bits, first } => {
                let bias = f16::from_f32(low).to_f32();
                let top = ((1 << bits) - 1) as f32;
                let scale =
                    Some(f16::from_f32((high - bias) / top).to_f32()).filter(|&scale| scale != 0.0).unwrap_or(1.0);
                let codes = each(&|value| {
                    affine(((value - bias) * (1.0 / scale)).round_ties_even().clamp(0.0, top), scale, bias)
                });
                let parameters = [scale, bias].map(|value| f16::from_f32(value).to_le_bytes()).concat();
                let (mut bytes, back) = finish(codes, bits as usize, len, &parameters, None);
                bytes.rotate_right(if first { 4 } else { 0 });
                (bytes, back)
            }
            Self::Fp8 { forward, group } => {
                let (table, limit) =
                    if forward { (magnitudes(4, 3, 15), 0.9375) } else { (magnitudes(5, 2, 31), 0.875) };
                let scale = limit / (1e-20 + largest);
                let codes = each(&|value| nearest(&table, (value * scale).into(), limit.into(), true));
                let codes = codes.into_iter().map(|(code, value)| (code, value / scale)).collect();
                let padding = group
                    .map_or(0, |group| if rest <= group { (group - rest) as i32 } else { -((rest / group) as i32) });
                let parameters = [scale.to_le_bytes(), padding.to_le_bytes()].concat();
                finish(codes, 8, group.unwrap_or(len.next_multiple_of(4)), &parameters, group.is_none().then_some(0.0))
            }
            Self::Hfp8 => {
                let table = magnitudes(4, 3, 7);
                finish(each(&|value| nearest(&table, value.into(), 100.0, true)), 8, len, &[], None)
            }
            Self::Bf16 => {
                let bits = |value: f32| (value.to_bits() >> 16) + (value.to_bits() >> 15 & 1);
                finish(each(&|value| (bits(value), f32::from_bits(bits(value) << 16))), 16, len, &[], None)
            }
            Self::Msfp { .. } => {
                let exponent = |value: f32| f64::from(value.abs()).log2().floor().max(-126.0);
                let round = |value: f32| {
                    let step = (exponent(largest) - 4.0 + (-4.0 - exponent(value)).max(0.0)).exp2();
                    (((f64::from(value) / step).round_ties_even() * step) as f32).clamp(-50.0, 50.0)
                };
                finish(each(&|value| (round(value).to_bits(), round(value))), 32, len, &[], None)
            }
            Self::Mx4 { group, exponent_bits, rounding } => {
                let mantissa_bits = 3 - exponent_bits;
                let log = f64::from(largest).log2();
                let exponent = match rounding {
                    ExponentRounding::Nearest => log.round(),
                    ExponentRounding::Floor => log.floor(),
                    ExponentRounding::Ceil => log.ceil(),
                    _ => {
                        log.floor()
                            + f64::from(
                                f64::from(largest) > (2.0 - 0.5f64.powi(mantissa_bits as i32 + 1)) * log.floor().exp2(),
                            )
                    }
                };
                let exponent = (exponent - f64::from(exponent_bits)).clamp(-127.0, 125.0);
                let table = magnitudes(exponent_bits, mantissa_bits, (1 << (exponent_bits - 1)) - 1);
                let codes = each(&|value| {
                    let scaled = f64::from(value) / exponent.exp2();
                    let vanishes = exponent_bits == 3 && scaled.abs() < table[1];
                    let (code, back) = nearest(&table, if vanishes { scaled * 0.0 } else { scaled }, 16.0, false);
                    (code, (f64::from(back) * exponent.exp2()) as f32)
                });
                finish(codes, 4, group, &[(exponent + 127.0) as u8], Some(0.0))
            }
        }
    }
}
