//! Tables and traffic whose lists agree.

use super::config::{Config, Indices};
use super::flags::{Bits, Distribution};
use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use fbgemm::tbe::Pooling;
use fbgemm_tbe_common::internal::batch::MAX_LOOKUPS;
use fbgemm_tbe_common::internal::workload::{Lengths, Popularity, Source};

/// More tables, or more pairs of a feature and a rank, are surely a typo.
const MAX_LISTS: usize = 1 << 20;

pub struct Spec {
    /// The rows and the dim of each.
    pub tables: Vec<(usize, usize)>,
    /// The table of each feature.
    pub features: Vec<usize>,
    pub sources: Vec<Source>,
    /// Of each feature from each rank.
    pub batch_sizes: Vec<usize>,
    pub variable: bool,
    pub weighted: bool,
    pub pooling: Pooling,
    pub index_bits: Bits,
    pub offset_bits: Bits,
    /// About how many lookups each feature has in a batch.
    pub lookups: Vec<f64>,
    /// What the user called the settings that give the tables' sizes.
    pub size_names: String,
}

/// The list if it has one element for each of `count` things, and else that many of `single`.
fn each<T: Clone>(name: &str, list: &Option<Vec<T>>, single: T, count: usize, things: &str) -> Result<Vec<T>> {
    let list = list.clone().unwrap_or_else(|| vec![single; count]);
    ensure!(list.len() == count, "{name} has {} values, but there are {count} {things}", list.len());
    Ok(list)
}

fn lengths(name: &str, mean: f64, deviation: Option<f64>, distribution: Option<Distribution>) -> Result<Lengths> {
    for value in [mean, deviation.unwrap_or(0.0)] {
        ensure!((0.0..=MAX_LOOKUPS as f64).contains(&value), "{name} must be from 0 to {MAX_LOOKUPS}, but is {value}");
    }
    Ok(match (deviation.filter(|&deviation| deviation > 0.0), distribution.unwrap_or_default()) {
        (None, _) => Lengths::Fixed(mean),
        (Some(deviation), Distribution::Normal) => Lengths::Normal { mean, deviation },
        (Some(deviation), Distribution::Uniform) => Lengths::Uniform { mean, deviation },
    })
}

/// The shapes, and the names of the settings that gave them.
fn tables(config: &Config, rng: &mut Rng) -> Result<(Vec<(usize, usize)>, String)> {
    let name = |listed: bool, flag: &str, key: &str| {
        if listed { config.name(&format!("{flag}-list"), &format!("{key}s")) } else { config.name(flag, key) }
    };
    let rows_name = name(config.row_list.is_some(), "--tbe-num-embeddings", "E");
    let dim_name = name(config.dim_list.is_some(), "--tbe-embedding-dim", "D");
    let specs_name = config.name("--tbe-embedding-specs", "embedding_specs");
    let counts = [
        (config.tables, config.name("--tbe-num-tables", "T")),
        (config.embedding_specs.as_ref().map(Vec::len), specs_name.clone()),
        (config.row_list.as_ref().map(Vec::len), rows_name.clone()),
        (config.dim_list.as_ref().map(Vec::len), dim_name.clone()),
    ];
    let (count, counted_by) =
        counts.into_iter().find_map(|(count, name)| Some((count?, name))).unwrap_or((32, "default".into()));
    ensure!((1..=MAX_LISTS).contains(&count), "{counted_by} must give from 1 to {MAX_LISTS} tables, but gives {count}");
    let things = format!("tables by {counted_by}");
    let rows = each(&rows_name, &config.row_list, config.rows, count, &things)?;
    let mut dims = each(&dim_name, &config.dim_list, config.dim, count, &things)?;
    if let (Some(max), Some(_)) = (config.max_indices, &config.row_list) {
        let name = config.name("--tbe-max-indices", "max_indices");
        let sum = rows.iter().map(|&rows| rows as u128).sum::<u128>();
        ensure!(max as u128 + 1 == sum, "{name} must be one less than the {sum} rows of {rows_name}, but is {max}");
    }
    if config.mixed_dim && config.dim_list.is_none() {
        let dim = config.dim.min(u32::MAX as usize);
        dims.fill_with(|| rng.usize(dim.div_ceil(2)..=dim + dim / 2).next_multiple_of(4));
    }
    let (shapes, names) = match &config.embedding_specs {
        Some(_) => (each(&specs_name, &config.embedding_specs, (0, 0), count, &things)?, specs_name),
        None => (rows.into_iter().zip(dims).collect(), format!("{rows_name} and {dim_name}")),
    };
    let empty = shapes.iter().find(|(rows, dim)| *rows == 0 || *dim == 0);
    ensure!(empty.is_none(), "{names} must be above 0, but a table is {:?}", empty.unwrap_or(&(0, 0)));
    Ok((shapes, names))
}

