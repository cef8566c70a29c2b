//! Training tables of any type, to and from plain `f64` values.

use crate::tensors::{e4m3_code, from_bytes};
use crate::{floats, to_f64, unit};
use fbgemm_core::{Context, DType, Tensor, View};
use fbgemm_tbe_common::Plan;
use std::ops::Range;

/// Where each row lies among the values of all tables.
pub fn row_ranges(plan: &Plan) -> Vec<Range<usize>> {
    let mut ranges: Vec<Range<usize>> = Vec::new();
    for table in plan.tables() {
        for _ in 0..table.rows {
            let start = ranges.last().map_or(0, |last| last.end);
            ranges.push(start..start + table.dim);
        }
    }
    ranges
}

/// The least value, and the distance from that to the greatest.
pub fn extent(values: &[f64]) -> (f64, f64) {
    let low = values.iter().copied().fold(f64::INFINITY, f64::min);
    (low, values.iter().copied().fold(low, f64::max) - low)
}

fn int8_row(values: &[f64]) -> Vec<u8> {
    let (low, range) = extent(values);
    let mut row: Vec<u8> = values.iter().map(|value| ((value - low) / range * 255.0).round() as u8).collect();
    row.extend(((range / 255.0) as f32).to_le_bytes());
    row.extend((low as f32).to_le_bytes());
    row
}

/// The buffer of all tables, with the nearest that it can hold to these values.
pub fn encode_tables(context: &Context, plan: &Plan, values: &[f64]) -> Tensor {
    let bytes: Vec<u8> = match plan.table_dtype() {
        DType::U8 => row_ranges(plan).into_iter().flat_map(|row| int8_row(&values[row])).collect(),
        DType::F8E4M3 => values.iter().map(|&value| e4m3_code(value)).collect(),
        dtype => return floats(context, dtype, values),
    };
    from_bytes(context, plan.table_dtype(), &bytes)
}

/// The values in the buffer of all tables.
pub fn decode_tables<'a>(context: &Context, plan: &Plan, tables: impl Into<View<'a>>) -> Vec<f64> {
    if plan.table_dtype() != DType::U8 {
        return to_f64(context, tables);
    }
    let bytes = context.to_vec::<u8>(tables.into()).unwrap();
    let mut rest = &bytes[..];
    let mut values = Vec::new();
    for row in row_ranges(plan) {
        let codes = rest.split_off(..row.len()).unwrap();
        let mut parameter = || f64::from(f32::from_le_bytes(rest.split_off(..4).unwrap().try_into().unwrap()));
        let scale = parameter();
        let bias = parameter();
        values.extend(codes.iter().map(|&code| f64::from(code) * scale + bias));
    }
    values
}

/// For each of the tables' values, at least the distance between its two neighbours in their type.
pub fn steps(plan: &Plan, values: &[f64]) -> Vec<f64> {
    let of_row = |row: Range<usize>| vec![extent(&values[row.clone()]).1 / 255.0; row.len()];
    match plan.table_dtype() {
        DType::U8 => row_ranges(plan).into_iter().flat_map(of_row).collect(),
        DType::F8E4M3 => values.iter().map(|value| (value.abs().log2().floor().max(-6.0) - 3.0).exp2()).collect(),
        dtype => values.iter().map(|value| value.abs() * unit(dtype)).collect(),
    }
}
