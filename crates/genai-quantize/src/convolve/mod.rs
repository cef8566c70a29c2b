//! Convolutions, as GEMMs of the filters with the input's patches (im2col).

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::formats::FP8_DTYPES;
use crate::{Matrix, Product};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::Operator;

const NAME: &str = "f8f8bf16_conv";
/// The patches of one GEMM take at most this much memory, unless a single one is larger.
const SLAB_BYTES: usize = 256 << 20;
/// Patches are padded with zeros to a multiple of this, which Hopper's GEMM needs.
const PATCH_ALIGNMENT: usize = 16;
/// Kernels count positions, and the elements of a patch, in 32 bits.
const MAX_EXTENT: usize = 1 << 30;

/// A convolution of FP8 volumes with their channels last, as `torch.nn.functional.conv3d` defines it.
///
/// ```text
/// input [batch, D, H, W, C]  filters [K, T, R, S, C]  gives [batch, Z, P, Q, K] in BF16
/// ```
///
/// An image is a volume of depth 1. It accumulates in `f32`, and needs up to 256 MB for patches of the input.
///
/// ```
/// use fbgemm_core::{Context, DType, View, bf16};
/// use fbgemm_genai_quantize::{Convolution, Quantizer};
///
/// let context = Context::cpu();
/// let fp8 = Quantizer::fixed(DType::F8E4M3, &[1.0f32]);
/// let input = fp8.run(&context, View::from(&[1.0f32, 2.0, 4.0]).reshape(&[1, 1, 1, 3, 1])?)?;
/// let filters = fp8.run(&context, View::from(&[-1.0f32, 1.0]).reshape(&[1, 1, 1, 2, 1])?)?;
/// let steps = Convolution::new(&input.codes, &filters.codes).padding([0, 0, 1]).run(&context)?;
/// assert_eq!(context.to_vec::<bf16>(&steps)?, [1.0, 1.0, 2.0, -4.0].map(bf16::from_f32));
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias = "f8f8bf16_conv")]
pub struct Convolution<'a> {
    input: View<'a>,
    filters: View<'a>,
    scale: Option<View<'a>>,
    padding: [usize; 3],
    stride: [usize; 3],
    dilation: [usize; 3],
    slab_bytes: usize,
}

/// How the filters slide along one axis of the input.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct Sweep {
    /// The input's stride in memory.
    pitch: usize,
    extent: u32,
    taps: u32,
    /// The output's extent.
    stops: u32,
    padding: u32,
    stride: u32,
    dilation: u32,
}

/// Consecutive patches of an input, as the CPU and the kernel get them. Elements are bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct PatchParams {
    input: *const u8,
    patches: *mut u8,
    depth: Sweep,
    height: Sweep,
    width: Sweep,
    batch_pitch: usize,
    channel_pitch: usize,
    channels: usize,
    /// With its padding.
    patch_bytes: usize,
    first: usize,
    count: usize,
}

// SAFETY: only the two `run` functions follow the pointers, and their tasks write apart.
unsafe impl Sync for PatchParams {}

impl PatchParams {
    /// Writes `count` patches, from `first` on, over the first rows of `slab`.
    ///
    /// # Safety
    /// The input must be live and have these patches. Nothing else may be using `slab`, which has that many.
    unsafe fn unfold(&self, op: &Operator<'_>, first: usize, count: usize, slab: &Tensor) -> Result<()> {
        let params = Self { first, count, patches: slab.data(), ..*self };
        // SAFETY: the caller's promise.
        unsafe { on_device!(run(op, &params)) }
    }
}

impl<'a> Convolution<'a> {
    /// Both are of either FP8 type, with any strides.
    pub fn new(input: impl Into<View<'a>>, filters: impl Into<View<'a>>) -> Self {
        Self {
            input: input.into(),
            filters: filters.into(),
            scale: None,
            padding: [0; 3],
            stride: [1; 3],
            dilation: [1; 3],
            slab_bytes: SLAB_BYTES,
        }
    }

    /// Multiplies the result by one scale, or each filter's by its own.
    pub fn scale(self, scale: impl Into<View<'a>>) -> Self {
        Self { scale: Some(scale.into()), ..self }
    }

    /// The zeros at both ends of the depth, the height and the width.
    pub fn padding(self, padding: [usize; 3]) -> Self {
        Self { padding, ..self }
    }

    /// The steps between the positions of a filter.
    pub fn stride(self, stride: [usize; 3]) -> Self {
        Self { stride, ..self }
    }

    /// The steps between the taps of a filter.
    pub fn dilation(self, dilation: [usize; 3]) -> Self {
        Self { dilation, ..self }
    }

