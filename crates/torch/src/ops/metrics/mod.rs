//! The operators of fbgemm-metrics.

use fbgemm::metrics::{self, Bins, Calibration};
use fbgemm::{Context, Error, Result, Tensor, View};
use fbgemm_torch_macros::operator;

/// The spelling in the schema is FBGEMM's.
#[operator(fbgemm)]
fn batch_auc(
    context: &Context,
    num_tasks: usize,
    indices: View,
    #[name("laebls")] labels: View,
    weights: View,
) -> Result<Tensor> {
    let rows = if let [rows, _] = indices.shape() { *rows } else { 1 };
    if num_tasks != rows {
        return Err(Error::invalid("num_tasks", format_args!("{rows}, the rows of `indices`"), num_tasks));
    }
    metrics::auc(context, indices, labels, weights)
}

fn calibrate(context: &Context, logits: View<'_>, calibration: &Calibration<'_>) -> Result<(Tensor, Tensor)> {
    let calibrated = metrics::calibrate(context, logits, calibration)?;
    // FBGEMM's bins are flat, whatever the shape of the logits.
    let bins = match calibrated.bins.shape() {
        [_] => calibrated.bins,
        _ => context.copy(calibrated.bins.view().reshape(&[logits.len()])?)?,
    };
    Ok((calibrated.predictions, bins))
}

#[operator(fbgemm, fake = (like(logit), empty(logit, [logit.numel()], int64)))]
fn histogram_binning_calibration(
    context: &Context,
    logit: View,
    bin_num_examples: View,
    bin_num_positives: View,
    positive_weight: f64,
    lower_bound: f64,
    upper_bound: f64,
    #[symbolic] bin_ctr_in_use_after: i64,
    bin_ctr_weight_value: f64,
) -> Result<(Tensor, Tensor)> {
    let bins = Bins::Even { count: bin_num_examples.len().max(1), span: upper_bound - lower_bound };
    let calibration = Calibration::new(bins, bin_num_examples, bin_num_positives)
        .with_positive_weight(positive_weight)
        .with_trust(bin_ctr_in_use_after as f64, bin_ctr_weight_value);
    calibrate(context, logit, &calibration)
}

#[operator(fbgemm, fake = (like(logit), empty(logit, [logit.numel()], int64)))]
fn histogram_binning_calibration_by_feature(
    context: &Context,
    logit: View,
    segment_value: View,
    segment_lengths: View,
    #[symbolic] num_segments: usize,
    bin_num_examples: View,
    bin_num_positives: View,
    #[symbolic] num_bins: usize,
    positive_weight: f64,
    lower_bound: f64,
    upper_bound: f64,
    #[symbolic] bin_ctr_in_use_after: i64,
    bin_ctr_weight_value: f64,
) -> Result<(Tensor, Tensor)> {
    let bins = Bins::Even { count: num_bins, span: upper_bound - lower_bound };
    let calibration = Calibration::new(bins, bin_num_examples, bin_num_positives)
        .with_feature(num_segments, segment_value, segment_lengths)
        .with_positive_weight(positive_weight)
        .with_trust(bin_ctr_in_use_after as f64, bin_ctr_weight_value);
    calibrate(context, logit, &calibration)
}

#[operator(fbgemm, fake = (like(logit), empty(logit, [logit.numel()], int64)))]
fn generic_histogram_binning_calibration_by_feature(
    context: &Context,
    logit: View,
    segment_value: View,
    segment_lengths: View,
    #[symbolic] num_segments: usize,
    bin_num_examples: View,
    bin_num_positives: View,
    bin_boundaries: View,
    positive_weight: f64,
    #[symbolic] bin_ctr_in_use_after: i64,
    bin_ctr_weight_value: f64,
) -> Result<(Tensor, Tensor)> {
    let calibration = Calibration::new(Bins::Borders(bin_boundaries), bin_num_examples, bin_num_positives)
        .with_feature(num_segments, segment_value, segment_lengths)
        .with_positive_weight(positive_weight)
        .with_trust(bin_ctr_in_use_after as f64, bin_ctr_weight_value);
    calibrate(context, logit, &calibration)
}
