//! The shapes that Hopper's kernel treats differently. Other GPUs run them on the portable kernel.

use crate::case::Case;
use fbgemm_core::DType;
use fbgemm_testkit::Suite;

/// TMA needs rows of the bias that are multiples of 16 bytes.
const LENGTHS: &[usize] = &[129, 0, 328, 1, 63];

pub fn add(suite: &mut Suite) {
    for (score, softmax) in [("silu", false), ("softmax", true)] {
        // Each pair has its own stages and registers.
        let dims = [(24, 32), (64, 64), (128, 128), (256, 256), (128, 64), (40, 192), (192, 128), (256, 8), (64, 256)];
        for (dim, value_dim) in dims {
            let dtype = if dim % 128 == 0 { DType::BF16 } else { DType::F16 };
            let plain = move || Case { value_dim, softmax, ..Case::new(dtype, dim, LENGTHS) };
            let name = format!("hopper_{score}_{dim}_{value_dim}");
            suite.on_real_gpus(&format!("{name}_plain"), move |context| plain().check(context));
            if dim != value_dim {
                continue;
            }
            suite.on_real_gpus(&format!("{name}_bias"), move |context| {
                Case { bias_heads: 2, right: None, ..plain() }.check(context);
                Case { bias_heads: 1, queries: Some(vec![70, 0, 200, 1, 5]), slack: 3, ..plain() }.check(context);
            });
            suite.on_real_gpus(&format!("{name}_pages"), move |context| {
                for page_size in [8, 32, 96, 256] {
                    let targets = Some(vec![1, 0, 150, 1, 0]);
                    Case { page_size, targets, queries: Some(vec![70, 0, 200, 1, 5]), ..plain() }.check(context);
                }
            });
        }
    }
    // Blocks then draw several tasks at a time, and every ring wraps around many times.
    suite.on_real_gpus("hopper_many_tasks", |context| {
        let keys: Vec<_> = (0..1200).map(|at| if at % 300 == 7 { 200 } else { at % 5 }).collect();
        Case { heads: 4, ..Case::new(DType::F16, 8, &keys) }.check(context);
    });
    // More steps than a warp has lanes to plan at once.
    suite.on_real_gpus("hopper_many_steps", |context| {
        let case = Case { heads: 1, queries: Some(vec![150]), ..Case::new(DType::F16, 8, &[4500]) };
        case.check(context);
        Case { interval_heads: 1, ..case.clone() }.check(context);
        Case { keys: vec![150], queries: Some(vec![4500]), right: None, ..case }.check(context);
    });
}