    /// The result, with its channels last.
    ///
    /// # Errors
    /// If types, channels or devices do not fit, or a dilated filter is larger than the padded input.
    pub fn run(&self, context: &Context) -> Result<Tensor> {
        Operator::run(context, NAME, |op| {
            self.check(op)?;
            let patches = self.patches()?;
            let [depth, height, width] = [patches.depth, patches.height, patches.width].map(|axis| axis.stops as usize);
            let filter_count = self.filters.shape()[0];
            // SAFETY: the GEMMs write every row, or the tensor is dropped unread.
            let mut result =
                unsafe { op.uninit(DType::BF16, &[self.input.shape()[0], depth, height, width, filter_count])? };
            if result.view().is_empty() {
                return Ok(result);
            }
            let rows = result.view().len() / filter_count;
            let patch_bytes = patches.patch_bytes;
            let unfolded_filters;
            let mut filters = Matrix::new(match self.filters.reshape(&[filter_count, patch_bytes]) {
                Ok(filters) => filters,
                Err(_) => {
                    unfolded_filters = self.unfold_filters(op)?;
                    unfolded_filters.view()
                }
            });
            if let Some(scale) = self.scale {
                filters = filters.with_scale(scale);
            }
            let mut multiply = |x: View<'_>, first: usize| {
                let output = result.view_mut().reshape(&[rows, filter_count])?.slice(first, x.shape()[0])?;
                Product::new(Matrix::new(x), filters).named(NAME).run_into(op, output)
            };
            if self.is_pointwise()
                && let Ok(x) = self.input.reshape(&[rows, patch_bytes])
            {
                multiply(x, 0)?;
                return Ok(result);
            }
            let slabs = rows.div_ceil((self.slab_bytes / patch_bytes.max(1)).max(1));
            let slab_rows = rows.div_ceil(slabs);
            // SAFETY: each GEMM reads only the rows that have just been written.
            let slab = unsafe { op.uninit(self.input.dtype(), &[slab_rows, patch_bytes])? };
            for first in (0..rows).step_by(slab_rows) {
                let count = slab_rows.min(rows - first);
                // SAFETY: these patches exist, and the slab is this function's own.
                unsafe { patches.unfold(op, first, count, &slab)? };
                multiply(slab.view().narrow(0, 0, count)?, first)?;
            }
            Ok(result)
        })
    }

    fn check(&self, op: &Operator<'_>) -> Result<()> {
        for (name, view) in [("activation", &self.input), ("filter", &self.filters)] {
            validate::device(name, view, op)?;
            validate::dtype(name, view, FP8_DTYPES)?;
            validate::axes::<5>(name, view)?;
        }
        let channels = self.input.shape()[4];
        let filter_channels = self.filters.shape()[4];
        if channels != filter_channels {
            let sentence = format_args!("`activation` has {channels} channels, but `filter` has {filter_channels}");
            return Err(Error::bad_argument("filter", sentence));
        }
        if let Some(scale) = &self.scale {
            validate::device("scale", scale, op)?;
            validate::dtype("scale", scale, FLOATS)?;
            if scale.len() != self.filters.shape()[0] {
                validate::len("scale", scale, 1)?;
            }
        }
        for (name, steps) in [("stride", self.stride), ("dilation", self.dilation)] {
            if steps.contains(&0) {
                return Err(Error::invalid(name, "at least 1", format_args!("{steps:?}")));
            }
        }
        Ok(())
    }

    /// Along the depth, the height or the width.
    fn sweep(&self, axis: usize) -> Result<Sweep> {
        let extent = self.input.shape()[axis + 1];
        let taps = self.filters.shape()[axis + 1];
        let padding = self.padding[axis];
        let padded = extent.saturating_add(padding.saturating_mul(2));
        if padded >= MAX_EXTENT {
            let sentence = format_args!("an extent of {extent} with a `padding` of {padding} must stay below 2^30");
            return Err(Error::bad_argument("padding", sentence));
        }
        let dilation = self.dilation[axis].min(MAX_EXTENT);
        let stride = self.stride[axis].min(MAX_EXTENT);
        let reach = taps.saturating_sub(1).saturating_mul(dilation);
        if taps == 0 || reach >= padded {
            let sentence = format_args!(
                "`filter` must have at least one tap and fit the padded input, but has {taps} at a dilation of {} for \
                 an extent of {padded}",
                self.dilation[axis]
            );
            return Err(Error::bad_argument("filter", sentence));
        }
        Ok(Sweep {
            pitch: self.input.strides()[axis + 1],
            extent: extent as u32,
            taps: taps as u32,
            stops: ((padded - 1 - reach) / stride + 1) as u32,
            padding: padding as u32,
            stride: stride as u32,
            dilation: dilation as u32,
        })
    }

    /// Parameters for no patches yet.
    fn patches(&self) -> Result<PatchParams> {
        let filter_shape = &self.filters.shape()[1..];
        let elements = filter_shape.iter().copied().fold(1, usize::saturating_mul);
        if elements >= MAX_EXTENT {
            return Err(Error::invalid("filter", "of fewer than 2^30 elements each", format_args!("{filter_shape:?}")));
        }
        Ok(PatchParams {
            input: self.input.as_ptr(),
            patches: std::ptr::null_mut(),
            depth: self.sweep(0)?,
            height: self.sweep(1)?,
            width: self.sweep(2)?,
            batch_pitch: self.input.strides()[0],
            channel_pitch: self.input.strides()[4],
            channels: self.input.shape()[4],
            patch_bytes: elements.next_multiple_of(PATCH_ALIGNMENT),
            first: 0,
            count: 0,
        })
    }

    /// Whether each patch is one position of the input.
    fn is_pointwise(&self) -> bool {
        self.filters.shape()[1..4] == [1; 3] && self.stride == [1; 3] && self.padding == [0; 3]
    }

    /// The filters as contiguous, padded rows: each is its own only patch.
    fn unfold_filters(&self, op: &Operator<'_>) -> Result<Tensor> {
        let patches = Convolution::new(self.filters, self.filters).patches()?;
        let count = self.filters.shape()[0];
        // SAFETY: the tensor is new, and has a row for each patch, all of which are written.
        unsafe {
            let rows = op.uninit(self.filters.dtype(), &[count, patches.patch_bytes])?;
            patches.unfold(op, 0, count, &rows)?;
            Ok(rows)
        }
    }
}

/// For the tests.
#[doc(hidden)]
impl Convolution<'_> {
    /// The most memory for patches.
    pub fn slab_bytes(self, slab_bytes: usize) -> Self {
        Self { slab_bytes, ..self }
    }
}
