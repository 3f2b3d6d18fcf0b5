//! A channel's budgets and 429s on one time axis, as SVG.

use plotters::prelude::*;

use crate::series::{Point, SPANS};

/// The page's styles find these stand-ins, and recolour them for light and dark.
const INK: RGBColor = RGBColor(0, 0, 1);
const GRID: RGBColor = RGBColor(0, 0, 2);
const BUDGETS: [RGBColor; 2] = [RGBColor(0, 0, 3), RGBColor(0, 0, 4)];
const THROTTLED: RGBColor = RGBColor(0, 0, 5);

pub(super) fn draw(points: &[Point], span: usize, now: u64) -> Option<String> {
    let (_, count, step) = SPANS[span];
    let (unit, name) = if count * step > 3_600 { (3_600.0, "h") } else { (60.0, "m") };
    let length = (count * step) as f64 / unit;
    let ago = |time: u64| ((time as f64 - now as f64) / unit).clamp(-length, 0.0);
    // Bars keep to the lower half, under the lines.
    let most_throttled = 2 * points.iter().map(|point| point.throttled).fold(2, u32::max);

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (420, 200)).into_drawing_area();
    let mut builder = ChartBuilder::on(&area);
    builder.margin_top(10).x_label_area_size(24).y_label_area_size(46).right_y_label_area_size(34);
    let chart = builder.build_cartesian_2d(-length..0.0, 0.0..100.0).ok()?;
    let mut chart = chart.set_secondary_coord(-length..0.0, 0..most_throttled);
    let font = |colour| ("sans-serif", 15).into_font().color(colour);
    chart
        .configure_mesh()
        .x_labels(6)
        .y_labels(3)
        .x_label_formatter(&|time| {
            if time.abs() < 1e-9 { "now".to_owned() } else { format!("{time:.0}{name}") }
        })
        .y_label_formatter(&|share| format!("{share:.0}%"))
        .label_style(font(&INK))
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(GRID)
        .draw()
        .ok()?;
    chart
        .configure_secondary_axes()
        .y_labels(3)
        .label_style(font(&THROTTLED))
        .axis_style(GRID)
        .draw()
        .ok()?;

    let bars = points.iter().filter(|point| point.throttled > 0).map(|point| {
        PathElement::new(
            [(ago(point.time), 0), (ago(point.time), point.throttled)],
            THROTTLED.stroke_width(3),
        )
    });
    chart.draw_secondary_series(bars).ok()?;
    for (kind, colour) in BUDGETS.into_iter().enumerate() {
        let readings: Vec<_> =
            points.iter().filter_map(|it| Some((it.time, it.left[kind]?))).collect();
        // A line across a time with no readings would be made up.
        for run in readings.chunk_by(|a, b| b.0 - a.0 <= 5 * step) {
            let line = run.iter().map(|&(time, left)| (ago(time), f64::from(left) * 100.0));
            let dot = if run.len() < 3 { 2 } else { 0 };
            chart
                .draw_series(LineSeries::new(line, colour.stroke_width(2)).point_size(dot))
                .ok()?;
        }
    }
    area.present().ok()?;
    drop((chart, builder));
    drop(area);
    Some(svg)
}
