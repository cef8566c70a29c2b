//! Norm, gate, concatenation and dropout, and their gradients.

use fastrand::Rng;
use fbgemm_core::{Context, DType, ErrorKind, Tensor, View};
use fbgemm_hstu::GatedNorm;
use fbgemm_testkit::{Suite, assert_close, assert_error, floats, rounded, to_f64, unit};

const EPSILON: f32 = 1e-3;

#[derive(Clone, Copy, Debug)]
struct Case {
    dtype: DType,
    rows: usize,
    groups: usize,
    group_width: usize,
    gated: bool,
    concat: bool,
    dropout: f64,
}

const LAYER: Case =
    Case { dtype: DType::BF16, rows: 11, groups: 1, group_width: 512, gated: true, concat: true, dropout: 0.25 };
const PLAIN: Case = Case { dtype: DType::F32, gated: false, concat: false, dropout: 0.0, ..LAYER };

fn matrix(tensor: &Tensor, rows: usize, columns: usize) -> View<'_> {
    tensor.view().reshape(&[rows, columns]).unwrap()
}

/// What dropout multiplies each element of an output of this shape by, as the CPU has it: a norm that gives only ones.
fn dropout_factors(rows: usize, columns: usize, probability: f64, seed: i64) -> Vec<f64> {
    let cpu = Context::cpu();
    let zeros = cpu.zeros(DType::F32, &[rows, columns]).unwrap();
    let ones = vec![1.0f32; columns];
    let seed = [seed];
    to_f64(&cpu, &GatedNorm::new(&zeros, &ones, &ones).groups(columns).dropout(probability, &seed).run(&cpu).unwrap())
}

struct Inputs {
    values: Vec<f64>,
    gate: Vec<f64>,
    weight: Vec<f64>,
    bias: Vec<f64>,
    gradient: Vec<f64>,
}

/// The output, and the gradients of the values, the gate, the weight and the bias.
fn reference(case: Case, inputs: &Inputs, factors: &[f64]) -> [Vec<f64>; 5] {
    let Inputs { values, gate, weight, bias, gradient } = inputs;
    let width = weight.len();
    let count = case.group_width as f64;
    let mut results = [gradient, values, gate, weight, bias].map(|like| vec![0.0; like.len()]);
    let [output, of_values, of_gate, of_weight, of_bias] = &mut results;
    for first in (0..values.len()).step_by(case.group_width) {
        let group = first..first + case.group_width;
        let mean = values[group.clone()].iter().sum::<f64>() / count;
        let variance = values[group.clone()].iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count;
        let deviation = (variance + f64::from(EPSILON)).sqrt();
        let standard = |at: usize| (values[at] - mean) / deviation;
        let mut of_standard = Vec::new();
        for at in group.clone() {
            let column = at % width;
            let sigmoid = 1.0 / (1.0 + (-gate[at]).exp());
            let silu = if case.gated { gate[at] * sigmoid } else { 1.0 };
            let normed = standard(at) * weight[column] + bias[column];
            let mut upstream = [0.0; 3];
            for (part, value) in [silu, values[at], silu * normed].into_iter().enumerate() {
                if case.concat || part == 2 {
                    let place = if case.concat { (at / width * 3 + part) * width + column } else { at };
                    output[place] = value * factors[place];
                    upstream[part] = gradient[place] * factors[place];
                }
            }
            of_gate[at] = (upstream[0] + upstream[2] * normed) * sigmoid * (1.0 + gate[at] * (1.0 - sigmoid));
            of_values[at] = upstream[1];
            of_weight[column] += upstream[2] * silu * standard(at);
            of_bias[column] += upstream[2] * silu;
            of_standard.push(upstream[2] * silu * weight[column]);
        }
        let offset = of_standard.iter().sum::<f64>() / count;
        let slope = group.clone().map(|at| of_standard[at - first] * standard(at)).sum::<f64>() / count;
        group.for_each(|at| of_values[at] += (of_standard[at - first] - offset - standard(at) * slope) / deviation);
    }
    results
}

