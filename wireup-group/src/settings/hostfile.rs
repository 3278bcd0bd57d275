//! Host files, which say where each rank should be so that one that never comes is named with its host.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;

use super::address::{is_host_name, is_ipv6};
use super::quoted;
use crate::launch::HostList;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The host of each rank. An error is the rest of a sentence that starts with the file's name.
pub(crate) fn read_hosts(path: &Path) -> Result<Vec<String>, String> {
    let unreadable = |error| format!("cannot be read: {error}");
    // Opening a FIFO would otherwise wait for a writer.
    let nonblocking = OFlags::NONBLOCK.bits().cast_signed();
    let file = std::fs::File::options().read(true).custom_flags(nonblocking).open(path).map_err(unreadable)?;
    if !file.metadata().map_err(unreadable)?.is_file() {
        return Err("is not a regular file".to_owned());
    }
    let mut bytes = Vec::new();
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 > MAX_FILE_BYTES {
        return Err(format!("is larger than {} MiB", MAX_FILE_BYTES >> 20));
    }
    parse_hosts(&bytes)
}

/// Reads the forms of Open MPI (`a slots=4`), MPICH (`a:4`), Slurm (`a*4`, `a[1-3]`) and PBS (a line for each rank).
pub(crate) fn parse_hosts(bytes: &[u8]) -> Result<Vec<String>, String> {
    let mut hosts = HostList::default();
    for (index, line) in decode(bytes).replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        // Byte-order marks, the end-of-file mark of DOS, and the quotes of a spreadsheet are part of no name.
        let line = line.split('#').next().unwrap_or_default().replace(['\u{feff}', '\x1a', '"'], "");
        let line = line.trim();
        parse_line(line, &mut hosts).map_err(|why| format!("line {}: {} {why}", index + 1, quoted(line)))?;
    }
    let hosts = hosts.into_names();
    if hosts.is_empty() { Err("names no host".to_owned()) } else { Ok(hosts) }
}

/// Ranks fill the places in order, and may leave some empty. To spread them over too few places would be a guess.
pub(super) fn fit(mut hosts: Vec<String>, size: Option<u32>) -> Result<Vec<String>, String> {
    let size = size.map_or(hosts.len(), |size| size as usize);
    if hosts.len() < size {
        let places = hosts.len();
        return Err(format!(
            "has places for {places} of the {size} ranks; give each host a count, as in node1 slots=4"
        ));
    }
    hosts.truncate(size);
    Ok(hosts)
}

/// PowerShell writes UTF-16. Bytes that are not text do no harm in a comment, and are refused in a name.
fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    }
}

fn parse_line(line: &str, hosts: &mut HostList) -> Result<(), String> {
    let line = tighten(line);
    let mut words = line.split(' ');
    let names = words.next().unwrap_or_default();
    let (mut slots, mut max_slots) = (None, None);
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or(("", word));
        match key.to_ascii_lowercase().as_str() {
            "" if !value.starts_with(|c: char| c.is_ascii_digit()) => {
                return Err("has more than one host; put each on its own line, or commas between them".to_owned());
            }
            "" | "slots" | "slot" | "cpu" | "count" if slots.is_none() => slots = Some(parse_count(value)?),
            "max_slots" | "max-slots" => max_slots = Some(parse_count(value)?),
            "ifhn" | "binding" | "user" | "username" | "port" => {}
            _ => return Err(format!("has {}, where one slots=N was expected", quoted(word))),
        }
    }
    for item in crate::launch::split_list(names) {
        let item = item.rsplit('@').next().unwrap_or(item);
        let (pattern, count) = match item.rsplit_once([':', '*']) {
            Some((pattern, count)) if !is_ipv6(item) => (pattern, Some(parse_count(count)?)),
            _ => (item, None),
        };
        if count.is_some() && slots.is_some() {
            return Err("gives two counts".to_owned());
        }
        for name in crate::launch::expand_list(pattern)? {
            if !is_host_name(&name) && !is_ipv6(&name) {
                return Err("is not a host name with an optional count, such as node1 slots=4".to_owned());
            }
            hosts.push(&name, count.or(slots).or(max_slots).unwrap_or(1))?;
        }
    }
    Ok(())
}

/// Leaves single spaces between words, and none around punctuation.
fn tighten(line: &str) -> String {
    const JOINS: [char; 4] = ['=', ':', '*', ','];
    let mut tight = String::new();
    for word in line.split_whitespace() {
        if !tight.is_empty() && !tight.ends_with(JOINS) && !word.starts_with(JOINS) {
            tight.push(' ');
        }
        tight.push_str(word);
    }
    tight
}

fn parse_count(text: &str) -> Result<usize, String> {
    text.parse().map_err(|_| format!("has {}, which is not a number of ranks", quoted(text)))
}
