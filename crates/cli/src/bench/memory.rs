//! Whether a benchmark fits, worked out before anything is allocated.

use super::flags::Bits;
use super::spec::Spec;
use anyhow::{Result, ensure};
use fbgemm::{Context, Device};

/// Some memory that a benchmark needs.
pub struct Need {
    pub bytes: f64,
    /// What it is for, with the flags that set it.
    pub purpose: String,
}

impl Need {
    pub fn new(bytes: f64, purpose: impl Into<String>) -> Self {
        Self { bytes, purpose: purpose.into() }
    }
}

/// A GPU, or the CPU.
pub struct Machine {
    pub name: String,
    /// All of a GPU's memory, or what is free of the host's.
    memory: Option<f64>,
}

pub fn amount(bytes: f64) -> String {
    let power = ((bytes.max(1.0).log10() / 3.0) as usize).min(5);
    format!("{:.1} {}", bytes / 1e3f64.powi(power as i32), ["B", "kB", "MB", "GB", "TB", "PB"][power])
}

/// The memory that this process can still get: what the system has free, within the limit of its control group.
fn free_on_host() -> Option<f64> {
    let number = |path: &str, key: &str| {
        let text = std::fs::read_to_string(path).ok()?;
        text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse::<f64>().ok()
    };
    let free = number("/proc/meminfo", "MemAvailable:")? * 1024.0;
    Some(number("/sys/fs/cgroup/memory.max", "").map_or(free, |limit| free.min(limit)))
}

pub fn describe(context: &Context) -> Machine {
    #[cfg(feature = "gpu")]
    if let Ok(stream) = fbgemm_gpu::Stream::open(context) {
        return Machine { name: stream.info().name.clone(), memory: Some(stream.info().memory as f64) };
    }
    Machine { name: format!("CPU, {} threads, {}", context.threads(), context.simd()), memory: free_on_host() }
}

/// An error that lists the needs, largest first, unless the device has room for them all.
pub fn require(context: &Context, mut needs: Vec<Need>) -> Result<()> {
    let Some(room) = describe(context).memory else { return Ok(()) };
    let total = needs.iter().map(|need| need.bytes).sum::<f64>();
    needs.retain(|need| need.bytes > 0.0);
    needs.sort_by(|a, b| b.bytes.total_cmp(&a.bytes));
    let parts: String = needs.iter().map(|need| format!("\n  {:>9}  {}", amount(need.bytes), need.purpose)).collect();
    let device = context.device();
    let free = if context.device() == Device::Cpu { " free" } else { "" };
    ensure!(total <= room, "this needs about {}, but {device} has {}{free}:{parts}", amount(total), amount(room));
    Ok(())
}

pub fn of_tables(spec: &Spec, row_bytes: impl Fn(usize) -> f64) -> Need {
    let count = spec.tables.len();
    let names = &spec.size_names;
    let (rows, dim) =
        spec.tables.iter().copied().max_by_key(|&(rows, dim)| rows as u128 * dim as u128).unwrap_or_default();
    let bytes = spec.tables.iter().map(|&(rows, dim)| rows as f64 * row_bytes(dim)).sum();
    Need::new(bytes, format!("{count} tables of up to {rows} x {dim}, by {names}"))
}

/// The batches, and `outputs` tensors like the output with elements of `size` bytes.
pub fn of_traffic(spec: &Spec, requests: usize, outputs: usize, size: usize) -> [Need; 2] {
    let size_of = |bits| if matches!(bits, Bits::I64) { 8.0 } else { 4.0 };
    let index = size_of(spec.index_bits);
    let offset = size_of(spec.offset_bits);
    let lookups = spec.lookups.iter().sum::<f64>();
    let bags = spec.bags();
    let batch = lookups * (index + if spec.weighted { 4.0 } else { 0.0 }) + bags as f64 * offset;
    // A sort, or the copies on the host, take about this many bytes for each lookup.
    let working = 32.0 * lookups + (outputs * size) as f64 * spec.output_len(&spec.lookups);
    [
        Need::new(
            requests as f64 * batch,
            format!("{requests} batches of {lookups:.0} lookups, by --bench-num-requests or --bench-iterations"),
        ),
        Need::new(
            working,
            format!("one call on {bags} bags, by --tbe-batch-size and --tbe-pooling-size or their lists"),
        ),
    ]
}
