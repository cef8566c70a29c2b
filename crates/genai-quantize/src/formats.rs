//! The narrow number formats. `formats.cuh` is the GPU's side.

use fbgemm_core::{DType, Error, Result, bf16, f16};
use fbgemm_quantize::Minifloat;
use std::sync::LazyLock;

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("formats.cuh", types(ElementType));

/// The type of a number in memory. Where `DType` has it too, the two have the same number.
///
/// Kernels rely on the order: floats of 16 bits or more, then bytes, then nibbles, of which integers come last.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) enum ElementType {
    F32 = DType::F32 as u32,
    F16 = DType::F16 as u32,
    BF16 = DType::BF16 as u32,
    I8 = DType::I8 as u32,
    E4M3 = DType::F8E4M3 as u32,
    E5M2 = DType::F8E5M2 as u32,
    E8M0 = DType::F8E8M0 as u32,
    E2M1 = DType::F4E2M1X2 as u32,
    Int4 = 16,
    /// Shuffled into the order of wgmma's BF16 fragments.
    Int4ForBf16,
    /// Shuffled into the order of its FP8 fragments.
    Int4ForFp8,
}

pub(crate) const FP8_DTYPES: &[DType] = &[DType::F8E4M3, DType::F8E5M2];
/// The types of tensors that hold two 4-bit codes in a byte.
pub(crate) const PACKED_DTYPES: &[DType] = &[DType::U8, DType::I8, DType::F4E2M1X2];

/// 1.5 * 2^23. Adding it rounds a small number to an integer, which the sum has in its last bits.
pub(crate) const ROUNDING_BIAS: f32 = 12_582_912.0;

/// The value of each code of a byte or less.
struct DecodeTables {
    i8: [f32; 256],
    e4m3: [f32; 256],
    e5m2: [f32; 256],
    e8m0: [f32; 256],
    e2m1: [f32; 256],
    int4: [f32; 256],
}

static DECODE_TABLES: LazyLock<DecodeTables> = LazyLock::new(|| {
    let e4m3 = ElementType::E4M3.minifloat();
    let e2m1 = ElementType::E2M1.minifloat();
    let table = |value: &dyn Fn(u32) -> f32| std::array::from_fn(|code| value(code as u32));
    DecodeTables {
        i8: table(&|code| f32::from(code as i8)),
        e4m3: table(&|code| if code & 127 == 127 { f32::NAN } else { e4m3.decode(code) }),
        e5m2: table(&|code| f16::from_bits((code << 8) as u16).to_f32()),
        e8m0: table(&|code| if code == 255 { f32::NAN } else { f32::from_bits((code << 23).max(1 << 22)) }),
        e2m1: table(&|code| e2m1.decode(code & 15)),
        int4: table(&|code| f32::from((code << 4) as i8 >> 4)),
    }
});

impl ElementType {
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

    /// The same type, if it is a float of 16 bits or more.
    pub(crate) fn float(self) -> Option<DType> {
        match self {
            Self::F32 => Some(DType::F32),
            Self::F16 => Some(DType::F16),
            Self::BF16 => Some(DType::BF16),
            _ => None,
        }
    }

    /// The bytes that a stride counts.
    pub(crate) fn size(self) -> usize {
        self.float().map_or(1, DType::size)
    }

    /// The elements in those bytes.
    pub(crate) fn packing(self) -> usize {
        if matches!(self, Self::E2M1 | Self::Int4) || self.is_shuffled() { 2 } else { 1 }
    }

    /// The layout of FP8 or FP4.
    fn minifloat(self) -> Minifloat {
        match self {
            Self::E4M3 => Minifloat::with_bits(4, 3, 7),
            Self::E5M2 => Minifloat::with_bits(5, 2, 15),
            _ => Minifloat::with_bits(2, 1, 1),
        }
    }

    /// The largest finite value of FP8 or FP4.
    pub(crate) fn largest(self) -> f32 {
        match self {
            Self::E4M3 => 448.0,
            Self::E5M2 => 57344.0,
            _ => 6.0,
        }
    }

