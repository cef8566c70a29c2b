//! The narrow number formats. `formats.cuh` is the GPU's side.

use fbgemm_core::{DType, bf16, f16};
use fbgemm_quantize::Minifloat;
use std::sync::LazyLock;

/// The type of a number in memory. Kernels know these by number, which is that of `DType` where there is one.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    F32 = 0,
    F16 = 1,
    BF16 = 2,
    I8 = 7,
    E4M3 = 10,
    E5M2 = 11,
    E8M0 = 12,
    E2M1 = 13,
    Int4 = 16,
    /// In the order in which the tensor cores take them beside BF16.
    Int4ForBf16 = 17,
    /// In that order for FP8.
    Int4ForFp8 = 18,
}

pub(crate) const FP8: &[DType] = &[DType::F8E4M3, DType::F8E5M2];

impl Kind {
    /// For a type that has been checked to be among these.
    pub(crate) fn of(dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::F32,
            DType::F16 => Self::F16,
            DType::BF16 => Self::BF16,
            DType::F8E4M3 => Self::E4M3,
            DType::F8E5M2 => Self::E5M2,
            DType::F8E8M0 => Self::E8M0,
            DType::F4E2M1X2 => Self::E2M1,
            _ => Self::I8,
        }
    }

    pub(crate) fn float(self) -> Option<DType> {
        [DType::F32, DType::F16, DType::BF16].get(self as usize).copied()
    }

    /// The bytes that a stride counts.
    pub(crate) fn size(self) -> usize {
        self.float().map_or(1, DType::size)
    }

    /// The elements in those bytes.
    pub(crate) fn packing(self) -> usize {
        if self >= Self::E2M1 { 2 } else { 1 }
    }

    /// The value of each code of a byte or less.
    pub(crate) fn values(self) -> &'static [f32; 256] {
        static VALUES: LazyLock<[[f32; 256]; 6]> = LazyLock::new(|| {
            let e4m3 = Minifloat::with_bits(4, 3, 7);
            let e2m1 = Minifloat::with_bits(2, 1, 1);
            let all = |value: &dyn Fn(u32) -> f32| std::array::from_fn(|code| value(code as u32));
            [
                all(&|code| f32::from(code as i8)),
                all(&|code| if code & 127 == 127 { f32::NAN } else { e4m3.decode(code) }),
                all(&|code| f16::from_bits((code << 8) as u16).to_f32()),
                all(&|code| if code == 255 { f32::NAN } else { f32::from_bits((code << 23).max(1 << 22)) }),
                all(&|code| e2m1.decode(code & 15)),
                all(&|code| f32::from((code << 4) as i8 >> 4)),
            ]
        });
        &VALUES[(self as usize).saturating_sub(9).min(5)]
    }

    /// The function that gives the nearest code, held to the finite ones. NaN stays so in FP8, and is zero elsewhere.
    pub(crate) fn encoder(self) -> impl Fn(f32) -> u8 + Copy {
        let (exponent, mantissa, bias, largest) = match self {
            Self::E4M3 => (4, 3, 7, 448.0),
            Self::E5M2 => (5, 2, 15, 57344.0),
            _ => (2, 1, 1, 6.0),
        };
        let format = Minifloat::with_bits(exponent, mantissa, bias);
        let format = format.with_limit(largest).unwrap_or(format);
        move |value| match self {
            Self::E4M3 | Self::E5M2 if value.is_nan() => 127,
            _ if value.is_nan() => 0,
            Self::E8M0 => (value.to_bits() >> 23) as u8,
            Self::E4M3 | Self::E5M2 | Self::E2M1 => format.encode(value) as u8,
            // The sum has the integer in its last bits.
            Self::I8 => (value.clamp(-128.0, 127.0) + 12_582_912.0).to_bits() as u8,
            _ => (value.clamp(-8.0, 7.0) + 12_582_912.0).to_bits() as u8 & 15,
        }
    }

    /// # Safety
    /// `data` must have an element `at` of this kind, which must not be a packed one.
    #[inline]
    pub(crate) unsafe fn read(self, data: *const u8, at: usize) -> f32 {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32 => data.cast::<f32>().add(at).read(),
                Self::F16 => data.cast::<f16>().add(at).read().to_f32(),
                Self::BF16 => data.cast::<bf16>().add(at).read().to_f32(),
                _ => self.values()[usize::from(data.add(at).read())],
            }
        }
    }

    /// # Safety
    /// As for [`Kind::read`], and nothing else may be using the element.
    pub(crate) unsafe fn write(self, data: *mut u8, at: usize, value: f32) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32 => data.cast::<f32>().add(at).write(value),
                Self::F16 => data.cast::<f16>().add(at).write(f16::from_f32(value)),
                Self::BF16 => data.cast::<bf16>().add(at).write(bf16::from_f32(value)),
                _ => data.add(at).write(self.encoder()(value)),
            }
        }
    }

    /// The places in a tile of a shuffled matrix, which has 16 lines.
    pub(crate) fn tile_width(self) -> usize {
        if self == Self::Int4ForBf16 { 16 } else { 32 }
    }

    /// Which half of a byte holds an element of a shuffled matrix.
    pub(crate) fn shuffled_index(self, lines: usize, line: usize, place: usize) -> usize {
        let run = self.tile_width() / 8;
        let tile = place / (8 * run) * (lines / 16) + line / 16;
        let lane = line % 8 * 4 + place / run % 4;
        let value = (place / (4 * run) % 2 * 2 + line / 8 % 2) * run + place % run;
        (tile * 32 + lane) * 4 * run + if run == 2 { value / 2 + value % 2 * 4 } else { value }
    }

    /// The line and the place of the element in that half.
    pub(crate) fn shuffled_place(self, lines: usize, at: usize) -> (usize, usize) {
        let run = self.tile_width() / 8;
        let tile = at / (128 * run);
        let lane = at / (4 * run) % 32;
        let half = at % (4 * run);
        let value = if run == 2 { half % 4 * 2 + half / 4 } else { half };
        let line = tile % (lines / 16) * 16 + value / run % 2 * 8 + lane / 4;
        (line, (tile / (lines / 16) * 8 + value / (2 * run) * 4 + lane % 4) * run + value % run)
    }
}

/// The function that gives the nearest finite E4M3 code, or NaN's.
pub fn e4m3_encoder() -> impl Fn(f32) -> u8 + Copy {
    Kind::E4M3.encoder()
}

/// The value of each E4M3 code.
pub fn e4m3_values() -> &'static [f32; 256] {
    Kind::E4M3.values()
}

/// Where a micro scale lies among those of a matrix with `blocks` of them in a line.
pub(crate) fn micro_index(line: usize, block: usize, blocks: usize) -> usize {
    (line / 128 * blocks.div_ceil(4) + block / 4) * 512 + line % 32 * 16 + line % 128 / 32 * 4 + block % 4
}

/// A table holds a scale's multiples by -8 to -1 in E4M3. Codes from 1 to 7 stand for 7 to 1 beside it.
pub(crate) fn from_table(table: [u8; 8], code: u8) -> f32 {
    let entry = |at: u8| Kind::E4M3.values()[usize::from(table[usize::from(at)])];
    match code {
        0 => 0.0,
        1..8 => -entry(code),
        _ => entry(code - 8),
    }
}
