//! The comparison with Java as an SVG: a panel for each measure, a bar for each workload.

use crate::figures::{Figures, Ratio, rounded};
use crate::workload::JAVA;

const MEASURES: [&str; 3] = ["Speed", "Less CPU per operation", "Less memory"];

// Sizes in pixels: the column of names, a panel, the heading, and the line of one workload.
const LABELS: f64 = 170.0;
const PANEL: f64 = 250.0;
const TOP: f64 = 78.0;
const LINE: f64 = 26.0;

/// The scale is logarithmic. Bars start at Java's level, so a loss points left.
const SCALE: (f64, f64) = (0.5, 100.0);
const GRID: [f64; 6] = [1.0, 2.0, 5.0, 10.0, 20.0, 50.0];

const MET: &str = "#2a6fb0";
const MISSED: &str = "#d9730d";

pub(crate) fn draw(all: &[Figures]) -> String {
    let lines: Vec<_> =
        all.iter().filter_map(|figures| Some((figures, figures.speed_against(JAVA)?))).collect();
    let bottom = TOP + LINE * lines.len() as f64;
    let (width, height) = (LABELS + PANEL * MEASURES.len() as f64 + 10.0, bottom + 30.0);
    let legend = "Logarithmic scale. A black mark is the target; an orange bar misses it.";
    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">"#
        ),
        rectangle(0.0, 0.0, width, height, "#fff"),
        text(
            10.0,
            22.0,
            r#"font-size="15" font-weight="bold""#,
            "Times better than the Java client",
        ),
        text(10.0, 40.0, r##"fill="#555""##, legend),
    ];
    for (panel, measure) in MEASURES.into_iter().enumerate() {
        svg.push(text(place(panel, 1.0), TOP - 10.0, r#"font-weight="bold""#, measure));
        for level in GRID {
            let (x, shade) = (place(panel, level), if level == 1.0 { "#777" } else { "#e6e6e6" });
            svg.push(rectangle(x - 0.5, TOP, 1.0, bottom - TOP, shade));
            let style = r##"text-anchor="middle" fill="#555""##;
            svg.push(text(x, bottom + 16.0, style, &format!("{level}×")));
        }
    }
    for (line, (figures, speed)) in lines.into_iter().enumerate() {
        let y = TOP + LINE * line as f64;
        svg.push(text(10.0, y + 17.0, "", figures.workload.name));
        let ratios = [speed].into_iter().chain(figures.costs().into_iter().flatten());
        svg.extend(ratios.enumerate().flat_map(|(panel, ratio)| bar(panel, y, ratio)));
    }
    svg.join("\n") + "\n</svg>\n"
}

fn bar(panel: usize, y: f64, ratio: Ratio) -> impl Iterator<Item = String> {
    let (java, ours) = (place(panel, 1.0), place(panel, ratio.measured));
    let target = ratio.target.map(|target| place(panel, target));
    let colour = if ratio.is_missed() { MISSED } else { MET };
    let end = ours.max(target.unwrap_or(java));
    let label = text(end + 5.0, y + 17.0, "", &format!("{}×", rounded(ratio.measured)));
    let mark = target.map(|x| rectangle(x - 1.0, y + 2.0, 2.0, LINE - 4.0, "#000"));
    let bar = rectangle(java.min(ours), y + 6.0, (ours - java).abs(), LINE - 12.0, colour);
    [bar, label].into_iter().chain(mark)
}

/// The horizontal position of `ratio` in a panel.
fn place(panel: usize, ratio: f64) -> f64 {
    let share = (ratio.clamp(SCALE.0, SCALE.1) / SCALE.0).log(SCALE.1 / SCALE.0);
    LABELS + PANEL * (panel as f64 + share * 0.88)
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, fill: &str) -> String {
    format!(r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="{height}" fill="{fill}"/>"#)
}

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y}" {style}>{words}</text>"#)
}
