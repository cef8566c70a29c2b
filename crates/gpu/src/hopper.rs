//! What only Hopper's kernels use: clusters, large shared memory and tensor maps.

use crate::Stream;
use crate::driver::Info;
use fbgemm_codegen::{DeviceType, Entry, Variant};
use fbgemm_core::{Error, ErrorKind, Result};

/// The most shared memory of a block, in bytes.
pub const MAX_SHARED: u32 = 227 * 1024;

/// The grid of a launch in clusters.
#[derive(Clone, Copy, Debug)]
pub struct ClusterGrid {
    pub clusters: u32,
    pub blocks_per_cluster: u32,
    /// The dynamic shared memory of each block.
    pub shared_bytes: u32,
    /// Programmatic dependent launch: blocks may start while the stream's previous kernel ends. They must then call
    /// `grid_dependency_wait` before they touch global memory.
    pub pdl: bool,
}

/// A tensor of three axes, the contiguous one first, and the tiles that TMA moves of it.
#[derive(Clone, Copy, Debug)]
pub struct TmaDescriptor {
    pub data: *const u8,
    /// Its size in bytes: 1, 2, 4 or 8.
    pub element: u32,
    pub extents: [usize; 3],
    /// The bytes between neighbours along the second axis, and along the third.
    pub pitches: [usize; 2],
    /// Along the first two axes.
    pub tile: [u32; 2],
    /// Whether a tile's rows, of 32, 64 or 128 bytes, have their 16-byte chunks swizzled in shared memory.
    pub swizzled: bool,
}

impl TmaDescriptor {
    /// Whether TMA can address the tensor.
    pub fn is_addressable(&self) -> bool {
        self.data.addr().is_multiple_of(16)
            && self.extents.into_iter().all(is_tma_extent)
            && self.pitches.into_iter().all(is_tma_pitch)
    }
}

/// A further axis around those of a [`TmaDescriptor`]. A tile has one index of it.
#[derive(Clone, Copy, Debug)]
pub struct OuterAxis {
    pub extent: usize,
    /// In bytes.
    pub pitch: usize,
}

impl OuterAxis {
    /// Whether TMA can address the axis.
    pub fn is_addressable(&self) -> bool {
        is_tma_extent(self.extent) && is_tma_pitch(self.pitch)
    }
}

fn is_tma_extent(extent: usize) -> bool {
    (1..1 << 30).contains(&extent)
}

fn is_tma_pitch(pitch: usize) -> bool {
    pitch.is_multiple_of(16) && (16..1 << 40).contains(&pitch)
}

/// A [`TmaDescriptor`] as a kernel's parameter.
#[repr(C, align(128))]
#[derive(Clone, Copy, DeviceType)]
pub struct TensorMap {
    opaque: [u64; 16],
}

impl TensorMap {
    pub const UNUSED: Self = Self { opaque: [0; 16] };
}

pub(crate) fn missing(info: &Info) -> Error {
    Error::new(ErrorKind::Unavailable, format_args!("{} has neither clusters nor tensor maps", info.name))
}

impl Stream<'_> {
    /// Whether this very variant of a `hopper_only` template can run. Its only fallback is its portable twin.
    pub fn can_run(&self, variant: Variant) -> bool {
        let target = &self.info().target;
        !self.gpu.general && variant.template.runs_on(target) && self.gpu.runtime.loader.has(variant, target)
    }

    pub fn tensor_map(&self, descriptor: &TmaDescriptor) -> Result<TensorMap> {
        self.driver().tensor_map(descriptor, None)
    }

    pub fn tensor_map_5d(&self, descriptor: &TmaDescriptor, outer: [OuterAxis; 2]) -> Result<TensorMap> {
        self.driver().tensor_map(descriptor, Some(outer))
    }

    /// Launches a kernel that [`Stream::can_run`].
    ///
    /// # Safety
    /// As for [`Stream::launch`].
    pub unsafe fn launch_clusters<P>(&self, entry: Entry<P>, grid: ClusterGrid, params: &P) -> Result<()> {
        let function = self.gpu.runtime.loader.function(self.driver(), entry.variant, entry.index)?;
        // SAFETY: the caller's promise.
        unsafe {
            self.driver().launch_clusters(function, grid, entry.threads, std::ptr::from_ref(params).cast(), self.handle)
        }
    }
}
