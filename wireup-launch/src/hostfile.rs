//! Host files, which say where each rank should be so that one that never comes is named with its host.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;

use crate::address::{is_host_name, is_ipv6};
use crate::errors::quoted;
use crate::nodelist::{HostList, expand_list, split_list};

const MAX_FILE_BYTES: u64 = 16 << 20;
/// Options that do not say where a rank is.
const IGNORED_KEYS: [&str; 5] = ["ifhn", "binding", "user", "username", "port"];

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

/// Reads the forms of Open MPI (`a slots=4`), MPICH (`a:4:ifhn=x`), Slurm (`a*4`, `a[1-3]`), PBS (a line for each rank),
/// Grid Engine (`a 4 all.q@a UNDEFINED`) and LSF (`a 2 b 2`, `a a b b`).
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
pub(crate) fn fit(mut hosts: Vec<String>, size: Option<u32>) -> Result<Vec<String>, String> {
    let size = size.map_or(hosts.len(), |size| size as usize);
    if hosts.len() < size {
        let places = hosts.len();
        // The count of `fd00::2:4` is read as a part of the address.
        let example = if hosts.iter().any(|host| is_ipv6(host)) { "[fd00::2]:4" } else { "node1 slots=4" };
        return Err(format!("has places for {places} of the {size} ranks; give each host a count, as in {example}"));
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
    let words: Vec<&str> = line.split(' ').collect();
    let is_plain = !line.contains('=');
    match words[..] {
        [host, count, queue, ref processors @ ..] if is_count(count) && is_queue(queue, processors) => {
            let is_elsewhere = queue.split_once('@').is_some_and(|(_, at)| short_name(at) != short_name(host));
            if is_elsewhere && processors.first().is_some_and(|word| is_count(word)) {
                let queue = quoted(queue);
                return Err(format!(
                    "has {queue}, which may be a queue or another host; put each host on its own line"
                ));
            }
            parse_entry(&[host, count], hosts)
        }
        [_, count, next, ..] if is_plain && is_count(count) && !is_count(next) => {
            words.chunks(2).try_for_each(|pair| match pair {
                [_, count] if is_count(count) => parse_entry(pair, hosts),
                _ => Err(format!("lists hosts with their counts, but gives none for {}", quoted(pair[0]))),
            })
        }
        // Without a repeat, it could as well be a heading.
        _ if is_plain
            && words.windows(2).any(|pair| pair[0] == pair[1])
            && !words.iter().any(|word| is_count(word)) =>
        {
            words.chunks(1).try_for_each(|host| parse_entry(host, hosts))
        }
        _ => parse_entry(&words, hosts),
    }
}

fn is_count(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_digit())
}

pub(crate) fn short_name(host: &str) -> String {
    host.split('.').next().unwrap_or(host).to_ascii_lowercase()
}

/// Whether these are the last two columns of Grid Engine: a queue, and the processors that the job is bound to.
fn is_queue(queue: &str, processors: &[&str]) -> bool {
    match processors {
        [word] if ["UNDEFINED", "<NULL>"].iter().any(|none| word.eq_ignore_ascii_case(none)) => true,
        [] | [_] => queue.contains('@') && !queue.contains('='),
        _ => false,
    }
}

/// Some hosts, and then what is said of them all.
fn parse_entry(words: &[&str], hosts: &mut HostList) -> Result<(), String> {
    let (mut slots, mut max_slots) = (None, None);
    for &word in &words[1..] {
        let (key, value) = word.split_once('=').unwrap_or(("", word));
        match key.to_ascii_lowercase().as_str() {
            "" if !value.starts_with(|c: char| c.is_ascii_digit()) => {
                return Err("has more than one host; put each on its own line, or commas between them".to_owned());
            }
            "" | "slots" | "slot" | "cpu" | "count" if slots.is_none() => slots = Some(parse_count(value)?),
            "max_slots" | "max-slots" => max_slots = Some(parse_count(value)?),
            key if IGNORED_KEYS.contains(&key) => {}
            _ => return Err(format!("has {}, where one slots=N was expected", quoted(word))),
        }
    }
    for item in split_list(without_options(words[0])?) {
        let item = item.rsplit('@').next().unwrap_or(item);
        let (pattern, count) = match item.rsplit_once([':', '*']) {
            Some((pattern, count)) if !is_ipv6(unbracketed(item)) => (pattern, Some(parse_count(count)?)),
            _ => (item, None),
        };
        if count.is_some() && slots.is_some() {
            return Err("gives two counts".to_owned());
        }
        for name in expand_list(unbracketed(pattern))? {
            if !is_host_name(&name) && !is_ipv6(&name) {
                return Err("is not a host name with an optional count, such as node1 slots=4".to_owned());
            }
            hosts.push(&name, count.or(slots).or(max_slots).unwrap_or(1))?;
        }
    }
    Ok(())
}

/// `node1:2` of `node1:2:ifhn=a`. A value may have colons and commas of its own, so the rest of the word goes with it.
fn without_options(word: &str) -> Result<&str, String> {
    let Some((hosts, key)) = word.split_once('=').and_then(|(head, _)| head.rsplit_once(':')) else { return Ok(word) };
    if !IGNORED_KEYS.contains(&key.to_ascii_lowercase().as_str()) {
        return Err(format!("has the option {}, where a count was expected, as in node1:2:ifhn=a", quoted(key)));
    } else if word[hosts.len()..].split(',').skip(1).any(|rest| rest.contains(char::is_alphabetic)) {
        return Err("may have another host after its options; put each on its own line".to_owned());
    }
    Ok(hosts)
}

/// An IPv6 address without its brackets. Any others are Slurm's.
fn unbracketed(text: &str) -> &str {
    text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).filter(|inner| is_ipv6(inner)).unwrap_or(text)
}

/// Leaves single spaces between words, and none around punctuation.
fn tighten(line: &str) -> String {
    const JOINS: [char; 4] = ['=', ':', '*', ','];
    let mut tight = String::new();
    for word in line.split_whitespace() {
        let is_joined =
            tight.ends_with(JOINS) && !tight.ends_with("::") || word.starts_with(JOINS) && !word.starts_with("::");
        if !tight.is_empty() && !is_joined {
            tight.push(' ');
        }
        tight.push_str(word);
    }
    tight
}

fn parse_count(text: &str) -> Result<usize, String> {
    text.parse().map_err(|_| format!("has {}, which is not a number of ranks", quoted(text)))
}
