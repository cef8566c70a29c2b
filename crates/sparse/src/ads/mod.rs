//! Merging requests for ranking: from an order by request, feature and ad to one by feature and ad.

mod padding;
mod runs;

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, Segments, Starts, check};

/// Requests that each have a bag for every feature and ad.
///
/// ```text
/// offsets  0 1 3     request 0    request 1
/// given              f0a0 f1a0    f0a1 f0a2 f1a1 f1a2
/// reordered          f0a0 f0a1 f0a2 f1a0 f1a1 f1a2
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Requests<'a> {
    /// The first ad of each request, and then `ads`.
    pub offsets: View<'a>,
    /// The ads of all requests.
    pub ads: usize,
    /// Whether a request has one bag for each feature, which all its ads share.
    pub broadcast: bool,
    /// The bags of each feature in the result, if empty ones are to follow those of the ads.
    pub padded_ads: Option<usize>,
}

impl<'a> Requests<'a> {
    /// Requests without broadcasting or padding.
    pub fn new(offsets: impl Into<View<'a>>, ads: usize) -> Self {
        Self { offsets: offsets.into(), ads, broadcast: false, padded_ads: None }
    }

    /// Their type and length are checked, but not their values.
    fn checked_offsets(&self, op: &Operator<'_>) -> Result<Ints<'a>> {
        let offsets = Ints::squeezed(op, "batch_offsets", self.offsets)?.closed()?;
        if offsets.len() >= 1 << 31 {
            return Err(Error::invalid("batch_offsets", "fewer than 2^31 elements long", offsets.len()));
        }
        Ok(offsets)
    }
}

/// The lengths of the reordered bags. `lengths` is a list of any type, with an element for each given bag.
///
/// # Errors
/// If the requests' offsets do not ascend from 0 to their ads, or the bags cannot be shared among features.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::{Requests, reorder_ad_lengths};
///
/// let context = Context::cpu();
/// // Two features, for a request of one ad and one of two.
/// let lengths = reorder_ad_lengths(&context, &[1, 2, 3, 4, 5, 6], &Requests::new(&[0, 1, 3], 3))?;
/// assert_eq!(context.to_vec::<i32>(&lengths)?, [1, 3, 4, 2, 5, 6]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "reorder_batched_ad_lengths")]
pub fn reorder_ad_lengths<'a>(
    context: &Context,
    lengths: impl Into<View<'a>>,
    requests: &Requests<'_>,
) -> Result<Tensor> {
    Operator::run(context, "reorder_batched_ad_lengths", |op| {
        let lengths = lengths.into();
        validate::device("cat_ad_lengths", &lengths, op)?;
        let offsets = requests.checked_offsets(op)?;
        let plan = Plan::new(requests, &offsets, "cat_ad_lengths", lengths.len())?;
        reorder(op, &offsets, &plan, Some(Dense::new(op, lengths)?.view()))
    })
}

/// The values of the reordered bags.
///
/// The given values are those of `values` joined along their first axis, and `offsets` bound their bags. If there is a
/// view for each request, each may have padding after that request's values. `new_offsets` are the prefix sums of
/// [`reorder_ad_lengths`]. `total` is the last of those, or more for a result that ends in zeros. Without it, this waits
/// for a GPU.
///
/// # Errors
/// As for [`reorder_ad_lengths`], and if the offsets, the total and the values do not belong together.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_sparse::{Requests, reorder_ad_values};
///
/// let context = Context::cpu();
/// // Two features and two requests of one ad, with one value in each bag.
/// let offsets = [0, 1, 2, 3, 4];
/// let requests = Requests::new(&[0, 1, 2], 2);
/// let values = reorder_ad_values(&context, &[View::from(&[10, 20, 11, 21])], &offsets, &offsets, &requests, None)?;
/// assert_eq!(context.to_vec::<i32>(&values)?, [10, 11, 20, 21]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "reorder_batched_ad_indices")]
pub fn reorder_ad_values<'a>(
    context: &Context,
    values: &[View<'_>],
    offsets: impl Into<View<'a>>,
    new_offsets: impl Into<View<'a>>,
    requests: &Requests<'_>,
    total: Option<usize>,
) -> Result<Tensor> {
    Operator::run(context, "reorder_batched_ad_indices", |op| {
        let from = Ints::squeezed(op, "cat_ad_offsets", offsets.into())?.closed()?;
        let to = Ints::squeezed(op, "reordered_cat_ad_offsets", new_offsets.into())?.closed()?;
        let request_offsets = requests.checked_offsets(op)?;
        let plan = Plan::new(requests, &request_offsets, from.name(), from.len() - 1)?;
        to.require_len(plan.features.saturating_mul(plan.padded_ads).saturating_add(1))?;
        let copy = |offsets: &Ints<'_>, starts: Starts<'_>| {
            let rows = check::total(op, &to, "the number of reordered values", total)?;
            let values = padding::join(op, values, &request_offsets, &from, &plan)?;
            Segments::new(offsets, rows, starts).padded().copy(op, VALUES, values.view())
        };
        if requests.broadcast {
            let indices = Ints::owned(op, "batch_offsets", reorder(op, &request_offsets, &plan, None)?)?;
            return copy(&to, Starts::Indexed { offsets: &from, indices: &indices });
        }
        let runs = plan.features.saturating_mul(request_offsets.len() - 1);
        let located = runs::locate(op, &runs::Lists { requests: &request_offsets, from: &from, to: &to }, &plan, runs)?;
        let starts = Ints::new(op, from.name(), located.view().narrow(0, 0, runs)?)?;
        copy(&Ints::new(op, to.name(), located.view().narrow(0, runs, runs + 1)?)?, Starts::At(&starts))
    })
}

