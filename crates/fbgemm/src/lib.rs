//! Fast table-batched embeddings for recommendation models, on CPU and GPU, with no libtorch.
//!
//! # A tour
//!
//! A [`Context`] says where operators run, and [`open`] makes one for any [`Device`]. Operators borrow their inputs
//! as [`View`]s, which plain slices convert into, and return [`Tensor`]s.
//!
//! ```
//! # #[cfg(feature = "tbe-training")] {
//! use fbgemm::tbe::{Algorithm, Batch, EmbeddingBags, Plan};
//! use fbgemm::{Context, View};
//!
//! let context = Context::cpu();
//! let plan = Plan::builder().table(1000, 16).table(50, 4).build()?;
//! let mut bags = EmbeddingBags::builder(plan).optimizer(Algorithm::RowwiseAdagrad).build(&context)?;
//!
//! // Two samples. The first table gets the bags [7, 8] and [], the second [3] and [3].
//! let batch = Batch::new(&[7i64, 8, 3, 3], &[0i64, 2, 2, 3, 4]);
//! let (output, saved) = bags.forward(&batch)?;
//! assert_eq!(output.shape(), [2, 20]);
//!
//! let gradient = vec![1.0f32; 40];
//! bags.backward(&saved, View::from(&gradient).reshape(&[2, 20])?)?;
//! # }
//! # Ok::<(), fbgemm::Error>(())
//! ```
//!
//! On a GPU, move inputs there with [`Context::copy`] and results back with [`Context::to_vec`]. Nothing is copied
//! between devices unasked. Work goes to the default stream unless you choose a `Stream`.
//!
//! An [`Error`] calls an operator and its arguments by their names in FBGEMM, which a search of this reference also
//! finds.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cpu-only` (default) | every module that is not experimental, with no GPU crate |
//! | `tbe-training` | the module `tbe` |
//! | `tbe-inference` | the module `inference` |
//! | `cache`, `jagged`, `layout`, `metrics`, `pruning`, `quantize`, `sparse` | the module of that name |
//! | `cuda`, `rocm` | a GPU back end. Building needs no toolkit, and starting needs no driver |
//! | `aot` | kernels compiled at build time, for hosts without a run-time compiler |
//! | `genai-attention`, `genai-comm`, `genai-moe`, `genai-quantize` | the module of that name in `genai`. The feature `genai` adds them all |
//! | `hstu` | the module of that name: attention over ragged sequences |
//! | `experimental` | modules that have seen less use, and are as stable as the rest: `genai` and `hstu` |

#[cfg(feature = "tbe-training")]
mod file;
#[cfg(feature = "tbe-inference")]
pub mod inference;
#[cfg(feature = "gpu")]
mod stream;
#[cfg(feature = "tbe-training")]
pub mod tbe;

/// Operators for large language models.
#[cfg(any(feature = "genai-comm", feature = "genai-quantize"))]
pub mod genai {
    #[cfg(feature = "genai-attention")]
    pub use fbgemm_genai_attention as attention;
    #[cfg(feature = "genai-comm")]
    pub use fbgemm_genai_comm as comm;
    #[cfg(feature = "genai-moe")]
    pub use fbgemm_genai_moe as moe;
    #[cfg(feature = "genai-quantize")]
    pub use fbgemm_genai_quantize as quantize;
}

#[cfg(feature = "cache")]
pub use fbgemm_cache as cache;
#[cfg(feature = "hstu")]
pub use fbgemm_hstu as hstu;
#[cfg(feature = "jagged")]
pub use fbgemm_jagged as jagged;
#[cfg(feature = "layout")]
pub use fbgemm_layout as layout;
#[cfg(feature = "metrics")]
pub use fbgemm_metrics as metrics;
#[cfg(feature = "pruning")]
pub use fbgemm_pruning as pruning;
#[cfg(feature = "quantize")]
pub use fbgemm_quantize as quantize;
#[cfg(feature = "sparse")]
pub use fbgemm_sparse as sparse;

pub use fbgemm_core::{
    Context, DType, Device, Element, Error, ErrorKind, Result, SimdLevel, Tensor, View, ViewMut, bf16, f16,
};
#[cfg(feature = "gpu")]
pub use stream::Stream;

/// Makes tests of the manual's examples.
#[cfg(all(doctest, feature = "tbe-inference"))]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/inference.md")]
#[doc = include_str!("../../../docs/serving.md")]
struct Manual;

/// A context on `device`.
///
/// # Errors
/// [`ErrorKind::Unavailable`] if the device, its driver or its feature is missing. The message says what to install.
///
/// ```
/// use fbgemm::{Context, Device};
///
/// let context = fbgemm::open(Device::Cuda(0)).unwrap_or_else(|_| Context::cpu());
/// assert_eq!(context.to_vec::<f32>(&context.copy(&[1.0f32, 2.0])?)?, [1.0, 2.0]);
/// # Ok::<(), fbgemm::Error>(())
/// ```
pub fn open(device: Device) -> Result<Context> {
    match device {
        Device::Cpu => Ok(Context::cpu()),
        #[cfg(feature = "cuda")]
        Device::Cuda(ordinal) => fbgemm_gpu::cuda::open(ordinal)?.context(),
        #[cfg(feature = "rocm")]
        Device::Rocm(ordinal) => fbgemm_gpu::hip::open(ordinal)?.context(),
        _ => {
            let feature = if matches!(device, Device::Cuda(_)) { "cuda" } else { "rocm" };
            Err(Error::new(ErrorKind::Unavailable, format_args!("{device} needs a build with the `{feature}` feature")))
        }
    }
}

// Linking the crate registers its images.
#[cfg(feature = "aot")]
use fbgemm_pack as _;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "tbe-inference")]
    pub use crate::inference::writer::TableWriter;
    #[cfg(feature = "tbe-inference")]
    pub use fbgemm_tbe_inference::internal::*;
}
