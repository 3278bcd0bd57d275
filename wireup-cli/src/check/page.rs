//! `--report`: one page that needs nothing else. The template escapes all text.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::digest::{Digest, Rail};
use super::speed::{Grade, Measure, RailSpeed};
use super::summary::Summary;
use crate::screen::count;

/// Up to this many hosts, a map has a cell for each pair. Above it, one for each host.
const MAX_PAIRED: usize = 12;
/// As in the style sheet.
const TILES_PER_ROW: usize = 25;
/// The most hosts that are listed below a map of tiles.
const MAX_LISTED: usize = 12;
const MAX_RAILS: usize = 32;

/// How one cell looks, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shade {
    Graded(Grade),
    None,
    Broken,
}

impl Shade {
    fn class(self) -> &'static str {
        match self {
            Shade::Graded(grade) => ["usual", "worse", "worst"][grade as usize],
            Shade::None => "none",
            Shade::Broken => "broken",
        }
    }

    fn sign(self) -> &'static str {
        match self {
            Shade::Graded(Grade::Usual) => "\u{a0}",
            Shade::Graded(grade) => grade.sign(),
            Shade::None => "?",
            Shade::Broken => "X",
        }
    }
}

pub fn render(digest: &Digest<'_>, summary: Option<&Summary<'_>>) -> String {
    let verdict = match (digest.ok, digest.warnings.len()) {
        (false, _) => "FAILED".to_owned(),
        (true, 0) => "OK".to_owned(),
        (true, warnings) => format!("OK, with {}", count(warnings, "warning")),
    };
    let lists = [("Failures", &digest.failures), ("Warnings", &digest.warnings), ("Notes", &digest.notes)];
    let rails = summary.iter().flat_map(|summary| &summary.speeds.rails);
    let rails = rails.filter(|(_, rail)| rail.range(Measure::Rtt).is_some() || !rail.broken.is_empty());
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "wireup check: " (verdict) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1.failed[!digest.ok] { "wireup check: " (verdict) }
                @if let Some(job) = &digest.job { p { (job) } }
                @if !digest.bad_hosts.is_empty() { p { b { "Hosts at fault: " } (digest.bad_hosts.join(", ")) } }
                @for (title, lines) in lists.into_iter().filter(|(_, lines)| !lines.is_empty()) {
                    h2 { (title) }
                    ul { @for line in lines { li { (line) } } }
                }
                @for (device, rail) in rails.take(MAX_RAILS) {
                    h2 { (device) }
                    div.maps {
                        @for measure in Measure::BOTH {
                            @if measure == Measure::Rtt || rail.range(measure).is_some() {
                                (map(digest, device, rail, measure))
                            }
                        }
                    }
                }
            }
        }
    };
    page.into_string()
}

fn map(digest: &Digest<'_>, device: &str, rail: &RailSpeed, measure: Measure) -> Markup {
    let grades = [Grade::Usual, Grade::Worse, Grade::Worst].map(Shade::Graded).into_iter().zip(measure.grades());
    let is_paired = digest.hosts.len() <= MAX_PAIRED;
    let untested = (!is_paired).then_some((Shade::None, "not measured"));
    html! {
        section {
            h3 { (measure.name()) }
            @if let Some([least, median, most]) = rail.range(measure).map(|range| range.map(|it| measure.show(it))) {
                p { "median " (median) ", from " (least) " to " (most) }
            }
            @if is_paired { (pairs(digest, rail, measure)) } @else { (tiles(digest, device, rail, measure)) }
            p.key.aside {
                @for (shade, meaning) in grades.chain([(Shade::Broken, "broken")]).chain(untested) {
                    span { i class=(shade.class()) { (shade.sign()) } (meaning) } " "
                }
            }
        }
    }
}

fn pairs(digest: &Digest<'_>, rail: &RailSpeed, measure: Measure) -> Markup {
    let cell = |from: usize, to: usize| {
        let (from, to) = (from..from + 1, to..to + 1);
        match (rail.is_broken(&from, &to), rail.worst(measure, &from, &to)) {
            (true, _) => (Shade::Broken, "X".to_owned()),
            (_, None) => (Shade::None, "-".to_owned()),
            (_, Some(value)) => {
                let shade = Shade::Graded(rail.grade(measure, value));
                (shade, format!("{} {}", shade.sign(), measure.show(value)))
            }
        }
    };
    html! {
        table {
            tr { th.aside { "from \\ to" } @for host in &digest.hosts { th scope="col" { (host.name) } } }
            @for (from, host) in digest.hosts.iter().enumerate() {
                tr {
                    th scope="row" { (host.name) }
                    @for (shade, text) in (0..digest.hosts.len()).map(|to| cell(from, to)) {
                        td class=(shade.class()) { (text) }
                    }
                }
            }
        }
    }
}

/// A host's median round trip, or the lesser of what it sends and receives.
fn tile(own: Option<&Rail>, rail: &RailSpeed, measure: Measure) -> (Shade, String) {
    let value = own.and_then(|own| match measure {
        Measure::Rtt => own.rtt_us,
        Measure::Rate => own.send_mbit_s.into_iter().chain(own.receive_mbit_s).reduce(f64::min).map(|it| it / 8e-6),
    });
    match (own.filter(|own| own.broken >= own.working), value) {
        (Some(own), _) => (Shade::Broken, format!("broken to {}", count(own.broken, "host"))),
        (_, None) => (Shade::None, "not measured".to_owned()),
        (_, Some(value)) => (Shade::Graded(rail.grade(measure, value as f32)), measure.show(value as f32)),
    }
}

fn tiles(digest: &Digest<'_>, device: &str, rail: &RailSpeed, measure: Measure) -> Markup {
    let all: Vec<_> =
        digest.hosts.iter().map(|host| (host.name, tile(host.rails.get(device), rail, measure))).collect();
    let mut odd: Vec<_> = all.iter().filter(|(_, (shade, _))| *shade != Shade::Graded(Grade::Usual)).collect();
    odd.sort_by_key(|(_, (shade, _))| std::cmp::Reverse(*shade));
    html! {
        p.aside { "One tile for each host, in order of rank. A row is named after its first." }
        div.tiles {
            @for row in all.chunks(TILES_PER_ROW) {
                b { (row[0].0) }
                @for (name, (shade, text)) in row {
                    i class=(shade.class()) title={ (name) ": " (text) } { (shade.sign()) }
                }
            }
        }
        ul {
            @for (name, (_, text)) in odd.iter().take(MAX_LISTED) { li { (name) ": " (text) } }
            @if odd.len() > MAX_LISTED { li { "and " (odd.len() - MAX_LISTED) " more" } }
        }
    }
}
