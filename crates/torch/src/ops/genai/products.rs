//! The matrix products. Those that may write into an argument are put together in Python, from the last two here.

use crate::call::Call;
use crate::ops::size;
use crate::slots::ScalarType;
use crate::stack::operators;
use crate::tensor::TorchTensor as T;
use fbgemm::genai::quantize::{Groups, Matrix, Product};
use fbgemm::{DType, Error, Result, Tensor, View};
use fbgemm_core::internal::validate;

/// Runs the product that `build` makes of the operands and of these other arguments.
fn run<'a, const N: usize>(
    name: &'static str,
    [x, w]: [&'a T; 2],
    others: [(&'static str, &'a T); N],
    build: impl FnOnce(View<'a>, View<'a>, [View<'a>; N]) -> Result<Product<'a>>,
) -> Result<Tensor> {
    let call = Call::on("x", x)?;
    let (x, w) = (call.view("x", x)?, call.view("w", w)?);
    let mut views = [x; N];
    for (view, (name, tensor)) in views.iter_mut().zip(others) {
        *view = call.view(name, tensor)?;
    }
    build(x, w, views)?.named(name).run(&call.context)
}

fn plain<'a>(x: View<'a>, w: View<'a>) -> Product<'a> {
    Product::new(Matrix::new(x), Matrix::new(w))
}

fn by_rows<'a>(x: View<'a>, w: View<'a>, x_scale: View<'a>, w_scale: View<'a>) -> Product<'a> {
    Product::new(Matrix::new(x).with_scale(x_scale), Matrix::new(w).with_scale(w_scale)).fast_sums(true)
}

fn rowwise<'a>(call: &Call, [x, w, x_scale, w_scale]: [&'a T; 4], bias: &'a Option<T>) -> Result<Product<'a>> {
    let product = by_rows(
        call.view("XQ", x)?,
        call.view("WQ", w)?,
        call.view("x_scale", x_scale)?,
        call.view("w_scale", w_scale)?,
    );
    Ok(call.optional("bias", bias)?.map_or(product, |bias| product.bias(bias)))
}

fn int4(name: &'static str, shuffled: bool, [x, w, scales, zeros]: [&T; 4]) -> Result<Tensor> {
    let matrix = if shuffled { Matrix::shuffled_int4 } else { Matrix::int4 };
    run(name, [x, w], [("w_scale", scales), ("w_zero", zeros)], |x, w, [scales, zeros]| {
        Ok(Product::new(Matrix::new(x), matrix(w, scales, Some(zeros))))
    })
}

fn by_tables<'a>(x: View<'a>, w: View<'a>, [x_scale, w_scale, tables]: [View<'a>; 3]) -> Product<'a> {
    Product::new(Matrix::new(x).with_scale(x_scale), Matrix::shuffled_int4(w, tables, None).with_scale(w_scale))
}

/// One product for each item of the lists. The lists of scales are both absent or both there.
fn listed<'a>(x: &'a [T], w: &'a [T], scales: Option<[&'a [T]; 2]>) -> Result<Vec<(Call, Product<'a>)>> {
    let lists = [("w", w)].into_iter().chain(["x_scale", "w_scale"].into_iter().zip(scales.into_iter().flatten()));
    if let Some((name, list)) = lists.into_iter().find(|(_, list)| list.len() != x.len()) {
        return Err(Error::invalid(name, format_args!("{} tensors long", x.len()), list.len()));
    }
    let product = |at: usize| {
        let call = Call::on("x", &x[0])?;
        let product = match scales {
            Some([x_scale, w_scale]) => rowwise(&call, [&x[at], &w[at], &x_scale[at], &w_scale[at]], &None)?,
            None => plain(call.view("x", &x[at])?, call.view("w", &w[at])?),
        };
        Ok((call, product))
    };
    (0..x.len()).map(product).collect()
}

fn separate(x: &[T], w: &[T], scales: Option<[&[T]; 2]>) -> Result<Vec<Tensor>> {
    listed(x, w, scales)?.iter().map(|(call, product)| product.run(&call.context)).collect()
}

