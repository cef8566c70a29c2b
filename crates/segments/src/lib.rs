//! The primitives that the operators of most modules share. Internal to the fbgemm-rs crates.
//!
//! Each runs on the CPU's threads or on a GPU, and checks the data that it follows. On the CPU bad data is an error at
//! once. A GPU kernel clamps it, stays inside its tensors, and reports the same error through the fault sink.
//!
//! | Need | Call |
//! |---|---|
//! | name an operator; take offsets, lengths or indices of either type | [`Operator::run`], [`Ints`] |
//! | check data that no primitive below sees | [`check`]; in a kernel, `segments/checks.cuh` |
//! | prefix sums; offsets of lengths | [`cumsum`], [`offsets_of`] |
//! | runs of sorted keys on a GPU: unique, run-length encoding | `rank_runs`; in a kernel, `segments/runs.cuh` |
//! | select segments by index: their lengths, offsets and total | [`Selection`] |
//! | copy segments, add them up again, or number their rows | [`Segments`] |
//! | gather rows by index, and the gradient of that | [`gather`], [`scatter_add`], [`Lookup`] |
//! | zeroed words that the blocks of a launch share | `Counters` |
//!
//! ```
//! use fbgemm_core::{Context, View};
//! use fbgemm_segments::{Ints, Operator, Selection};
//!
//! let context = Context::cpu();
//! let selected = Operator::run(&context, "example", |op| {
//!     let lengths = Ints::new(op, "lengths", View::from(&[2, 0, 1]))?;
//!     let indices = Ints::new(op, "indices", View::from(&[2i64, 0]))?;
//!     let selection = Selection::new(op, &lengths, &indices, 3)?;
//!     let rows = selection.rows(op, "total", None)?;
//!     selection.segments(rows).copy(op, "values", View::from(&[1.0f32, 2.0, 3.0]))
//! })?;
//! assert_eq!(context.to_vec::<f32>(&selected)?, [3.0, 1.0, 2.0]);
//! # Ok::<(), fbgemm_core::Error>(())
//! ```
#![doc(hidden)]

pub mod check;
mod copy;
#[cfg(feature = "gpu")]
mod counters;
mod ints;
mod rows;
#[cfg(feature = "gpu")]
mod runs;
mod scan;
mod shape;

#[cfg(feature = "gpu")]
pub use copy::gpu::vector_bytes;
pub use copy::{Segments, Starts};
#[cfg(feature = "gpu")]
pub use counters::Counters;
pub use fbgemm_core::internal::{HostInts, Int, Operator, each_int};
#[cfg(feature = "gpu")]
pub use ints::DeviceInts;
pub use ints::Ints;
pub use rows::{Lookup, SUMMABLE, gather, gather_all, scatter_add, scatter_add_all};
#[cfg(feature = "gpu")]
pub use runs::{SortedKeys, rank_runs};
pub use scan::{ScanKind, Selection, cumsum, offsets_of, short_offsets};
pub use shape::{Size, rows_of, with_rows};
