//! Random operands in every format, with the values that they stand for.

use crate::reference::{int4, nearest, of_bytes, of_floats, pack, tiled, value};
use fastrand::Rng;
use fbgemm_core::{Context, DType, Tensor, View};
use fbgemm_genai_quantize::{Matrix, shuffle_int4};
use fbgemm_testkit::rounded;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Plain(DType),
    /// With a scale for each row.
    Rows(DType),
    /// E4M3 with a scale for each block of this size.
    Blocks([usize; 2]),
    /// The types of the elements and of the scales.
    Micro(DType, DType),
    /// The type of the scales, and the size of a group.
    Int4(DType, usize),
    Shuffled(DType, usize),
}

pub struct Operand {
    format: Format,
    transposed: bool,
    codes: Tensor,
    scales: Option<Tensor>,
    zeros: Option<Tensor>,
    /// In row-major order.
    pub values: Vec<f64>,
}

fn draw_code(random: &mut Rng, dtype: DType) -> u8 {
    match dtype {
        DType::F8E4M3 => random.u8(0..64) | random.u8(0..2) << 7,
        DType::F8E5M2 => random.u8(48..64) | random.u8(0..2) << 7,
        DType::F8E8M0 => random.u8(124..130),
        DType::I8 => random.u8(..),
        _ => random.u8(0..16),
    }
}