    /// The value of each code of a byte or less.
    pub(crate) fn values(self) -> &'static [f32; 256] {
        let tables = &*DECODE_TABLES;
        match self {
            Self::E4M3 => &tables.e4m3,
            Self::E5M2 => &tables.e5m2,
            Self::E8M0 => &tables.e8m0,
            Self::E2M1 => &tables.e2m1,
            Self::Int4 | Self::Int4ForBf16 | Self::Int4ForFp8 => &tables.int4,
            _ => &tables.i8,
        }
    }

    /// The function that gives the nearest code, and saturates. NaN stays so in FP8, and is zero elsewhere.
    pub(crate) fn encoder(self) -> impl Fn(f32) -> u8 + Copy {
        let format = self.minifloat();
        let format = format.with_limit(self.largest()).unwrap_or(format);
        move |value| match self {
            Self::E4M3 | Self::E5M2 if value.is_nan() => 127,
            _ if value.is_nan() => 0,
            Self::E8M0 => (value.to_bits() >> 23) as u8,
            Self::E4M3 | Self::E5M2 | Self::E2M1 => format.encode(value) as u8,
            Self::I8 => (value.clamp(-128.0, 127.0) + ROUNDING_BIAS).to_bits() as u8,
            _ => (value.clamp(-8.0, 7.0) + ROUNDING_BIAS).to_bits() as u8 & 15,
        }
    }

    /// # Safety
    /// `data` must have an element `at` of this type, which must not be a packed one.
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
    /// As for [`ElementType::read`], and nothing else may be using the element.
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
}

/// A shuffled matrix is made of tiles of 16 rows. In a tile, each of 32 lanes has its wgmma fragment in one piece.
impl ElementType {
    /// The shuffled 4-bit integers that go with scales of this type.
    pub(crate) fn shuffled_for(scales: DType) -> Self {
        if scales == DType::F8E4M3 { Self::Int4ForFp8 } else { Self::Int4ForBf16 }
    }

    pub(crate) fn is_shuffled(self) -> bool {
        matches!(self, Self::Int4ForBf16 | Self::Int4ForFp8)
    }

    /// The columns of a tile.
    pub(crate) fn shuffled_tile_k(self) -> usize {
        if self == Self::Int4ForBf16 { 16 } else { 32 }
    }

    /// Refuses the argument `name`, whose matrices have `rows` rows of `row_bytes` bytes, unless it has whole tiles.
    pub(crate) fn check_shuffled_tiles(self, name: &str, shape: &[usize], rows: usize, row_bytes: usize) -> Result<()> {
        let tile_bytes = self.shuffled_tile_k() / 2;
        if rows.is_multiple_of(16) && row_bytes.is_multiple_of(tile_bytes) {
            return Ok(());
        }
        let sentence = format_args!(
            "`{name}` must have a multiple of 16 rows, each a multiple of {tile_bytes} bytes, but has shape {shape:?}"
        );
        Err(Error::bad_argument(name, sentence))
    }

    /// Which nibble holds an element of a shuffled matrix.
    pub(crate) fn shuffled_index(self, rows: usize, row: usize, k: usize) -> usize {
        let per_register = self.shuffled_tile_k() / 8;
        let tile = k / (8 * per_register) * (rows / 16) + row / 16;
        let lane = row % 8 * 4 + k / per_register % 4;
        let element = (k / (4 * per_register) % 2 * 2 + row / 8 % 2) * per_register + k % per_register;
        let nibble = if per_register == 2 { element / 2 + element % 2 * 4 } else { element };
        (tile * 32 + lane) * 4 * per_register + nibble
    }

    /// The inverse of `shuffled_index`: the row-major index of the element in nibble `at`.
    pub(crate) fn unshuffled_index(self, rows: usize, columns: usize, at: usize) -> usize {
        let per_register = self.shuffled_tile_k() / 8;
        let tile = at / (128 * per_register);
        let lane = at / (4 * per_register) % 32;
        let nibble = at % (4 * per_register);
        let element = if per_register == 2 { nibble % 4 * 2 + nibble / 4 } else { nibble };
        let row = tile % (rows / 16) * 16 + element / per_register % 2 * 8 + lane / 4;
        let register = tile / (rows / 16) * 8 + element / (2 * per_register) * 4 + lane % 4;
        row * columns + register * per_register + element % per_register
    }
}

/// The function that gives the nearest finite E4M3 code, or NaN's.
pub fn e4m3_encoder() -> impl Fn(f32) -> u8 + Copy {
    ElementType::E4M3.encoder()
}

/// The value of each E4M3 code.
pub fn e4m3_values() -> &'static [f32; 256] {
    ElementType::E4M3.values()
}

/// Where a micro scale lies among the swizzled ones of a matrix with `blocks` of them in a row.
pub(crate) fn micro_index(row: usize, block: usize, blocks: usize) -> usize {
    (row / 128 * blocks.div_ceil(4) + block / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4
}

/// A lookup table holds a scale's multiples by -8 to -1 in E4M3. Codes from 1 to 7 stand for 7 to 1 beside it.
pub(crate) fn from_table(table: [u8; 8], code: u8) -> f32 {
    let entry = |at: u8| e4m3_values()[usize::from(table[usize::from(at)])];
    match code {
        0 => 0.0,
        1..8 => -entry(code),
        _ => entry(code - 8),
    }
}
