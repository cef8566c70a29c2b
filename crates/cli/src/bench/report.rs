//! The results as a table, as JSON, and as a trace.

use super::memory::describe;
use super::timing::{Clock, Sample};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// One thing that was timed.
pub struct Phase {
    pub name: String,
    pub samples: Vec<Sample>,
    /// As FBGEMM's benchmarks count them, where a row counts each time that it is looked up.
    pub counted_bytes: f64,
    /// Each distinct input byte read once, and each output byte written once.
    pub least_bytes: f64,
}

impl Phase {
    /// The time, in microseconds, that this share of the calls stayed within.
    pub fn quantile(&self, share: f64) -> f64 {
        let mut times: Vec<_> = self.samples.iter().map(|sample| sample.seconds * 1e6).collect();
        times.sort_by(f64::total_cmp);
        times[((share * times.len() as f64).ceil() as usize).clamp(1, times.len()) - 1]
    }

    /// In microseconds.
    pub fn floor(&self, bandwidth: f64) -> f64 {
        self.least_bytes / bandwidth * 1e6
    }
}

pub struct Report {
    /// What `{emb_op_type}` stands for in the name of a trace.
    pub kind: String,
    /// One line on what was timed.
    pub summary: String,
    /// The same for programs.
    pub facts: Value,
    pub phases: Vec<Phase>,
}

impl Report {
    /// Writes the plot and the traces that were asked for, and returns what to print.
    pub fn finish(&self, clock: &Clock<'_>) -> Result<String> {
        let options = clock.options;
        let bandwidth = clock.bandwidth;
        let machine = describe(clock.context).name;
        let heading = format!("{machine}; a large copy moves {:.0} GB/s", bandwidth / 1e9);
        if let Some(path) = &options.plot {
            super::plot::draw(path, self, &heading, bandwidth).with_context(|| format!("--plot {}", path.display()))?;
        }
        let traces = if options.bench_export_trace { self.write_traces(&options.bench_trace_url)? } else { Vec::new() };
        if !options.json {
            let traces: String = traces.iter().map(|path| format!("\ntrace: {path}")).collect();
            return Ok(format!("{heading}\n{}\n\n{}{traces}", self.summary, self.table(bandwidth)));
        }
        let phase = |phase: &Phase| {
            let [min, p10, median, p90, p99, max] = [0.0, 0.1, 0.5, 0.9, 0.99, 1.0].map(|share| phase.quantile(share));
            json!({
                "name": phase.name, "iterations": phase.samples.len(),
                "min_us": min, "p10_us": p10, "median_us": median, "p90_us": p90, "p99_us": p99, "max_us": max,
                "counted_bytes": phase.counted_bytes, "gb_per_second": phase.counted_bytes / median / 1e3,
                "least_bytes": phase.least_bytes, "floor_us": phase.floor(bandwidth), "share_of_floor": phase.floor(bandwidth) / median,
            })
        };
        let report = json!({
            "version": 1, "device": clock.context.device().to_string(), "machine": machine, "copy_gb_per_second": bandwidth / 1e9,
            "workload": self.facts, "phases": self.phases.iter().map(phase).collect::<Vec<_>>(), "traces": traces,
        });
        Ok(report.to_string())
    }

    fn table(&self, bandwidth: f64) -> String {
        let width = self.phases.iter().map(|phase| phase.name.len()).max().unwrap_or(0);
        let line = |name: &str, cells: &[String]| {
            format!("{name:<width$}{}", cells.iter().map(|cell| format!("{cell:>11}")).collect::<String>())
        };
        let mut lines =
            vec![line("", &["p50 us", "p10 us", "p90 us", "p99 us", "GB/s", "floor us", "of floor"].map(String::from))];
        for phase in &self.phases {
            let [median, p10, p90, p99] = [0.5, 0.1, 0.9, 0.99].map(|share| phase.quantile(share));
            let floor = phase.floor(bandwidth);
            let gb_per_second = phase.counted_bytes / median / 1e3;
            let mut cells = [median, p10, p90, p99, gb_per_second, floor].map(|value| format!("{value:.1}")).to_vec();
            cells.push(format!("{:.0}%", 100.0 * floor / median));
            lines.push(line(&phase.name, &cells));
        }
        lines.join("\n")
    }

    /// Writes Chrome's trace events, and returns the files' names.
    fn write_traces(&self, pattern: &str) -> Result<Vec<String>> {
        let process = std::process::id();
        let mut files = BTreeMap::<String, Vec<Value>>::new();
        for phase in &self.phases {
            let path = pattern.replace("{emb_op_type}", &self.kind).replace("{ospid}", &process.to_string());
            let title = json!({"ph": "M", "name": "process_name", "pid": process, "args": {"name": "fbgemm bench"}});
            let events = files.entry(path.replace("{phase}", &phase.name.replace('/', "_"))).or_insert(vec![title]);
            events.extend(phase.samples.iter().enumerate().map(|(iteration, sample)| {
                json!({
                    "ph": "X", "name": phase.name, "cat": self.kind, "pid": process, "tid": process,
                    "ts": sample.start * 1e6, "dur": sample.seconds * 1e6, "args": {"iteration": iteration},
                })
            }));
        }
        files.keys().try_for_each(|path| crate::guard::check_output("--bench-trace-url", path.as_ref()))?;
        for (path, events) in &files {
            let trace = json!({"traceEvents": events, "otherData": {"workload": self.summary}});
            std::fs::write(path, trace.to_string()).with_context(|| format!("--bench-trace-url {path}"))?;
        }
        Ok(files.into_keys().collect())
    }
}