const VALUES: &str = "cat_ad_indices";

/// One reordering, without the requests' offsets.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct Plan {
    /// Elements of `size` bytes, one for each given bag. Null stands for the bags' numbers, as `i64`.
    from: *const u8,
    to: *mut u8,
    /// The bags of the input.
    given: usize,
    features: usize,
    ads: usize,
    padded_ads: usize,
    broadcast: u32,
    size: u32,
}

// SAFETY: tasks write disjoint elements.
unsafe impl Sync for Plan {}

impl Plan {
    /// For the `given` bags that the argument `name` describes. It has no tensors yet.
    fn new(requests: &Requests<'_>, offsets: &Ints<'_>, name: &str, given: usize) -> Result<Self> {
        let ads = requests.ads;
        let bags_per_feature = if requests.broadcast { offsets.len() - 1 } else { ads };
        let padded_ads = requests.padded_ads.unwrap_or(ads);
        if padded_ads < ads {
            return Err(Error::invalid("max_batch_size", format_args!("at least the {ads} ads"), padded_ads));
        } else if !given.is_multiple_of(bags_per_feature) {
            let sentence =
                format_args!("`{name}` describes {given} bags, which is no multiple of {bags_per_feature} per feature");
            return Err(Error::bad_argument(name, sentence));
        }
        Ok(Self {
            from: std::ptr::null(),
            to: std::ptr::null_mut(),
            given,
            features: given / bags_per_feature.max(1),
            ads,
            padded_ads,
            broadcast: requests.broadcast.into(),
            size: 0,
        })
    }
}

/// For each reordered bag, the element of the given one, or its number. Padding gets zeros.
fn reorder(op: &Operator<'_>, offsets: &Ints<'_>, plan: &Plan, elements: Option<View<'_>>) -> Result<Tensor> {
    let dtype = elements.map_or(DType::I64, |elements| elements.dtype());
    // SAFETY: both back ends write every element.
    let result = unsafe { op.uninit(dtype, &[plan.features.saturating_mul(plan.padded_ads)])? };
    let from = elements.map_or(std::ptr::null(), |elements| elements.as_ptr());
    on_device!(run(op, offsets, &Plan { from, to: result.data(), size: dtype.size() as u32, ..*plan }))?;
    Ok(result)
}

mod cpu {
    use super::{Ints, Operator, Plan, Result, check};

    pub(super) fn run(op: &Operator<'_>, offsets: &Ints<'_>, plan: &Plan) -> Result<()> {
        check::partition(op, offsets, plan.ads)?;
        let offsets = offsets.host()?;
        op.parallel_ranges(plan.features, (1usize << 16).div_ceil(plan.padded_ads + offsets.len()), &|features| {
            let &Plan { from, to, features: all_features, ads, padded_ads, broadcast, size, .. } = plan;
            for feature in features {
                let size = size as usize;
                let step = usize::from(broadcast == 0);
                let at = |ad: usize| to.wrapping_add((feature * padded_ads + ad) * size);
                // SAFETY: the offsets are checked, so each bag is a given one and each element is this feature's.
                unsafe {
                    for request in 0..offsets.len() - 1 {
                        let first = offsets.get(request) as usize;
                        let end = offsets.get(request + 1) as usize;
                        let bag = if step == 0 {
                            all_features * request + feature
                        } else {
                            all_features * first + feature * (end - first)
                        };
                        for (ad, bag) in (first..end).map(|ad| (ad, bag + (ad - first) * step)) {
                            match size {
                                _ if from.is_null() => at(ad).cast::<i64>().write(bag as i64),
                                4 => at(ad).copy_from_nonoverlapping(from.add(bag * 4), 4),
                                _ => at(ad).copy_from_nonoverlapping(from.add(bag * size), size),
                            }
                        }
                    }
                    at(ads).write_bytes(0, (padded_ads - ads) * size);
                }
            }
        });
        Ok(())
    }
}

#[cfg(feature = "gpu")]
mod gpu {
    use super::{Ints, Operator, Plan, Result};
    use crate::launch::{THREADS, launch};
    use fbgemm_codegen::{DeviceType, Kernel};
    use fbgemm_segments::DeviceInts;
    use fbgemm_segments::check::gpu::Checks;

    /// The features that a thread takes.
    const FEATURES: usize = 4;

    #[derive(Kernel)]
    #[kernel(file = "ads.cu", constants(THREADS, FEATURES))]
    #[entry(reorder_ads(AdsParams), threads = THREADS)]
    #[entry(locate_runs(super::runs::gpu::RunsParams), threads = THREADS)]
    #[entry(find_padding(super::padding::gpu::PaddingParams), threads = THREADS)]
    pub(super) struct AdsKernel;

    #[repr(C)]
    #[derive(DeviceType)]
    pub(super) struct AdsParams {
        checks: Checks,
        offsets: DeviceInts,
        plan: Plan,
    }

    pub(super) fn run(op: &Operator<'_>, offsets: &Ints<'_>, plan: &Plan) -> Result<()> {
        let blocks = (plan.features.div_ceil(FEATURES) * plan.padded_ads).div_ceil(THREADS);
        let params = |checks| AdsParams { checks, offsets: offsets.device(), plan: *plan };
        // SAFETY: the result has an element per feature and padded ad, and the kernel checks each bag that it reads.
        unsafe { launch(op, AdsKernel.reorder_ads(), blocks, params) }
    }
}
