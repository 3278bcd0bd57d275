//! The names of what packets hold.

/// The record that ends a close of all ranks together.
pub const GO: [u8; 7] = [7, 0, 0, 0, 6, 20, 3];

/// Names a message of the rendezvous or the control links.
pub fn describe_control(bytes: &[u8]) -> &'static str {
    match bytes.first() {
        Some(9) => return "entrust",
        Some(10) => return "wards",
        Some(11) => return "seated",
        Some(14) => return "kept",
        Some(12) => return "partial roster",
        Some(13) => return "hurry",
        Some(20) => {
            return ["closing", "all", "known", "go"].get(usize::from(bytes[bytes.len() - 1])).unwrap_or(&"news");
        }
        _ => {}
    }
    let names = ["join", "placed", "attach", "report", "progress", "roster", "fail"];
    bytes.first().and_then(|kind| names.get(usize::from(*kind).checked_sub(1)?)).unwrap_or(&"news")
}

/// Names the frames and records of a packet. It is for people only, so it takes no care over bytes that it cannot read.
pub fn describe_packet(mut bytes: &[u8]) -> String {
    let mut names = Vec::new();
    while let Some(&kind) = bytes.first() {
        let (name, len) = match kind {
            b'w' => ("hello", bytes.len()),
            1 => ("welcome", bytes.len()),
            2 => {
                let reason = bytes.get(4..).unwrap_or_default().iter().take_while(|byte| !byte.is_ascii_control());
                return format!("refusal ({})", reason.map(|&byte| char::from(byte)).collect::<String>());
            }
            3 => ("confirm", 33),
            4 => break,
            5 => ("ping", 9),
            6 => ("pong", 9),
            8 => ("hold", bytes.len()),
            _ => ("pull", 29),
        };
        names.push(name);
        bytes = bytes.get(len..).unwrap_or_default();
    }
    bytes = bytes.get(17..).unwrap_or_default();
    while let Some((&[a, b, c, d, kind], body)) = bytes.split_first_chunk() {
        names.push(match kind {
            1 => "message",
            2 => "offer",
            3 => "settled",
            4 => "credit",
            5 => "blocked",
            6 => describe_control(body),
            _ => "close",
        });
        bytes = bytes.get(u32::from_le_bytes([a, b, c, d]).max(1) as usize..).unwrap_or_default();
    }
    if names.is_empty() { "an acknowledgement".into() } else { names.join("+") }
}