impl Operand {
    /// `pieces` are the ranges of all rows, and of the columns, that have their own tiles of micro scales.
    pub fn draw(
        context: &Context,
        random: &mut Rng,
        format: Format,
        shape: &[usize],
        pieces: &[[Range<usize>; 2]],
        transposed: bool,
    ) -> Self {
        let (batch, &[rows, k]) = shape.split_last_chunk().unwrap();
        let matrices = batch.iter().product::<usize>();
        let len = shape.iter().product::<usize>();
        let with = |last: &[usize]| [batch, last].concat();
        let dtype = match format {
            Format::Plain(dtype) | Format::Rows(dtype) | Format::Micro(dtype, _) => dtype,
            Format::Blocks(_) => DType::F8E4M3,
            _ => DType::U8,
        };
        let drawn: Vec<_> = (0..len).map(|_| draw_code(random, dtype)).collect();
        let mut values: Vec<_> =
            drawn.iter().map(|&code| if dtype == DType::U8 { int4(code) } else { value(dtype, code) }).collect();
        let mut floats = |dtype, low: f64, shape: &[usize]| {
            let numbers: Vec<_> = (0..shape.iter().product()).map(|_| rounded(dtype, low + random.f64())).collect();
            (of_floats(context, dtype, &numbers, shape), numbers)
        };
        let mut codes = match dtype {
            DType::BF16 | DType::F16 => {
                let tensor;
                (tensor, values) = floats(dtype, -0.5, shape);
                tensor
            }
            DType::U8 | DType::F4E2M1X2 => of_bytes(context, DType::U8, &pack(&drawn), &with(&[rows, k / 2])),
            _ => of_bytes(context, dtype, &drawn, shape),
        };
        let coordinates = |at: usize| (at / k / rows, at / k % rows, at % k);
        let mut scales = None;
        let mut zeros = None;
        match format {
            Format::Plain(_) => {}
            Format::Rows(_) => {
                let (tensor, numbers) = floats(DType::F32, 0.5, &with(&[rows]));
                values.iter_mut().enumerate().for_each(|(at, value)| *value *= numbers[at / k]);
                scales = Some(tensor);
            }
            Format::Blocks([height, width]) => {
                let down = rows.div_ceil(height);
                let across = k.div_ceil(width);
                let (tensor, numbers) = floats(DType::F32, 0.5, &with(&[down, across]));
                for (value, (matrix, row, column)) in values.iter_mut().zip((0..).map(coordinates)) {
                    *value *= numbers[(matrix * down + row / height) * across + column / width];
                }
                scales = Some(tensor);
            }
            Format::Micro(_, dtype) => {
                let size = if dtype == DType::F8E8M0 { 32 } else { 16 };
                let mut all = Vec::new();
                for [rows, columns] in pieces {
                    let across = columns.len().div_ceil(size);
                    let own: Vec<_> = (0..rows.len() * across).map(|_| draw_code(random, dtype)).collect();
                    for (row, column) in
                        (0..rows.len()).flat_map(|row| (0..columns.len()).map(move |column| (row, column)))
                    {
                        values[(rows.start + row) * k + columns.start + column] *=
                            value(dtype, own[row * across + column / size]);
                    }
                    all.extend(tiled(rows.len(), across).into_iter().map(|at| at.map_or(255, |at| own[at])));
                }
                all.resize(all.len().max(matrices * tiled(rows, k.div_ceil(size)).len()), 255);
                scales = Some(of_bytes(context, dtype, &all, &[all.len()]));
            }
            Format::Shuffled(DType::F8E4M3, size) => {
                let own: Vec<_> = (0..len / size).map(|_| draw_code(random, DType::F8E4M3)).collect();
                let product = |at: usize| {
                    let scale = value(DType::F8E4M3, (at / 16) as u8);
                    let code = int4(at as u8 % 16);
                    if scale.is_nan() { 0.0 } else { value(DType::F8E4M3, nearest(DType::F8E4M3, scale * code)) }
                };
                static PRODUCTS: std::sync::OnceLock<Vec<f64>> = std::sync::OnceLock::new();
                let products = PRODUCTS.get_or_init(|| (0..4096).map(product).collect());
                for (at, (matrix, row, column)) in (0..len).map(|at| (at, coordinates(at))) {
                    let scale = own[(matrix * (k / size) + column / size) * rows + row];
                    values[at] = products[usize::from(scale) * 16 + usize::from(drawn[at])];
                }
                scales = Some(of_bytes(context, DType::F8E4M3, &own, &with(&[k / size, rows])));
            }
            Format::Int4(dtype, size) | Format::Shuffled(dtype, size) => {
                let [(factor_tensor, factors), (offset_tensor, offsets)] =
                    [0.5, -0.5].map(|low| floats(dtype, low, &with(&[k / size, rows])));
                // Zero points are optional, so about half the shapes of one format have none.
                let has_zeros = dtype != DType::F16 || (k / size) % 2 == 1;
                for (value, (matrix, row, column)) in values.iter_mut().zip((0..).map(coordinates)) {
                    let at = (matrix * (k / size) + column / size) * rows + row;
                    *value = *value * factors[at] + if has_zeros { offsets[at] } else { 0.0 };
                }
                scales = Some(factor_tensor);
                zeros = has_zeros.then_some(offset_tensor);
            }
        }
        if let Format::Shuffled(..) = format {
            let shuffled = shuffle_int4(context, &codes, scales.as_ref().unwrap()).unwrap();
            codes = shuffled.codes;
            scales = Some(shuffled.scales);
        }
        if transposed {
            codes = context.copy(codes.view().transpose().unwrap()).unwrap();
        }
        Self { format, transposed, codes, scales, zeros, values }
    }

    pub fn matrix(&self) -> Matrix<'_> {
        let codes: View<'_> = if self.transposed { self.codes.view().transpose().unwrap() } else { self.codes.view() };
        let scales = || self.scales.as_ref().unwrap();
        let zeros = self.zeros.as_ref().map(Tensor::view);
        match self.format {
            Format::Plain(_) => Matrix::new(codes),
            Format::Rows(_) => Matrix::new(codes).with_scale(scales()),
            Format::Blocks(size) => Matrix::new(codes).with_block_scales(scales(), size),
            Format::Micro(DType::F4E2M1X2, _) => Matrix::fp4(codes).with_micro_scales(scales()),
            Format::Micro(..) => Matrix::new(codes).with_micro_scales(scales()),
            Format::Int4(..) => Matrix::int4(codes, scales(), zeros),
            Format::Shuffled(..) => Matrix::shuffled_int4(codes, scales(), zeros),
        }
    }
}
