//! Draws start-up time against ranks as SVG, with both axes logarithmic.

use super::table::number;

pub const RANKS: [u32; 5] = [8, 16, 32, 64, 128];

pub struct Series {
    pub name: &'static str,
    /// Ranks and milliseconds, in order of ranks.
    pub points: Vec<(u32, f64)>,
}

const LEFT: f64 = 80.0;
const RIGHT: f64 = 560.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 350.0;
/// The first is wireup's. They stay apart for readers who are colour-blind.
const COLOURS: [&str; 6] = ["#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#666666"];

pub fn svg(series: &[Series]) -> String {
    let decades = || series.iter().flat_map(|line| &line.points).map(|(_, millis)| millis.log10());
    let low = decades().fold(f64::MAX, f64::min).floor();
    let high = decades().fold(low + 1.0, f64::max).ceil();
    let octaves = |ranks: u32| (f64::from(ranks) / f64::from(RANKS[0])).log2();
    let x = |ranks: u32| LEFT + (RIGHT - LEFT) * octaves(ranks) / octaves(RANKS[RANKS.len() - 1]);
    let y = |millis: f64| BOTTOM - (BOTTOM - TOP) * (millis.log10() - low) / (high - low);
    let text = |x: f64, y: f64, anchor: &str, colour: &str, words: &str| {
        format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{words}</text>"#)
    };

    let mut lines = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 410" font-family="sans-serif" font-size="14">"#
            .into(),
        r#"<rect width="760" height="410" fill="white"/>"#.into(),
        text(LEFT, 28.0, "start", "black", "Time to start a job, wire the full mesh and exit (lower is better)"),
        text((LEFT + RIGHT) / 2.0, BOTTOM + 46.0, "middle", "black", "ranks"),
    ];
    for millis in (low as i32..=high as i32).map(|decade| 10f64.powi(decade)) {
        let label = if millis < 1000.0 { format!("{millis} ms") } else { format!("{} s", millis / 1000.0) };
        lines.push(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#dddddd"/>"##, y(millis)));
        lines.push(text(LEFT - 10.0, y(millis) + 5.0, "end", "black", &label));
    }
    lines.extend(RANKS.map(|ranks| text(x(ranks), BOTTOM + 22.0, "middle", "black", &ranks.to_string())));

    let mut ends = Vec::new();
    for (line, colour) in series.iter().zip(COLOURS) {
        let mut points = String::new();
        for &(ranks, millis) in &line.points {
            let (x, y) = (x(ranks), y(millis));
            points += &format!("{x:.1},{y:.1} ");
            let title = format!("<title>{}, {ranks} ranks: {} ms</title>", line.name, number(millis));
            lines.push(format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{colour}">{title}</circle>"#));
        }
        let points = points.trim_end();
        lines.push(format!(r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#));
        ends.extend(line.points.last().map(|&(_, millis)| (y(millis), line.name, colour)));
    }
    // Each name stands level with the end of its line, or as near as the names above it allow.
    ends.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut free = TOP;
    for (level, name, colour) in ends {
        free = level.max(free) + 17.0;
        lines.push(text(RIGHT + 14.0, free - 12.0, "start", colour, name));
    }
    lines.join("\n") + "\n</svg>\n"
}

#[test]
fn the_axes_are_logarithmic_and_span_the_data() {
    let svg = svg(&[Series { name: "one", points: vec![(8, 10.0), (32, 100.0), (128, 1000.0)] }]);
    assert!(svg.contains(r#"points="80.0,350.0 320.0,200.0 560.0,50.0""#), "{svg}");
    assert!(svg.contains(">10 ms<") && svg.contains(">1 s<"), "{svg}");
}
