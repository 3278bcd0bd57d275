//! Warnings about variables that look like ours and are not.

use crate::environment::Environment;

const KNOWN: [&str; 28] = [
    "WIREUP_ADVERTISE",
    "WIREUP_ATTEMPT",
    "WIREUP_ENCRYPTION",
    "WIREUP_HOSTFILE",
    "WIREUP_INTERFACES",
    "WIREUP_JOB",
    "WIREUP_JOIN",
    "WIREUP_LISTEN_PORTS",
    "WIREUP_LOCAL_RANK",
    "WIREUP_LOG",
    "WIREUP_PEER_TIMEOUT",
    "WIREUP_PMIX_LIBRARY",
    "WIREUP_RANK",
    "WIREUP_RDMA_DEVICES",
    "WIREUP_RDMA_GID",
    "WIREUP_RDMA_PKEY",
    "WIREUP_RDMA_RELAXED_ORDERING",
    "WIREUP_RDMA_RETRY_TIME",
    "WIREUP_RDMA_SERVICE_LEVEL",
    "WIREUP_RDMA_TRAFFIC_CLASS",
    "WIREUP_ROOT",
    "WIREUP_ROOT_FD",
    "WIREUP_RUNTIME_DIR",
    "WIREUP_SECRET",
    "WIREUP_SHARED_MEMORY",
    "WIREUP_SIZE",
    "WIREUP_TIMEOUT",
    "WIREUP_TRANSPORT",
];

/// Words that other systems use for our settings.
const SYNONYMS: [(&str, &str); 12] = [
    ("SHM", "WIREUP_SHARED_MEMORY"),
    ("IFNAME", "WIREUP_INTERFACES"),
    ("WORLD_SIZE", "WIREUP_SIZE"),
    ("ADDR", "WIREUP_ROOT"),
    ("_PORT", "WIREUP_ROOT"),
    ("HCA", "WIREUP_RDMA_DEVICES"),
    ("_TC", "WIREUP_RDMA_TRAFFIC_CLASS"),
    ("DSCP", "WIREUP_RDMA_TRAFFIC_CLASS"),
    ("_SL", "WIREUP_RDMA_SERVICE_LEVEL"),
    ("PKEY", "WIREUP_RDMA_PKEY"),
    ("GID", "WIREUP_RDMA_GID"),
    ("RETRY", "WIREUP_RDMA_RETRY_TIME"),
];

const MAX_WARNINGS: usize = 8;
const MAX_NAME_BYTES: usize = 64;

/// One line for each such variable. Values are never shown: a misspelt secret is still a secret.
pub(crate) fn warnings(env: &Environment) -> Vec<String> {
    env.names()
        .filter(|name| name.len() <= MAX_NAME_BYTES && !KNOWN.contains(name) && !name.starts_with("WIREUP_TEST_"))
        .filter(|name| name.to_ascii_uppercase().replace(['_', '-'], "").starts_with("WIREUP"))
        .filter(|name| !is_service_link(name, env))
        .take(MAX_WARNINGS)
        .map(|name| {
            let hint = nearest(&name.to_ascii_uppercase()).map(|known| format!("; did you mean {known}?"));
            let name = wireup_core::printable(name);
            format!("{name} is not a setting of wireup and is ignored{}", hint.unwrap_or_default())
        })
        .collect()
}

fn nearest(name: &str) -> Option<&'static str> {
    let (distance, known) = KNOWN.into_iter().map(|known| (strsim::osa_distance(name, known), known)).min()?;
    let synonym = || SYNONYMS.into_iter().find(|(word, _)| has_word(name, word)).map(|(_, known)| known);
    let ending = name.strip_prefix("WIREUP").filter(|ending| ending.len() > 1).unwrap_or(name);
    let related = || KNOWN.into_iter().find(|known| name.starts_with(known) || known.ends_with(ending));
    if distance <= 2 { Some(known) } else { related().or_else(synonym) }
}

/// An abbreviation of two letters counts only at the end, since `_TC` also starts `_TCP`.
fn has_word(name: &str, word: &str) -> bool {
    if word.starts_with('_') && word.len() == 3 { name.ends_with(word) } else { name.contains(word) }
}

/// Kubernetes sets a family of variables for each Service, and a Service may well be named wireup or wireup-root.
fn is_service_link(name: &str, env: &Environment) -> bool {
    let family = |mark| name.match_indices(mark).any(|(at, _)| env.has(&format!("{}_SERVICE_HOST", &name[..at])));
    family("_SERVICE_")
        || family("_PORT")
        || (name.contains("_PORT") && env.text(name).is_some_and(|v| v.contains("://")))
}
