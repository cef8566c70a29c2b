//! A project that depends on the facade with `genai`.

use fbgemm::genai::attention::{Attention, CacheFormat, KvCache};
use fbgemm::genai::quantize::{Granularity, Product, Quantizer};
use fbgemm::{Context, DType, Result, View, bf16};

fn main() -> Result<()> {
    let context = Context::cpu();
    let fp8 = Quantizer::fp8(DType::F8E4M3, Granularity::Row);
    let x = fp8.run(&context, View::from(&[448.0f32, 2.0]).reshape(&[1, 2])?)?;
    let y = Product::new(x.matrix(), x.matrix()).run_as(&context, DType::F32)?;
    assert_eq!(context.to_vec::<f32>(&y)?, [448.0 * 448.0 + 4.0]);

    // Equal keys give the mean of the values.
    let keys = [bf16::ONE; 16];
    let values = [[bf16::ZERO; 8], [bf16::ONE; 8]].concat();
    let [keys, values] = [View::from(&keys), View::from(&values)].map(|rows| rows.reshape(&[1, 2, 1, 8]));
    let cache = KvCache::new(keys?, values?, CacheFormat::BF16);
    let query = View::from(&[bf16::ONE; 8]);
    let output = Attention::new(query.reshape(&[1, 1, 8])?, cache, &[1]).run(&context)?;
    assert_eq!(context.to_vec::<bf16>(&output)?, [bf16::from_f32(0.5); 8]);
    Ok(())
}
