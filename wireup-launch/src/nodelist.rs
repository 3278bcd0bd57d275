//! Slurm's node lists, such as `n1,m[001,003-004],rack[1-2]n[1-4]`.
//!
//! An error is the rest of a sentence that starts with the list.

const MAX_HOSTS: usize = 1 << 20;
const MAX_BYTES: usize = 32 << 20;
const MAX_NAME_BYTES: usize = 253;

/// Host names, within limits that a few characters of input cannot blow through.
#[derive(Default)]
pub(crate) struct HostList {
    names: Vec<String>,
    bytes: usize,
}

impl HostList {
    pub(crate) fn push(&mut self, name: &str, times: usize) -> Result<(), String> {
        self.bytes = self.bytes.saturating_add(name.len().saturating_mul(times));
        if name.len() > MAX_NAME_BYTES {
            return Err(format!("has a name of more than {MAX_NAME_BYTES} bytes"));
        } else if times > MAX_HOSTS - self.names.len() || self.bytes > MAX_BYTES {
            return Err(format!("makes more than {MAX_HOSTS} names, or more than {} MiB of them", MAX_BYTES >> 20));
        }
        self.names.extend(std::iter::repeat_n(name, times).map(str::to_owned));
        Ok(())
    }

    pub(crate) fn into_names(self) -> Vec<String> {
        self.names
    }
}

/// Splits at the commas and blanks that are outside brackets.
pub(crate) fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let separates = move |c: char| {
        inside = c == '[' || (inside && c != ']');
        !inside && (c == ',' || c.is_whitespace())
    };
    list.split(separates).filter(|item| !item.is_empty())
}

/// The names, in the order in which `scontrol show hostnames` prints them.
pub(crate) fn expand_list(list: &str) -> Result<Vec<String>, String> {
    let mut hosts = HostList::default();
    for pattern in split_list(list) {
        let (parts, tail) = parse_pattern(pattern)?;
        expand(&parts, tail, &mut hosts)?;
    }
    Ok(hosts.names)
}

/// The text before a pair of brackets, and the ranges between them.
struct Part<'a> {
    prefix: &'a str,
    ranges: Vec<Range>,
}

struct Range {
    low: u64,
    high: u64,
    /// Numbers are padded with zeros to the width of the low end.
    width: usize,
}

fn parse_pattern(pattern: &str) -> Result<(Vec<Part<'_>>, &str), String> {
    let (mut parts, mut rest) = (Vec::new(), pattern);
    while let Some((prefix, after)) = rest.split_once('[') {
        let (ranges, after) = after.split_once(']').ok_or("has a [ with no ]")?;
        parts.push(Part { prefix, ranges: ranges.split(',').map(parse_range).collect::<Result<_, _>>()? });
        rest = after;
    }
    if rest.contains(']') || parts.iter().any(|part| part.prefix.contains(']')) {
        return Err("has a ] with no [".to_owned());
    }
    Ok((parts, rest))
}

fn parse_range(text: &str) -> Result<Range, String> {
    let (low, high) = text.split_once('-').map_or((text.trim(), text.trim()), |(low, high)| (low.trim(), high.trim()));
    let number = |digits: &str| digits.parse::<u64>().ok().filter(|_| digits.len() <= 20 && !digits.starts_with('+'));
    match (number(low), number(high)) {
        (Some(from), Some(to)) if from <= to => Ok(Range { low: from, high: to, width: low.len() }),
        _ => Err("has something other than numbers and rising ranges in brackets".to_owned()),
    }
}

fn expand(parts: &[Part<'_>], tail: &str, hosts: &mut HostList) -> Result<(), String> {
    // An odometer: for each pair of brackets, the range that it is in and the number that it shows.
    let mut wheels: Vec<(usize, u64)> = parts.iter().map(|part| (0, part.ranges[0].low)).collect();
    // Slurm turns the last wheel fastest, and then the others from the first on.
    let order: Vec<usize> = (0..parts.len()).map(|index| (index + parts.len() - 1) % parts.len()).collect();
    'names: loop {
        let pieces = parts.iter().zip(&wheels).map(|(part, &(range, number))| {
            format!("{}{number:0width$}", part.prefix, width = part.ranges[range].width)
        });
        hosts.push(&(pieces.collect::<String>() + tail), 1)?;
        for &index in &order {
            let (ranges, (range, number)) = (&parts[index].ranges, &mut wheels[index]);
            if *number < ranges[*range].high {
                *number += 1;
                continue 'names;
            }
            *range = (*range + 1) % ranges.len();
            *number = ranges[*range].low;
            if *range > 0 {
                continue 'names;
            }
        }
        return Ok(());
    }
}