/// The products' rows, one after another.
fn joined(x: &[T], w: &[T], scales: Option<[&[T]; 2]>) -> Result<Tensor> {
    let products = listed(x, w, scales)?;
    let (call, _) = products.first().ok_or_else(|| Error::invalid("x", "at least one tensor long", "empty"))?;
    let (x, features) = (call.views("x", x)?, validate::axes::<2>("w", &call.view("w", &w[0])?)?[0]);
    let rows = x.iter().map(|x| Ok(validate::axes::<2>("x", x)?[0])).collect::<Result<Vec<_>>>()?;
    let (dtype, mut start) = (if x[0].dtype() == DType::F16 { DType::F16 } else { DType::BF16 }, 0);
    // SAFETY: each product writes its rows, or the tensor is dropped unread.
    let mut result = unsafe { call.context.uninit(dtype, &[rows.iter().sum(), features])? };
    for ((_, product), rows) in products.iter().zip(rows) {
        product.run_into(&call.context, result.view_mut().slice(start, rows)?)?;
        start += rows;
    }
    Ok(result)
}

/// The operators that Python puts together, so that errors can name them.
const COMPOSITES: [&str; 13] = [
    "bf16bf16bf16_grouped_grad",
    "bf16bf16bf16_grouped_stacked",
    "bf16bf16bf16_grouped_wgrad",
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

const EXTRAS: [&str; 6] = ["x_scale", "w_scale", "bias", "scale", "sizes", "starts"];

/// Bytes are FP4, and scales of one byte are micro scales.
fn described<'a>(
    call: &Call,
    [name, grouping]: [&str; 2],
    operands: [&'a T; 2],
    extras: [&'a Option<T>; 6],
    (blocks, fast, processors): (Vec<i64>, bool, Option<i64>),
) -> Result<Product<'a>> {
    let name = COMPOSITES.into_iter().find(|known| *known == name).unwrap_or("product");
    let [x_scale, w_scale, bias, scale, sizes, starts] =
        std::array::from_fn(|at| call.optional(EXTRAS[at], extras[at]));
    let (blocks, starts) =
        (blocks.into_iter().map(|extent| size("block size", extent)).collect::<Result<Vec<_>>>()?, starts?);
    let matrix = |side: usize, scales: Option<View<'a>>| {
        let view = call.view(["x", "w"][side], operands[side])?;
        let matrix =
            if matches!(view.dtype(), DType::U8 | DType::F4E2M1X2) { Matrix::fp4(view) } else { Matrix::new(view) };
        Ok::<_, Error>(match (scales, blocks.as_slice()) {
            (None, _) => matrix,
            (Some(scales), &[x, w, columns]) => matrix.with_block_scales(scales, [[x, w][side], columns]),
            (Some(scales), _) if scales.dtype().size() == 1 => matrix.micro_scales_from(scales, starts),
            (Some(scales), _) => matrix.with_scale(scales),
        })
    };
    let mut product = Product::new(matrix(0, x_scale?)?, matrix(1, w_scale?)?).named(name).fast_sums(fast);
    product = bias?.map_or(product, |bias| product.bias(bias));
    product = scale?.map_or(product, |scale| product.scale(scale));
    product = processors.map_or(Ok(product), |count| size("num_sms", count).map(|count| product.processors(count)))?;
    let groups = match grouping {
        "row ends" => Groups::RowEnds,
        "columns" => Groups::Columns,
        "column ends" => Groups::ColumnEnds,
        _ => Groups::Rows,
    };
    Ok(sizes?.map_or(product, |sizes| product.groups(groups(sizes))))
}

