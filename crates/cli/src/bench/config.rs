//! FBGEMM's description of tables and traffic, as its JSON files have it. Flags become the same.

use super::flags::{Bits, Distribution, Tables};
use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytes;
use serde::Deserialize;
use std::path::Path;

#[derive(Deserialize)]
pub struct Config {
    #[serde(rename = "T")]
    pub tables: Option<usize>,
    #[serde(rename = "E")]
    pub rows: usize,
    #[serde(rename = "Es")]
    pub row_list: Option<Vec<usize>>,
    #[serde(rename = "D")]
    pub dim: usize,
    #[serde(rename = "Ds")]
    pub dim_list: Option<Vec<usize>>,
    #[serde(default)]
    pub mixed_dim: bool,
    #[serde(default)]
    pub weighted: bool,
    pub embedding_specs: Option<Vec<(usize, usize)>>,
    pub feature_table_map: Option<Vec<usize>>,
    pub max_indices: Option<usize>,
    pub batch_params: Samples,
    pub pooling_params: Bags,
    pub indices_params: Indices,
    /// One for each feature.
    pub indices_params_list: Option<Vec<Indices>>,
    /// Errors name the file's keys instead of flags.
    #[serde(skip)]
    pub from_file: bool,
}

#[derive(Deserialize)]
pub struct Samples {
    #[serde(rename = "B")]
    pub size: usize,
    #[serde(rename = "Bs")]
    pub list: Option<Vec<usize>>,
    #[serde(rename = "sigma_B")]
    pub deviation: Option<f64>,
    pub vbe_distribution: Option<Distribution>,
    pub vbe_num_ranks: Option<usize>,
}

#[derive(Deserialize)]
pub struct Bags {
    #[serde(rename = "L")]
    pub mean: f64,
    #[serde(rename = "Ls")]
    pub list: Option<Vec<f64>>,
    #[serde(rename = "sigma_L")]
    pub deviation: Option<f64>,
    pub length_distribution: Option<Distribution>,
}

#[derive(Clone, Deserialize)]
pub struct Indices {
    #[serde(default)]
    pub heavy_hitters: Vec<f64>,
    pub zipf_q: f64,
    pub zipf_s: f64,
    pub index_dtype: Option<Bits>,
    pub offset_dtype: Option<Bits>,
}

fn read(path: &Path) -> Result<Config> {
    ensure!(path.extension().is_none_or(|end| end != "yaml" && end != "yml"), "only JSON is read, and not YAML");
    // This drops a byte order mark, and decodes UTF-16 that has one.
    let text = std::io::read_to_string(DecodeReaderBytes::new(std::fs::File::open(path)?))?;
    Ok(Config { from_file: true, ..serde_json::from_str(text.trim_start_matches('\u{feff}'))? })
}

/// Reads `[(rows, dim), ...]`, where whatever follows a dim in its parentheses is left out.
fn pairs(text: &str) -> Option<Vec<(usize, usize)>> {
    let pair = |item: &str| {
        let mut numbers = item.split([',', ')']).map(|number| number.trim().parse().ok());
        numbers.next()?.zip(numbers.next()?)
    };
    text.split('(').skip(1).map(pair).collect::<Option<Vec<_>>>().filter(|pairs| !pairs.is_empty())
}

impl Config {
    pub fn new(flags: &Tables) -> Result<Self> {
        if let Some(path) = &flags.tbe_config {
            let mut config = read(path).with_context(|| format!("--tbe-config {}", path.display()))?;
            ensure!(
                flags.pooling_list.is_none() || config.pooling_params.list.is_none(),
                "--pooling-list and the `Ls` of --tbe-config cannot both be given"
            );
            config.pooling_params.list = config.pooling_params.list.or(flags.pooling_list.clone());
            return Ok(config);
        }
        let hitters = flags.tbe_indices_hitters.split(',').map(str::trim).filter(|share| !share.is_empty());
        let hitters =
            hitters.map(|share| share.parse().with_context(|| format!("--tbe-indices-hitters has `{share}`")));
        let specs = flags.tbe_embedding_specs.as_ref().map(|text| {
            pairs(text).with_context(|| format!("--tbe-embedding-specs must be like [(1000,16),(50,8)], but is {text}"))
        });
        Ok(Self {
            tables: flags.tbe_num_tables,
            rows: flags.tbe_num_embeddings,
            row_list: flags.tbe_num_embeddings_list.clone(),
            dim: flags.tbe_embedding_dim,
            dim_list: flags.tbe_embedding_dim_list.clone(),
            mixed_dim: flags.tbe_mixed_dim,
            weighted: flags.tbe_weighted,
            embedding_specs: specs.transpose()?,
            feature_table_map: flags.tbe_feature_table_map.clone(),
            max_indices: flags.tbe_max_indices,
            batch_params: Samples {
                size: flags.tbe_batch_size,
                list: flags.tbe_batch_sizes_list.clone(),
                deviation: flags.tbe_batch_vbe_sigma,
                vbe_distribution: flags.tbe_batch_vbe_dist,
                vbe_num_ranks: flags.tbe_batch_vbe_ranks,
            },
            pooling_params: Bags {
                mean: flags.tbe_pooling_size,
                list: flags.pooling_list.clone(),
                deviation: flags.tbe_pooling_vl_sigma,
                length_distribution: flags.tbe_pooling_vl_dist,
            },
            indices_params: Indices {
                heavy_hitters: hitters.collect::<Result<_>>()?,
                zipf_q: flags.tbe_indices_zipf[0],
                zipf_s: flags.tbe_indices_zipf[1],
                index_dtype: Some(flags.tbe_indices_dtype),
                offset_dtype: Some(flags.tbe_offsets_dtype),
            },
            indices_params_list: None,
            from_file: false,
        })
    }

    /// What the user called a setting.
    pub fn name(&self, flag: &str, key: &str) -> String {
        if self.from_file { format!("`{key}` in --tbe-config") } else { flag.to_owned() }
    }
}
