//! Draws the README's plot from one burst over loopback, sent with the preset and without.

use std::time::Duration;

use plotters::coord::Shift;
use plotters::prelude::*;
use tower::Layer;
use tower_leeway_sim::{Report, Scenario};
use tower_leeway_tests::burst::{aimed_at, mixed_calls, preset, send_all};
use tower_leeway_tests::loopback;
use tower_leeway_tests::semaphore::send_with_semaphore;

const CALLS: usize = 2_000;
const SECONDS: f64 = 65.0;
const STEP: Duration = Duration::from_millis(250);
const INK: RGBColor = RGBColor(40, 44, 52);

/// The provider's report after each step, for a semaphore of this size or for the preset.
async fn run(permits: Option<usize>) -> Vec<Report> {
    let provider = Scenario::openai(6_000, 1_500_000).starting_with(0.15).start();
    let (listener, address) = loopback().await;
    tokio::spawn(provider.clone().serve(listener));
    let client = tower_leeway::hyper::client().unwrap();
    let calls = aimed_at(address, mixed_calls(CALLS, 0));
    let mut sending = std::pin::pin!(async {
        match permits {
            Some(permits) => send_with_semaphore(client, permits, calls).await,
            None => send_all(&[preset(0).layer(client)], calls).await,
        }
    });
    let (mut steps, mut reports) = (tokio::time::interval(STEP), Vec::new());
    loop {
        let is_over = tokio::select! { _ = &mut sending => true, _ = steps.tick() => false };
        reports.push(provider.report());
        if is_over {
            return reports;
        }
    }
}

type Line<'a> = (&'a str, RGBColor, Vec<Report>);

fn panel(area: &DrawingArea<SVGBackend, Shift>, lines: &[Line], is_refusals: bool) {
    let count = |report: &Report| if is_refusals { report.refused } else { report.admitted };
    let most = lines.iter().flat_map(|line| &line.2).map(count).max().unwrap();
    let font = |size| ("sans-serif", size).into_font().color(&INK);
    let mut chart = ChartBuilder::on(area)
        .caption(if is_refusals { "429s" } else { "Calls completed, of 2,000" }, font(21))
        .margin(12)
        .x_label_area_size(28)
        .y_label_area_size(48)
        .build_cartesian_2d(0.0..SECONDS, 0..most + most / 20)
        .unwrap();
    let mut mesh = chart.configure_mesh();
    mesh.light_line_style(TRANSPARENT).bold_line_style(INK.mix(0.1)).axis_style(INK.mix(0.4));
    mesh.x_labels(8).y_labels(5).label_style(font(17));
    mesh.x_label_formatter(&|time| format!("{time:.0} s")).draw().unwrap();
    for (name, colour, reports) in lines {
        let points = (0..).map(|step| (STEP * step).as_secs_f64()).zip(reports.iter().map(count));
        let (points, style) = (points.take_while(|it| it.0 <= SECONDS), colour.stroke_width(3));
        let line = chart.draw_series(LineSeries::new(points, style)).unwrap();
        line.label(*name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    if is_refusals {
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::MiddleRight).background_style(WHITE);
        legend.label_font(font(18)).draw().unwrap();
    }
}

#[tokio::main]
async fn main() {
    let (low, high, ours) = tokio::join!(run(Some(12)), run(Some(200)), run(None));
    let lines = [
        ("12 at once, a low guess", RGBColor(140, 146, 156), low),
        ("200 at once, a high guess", RGBColor(213, 94, 0), high),
        ("The preset, told nothing", RGBColor(0, 114, 178), ours),
    ];
    for (name, _, reports) in &lines {
        println!("{name}: {:?}", reports.last().unwrap());
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/burst.svg");
    let area = SVGBackend::new(path, (880, 280)).into_drawing_area();
    area.fill(&WHITE).unwrap();
    let (left, right) = area.split_horizontally(440);
    panel(&left, &lines, false);
    panel(&right, &lines, true);
    area.present().unwrap();
}
