//! A bar for each phase's median time, with its floor inside it and its spread across its end.

use super::report::Report;
use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use std::path::Path;

const TIME: RGBColor = RGBColor(158, 202, 225);
const FLOOR: RGBColor = RGBColor(8, 81, 156);

pub fn draw(path: &Path, report: &Report, machine: &str, bandwidth: f64) -> Result<()> {
    let phases = &report.phases;
    let count = report.phases.len();
    let root = SVGBackend::new(path, (1000, 170 + 36 * count as u32)).into_drawing_area();
    let font = |size| TextStyle::from(("sans-serif", size).into_font());
    let beside = |side| font(16).pos(Pos::new(side, VPos::Center));
    root.fill(&WHITE)?;
    root.draw_text(&report.summary, &font(17), (20, 16))?;
    root.draw_text(machine, &font(16), (20, 40))?;
    for (x, colour, label) in [
        (20, FLOOR, "floor: the least bytes, at the speed of that copy"),
        (380, TIME, "median, with a line from p10 to p90"),
    ] {
        root.draw(&Rectangle::new([(x, 68), (x + 14, 82)], colour.filled()))?;
        root.draw_text(label, &beside(HPos::Left), (x + 20, 75))?;
    }

    let longest = phases.iter().map(|phase| phase.quantile(0.9).max(phase.floor(bandwidth))).fold(1e-3, f64::max);
    let (scale, unit) = if longest > 5000.0 { (1e-3, "ms") } else { (1.0, "µs") };
    let names = phases.iter().map(|phase| phase.name.len()).max().unwrap_or(0) as u32;
    let mut chart = ChartBuilder::on(&root)
        .margin_top(95)
        .margin_left(30 + 7 * names)
        .margin_right(190)
        .margin_bottom(10)
        .x_label_area_size(50)
        .build_cartesian_2d(0.0..longest * scale * 1.02, 0.0..count as f64)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh()
        .max_light_lines(0)
        .label_style(font(15))
        .x_desc(format!("time of a call, in {unit}"))
        .draw()?;
    let area = chart.plotting_area();
    let right = longest * scale * 1.02;
    for (row, phase) in phases.iter().enumerate() {
        let y = (count - row) as f64 - 0.5;
        let [low, median, high] = [0.1, 0.5, 0.9].map(|share| phase.quantile(share) * scale);
        let floor = phase.floor(bandwidth) * scale;
        area.draw(&Rectangle::new([(0.0, y - 0.35), (median, y + 0.35)], TIME.filled()))?;
        area.draw(&Rectangle::new([(0.0, y - 0.18), (floor, y + 0.18)], FLOOR.filled()))?;
        area.draw(&PathElement::new([(low, y), (high, y)], BLACK.stroke_width(2)))?;
        let (start, middle) = chart.backend_coord(&(0.0, y));
        let (end, _) = chart.backend_coord(&(right, y));
        root.draw_text(&phase.name, &beside(HPos::Right), (start - 8, middle))?;
        let label = format!("{median:.2} {unit}, {:.0}% of floor", 100.0 * floor / median);
        root.draw_text(&label, &beside(HPos::Left), (end + 8, middle))?;
    }
    Ok(root.present()?)
}
