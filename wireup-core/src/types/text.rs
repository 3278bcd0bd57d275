//! Making other people's text safe to show.

/// The longest name: of a job, an attempt, a host or a setting's origin.
pub const MAX_NAME_BYTES: usize = 255;

/// Escapes whatever could steer a terminal or forge a log line.
///
/// Backslashes are left alone, so text that is relayed through several ranks is escaped only once.
///
/// ```
/// assert_eq!(wireup_core::printable("node\x1b[2J\n"), r"node\u{1b}[2J\n");
/// ```
pub fn printable(text: &str) -> String {
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.to_owned();
    }
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders_or_hides =
            matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}');
        if c.is_control() || reorders_or_hides {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// The longest prefix of `text` that has at most `max_bytes` bytes.
pub(crate) fn clip(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}
