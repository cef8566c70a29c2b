//! The operators of fbgemm-metrics.

use super::size;
use super::sparse::with;
use crate::stack::{Operator, operators};
use crate::tensor::TorchTensor;
use fbgemm::metrics::{self, Bins, Calibration};
use fbgemm::{Context, Error, Result, Tensor, View};

pub static GROUPS: &[&[Operator]] = &[OPERATORS];

fn calibrate(
    context: &Context,
    logits: View<'_>,
    how: Calibration<'_>,
    rule: (f64, i64, f64),
) -> Result<(Tensor, Tensor)> {
    let result =
        metrics::calibrate(context, logits, &how.with_positive_weight(rule.0).with_trust(rule.1 as f64, rule.2))?;
    Ok((result.predictions, result.bins))
}

operators! {
    // The spelling is FBGEMM's.
    fbgemm "(int num_tasks, Tensor indices, Tensor laebls, Tensor weights) -> Tensor"
    fn batch_auc(tasks: i64, order: TorchTensor, labels: TorchTensor, weights: TorchTensor) -> Result<Tensor> {
        with([("indices", &order), ("labels", &labels), ("weights", &weights)], |context, [order, labels, weights]| {
            let rows = if let [rows, _] = order.shape() { *rows } else { 1 };
            if size("num_tasks", tasks)? != rows {
                return Err(Error::invalid("num_tasks", format_args!("{rows}, the rows of `indices`"), tasks));
            }
            metrics::auc(context, order, labels, weights)
        })
    }

    fbgemm "(Tensor logit, Tensor bin_num_examples, Tensor bin_num_positives, float positive_weight, float lower_bound, \
        float upper_bound, SymInt bin_ctr_in_use_after, float bin_ctr_weight_value) -> (Tensor, Tensor)"
    fn histogram_binning_calibration(
        logits: TorchTensor, examples: TorchTensor, positives: TorchTensor, weight: f64, low: f64, high: f64, after: i64,
        trust: f64,
    ) -> Result<(Tensor, Tensor)> {
        let arguments = [("logit", &logits), ("bin_num_examples", &examples), ("bin_num_positives", &positives)];
        with(arguments, |context, [logits, examples, positives]| {
            let bins = Bins::Even { count: examples.len().max(1), span: high - low };
            calibrate(context, logits, Calibration::new(bins, examples, positives), (weight, after, trust))
        })
    }

    fbgemm "(Tensor logit, Tensor segment_value, Tensor segment_lengths, SymInt num_segments, Tensor bin_num_examples, \
        Tensor bin_num_positives, SymInt num_bins, float positive_weight, float lower_bound, float upper_bound, \
        SymInt bin_ctr_in_use_after, float bin_ctr_weight_value) -> (Tensor, Tensor)"
    fn histogram_binning_calibration_by_feature(
        logits: TorchTensor, values: TorchTensor, lengths: TorchTensor, segments: i64, examples: TorchTensor,
        positives: TorchTensor, bins: i64, weight: f64, low: f64, high: f64, after: i64, trust: f64,
    ) -> Result<(Tensor, Tensor)> {
        let arguments = [
            ("logit", &logits), ("segment_value", &values), ("segment_lengths", &lengths),
            ("bin_num_examples", &examples), ("bin_num_positives", &positives),
        ];
        with(arguments, |context, [logits, values, lengths, examples, positives]| {
            let bins = Bins::Even { count: size("num_bins", bins)?, span: high - low };
            let how = Calibration::new(bins, examples, positives).with_feature(size("num_segments", segments)?, values, lengths);
            calibrate(context, logits, how, (weight, after, trust))
        })
    }

    fbgemm "(Tensor logit, Tensor segment_value, Tensor segment_lengths, SymInt num_segments, Tensor bin_num_examples, \
        Tensor bin_num_positives, Tensor bin_boundaries, float positive_weight, SymInt bin_ctr_in_use_after, \
        float bin_ctr_weight_value) -> (Tensor, Tensor)"
    fn generic_histogram_binning_calibration_by_feature(
        logits: TorchTensor, values: TorchTensor, lengths: TorchTensor, segments: i64, examples: TorchTensor,
        positives: TorchTensor, borders: TorchTensor, weight: f64, after: i64, trust: f64,
    ) -> Result<(Tensor, Tensor)> {
        let arguments = [
            ("logit", &logits), ("segment_value", &values), ("segment_lengths", &lengths),
            ("bin_num_examples", &examples), ("bin_num_positives", &positives), ("bin_boundaries", &borders),
        ];
        with(arguments, |context, [logits, values, lengths, examples, positives, borders]| {
            let how = Calibration::new(Bins::Borders(borders), examples, positives);
            calibrate(context, logits, how.with_feature(size("num_segments", segments)?, values, lengths), (weight, after, trust))
        })
    }
}
