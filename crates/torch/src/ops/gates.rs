//! FBGEMM's feature gates, which are set in the environment.

use fbgemm::Result;
use fbgemm_torch_macros::operator;

#[operator(fbgemm, composite)]
fn check_feature_gate_key(key: &str) -> Result<bool> {
    Ok(std::env::var_os(format!("FBGEMM_{key}")).is_some_and(|value| value == "1"))
}
