//! The parsers of settings and launchers, for fuzzers and for tests against the real tools. Not a stable API.

use crate::address::RootAddress;
use crate::channel::offer::RootOffer;
use crate::channel::pmi;
use crate::registry::Record;
use crate::settings::Settings;
use crate::{hostfile, nodelist, slurm, values};

/// The names in a Slurm node list.
pub fn expand_node_list(list: &str) -> Result<Vec<String>, String> {
    nodelist::expand_list(list)
}

/// Feeds `bytes` to every parser, as a whole and as `NAME=value` lines. Opens no file and no socket.
///
/// # Panics
///
/// If something that was parsed does not survive being written and parsed again.
pub fn parse_everything(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let _ = (hostfile::parse_hosts(bytes), values::parse_duration(&text), expand_node_list(&text));
    let _ = (slurm::parse_counts(&text, 4), pmi::Reply(text.to_string()).is_success());
    if let Ok(root) = text.parse::<RootAddress>() {
        assert_eq!(root.to_string().parse(), Ok(root));
    }
    if let Ok(offer) = RootOffer::decode(&text) {
        let again = RootOffer::decode(&offer.encode()).ok();
        assert!(again.is_none_or(|again| (again.secret, again.attempt) == (offer.secret, offer.attempt)));
    }
    if let Some(record) = Record::decode(&text) {
        assert!(Record::decode(&record.encode()) == Some(record));
    }
    let variables = text.lines().filter_map(|line| line.split_once('='));
    let inert = variables.filter(|(name, _)| !name.ends_with("_HOSTFILE"));
    // With a size at hand, libpmix is not asked for one.
    let size = ("OMPI_COMM_WORLD_SIZE", "4");
    if let Ok(Settings { rank: Some(rank), size, .. }) = Settings::from_vars(inert.chain([size])) {
        assert!(size.is_some_and(|size| rank.0 < size));
    }
}
