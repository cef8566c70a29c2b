//! A project that depends on the facade with `cpu-only`.

use fbgemm::tbe::{Algorithm, Batch, EmbeddingBags, Plan};
use fbgemm::{Context, Device, ErrorKind, Result};

fn main() -> Result<()> {
    let context = Context::cpu();
    let plan = Plan::builder().table(1000, 16).table(50, 4).build()?;
    let mut bags = EmbeddingBags::builder(plan).optimizer(Algorithm::Sgd).build(&context)?;
    let batch = Batch::new(&[7i64, 8, 3, 3], &[0i64, 2, 2, 3, 4]);
    let mut losses = Vec::new();
    for _ in 0..100 {
        // The output is the gradient of half its squares.
        let (output, saved) = bags.forward(&batch)?;
        losses.push(context.to_vec::<f32>(&output)?.iter().map(|value| value * value).sum::<f32>());
        bags.backward(&saved, &output)?;
    }
    assert!(losses[99] < losses[0] / 10.0, "{losses:?}");
    assert_eq!(fbgemm::open(Device::Cuda(0)).unwrap_err().kind(), ErrorKind::Unavailable);
    Ok(())
}
