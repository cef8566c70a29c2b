//! A stable radix sort of key-value pairs. `sort.cu` describes the method.

use crate::{Scratch, Stream};
use fbgemm_codegen::{DeviceType, Kernel, Variant};
use fbgemm_core::{Error, Result};

const THREADS: u32 = 256;
const TILE: usize = 4096;
const DIGIT_BITS: u32 = 9;
const DIGITS: usize = 1 << DIGIT_BITS;
/// Room for the two counts of tasks.
const TASK_BYTES: usize = 32;

#[derive(Kernel)]
#[kernel(file = "sort.cu", constants(THREADS, TILE, DIGIT_BITS, DIGITS, BLOCKS_PER_SM = self.blocks_per_sm()), common = common)]
#[entry(sort_pairs(SortParams), threads = THREADS)]
struct SortKernel {
    /// Whether keys may have 64 bits.
    #[constant(general = true)]
    wide_keys: bool,
    has_values: Option<bool>,
}

impl SortKernel {
    fn blocks_per_sm(&self) -> usize {
        if self.has_values == Some(false) && !self.wide_keys { 4 } else { 3 }
    }
}

fn common() -> Vec<SortKernel> {
    vec![SortKernel { wide_keys: false, has_values: Some(true) }]
}

/// Device arrays of keys, which have 64 bits if more than 32 are sorted on and else 32, and of their values.
#[repr(C)]
#[derive(Clone, Copy, Debug, DeviceType)]
pub struct Pairs {
    pub keys: *mut u8,
    /// Null if only keys are sorted.
    pub values: *mut u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct SortParams {
    /// What the even passes read.
    even: Pairs,
    odd: Pairs,
    /// How many were handed out, and how many are finished. This and the next two start as zeros.
    tasks: *mut u64,
    /// `[pass][digit]`
    totals: *mut u32,
    /// `[pass][tile][thread]`
    statuses: *mut u64,
    count: u32,
    tiles: u32,
    counters: u32,
    passes: u32,
    bits: u32,
    wide: u32,
}

/// A sort whose memory is ready, so that it can run on a side stream.
pub struct Sort {
    result: Pairs,
    count: usize,
    bits: u32,
    passes: usize,
    /// The zeroed part, then the keys and values between passes.
    scratch: Scratch,
    zeroed: usize,
}

impl Sort {
    /// The most pairs: a tile's status holds 31-bit counts, which include the last tile's padding.
    pub const MAX_COUNT: usize = (1 << 31) - 1 - TILE;

    /// Prepares to sort `count` pairs with keys below `2^bits` into `result`.
    pub fn new(stream: &Stream<'_>, result: Pairs, count: usize, bits: u32) -> Result<Self> {
        if count > Self::MAX_COUNT || !(1..=64).contains(&bits) {
            let expected = format_args!("at most {} with keys of 1 to 64 bits", Self::MAX_COUNT);
            return Err(Error::invalid("pairs", expected, format_args!("{count} with {bits} bits")));
        }
        let passes = bits.div_ceil(DIGIT_BITS) as usize;
        let zeroed = TASK_BYTES + passes * (1 + count.div_ceil(TILE)) * DIGITS * 4;
        let value_size = if result.values.is_null() { 0 } else { 4 };
        let scratch = Scratch::new(stream, zeroed + count * (key_size(bits) + value_size))?;
        Ok(Self { result, count, bits, passes, scratch, zeroed })
    }

    /// For [`Stream::compile_beside`].
    pub fn variant(&self) -> Variant {
        self.kernel().sort_pairs().variant
    }

    fn kernel(&self) -> SortKernel {
        SortKernel { wide_keys: self.bits > 32, has_values: Some(self.count == 0 || !self.result.values.is_null()) }
    }

    /// Where the unsorted pairs must be written, so that the last pass ends in the result.
    pub fn input(&self) -> Pairs {
        self.before_pass(0)
    }

    fn before_pass(&self, pass: usize) -> Pairs {
        if (self.passes - pass).is_multiple_of(2) {
            return self.result;
        }
        let keys = self.scratch.data::<u8>().wrapping_add(self.zeroed);
        let values = keys.wrapping_add(self.count * key_size(self.bits)).cast();
        Pairs { keys, values: if self.result.values.is_null() { self.result.values } else { values } }
    }

    /// # Safety
    /// The result must have room for the pairs, and the input must have been written in the stream's order.
    pub unsafe fn run(&self, stream: &Stream<'_>) -> Result<()> {
        let (zeros, bytes) = self.zeros();
        // SAFETY: that range is inside the scratch memory, and the rest is the caller's promise.
        unsafe { stream.zero(zeros, bytes).and_then(|()| self.run_zeroed(stream)) }
    }

    /// What must be zero before [`Sort::run_zeroed`]. Both numbers are multiples of 16.
    pub fn zeros(&self) -> (*mut u8, usize) {
        (self.scratch.data(), self.zeroed)
    }

    /// Saves a launch for a caller whose own kernel can clear [`Sort::zeros`].
    ///
    /// # Safety
    /// As for [`Sort::run`], and that range must have been cleared in the stream's order.
    pub unsafe fn run_zeroed(&self, stream: &Stream<'_>) -> Result<()> {
        let kernel = self.kernel();
        let tiles = self.count.div_ceil(TILE);
        let blocks = tiles.min(kernel.blocks_per_sm() * stream.info().num_sms);
        let totals = self.scratch.data::<u8>().wrapping_add(TASK_BYTES);
        let params = SortParams {
            even: self.before_pass(0),
            odd: self.before_pass(1),
            tasks: self.scratch.data(),
            totals: totals.cast(),
            statuses: totals.wrapping_add(self.passes * DIGITS * 4).cast(),
            count: self.count as u32,
            tiles: tiles as u32,
            counters: blocks as u32,
            passes: self.passes as u32,
            bits: self.bits.div_ceil(self.passes as u32),
            wide: kernel.wide_keys.into(),
        };
        // SAFETY: `new` sized the scratch memory for these parts, and each pass permutes `count` pairs.
        unsafe { stream.launch(kernel.sort_pairs(), blocks, &params) }
    }
}

fn key_size(bits: u32) -> usize {
    if bits > 32 { 8 } else { 4 }
}