operators! {
    fbgemm "(Tensor XQ, Tensor WQ, Tensor scale, bool use_fast_accum=True) -> Tensor"
    fn f8f8bf16(x: T, w: T, scale: T, fast: bool) -> Result<Tensor> {
        run("f8f8bf16", [&x, &w], [("scale", &scale)], |x, w, [scale]| Ok(plain(x, w).scale(scale).fast_sums(fast)))
    }

    fbgemm "(Tensor XQ, Tensor WQ, Tensor scale) -> Tensor"
    fn f8f8bf16_lite(x: T, w: T, scale: T) -> Result<Tensor> {
        run("f8f8bf16_lite", [&x, &w], [("scale", &scale)], |x, w, [scale]| Ok(plain(x, w).scale(scale)))
    }

    fbgemm "(Tensor XQ, Tensor WQ, float scale, bool use_fast_accum=True) -> Tensor"
    fn f8f8bf16_tensorwise(x: T, w: T, scale: f64, fast: bool) -> Result<Tensor> {
        run("f8f8bf16_tensorwise", [&x, &w], [], |x, w, []| Ok(plain(x, w).factor(scale as f32).fast_sums(fast)))
    }

    fbgemm "(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor? bias=None, bool use_fast_accum=True) -> Tensor"
    fn f8f8bf16_rowwise(x: T, w: T, x_scale: T, w_scale: T, bias: Option<T>, fast: bool) -> Result<Tensor> {
        let call = Call::on("XQ", &x)?;
        rowwise(&call, [&x, &w, &x_scale, &w_scale], &bias)?.fast_sums(fast).run(&call.context)
    }

    fbgemm "(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor(a!) output, Tensor? bias=None, bool use_fast_accum=True) -> ()"
    fn f8f8bf16_rowwise_out(x: T, w: T, x_scale: T, w_scale: T, output: T, bias: Option<T>, fast: bool) -> Result<()> {
        let call = Call::on("XQ", &x)?;
        let product = rowwise(&call, [&x, &w, &x_scale, &w_scale], &bias)?.fast_sums(fast);
        call.change("output", &output, |output| product.run_into(&call.context, output))
    }

    fbgemm "(Tensor[] XQ, Tensor[] WQ, Tensor[] x_scale, Tensor[] w_scale) -> Tensor[]"
    fn f8f8bf16_rowwise_grouped(x: Vec<T>, w: Vec<T>, x_scale: Vec<T>, w_scale: Vec<T>) -> Result<Vec<Tensor>> {
        separate(&x, &w, Some([&x_scale, &w_scale]))
    }

    fbgemm "(Tensor[] XQ, Tensor[] WQ, Tensor[] x_scale, Tensor[] w_scale) -> Tensor"
    fn f8f8bf16_rowwise_grouped_cat(x: Vec<T>, w: Vec<T>, x_scale: Vec<T>, w_scale: Vec<T>) -> Result<Tensor> {
        joined(&x, &w, Some([&x_scale, &w_scale]))
    }

    fbgemm "(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor M_sizes) -> Tensor"
    fn f8f8bf16_rowwise_grouped_stacked(x: T, w: T, x_scale: T, w_scale: T, sizes: T) -> Result<Tensor> {
        let others = [("x_scale", &x_scale), ("w_scale", &w_scale), ("M_sizes", &sizes)];
        run("f8f8bf16_rowwise_grouped_stacked", [&x, &w], others, |x, w, [x_scale, w_scale, sizes]| {
            Ok(by_rows(x, w, x_scale, w_scale).groups(Groups::Rows(sizes)))
        })
    }

    fbgemm "(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor zero_start_index_M, bool zeroing_output_tensor=True) -> Tensor"
    fn f8f8bf16_rowwise_grouped_dynamic(x: T, w: T, x_scale: T, w_scale: T, sizes: T, _zeroes: bool) -> Result<Tensor> {
        let others = [("x_scale", &x_scale), ("w_scale", &w_scale), ("zero_start_index_M", &sizes)];
        run("f8f8bf16_rowwise_grouped_dynamic", [&x, &w], others, |x, w, [x_scale, w_scale, sizes]| {
            Ok(by_rows(x, w, x_scale, w_scale).groups(Groups::Padded(sizes)))
        })
    }

    fbgemm "(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, int block_m=128, int block_n=128, int block_k=128) -> Tensor"
    fn f8f8bf16_blockwise(x: T, w: T, x_scale: T, w_scale: T, m: i64, n: i64, k: i64) -> Result<Tensor> {
        let (m, n, k) = (size("block_m", m)?, size("block_n", n)?, size("block_k", k)?);
        run("f8f8bf16_blockwise", [&x, &w], [("x_scale", &x_scale), ("w_scale", &w_scale)], |x, w, [x_scale, w_scale]| {
            Ok(Product::new(Matrix::new(x).with_block_scales(x_scale, [m, k]), Matrix::new(w).with_block_scales(w_scale, [n, k])))
        })
    }

    fbgemm "(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale) -> Tensor"
    fn f8f8bf16_groupwise(x: T, w: T, x_scale: T, w_scale: T) -> Result<Tensor> {
        run("f8f8bf16_groupwise", [&x, &w], [("x_scale", &x_scale), ("w_scale", &w_scale)], |x, w, [x_scale, w_scale]| {
            let x = Matrix::new(x).with_block_scales(x_scale.transpose()?, [1, 128]);
            Ok(Product::new(x, Matrix::new(w).with_block_scales(w_scale.transpose()?, [128, 128])))
        })
    }

    fbgemm "(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor M_sizes) -> Tensor"
    fn f8f8bf16_groupwise_grouped(x: T, w: T, x_scale: T, w_scale: T, sizes: T) -> Result<Tensor> {
        let others = [("x_scale", &x_scale), ("w_scale", &w_scale), ("M_sizes", &sizes)];
        run("f8f8bf16_groupwise_grouped", [&x, &w], others, |x, w, [x_scale, w_scale, sizes]| {
            let w = Matrix::new(w).with_block_scales(w_scale.transpose()?, [128, 128]);
            Ok(Product::new(Matrix::new(x).block_scales_by_group(x_scale, 128), w).groups(Groups::Rows(sizes)))
        })
    }

    fbgemm "(Tensor XQ, Tensor WQ, float scale, int split_k=1) -> Tensor"
    fn i8i8bf16(x: T, w: T, scale: f64, _split: i64) -> Result<Tensor> {
        run("i8i8bf16", [&x, &w], [], |x, w, []| Ok(plain(x, w).factor(scale as f32)))
    }

    fbgemm "(Tensor XQ, Tensor WQ, Tensor scale, int split_k=1) -> Tensor"
    fn i8i8bf16_dynamic(x: T, w: T, scale: T, _split: i64) -> Result<Tensor> {
        run("i8i8bf16_dynamic", [&x, &w], [("scale", &scale)], |x, w, [scale]| Ok(plain(x, w).scale(scale)))
    }

    fbgemm "(Tensor X, Tensor W, Tensor w_scale_group, Tensor w_zero_group) -> Tensor"
    fn bf16i4bf16_rowwise(x: T, w: T, scales: T, zeros: T) -> Result<Tensor> {
        int4("bf16i4bf16_rowwise", false, [&x, &w, &scales, &zeros])
    }

    fbgemm "(Tensor X, Tensor WQ, Tensor w_scale, Tensor w_zp) -> Tensor"
    fn bf16i4bf16_rowwise_batched(x: T, w: T, scales: T, zeros: T) -> Result<Tensor> {
        int4("bf16i4bf16_rowwise_batched", false, [&x, &w, &scales, &zeros])
    }

    fbgemm "(Tensor X, Tensor W, Tensor w_scale_group, Tensor w_zero_group) -> Tensor"
    fn bf16i4bf16_shuffled(x: T, w: T, scales: T, zeros: T) -> Result<Tensor> {
        int4("bf16i4bf16_shuffled", true, [&x, &w, &scales, &zeros])
    }

    fbgemm "(Tensor X, Tensor WQ, Tensor w_scale, Tensor w_zp) -> Tensor"
    fn bf16i4bf16_shuffled_batched(x: T, w: T, scales: T, zeros: T) -> Result<Tensor> {
        int4("bf16i4bf16_shuffled_batched", true, [&x, &w, &scales, &zeros])
    }

    fbgemm "(Tensor X, Tensor WQ, Tensor w_scale_group, Tensor w_zero_group, Tensor M_sizes) -> Tensor"
    fn bf16i4bf16_shuffled_grouped(x: T, w: T, scales: T, zeros: T, sizes: T) -> Result<Tensor> {
        let others = [("w_scale_group", &scales), ("w_zero_group", &zeros), ("M_sizes", &sizes)];
        run("bf16i4bf16_shuffled_grouped", [&x, &w], others, |x, w, [scales, zeros, sizes]| {
            Ok(Product::new(Matrix::new(x), Matrix::shuffled_int4(w, scales, Some(zeros))).groups(Groups::Rows(sizes)))
        })
    }

    fbgemm "(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor w_zp) -> Tensor"
    fn f8i4bf16_rowwise(x: T, w: T, x_scale: T, scales: T, zeros: T) -> Result<Tensor> {
        let others = [("x_scale", &x_scale), ("w_scale", &scales), ("w_zp", &zeros)];
        run("f8i4bf16_rowwise", [&x, &w], others, |x, w, [x_scale, scales, zeros]| {
            Ok(Product::new(Matrix::new(x).with_scale(x_scale), Matrix::int4(w, scales, Some(zeros))))
        })
    }

    fbgemm "(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor w_scale_group) -> Tensor"
    fn f8i4bf16_shuffled(x: T, w: T, x_scale: T, w_scale: T, tables: T) -> Result<Tensor> {
        let others = [("x_scale", &x_scale), ("w_scale", &w_scale), ("w_scale_group", &tables)];
        run("f8i4bf16_shuffled", [&x, &w], others, |x, w, scales| Ok(by_tables(x, w, scales)))
    }

    fbgemm "(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, Tensor w_scale_group, Tensor M_sizes) -> Tensor"
    fn f8i4bf16_shuffled_grouped(x: T, w: T, x_scale: T, w_scale: T, tables: T, sizes: T) -> Result<Tensor> {
        let others = [("x_scale", &x_scale), ("w_scale", &w_scale), ("w_scale_group", &tables), ("M_sizes", &sizes)];
        run("f8i4bf16_shuffled_grouped", [&x, &w], others, |x, w, [scales @ .., sizes]| {
            Ok(by_tables(x, w, scales).groups(Groups::Rows(sizes)))
        })
    }

    fbgemm "(Tensor[] X, Tensor[] W) -> Tensor[]"
    fn bf16bf16bf16_grouped(x: Vec<T>, w: Vec<T>) -> Result<Vec<Tensor>> {
        separate(&x, &w, None)
    }

    fbgemm "(Tensor[] X, Tensor[] W) -> Tensor"
    fn bf16bf16bf16_grouped_cat(x: Vec<T>, w: Vec<T>) -> Result<Tensor> {
        joined(&x, &w, None)
    }

    fbgemm "(Tensor X, Tensor W, Tensor zero_start_index_M) -> Tensor"
    fn bf16bf16bf16_grouped_dynamic(x: T, w: T, sizes: T) -> Result<Tensor> {
        run("bf16bf16bf16_grouped_dynamic", [&x, &w], [("zero_start_index_M", &sizes)], |x, w, [sizes]| {
            Ok(plain(x, w).groups(Groups::Padded(sizes)))
        })
    }

    fbgemm "(Tensor X, Tensor W) -> Tensor"
    fn bf16_fast_gemv(x: T, w: T) -> Result<Tensor> {
        run("bf16_fast_gemv", [&x, &w], [], |x, w, []| Ok(plain(x, w)))
    }

    fbgemm "(Tensor X, Tensor W, Tensor w_scale) -> Tensor"
    fn bf16fp8bf16_fast_gemv(x: T, w: T, scale: T) -> Result<Tensor> {
        run("bf16fp8bf16_fast_gemv", [&x, &w], [("w_scale", &scale)], |x, w, [scale]| {
            Ok(Product::new(Matrix::new(x), Matrix::new(w).with_scale(scale)))
        })
    }

    fbgemm "(Tensor X, Tensor W, Tensor x_scale, Tensor w_scale, bool is_batched=False) -> Tensor"
    fn fp8fp8bf16_fast_gemv(x: T, w: T, x_scale: T, w_scale: T, _batched: bool) -> Result<Tensor> {
        run("fp8fp8bf16_fast_gemv", [&x, &w], [("x_scale", &x_scale), ("w_scale", &w_scale)], |x, w, [x_scale, w_scale]| {
            Ok(by_rows(x, w, x_scale, w_scale).fast_sums(false))
        })
    }

    fbgemm_rs "(str name, Tensor x, Tensor w, Tensor? x_scale=None, Tensor? w_scale=None, Tensor? bias=None, \
        Tensor? scale=None, Tensor? sizes=None, Tensor? starts=None, str grouping='rows', int[] blocks=[], \
        bool fast=True, int? processors=None, ScalarType? dtype=None) -> Tensor"
    fn product(
        name: String, x: T, w: T, x_scale: Option<T>, w_scale: Option<T>, bias: Option<T>, scale: Option<T>,
        sizes: Option<T>, starts: Option<T>, grouping: String, blocks: Vec<i64>, fast: bool, processors: Option<i64>,
        dtype: Option<ScalarType>,
    ) -> Result<Tensor> {
        let (call, extras) = (Call::on("x", &x)?, [&x_scale, &w_scale, &bias, &scale, &sizes, &starts]);
        let product = described(&call, [&name, &grouping], [&x, &w], extras, (blocks, fast, processors))?;
        dtype.map_or_else(|| product.run(&call.context), |dtype| product.run_as(&call.context, dtype.dtype("dtype")?))
    }

    fbgemm_rs "(Tensor(a!) output, str name, Tensor x, Tensor w, Tensor? x_scale=None, Tensor? w_scale=None, \
        Tensor? bias=None, Tensor? scale=None, Tensor? sizes=None, Tensor? starts=None, str grouping='rows', \
        int[] blocks=[], bool fast=True, int? processors=None, bool adds=False) -> ()"
    fn product_into(
        output: T, name: String, x: T, w: T, x_scale: Option<T>, w_scale: Option<T>, bias: Option<T>, scale: Option<T>,
        sizes: Option<T>, starts: Option<T>, grouping: String, blocks: Vec<i64>, fast: bool, processors: Option<i64>,
        adds: bool,
    ) -> Result<()> {
        let (call, extras) = (Call::on("x", &x)?, [&x_scale, &w_scale, &bias, &scale, &sizes, &starts]);
        let product = described(&call, [&name, &grouping], [&x, &w], extras, (blocks, fast, processors))?;
        call.change("output", &output, |to| if adds { product.add_to(&call.context, to) } else { product.run_into(&call.context, to) })
    }
}
