//! A GEMM with every option, under the public operators that may write into an argument and under Python's functions.

use super::with_bias;
use crate::arguments::TensorArgMut;
use fbgemm::genai::quantize::{Groups, Matrix, Product};
use fbgemm::{Context, DType, Result, Tensor, View};
use fbgemm_torch_macros::operator;

/// The callers that errors can name.
const CALLERS: [&str; 14] = [
    "bf16bf16bf16_grouped_grad",
    "bf16bf16bf16_grouped_stacked",
    "bf16bf16bf16_grouped_wgrad",
    "bf16x9_gemm",
    "f4f4bf16",
    "f4f4bf16_grouped_mm",
    "f4f4bf16_grouped_stacked",
    "f8f8bf16_cublas",
    "f8f8bf16_rowwise_batched",
    "grouped_gemm",
    "grouped_gemm_fp8_rowwise",
    "matmul_fp8_block",
    "matmul_fp8_row",
    "mx8mx8bf16_grouped_mm",
];

pub(super) struct Description<'a> {
    pub name: &'a str,
    pub x: View<'a>,
    pub w: View<'a>,
    pub x_scale: Option<View<'a>>,
    pub w_scale: Option<View<'a>>,
    pub bias: Option<View<'a>>,
    /// Of the whole result.
    pub scale: Option<View<'a>>,
    /// Of the groups, in the form that `grouping` names.
    pub sizes: Option<View<'a>>,
    /// The first row of each group among padded micro scales.
    pub starts: Option<View<'a>>,
    pub grouping: &'a str,
    /// The extents along M, N and K of a scale's block, or none.
    pub blocks: Vec<usize>,
    /// Whether to use fast accumulation.
    pub fast: bool,
    pub num_sms: Option<usize>,
}

impl<'a> Description<'a> {
    /// With the defaults of [`product`].
    pub fn new(name: &'a str, x: View<'a>, w: View<'a>) -> Self {
        Self {
            name,
            x,
            w,
            x_scale: None,
            w_scale: None,
            bias: None,
            scale: None,
            sizes: None,
            starts: None,
            grouping: "rows",
            blocks: Vec::new(),
            fast: true,
            num_sms: None,
        }
    }

    /// Bytes are FP4, and scales of one byte are micro scales. Of FP4's `block`, those take the extent along K.
    fn operand(&self, codes: View<'a>, scales: Option<View<'a>>, block: Option<[usize; 2]>) -> Matrix<'a> {
        let is_fp4 = matches!(codes.dtype(), DType::U8 | DType::F4E2M1X2);
        let matrix = if is_fp4 { Matrix::fp4(codes) } else { Matrix::new(codes) };
        let Some(scales) = scales else { return matrix };
        match block {
            _ if matches!(scales.dtype(), DType::F8E8M0 | DType::F8E4M3) && (is_fp4 || block.is_none()) => {
                matrix.micro_scales_from(scales, self.starts, block.map(|[_, columns]| columns))
            }
            Some(block) => matrix.with_block_scales(scales, block),
            None => matrix.with_scale(scales),
        }
    }

    pub fn gemm(&self) -> Product<'a> {
        let blocks = <[usize; 3]>::try_from(&self.blocks[..]).ok();
        let x = self.operand(self.x, self.x_scale, blocks.map(|[m, _, k]| [m, k]));
        let w = self.operand(self.w, self.w_scale, blocks.map(|[_, n, k]| [n, k]));
        let name = CALLERS.into_iter().find(|caller| *caller == self.name).unwrap_or("product");
        let mut gemm = with_bias(Product::new(x, w), self.bias).named(name).fast_sums(self.fast);
        if let Some(scale) = self.scale {
            gemm = gemm.scale(scale);
        }
        if let Some(num_sms) = self.num_sms {
            gemm = gemm.processors(num_sms);
        }
        if let Some(sizes) = self.sizes {
            gemm = gemm.groups(match self.grouping {
                "row ends" => Groups::RowEnds(sizes),
                "columns" => Groups::Columns(sizes),
                "column ends" => Groups::ColumnEnds(sizes),
                _ => Groups::Rows(sizes),
            });
        }
        gemm
    }
}

#[operator(fbgemm_rs)]
fn product(
    context: &Context,
    name: &str,
    x: View,
    w: View,
    #[default(None)] x_scale: Option<View>,
    #[default(None)] w_scale: Option<View>,
    #[default(None)] bias: Option<View>,
    #[default(None)] scale: Option<View>,
    #[default(None)] sizes: Option<View>,
    #[default(None)] starts: Option<View>,
    #[default("rows")] grouping: &str,
    #[default([])] blocks: Vec<usize>,
    #[default(true)] fast: bool,
    #[name("processors")]
    #[default(None)]
    num_sms: Option<usize>,
    #[default(None)] dtype: Option<DType>,
) -> Result<Tensor> {
    let description =
        Description { name, x, w, x_scale, w_scale, bias, scale, sizes, starts, grouping, blocks, fast, num_sms };
    let gemm = description.gemm();
    match dtype {
        Some(dtype) => gemm.run_as(context, dtype),
        None => gemm.run(context),
    }
}

#[operator(fbgemm_rs, device = x, fake = ())]
fn product_into(
    context: &Context,
    output: TensorArgMut,
    name: &str,
    x: View,
    w: View,
    #[default(None)] x_scale: Option<View>,
    #[default(None)] w_scale: Option<View>,
    #[default(None)] bias: Option<View>,
    #[default(None)] scale: Option<View>,
    #[default(None)] sizes: Option<View>,
    #[default(None)] starts: Option<View>,
    #[default("rows")] grouping: &str,
    #[default([])] blocks: Vec<usize>,
    #[default(true)] fast: bool,
    #[name("processors")]
    #[default(None)]
    num_sms: Option<usize>,
    #[default(false)] adds: bool,
) -> Result<()> {
    let description =
        Description { name, x, w, x_scale, w_scale, bias, scale, sizes, starts, grouping, blocks, fast, num_sms };
    let gemm = description.gemm();
    output.change(context, |output| if adds { gemm.add_to(context, output) } else { gemm.run_into(context, output) })
}