fn compare(context: &Context, case: Case) {
    let Case { dtype, rows, .. } = case;
    let width = case.groups * case.group_width;
    let columns = if case.concat { 3 * width } else { width };
    let rng = &mut Rng::with_seed(width as u64);
    let mut draw = |dtype, count: usize, mean: f64, scale: f64| -> Vec<f64> {
        (0..count).map(|_| rounded(dtype, mean + scale * (2.0 * rng.f64() - 1.0))).collect()
    };
    // The gate is the first half of each row of a projection.
    let projection = draw(dtype, 2 * rows * width, 0.0, 4.0);
    let inputs = Inputs {
        values: draw(dtype, rows * width, 1.0, 2.0),
        gate: projection.chunks(width).step_by(2).flatten().copied().collect(),
        weight: draw(DType::F32, width, 1.0, 0.5),
        bias: draw(DType::F32, width, 0.0, 0.5),
        gradient: draw(dtype, rows * columns, 0.0, 1.0),
    };
    let expected = reference(case, &inputs, &dropout_factors(rows, columns, case.dropout, -7));

    let [values, gradient, whole] = [&inputs.values, &inputs.gradient, &projection].map(|x| floats(context, dtype, x));
    let [weight, bias] = [&inputs.weight, &inputs.bias].map(|vector| floats(context, DType::F32, vector));
    let seed = context.copy(&[-7i64]).unwrap();
    let mut norm = GatedNorm::new(matrix(&values, rows, width), &weight, &bias).groups(case.groups).epsilon(EPSILON);
    norm = norm.concat(case.concat).dropout(case.dropout, &seed);
    if case.gated {
        norm = norm.gate(matrix(&whole, rows, 2 * width).narrow(1, 0, width).unwrap());
    }
    let gradient = matrix(&gradient, rows, columns);
    let output = norm.run(context).unwrap();
    let found = norm.backward(context, gradient).unwrap();

    // Terms reach about 16, and take a few roundings of an `f32`. A column's sum has one for each row.
    let absolute = 64.0 * unit(DType::F32);
    let results = [Some(&output), Some(&found.values), found.gate.as_ref(), Some(&found.weight), Some(&found.bias)];
    assert_eq!(found.gate.is_some(), case.gated);
    for (at, result) in results.into_iter().enumerate() {
        let Some(result) = result else { continue };
        let absolute = if at < 3 { absolute } else { absolute * rows as f64 };
        let name = format_args!("result {at} of {case:?}");
        assert_close(name, &to_f64(context, result), &expected[at], unit(result.dtype()) / 2.0, absolute);
    }

    if let Some(of_gate) = &found.gate {
        let mut room = context.copy(matrix(&whole, rows, 2 * width)).unwrap();
        let again = norm.backward_into(context, gradient, &mut room).unwrap();
        let mut due = projection;
        due.chunks_mut(2 * width).zip(to_f64(context, of_gate).chunks(width)).for_each(|(row, new)| {
            row[..width].copy_from_slice(new);
        });
        assert!(to_f64(context, &room) == due, "the gate's gradient in place, {case:?}");
        assert!(to_f64(context, &again.weight) == to_f64(context, &found.weight), "the same bits, {case:?}");
    }
}

fn dropout_is_fair() {
    let (rows, columns) = (400, 384);
    let [one, other] = [0, 1].map(|seed| dropout_factors(rows, columns, 0.25, seed));
    assert!(one.iter().all(|&factor| factor == 0.0 || factor == f64::from(4.0f32 / 3.0)));
    let assert_share = |name: &str, dropped: Vec<bool>, due: f64| {
        let count = dropped.len() as f64;
        let share = dropped.iter().filter(|&&is_dropped| is_dropped).count() as f64 / count;
        assert!((share - due).abs() < 5.0 * (due * (1.0 - due) / count).sqrt(), "{name}: {share}");
    };
    let both = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a + b == 0.0).collect();
    assert_share("all", both(&one, &one), 0.25);
    assert_share("two seeds", both(&one, &other), 0.0625);
    for distance in [1, 2, 8, 128, columns, columns + 1] {
        assert_share(&format!("{distance} apart"), both(&one, &one[distance..]), 0.0625);
    }
    assert!(dropout_factors(4, 9, 1.0, 3) == [0.0; 36]);
}

fn refusals(context: &Context) {
    let values = context.zeros(DType::F16, &[2, 6]).unwrap();
    let vector = context.zeros(DType::F32, &[6]).unwrap();
    let seed = context.zeros(DType::I64, &[1]).unwrap();
    let norm = GatedNorm::new(&values, &vector, &vector);
    let wrong = [
        (norm.groups(4), "`groups` must be a divisor of the 6 columns"),
        (norm.groups(0), "but is 0"),
        (norm.concat(true), "`gate` must be given with `concat`"),
        (norm.gate(&vector), "`gate` must be of type f16"),
        (norm.epsilon(-1.0), "`epsilon` must be finite and at least 0, but is -1"),
        (norm.dropout(1.5, &seed), "`dropout` must be from 0 to 1, but is 1.5"),
        (norm.dropout(0.5, &vector), "`seed` must be of type i64"),
    ];
    for (norm, message) in wrong {
        assert_error(norm.run(context), ErrorKind::InvalidArgument, &["gated_norm: ", message]);
    }
    let mut narrow = context.zeros(DType::F16, &[2, 5]).unwrap();
    let cramped = norm.gate(&values).backward_into(context, &values, &mut narrow);
    assert_error(cramped, ErrorKind::InvalidArgument, &["`gate_gradient` must be of shape [2, 6]"]);
}

pub fn add(suite: &mut Suite) {
    suite.on_devices_sparingly("gated_norm_matches_reference", |context| {
        compare(context, LAYER);
        compare(context, Case { dtype: DType::F16, groups: 3, group_width: 21, ..LAYER });
        compare(context, Case { rows: 3, group_width: 1100, concat: false, ..LAYER });
        compare(context, Case { rows: 0, ..LAYER });
        compare(context, Case { rows: 70, group_width: 5, ..PLAIN });
    });
    suite.on_hardware("gated_norm_matches_reference_on_large_inputs", |context| {
        compare(context, Case { rows: 150, groups: 4, group_width: 128, ..LAYER });
        compare(context, Case { rows: 5, group_width: 4096, ..PLAIN });
    });
    suite.on_real_gpus("gated_norm_matches_reference_on_many_rows", |context| {
        compare(context, Case { rows: 2500, ..LAYER });
    });
    suite.once("gated_norm_drops_independently", dropout_is_fair);
    suite.on_devices("gated_norm_refuses_bad_arguments", refusals);
}
