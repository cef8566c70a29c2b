//! The options that FBGEMM's benchmarks have for tables and traffic.

use fbgemm::DType;
use fbgemm::tbe::{BoundsCheck, Pooling};
use serde::Deserialize;
use std::path::PathBuf;

#[derive(Clone, Copy, Default, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Distribution {
    Uniform,
    #[default]
    Normal,
}

#[derive(Clone, Copy, Default, clap::ValueEnum, Deserialize)]
pub enum Bits {
    #[value(name = "32")]
    #[serde(rename = "torch.int32")]
    I32,
    #[default]
    #[value(name = "64")]
    #[serde(rename = "torch.int64")]
    I64,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Precision {
    Fp32,
    Fp16,
    Bf16,
    Fp8,
    Int8,
    Int4,
    Int2,
}

impl Precision {
    pub fn float(self, flag: &str) -> anyhow::Result<DType> {
        match self {
            Self::Fp32 => Ok(DType::F32),
            Self::Fp16 => Ok(DType::F16),
            Self::Bf16 => Ok(DType::BF16),
            _ => anyhow::bail!("{flag} must be fp32, fp16 or bf16 here, but is {}", name(self)),
        }
    }
}

/// A value as it is typed.
pub fn name(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    Sum,
    Mean,
    None,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Location {
    /// The memory of whatever runs the kernels
    Device,
    /// Host memory that a GPU reads directly
    Managed,
    /// Host memory behind a row cache on the GPU
    ManagedCaching,
    /// Host memory, with the CPU running the kernels
    Host,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Tables and traffic")]
pub struct Tables {
    /// A JSON file that replaces the other --tbe options
    #[arg(long, value_name = "FILE")]
    pub tbe_config: Option<PathBuf>,
    /// [default: as many as the lists have, else 32]
    #[arg(long, value_name = "T")]
    pub tbe_num_tables: Option<usize>,
    /// Rows of each table
    #[arg(long, value_name = "E", default_value_t = 100_000)]
    pub tbe_num_embeddings: usize,
    /// Rows, table by table
    #[arg(long, value_name = "E,...", value_delimiter = ',')]
    pub tbe_num_embeddings_list: Option<Vec<usize>>,
    /// Embedding dim of each table
    #[arg(long, value_name = "D", default_value_t = 128)]
    pub tbe_embedding_dim: usize,
    /// Embedding dims, table by table
    #[arg(long, value_name = "D,...", value_delimiter = ',')]
    pub tbe_embedding_dim_list: Option<Vec<usize>>,
    /// Draw each dim from D/2 to 3D/2, as a multiple of 4
    #[arg(long)]
    pub tbe_mixed_dim: bool,
    /// Rows and dims together, as in [(1000,16),(50,8)]
    #[arg(long, value_name = "PAIRS")]
    pub tbe_embedding_specs: Option<String>,
    /// The table of each feature [default: a feature for each table]
    #[arg(long, value_name = "T,...", value_delimiter = ',')]
    pub tbe_feature_table_map: Option<Vec<usize>>,
    /// Checks that the listed rows add up to one more than this
    #[arg(long, value_name = "N")]
    pub tbe_max_indices: Option<usize>,
    /// Give each lookup a weight
    #[arg(long)]
    pub tbe_weighted: bool,
    /// Samples of each feature
    #[arg(long, value_name = "B", default_value_t = 512)]
    pub tbe_batch_size: usize,
    /// Samples, feature by feature. Unequal sizes make a variable batch (VBE)
    #[arg(long, value_name = "B,...", value_delimiter = ',')]
    pub tbe_batch_sizes_list: Option<Vec<usize>>,
    /// Draw a batch size for each feature and rank, with this standard deviation
    #[arg(long, value_name = "SIGMA")]
    pub tbe_batch_vbe_sigma: Option<f64>,
    /// [default: normal]
    #[arg(long, value_enum, value_name = "DIST")]
    pub tbe_batch_vbe_dist: Option<Distribution>,
    /// Ranks that each send a variable batch [default: 1]
    #[arg(long, value_name = "R")]
    pub tbe_batch_vbe_ranks: Option<usize>,
    /// The probabilities of the hottest rows
    #[arg(long, value_name = "P,...", default_value = "", hide_default_value = true)]
    pub tbe_indices_hitters: String,
    /// The other rows have probabilities in proportion to (rank + Q)^-S
    #[arg(long, num_args = 2, value_names = ["Q", "S"], default_values_t = [0.1, 0.1], action = clap::ArgAction::Set, allow_negative_numbers = true)]
    pub tbe_indices_zipf: Vec<f64>,
    #[arg(long, value_enum, value_name = "BITS", default_value_t)]
    pub tbe_indices_dtype: Bits,
    #[arg(long, value_enum, value_name = "BITS", default_value_t)]
    pub tbe_offsets_dtype: Bits,
    /// Mean length of a bag
    #[arg(long, value_name = "L", default_value_t = 20.0)]
    pub tbe_pooling_size: f64,
    /// Mean lengths, feature by feature
    #[arg(long, value_name = "L,...", value_delimiter = ',')]
    pub pooling_list: Option<Vec<f64>>,
    /// Draw lengths with this standard deviation. Negative ones become zero, which raises the mean
    #[arg(long, value_name = "SIGMA")]
    pub tbe_pooling_vl_sigma: Option<f64>,
    /// [default: normal]
    #[arg(long, value_enum, value_name = "DIST")]
    pub tbe_pooling_vl_dist: Option<Distribution>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Storage")]
pub struct Storage {
    /// [default: fp32 for training, int8 for inference]
    #[arg(long, value_enum, value_name = "TYPE", ignore_case = true)]
    pub emb_weights_dtype: Option<Precision>,
    /// A cache holds rows in their table's type, so with one this must be that type
    #[arg(long, value_enum, value_name = "TYPE", ignore_case = true)]
    pub emb_cache_dtype: Option<Precision>,
    /// [default: fp32 for training, fp16 for inference]
    #[arg(long, value_enum, value_name = "TYPE", ignore_case = true)]
    pub emb_output_dtype: Option<Precision>,
    /// Round updates of 16-bit tables stochastically
    #[arg(long)]
    pub emb_stochastic_rounding: bool,
    #[arg(long, value_enum, value_name = "MODE", ignore_case = true, default_value_t = Mode::Sum)]
    emb_pooling_mode: Mode,
    /// Changes nothing: host tables are always mapped
    #[arg(long)]
    emb_uvm_host_mapped: bool,
    /// Where the tables are. Without a GPU they are in host memory, whatever this says
    #[arg(long, value_enum, value_name = "LOCATION", ignore_case = true, default_value_t = Location::Device)]
    pub emb_location: Location,
    /// FBGEMM's number for the mode: 0 or 6 fatal, 1 or 5 warning, 2 or 4 ignore. 3 runs as 2, since kernels always
    /// check
    #[arg(long, value_name = "MODE", default_value_t = 1, value_parser = clap::value_parser!(u8).range(0..=6))]
    emb_bounds_check: u8,
}

impl Storage {
    pub fn pooling(&self) -> Pooling {
        match self.emb_pooling_mode {
            Mode::Sum => Pooling::Sum,
            Mode::Mean => Pooling::Mean,
            Mode::None => Pooling::None,
        }
    }

    pub fn bounds_check(&self) -> BoundsCheck {
        match self.emb_bounds_check {
            0 | 6 => BoundsCheck::Fatal,
            1 | 5 => BoundsCheck::Warning,
            _ => BoundsCheck::Ignore,
        }
    }

    pub fn open(&self, device: crate::device::Choice) -> anyhow::Result<fbgemm::Context> {
        use crate::device::Choice;
        match (self.emb_location, device) {
            (Location::Host, Choice::Auto | Choice::Cpu) => Ok(fbgemm::Context::cpu()),
            (Location::Host, _) => {
                anyhow::bail!("--emb-location host runs on the CPU, but --device is {}", name(device))
            }
            _ => Ok(device.open()?),
        }
    }
}
