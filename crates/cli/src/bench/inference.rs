//! `fbgemm bench inference`.

use super::config::Config;
use super::flags::{self, Location, Precision, name};
use super::reference::check_lookup;
use super::report::{Phase, Report};
use super::requests::{self, floats};
use super::spec::Spec;
use super::timing::Clock;
use super::{Common, memory};
use anyhow::{Result, ensure};
use fastrand::Rng;
use fbgemm::inference::{Plan, RowType, ops};
use fbgemm::{Context, DType, Device, Tensor};
use fbgemm_core::internal::random::mix;

/// A table repeats this many rows, which spares quantizing them all.
const PERIOD: usize = 4093;

#[derive(clap::Args)]
pub struct Options {
    /// Rows are padded to a multiple of this many bytes [default: 1 on the CPU, 16 on a GPU]
    #[arg(long, value_name = "BYTES")]
    row_alignment: Option<usize>,
    #[command(flatten)]
    tables: flags::Tables,
    #[command(flatten)]
    storage: flags::Storage,
    #[command(flatten)]
    common: Common,
}

/// One of four levels, of which each row has both outer ones. Every row type then holds the row almost exactly.
fn value(table: usize, row: usize, column: usize) -> f64 {
    let level =
        if column < 2 { 3 * column as u64 } else { mix(mix(table as u64, (row % PERIOD) as u64), column as u64) % 4 };
    level as f64 / 4.0 - 0.25
}

fn tables(context: &Context, spec: &Spec, plan: &Plan) -> Result<Tensor> {
    let mut all = context.zeros(DType::U8, &[plan.bytes()])?;
    for (table, &(rows, dim)) in spec.tables.iter().enumerate() {
        let values = floats(context, DType::F32, rows.min(PERIOD) * dim, |at| value(table, at / dim, at % dim))?;
        let block = ops::quantize_rows(context, plan, table, values.view().reshape(&[rows.min(PERIOD), dim])?)?;
        let block = block.view().reshape(&[block.view().len()])?;
        let bytes = plan.byte_range(table).unwrap_or_default();
        for start in bytes.clone().step_by(block.len()) {
            let len = block.len().min(bytes.end - start);
            context.copy_into(block.narrow(0, 0, len)?, all.view_mut().slice(start, len)?)?;
        }
    }
    Ok(all)
}

pub fn run(options: &Options) -> Result<String> {
    let storage = &options.storage;
    let common = &options.common;
    let mut rng = Rng::with_seed(options.common.seed);
    let spec = Spec::new(&Config::new(&options.tables)?, storage.pooling(), &mut rng)?;
    let precision = storage.emb_weights_dtype.unwrap_or(Precision::Int8);
    let row_type = match precision {
        Precision::Fp32 => RowType::F32,
        Precision::Fp16 => RowType::F16,
        Precision::Bf16 => RowType::BF16,
        Precision::Fp8 => RowType::FP8,
        Precision::Int8 => RowType::Int8,
        Precision::Int4 => RowType::Int4,
        Precision::Int2 => RowType::Int2,
    };
    // Integer rows have a scale and a bias.
    let header = if matches!(precision, Precision::Int8 | Precision::Int4 | Precision::Int2) { 4.0 } else { 0.0 };
    let output = storage.emb_output_dtype.unwrap_or(Precision::Fp16).float("--emb-output-dtype")?;
    let context = &storage.open(common.device)?;
    let location = storage.emb_location;
    let on_cpu = context.device() == Device::Cpu;
    ensure!(
        on_cpu || location == Location::Device,
        "--emb-location must be device or host for inference, but is {}",
        name(location)
    );

    let alignment = options.row_alignment.unwrap_or(if on_cpu { 1 } else { 16 });
    let row_bytes = |dim: usize| dim as f64 * row_type.bits() as f64 / 8.0 + header;
    let padded = |dim| (row_bytes(dim) / alignment.max(1) as f64).ceil() * alignment as f64;
    let mut needs = Vec::from(memory::of_traffic(&spec, common.requests(), 1, output.size()));
    needs.extend([memory::of_tables(&spec, padded), Clock::need(common)]);
    memory::require(context, needs)?;
    let plan = spec.tables.iter().fold(Plan::builder(), |plan, &(rows, dim)| plan.table(rows, dim, row_type));
    let plan = plan
        .features(spec.features.clone())
        .output_dtype(output)
        .pooling(spec.pooling)
        .bounds_check(storage.bounds_check())
        .row_alignment(alignment)
        .build()?;

    let mut clock = Clock::new(context, common)?;
    let tables = tables(context, &spec, &plan)?;
    let (first, requests) = requests::draw(context, &spec, common.requests(), &mut rng)?;
    let lookup = |number: usize| {
        Ok(ops::lookup(context, &plan, &tables, &requests[number % requests.len()].batch(&spec), ops::Options::new())?)
    };
    let row = |table: usize, row| Ok((0..spec.tables[table].1).map(|column| value(table, row, column)).collect());
    check_lookup(context, &spec, &first, lookup(0)?.view(), 2e-3, row)?;
    let [samples] = clock.repeat(|clock, number| Ok([clock.time(|| lookup(number))?.0]))?;

    let bytes = first.bytes(&spec, &requests[0], output.size(), row_bytes);
    let (summary, facts) = first.describe(&spec, &name(precision));
    let phases =
        vec![Phase { name: "forward".into(), samples, counted_bytes: bytes.counted, least_bytes: bytes.least }];
    Report { kind: "inference".into(), summary, facts, phases }.finish(&clock)
}
