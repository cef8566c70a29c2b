//! Generating requests: skewed ids, and bags without repeats.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, check};

/// `count` numbers from 1 on, as `i64`, of which `k` comes with a probability in proportion to `k^-exponent`.
///
/// Each depends only on the seed, its position and the kind of device.
///
/// # Errors
/// If the exponent is not above 1.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::zipf;
///
/// let context = Context::cpu();
/// let ids = context.to_vec::<i64>(&zipf(&context, 2.0, 1000, 7)?)?;
/// // At this exponent, six in ten are 1.
/// assert!((550..650).contains(&ids.iter().filter(|&&id| id == 1).count()));
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn zipf(context: &Context, exponent: f64, count: usize, seed: u64) -> Result<Tensor> {
    Operator::run(context, "zipf", |op| {
        if exponent.is_nan() || exponent <= 1.0 {
            return Err(Error::invalid("a", "above 1", exponent));
        }
        // From an exponent of 65 on, only ones come.
        let tail = (exponent - 1.0).min(64.0);
        let law = Zipf { tail, ratio: tail.exp2(), reach: -(-62.0 * tail * std::f64::consts::LN_2).exp_m1(), seed };
        // SAFETY: both back ends write every element.
        let numbers = unsafe { op.uninit(DType::I64, &[count])? };
        on_device!(zipf(op, law, &numbers))?;
        Ok(numbers)
    })
}

/// Draws by rejection from a Pareto law, rounded down (Devroye, Non-Uniform Random Variate Generation, X.6).
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct Zipf {
    /// The exponent less one, and two to that power.
    tail: f64,
    ratio: f64,
    /// The share of the Pareto law that lies below 2^62.
    reach: f64,
    seed: u64,
}

/// How many elements [`first_of_rows`] takes from each row.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Take<'a> {
    /// This many. The result has the shape `[first axis, other rows, count]`.
    Each(usize),
    /// Row `i` fills the result, a list, from `offsets[i]` to `offsets[i + 1]`. This waits for a GPU.
    Between(View<'a>),
}

/// The first elements of each row of `i64` along the last axis, or if `distinct`, its first distinct ones in ascending
/// order.
///
/// # Errors
/// If `rows` has fewer than two axes, the offsets are bad, or a row has too few such elements.
pub fn first_of_rows<'a>(
    context: &Context,
    rows: impl Into<View<'a>>,
    take: Take<'_>,
    distinct: bool,
) -> Result<Tensor> {
    Operator::run(context, "bottom_k_per_row", |op| {
        let rows = rows.into();
        validate::device("input", &rows, op)?;
        validate::dtype("input", &rows, &[DType::I64])?;
        let &[outer, ref inner @ .., width] = rows.shape() else {
            return Err(Error::invalid(
                "input",
                "at least two-dimensional",
                format_args!("of shape {:?}", rows.shape()),
            ));
        };
        let inner: usize = inner.iter().product();
        let mut row_offsets = None;
        let mut each = 0;
        let shape = match take {
            Take::Each(count) if count > width => {
                return Err(Error::invalid("k", format_args!("at most the {width} of a row"), count));
            }
            Take::Each(count) => {
                each = count;
                vec![outer, inner, count]
            }
            Take::Between(offsets) => {
                let offsets = Ints::offsets(op, "k_offsets", offsets)?;
                offsets.require_len(outer * inner + 1)?;
                let total = check::total(op, &offsets, "k_offsets", None)?.value;
                check::partition(op, &offsets, total)?;
                row_offsets = Some(offsets);
                vec![total]
            }
        };
        let rows = Dense::new(op, rows)?;
        let result = op.zeros(DType::I64, &shape)?;
        let firsts = Firsts {
            rows: rows.view(),
            count: outer * inner,
            width,
            offsets: row_offsets.as_ref(),
            each,
            distinct,
            result: &result,
        };
        on_device!(first_of_rows(op, &firsts))?;
        Ok(result)
    })
}

struct Firsts<'a> {
    rows: View<'a>,
    count: usize,
    width: usize,
    offsets: Option<&'a Ints<'a>>,
    each: usize,
    distinct: bool,
    result: &'a Tensor,
}

/// What errors call the elements that a row has to give.
const CHOICES: &str = "the usable elements of input";