impl Spec {
    pub fn new(config: &Config, pooling: Pooling, rng: &mut Rng) -> Result<Self> {
        let (tables, size_names) = tables(config, rng)?;
        let features = config.feature_table_map.clone().unwrap_or_else(|| (0..tables.len()).collect());
        let name = config.name("--tbe-feature-table-map", "feature_table_map");
        let highest = features.iter().max();
        let highest = *highest.with_context(|| format!("{name} is empty"))?;
        ensure!(highest < tables.len(), "{name} has {highest}, but there are {} tables", tables.len());
        let count = features.len();
        let samples = &config.batch_params;
        let bags = &config.pooling_params;

        let means = each(&config.name("--tbe-batch-sizes-list", "Bs"), &samples.list, samples.size, count, "features")?;
        let variable = samples.deviation.is_some() || means.iter().any(|size| *size != means[0]);
        let ranks = samples.vbe_num_ranks.filter(|_| variable).unwrap_or(1);
        let name = config.name("--tbe-batch-vbe-ranks", "vbe_num_ranks");
        let most = MAX_LISTS / features.len();
        ensure!((1..=most.max(1)).contains(&ranks), "{name} must be from 1 to {most}, but is {ranks}");
        let name = config.name("--tbe-batch-size, its list and its sigma", "batch_params");
        let mut batch_sizes = Vec::new();
        for mean in means {
            let sizes = lengths(&name, mean as f64, samples.deviation, samples.vbe_distribution)?;
            batch_sizes.extend((0..ranks).map(|_| sizes.draw(rng)));
        }

        let means = each(&config.name("--pooling-list", "Ls"), &bags.list, bags.mean, count, "features")?;
        let distributions = each(
            "`indices_params_list`",
            &config.indices_params_list,
            config.indices_params.clone(),
            count,
            "features",
        )?;
        let name = config.name("--tbe-pooling-size, --pooling-list and --tbe-pooling-vl-sigma", "pooling_params");
        let source = |feature: usize| {
            let Indices { heavy_hitters, zipf_q, zipf_s, .. } = &distributions[feature];
            let (rows, _) = tables[features[feature]];
            Ok(Source {
                bags: batch_sizes[feature * ranks..][..ranks].iter().sum(),
                lengths: lengths(&name, means[feature], bags.deviation, bags.length_distribution)?,
                popularity: Popularity::new(rows, heavy_hitters, *zipf_q, *zipf_s)
                    .with_context(|| config.name("--tbe-indices-hitters and --tbe-indices-zipf", "indices_params"))?,
            })
        };
        let sources = (0..features.len()).map(source).collect::<Result<Vec<_>>>()?;
        let lookups: Vec<_> = sources.iter().map(|source| source.bags as f64 * source.lengths.estimate()).collect();
        let all = lookups.iter().sum::<f64>();
        let bags = batch_sizes.iter().sum::<usize>();
        ensure!(
            all.max(bags as f64) <= MAX_LOOKUPS as f64,
            "a batch can have {MAX_LOOKUPS} bags and lookups, but {} give {bags} bags and about {all:.0} lookups",
            config
                .name("--tbe-batch-size and --tbe-pooling-size, or their lists,", "batch_params` and `pooling_params")
        );
        let index_bits = config.indices_params.index_dtype.unwrap_or_default();
        let offset_bits = config.indices_params.offset_dtype.unwrap_or_default();
        let name = config.name("--tbe-indices-dtype", "index_dtype");
        let most = tables.iter().map(|&(rows, _)| rows).max().unwrap_or(0);
        ensure!(matches!(index_bits, Bits::I64) || most <= 1 << 31, "{name} is too narrow for a table of {most} rows");
        Ok(Self {
            tables,
            features,
            sources,
            batch_sizes,
            variable,
            weighted: config.weighted,
            pooling,
            index_bits,
            offset_bits,
            lookups,
            size_names,
        })
    }

    pub fn dim(&self, feature: usize) -> usize {
        let (_, dim) = self.tables[self.features[feature]];
        dim
    }

    pub fn bags(&self) -> usize {
        self.batch_sizes.iter().sum()
    }

    /// The elements of the output, for a batch with so many lookups in each feature.
    pub fn output_len(&self, lookups: &[f64]) -> f64 {
        let rows = |feature: usize| {
            if self.pooling == Pooling::None { lookups[feature] } else { self.sources[feature].bags as f64 }
        };
        (0..self.features.len()).map(|feature| rows(feature) * self.dim(feature) as f64).sum()
    }

    /// Where the output of one of a feature's bags starts, if there is pooling.
    pub fn output_start(&self, feature: usize, mut bag: usize) -> usize {
        let count = self.features.len();
        let ranks = self.batch_sizes.len() / self.features.len();
        if !self.variable {
            return (0..count).map(|other| self.dim(other) * (bag + usize::from(other < feature))).sum();
        }
        let mut start = 0;
        for (rank, other) in (0..ranks).flat_map(|rank| (0..count).map(move |other| (rank, other))) {
            let size = self.batch_sizes[other * ranks + rank];
            if other == feature && bag < size {
                break;
            }
            bag -= if other == feature { size } else { 0 };
            start += size * self.dim(other);
        }
        start + bag * self.dim(feature)
    }
}
