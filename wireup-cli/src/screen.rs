//! Text for people: wrapping, colour and units.

use std::fmt::{Display, Write};
use std::io::{IsTerminal, stdout};
use std::os::fd::AsFd;

use anstyle::{AnsiColor, Style};
use wireup_group::RankSet;
use wireup_group::internal::printable;

pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const WARN: Style = AnsiColor::Yellow.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const TITLE: Style = Style::new().bold();
pub const PLAIN: Style = Style::new();

/// A page of text that is being put together.
pub struct Screen {
    text: String,
    /// `None` in a log, where a line that is left whole can be searched for.
    columns: Option<usize>,
    colour: bool,
}

impl Screen {
    pub fn new(columns: Option<usize>, colour: bool) -> Screen {
        Screen { text: String::new(), columns, colour }
    }

    pub fn for_stdout() -> Screen {
        let wanted = crate::environment::setting("NO_COLOR").is_none()
            && crate::environment::setting("TERM").is_some_and(|term| term != "dumb");
        let columns = crate::sys::columns(stdout().as_fd()).map(|columns| columns.max(40));
        Screen::new(columns, wanted && stdout().is_terminal())
    }

    pub fn paint(&self, style: Style, text: impl Display) -> String {
        if self.colour { format!("{style}{text}{style:#}") } else { text.to_string() }
    }

    /// A line that the caller has made safe and short.
    pub fn line(&mut self, text: impl Display) {
        let _ = writeln!(self.text, "{}", text.to_string().trim_end());
    }

    /// An empty line, unless this is the top or there is one already.
    pub fn gap(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    pub fn title(&mut self, text: &str) {
        self.gap();
        self.line(self.paint(TITLE, printable(text)));
    }

    /// `label`, then `text` wrapped so that it stays to the right of the label. Both may be anyone's.
    pub fn item(&mut self, style: Style, label: &str, text: &str) {
        let label = printable(label);
        let columns = self.columns.unwrap_or(usize::MAX);
        let mut used = label.chars().count();
        let indent = if used > columns / 5 * 3 { 6 } else { used };
        let mut line = self.paint(style, label);
        for (i, word) in printable(text).split_whitespace().enumerate() {
            let width = word.chars().count();
            if used > indent && used + 1 + width > columns {
                self.line(std::mem::replace(&mut line, " ".repeat(indent)));
                used = indent;
            } else if i > 0 {
                line.push(' ');
                used += 1;
            }
            line.push_str(word);
            used += width;
        }
        self.line(line);
    }

    pub fn finish(self) -> String {
        self.text
    }
}

/// `1 host`, `2 hosts`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// `rank 3`, `ranks 3, 17-18`.
pub fn ranks(set: &RankSet) -> String {
    format!("rank{} {set}", if set.len() == 1 { "" } else { "s" })
}

/// Microseconds, to about three digits in the unit that suits them.
pub fn time(micros: f64) -> String {
    match micros {
        ..999.5 => format!("{} us", digits(micros)),
        ..999_500.0 => format!("{} ms", digits(micros / 1e3)),
        _ => format!("{} s", digits(micros / 1e6)),
    }
}

/// Bytes a second, as the bits in which links are sold.
pub fn rate(bytes_per_second: f64) -> String {
    match bytes_per_second * 8e-6 {
        megabits @ ..999.5 => format!("{} Mbit/s", digits(megabits)),
        megabits => format!("{} Gbit/s", digits(megabits / 1e3)),
    }
}

fn digits(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 9.95))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_wrap_beside_their_label_on_a_terminal_only() {
        let page = |columns| {
            let mut screen = Screen::new(columns, false);
            screen.item(BAD, "bad: ", "one two three four\x1b");
            screen.finish()
        };
        assert_eq!(page(Some(18)), "bad: one two three\n     four\\u{1b}\n");
        assert_eq!(page(None), "bad: one two three four\\u{1b}\n");
    }

    #[test]
    fn units_change_where_rounding_would_add_a_digit() {
        assert_eq!([9.94, 9.96, 999.4, 999.6, 2.5e6].map(time), ["9.9 us", "10 us", "999 us", "1.0 ms", "2.5 s"]);
        assert_eq!([2.5e6, 1.25e10].map(rate), ["20 Mbit/s", "100 Gbit/s"]);
    }
}
