//! The chart of Postgres CPU against rows, with both axes logarithmic.

use std::ops::RangeInclusive;

use crate::report::{count, number};

const X: RangeInclusive<f64> = 110.0..=620.0;
const Y: RangeInclusive<f64> = 330.0..=60.0;

pub struct Series {
    pub name: &'static str,
    pub colour: &'static str,
    /// Rows, and cores.
    pub points: Vec<(u64, f64)>,
}

fn place(value: f64, from: &RangeInclusive<f64>, to: &RangeInclusive<f64>) -> f64 {
    let along = (value / from.start()).ln() / (from.end() / from.start()).ln();
    (to.start() + along * (to.end() - to.start())).round()
}

fn text(x: f64, y: f64, anchor: &str, colour: &str, words: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>"#)
}

pub fn draw(rows: [u64; 3], all: &[Series]) -> String {
    let powers = || all.iter().flat_map(|series| &series.points).map(|(_, cores)| cores.log10());
    let lowest = powers().fold(0.0, f64::min).max(-6.0).floor() as i32;
    let highest = powers().fold(f64::from(lowest + 1), f64::max).ceil() as i32;
    let x = |at: u64| place(at as f64, &(rows[0] as f64..=rows[2] as f64), &X);
    let y = |cores| place(cores, &(10f64.powi(lowest)..=10f64.powi(highest)), &Y);

    let mut svg = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 390" font-family="sans-serif" font-size="13">"#.into(),
        r#"<rect width="720" height="390" fill="white"/>"#.into(),
        text(20.0, 30.0, "start", "#222", "Postgres CPU in cores: three idle replicas, every row ticking once a second"),
        text(365.0, 375.0, "middle", "#555", "rows"),
    ];
    for cores in (lowest..=highest).map(|power| 10f64.powi(power)) {
        svg.push(format!(r##"<path d="M75 {}H690" stroke="#ddd"/>"##, y(cores)));
        svg.push(text(67.0, y(cores) + 4.0, "end", "#555", &number(cores)));
    }
    svg.extend(rows.map(|at| text(x(at), 352.0, "middle", "#555", &count(at))));
    for Series { name, colour, points } in all {
        let Some(&(last_rows, last_cores)) = points.last() else { continue };
        let line: Vec<_> =
            points.iter().map(|&(at, cores)| format!("{},{}", x(at), y(cores))).collect();
        let line = line.join(" ");
        svg.push(format!(
            r#"<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>"#
        ));
        for &(at, cores) in points {
            svg.push(format!(
                r#"<circle cx="{}" cy="{}" r="4" fill="{colour}"/>"#,
                x(at),
                y(cores)
            ));
            svg.push(text(x(at), y(cores) - 10.0, "middle", colour, &number(cores)));
        }
        svg.push(text(x(last_rows) + 12.0, y(last_cores) + 8.0, "start", colour, name));
    }
    svg.join("\n") + "\n</svg>\n"
}
