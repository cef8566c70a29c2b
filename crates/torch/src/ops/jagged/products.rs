//! Softmax and matrix products.

use super::size;
use crate::call::Call;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::{Result, Tensor, jagged};

operators! {
    fbgemm_rs "(Tensor values, Tensor x_offsets, SymInt max_L) -> Tensor"
    fn jagged_softmax(values: TorchTensor, offsets: TorchTensor, length: i64) -> Result<Tensor> {
        let call = Call::on("values", &values)?;
        let (values, offsets) = (call.view("values", &values)?, call.view("x_offsets", &offsets)?);
        jagged::softmax(&call.context, values, offsets, size("max_L", length)?)
    }

    fbgemm_rs "(Tensor gradient, Tensor output, Tensor x_offsets, SymInt max_L) -> Tensor"
    fn jagged_softmax_backward(gradient: TorchTensor, output: TorchTensor, offsets: TorchTensor, length: i64) -> Result<Tensor> {
        let call = Call::on("output", &output)?;
        let (gradient, output) = (call.view("gradient", &gradient)?, call.view("output", &output)?);
        let (offsets, length) = (call.view("x_offsets", &offsets)?, size("max_L", length)?);
        jagged::softmax_backward(&call.context, gradient, output, offsets, length)
    }

    fbgemm_rs "(Tensor x_values, Tensor x_offsets, Tensor y, SymInt max_L) -> Tensor"
    fn jagged_dense_bmm(x: TorchTensor, offsets: TorchTensor, y: TorchTensor, length: i64) -> Result<Tensor> {
        let call = Call::on("x_values", &x)?;
        let (x, offsets, y) = (call.view("x_values", &x)?, call.view("x_offsets", &offsets)?, call.view("y", &y)?);
        jagged::product(&call.context, x, offsets, y, size("max_L", length)?)
    }

    fbgemm "(Tensor x_values, Tensor y_values, Tensor x_offsets, int max_L) -> Tensor"
    fn jagged_jagged_bmm(x: TorchTensor, y: TorchTensor, offsets: TorchTensor, length: i64) -> Result<Tensor> {
        let call = Call::on("x_values", &x)?;
        let (x, y, offsets) = (call.view("x_values", &x)?, call.view("y_values", &y)?, call.view("x_offsets", &offsets)?);
        jagged::transposed_product(&call.context, x, y, offsets, size("max_L", length)?)
    }

    fbgemm "(Tensor v, Tensor a_values, Tensor a_offsets) -> Tensor"
    fn batched_dense_vec_jagged_2d_mul(v: TorchTensor, a: TorchTensor, offsets: TorchTensor) -> Result<Tensor> {
        let call = Call::on("a_values", &a)?;
        let (v, a, offsets) = (call.view("v", &v)?, call.view("a_values", &a)?, call.view("a_offsets", &offsets)?);
        jagged::vector_product(&call.context, v, a, offsets)
    }

    fbgemm_rs "(Tensor gradient, Tensor v, Tensor a_values, Tensor a_offsets) -> (Tensor, Tensor)"
    fn batched_dense_vec_jagged_2d_mul_backward(
        gradient: TorchTensor, v: TorchTensor, a: TorchTensor, offsets: TorchTensor,
    ) -> Result<(Tensor, Tensor)> {
        let call = Call::on("a_values", &a)?;
        let (v, a, offsets) = (call.view("v", &v)?, call.view("a_values", &a)?, call.view("a_offsets", &offsets)?);
        jagged::vector_product_backward(&call.context, call.view("gradient", &gradient)?, v, a, offsets)
    }
}
