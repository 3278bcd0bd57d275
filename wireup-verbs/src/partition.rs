//! Which partition of an InfiniBand fabric a link is in. Each end lists those that it may use, and both take the same.

use wireup_os::rdma::{PARTITION_BITS, Tuning};

/// The most keys that one end lists.
pub(crate) const MAX_KEYS: usize = 32;

/// A P_Key, and its place in the port's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub(crate) index: u16,
    pub(crate) key: u16,
}

fn is_full_member(key: u16) -> bool {
    key & !PARTITION_BITS != 0
}

/// The keys of `table` that may be used, best first: the hinted one, those with full membership, the first.
pub(crate) fn usable(table: &[u16], tuning: &Tuning) -> Vec<Key> {
    let wanted = |key: u16| tuning.partition_key.is_none_or(|wanted| (wanted ^ key) & PARTITION_BITS == 0);
    let all = table.iter().zip(0..=u16::MAX).map(|(&key, index)| Key { index, key });
    let mut keys: Vec<Key> = all.filter(|it| it.key & PARTITION_BITS != 0 && wanted(it.key)).collect();
    keys.sort_by_key(|it| (Some(it.index) != tuning.hints.partition_index, !is_full_member(it.key)));
    keys.truncate(MAX_KEYS);
    keys
}

/// The place in `ours` of the key to use. Two limited members of a partition cannot talk to each other.
pub(crate) fn agree(ours: &[u16], theirs: &[u16]) -> Result<usize, String> {
    let pairs = ours.iter().enumerate().flat_map(|ours| theirs.iter().enumerate().map(move |theirs| (ours, theirs)));
    let common = pairs.filter(|((_, a), (_, b))| (*a ^ *b) & PARTITION_BITS == 0 && is_full_member(*a | *b));
    // An end that holds a key both ways uses the full one, which is right whichever the other end takes.
    let best = common.min_by_key(|&((i, a), (j, _))| (i + j, a & PARTITION_BITS));
    let partition = best.map(|((_, key), _)| key & PARTITION_BITS).ok_or_else(|| {
        let (ours, theirs) = (list(ours), list(theirs));
        format!("the ports share no partition of which one is a full member: P_Keys {ours} against {theirs}")
    })?;
    let place = |key| ours.iter().position(|&ours| ours == key);
    Ok(place(partition | !PARTITION_BITS).or(place(partition)).unwrap_or(0))
}

/// The keys that are set, for people.
pub(crate) fn list(keys: &[u16]) -> String {
    let set = keys.iter().filter(|&key| key & PARTITION_BITS != 0).take(8);
    let text = set.map(|key| format!("{key:#06x}")).collect::<Vec<_>>().join(" ");
    if text.is_empty() { "none".to_owned() } else { text }
}
