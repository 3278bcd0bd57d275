//! A build with verbs or UCX, on a machine that cannot load their libraries.

#![cfg(any(feature = "verbs", feature = "ucx", feature = "ucx-system"))]

mod common;

use common::{Finished, Launch, wireup};

/// The transports of this build: each one's name, its library, and its note in `wireup devices --json`.
const BUILT: &[(&str, &str, &str)] = &[
    #[cfg(feature = "verbs")]
    ("verbs", "libibverbs.so.1", "rdma_note"),
    #[cfg(any(feature = "ucx", feature = "ucx-system"))]
    ("ucx", "libucp.so.0", "ucx_note"),
];

/// The loader gives up at the first file of the right name, so an empty one hides what is installed.
fn without_libraries(args: &str, transport: &str) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    for (_, library, _) in BUILT {
        std::fs::write(folder.path().join(library), "").unwrap();
    }
    wireup(args).env("LD_LIBRARY_PATH", folder.path()).env("WIREUP_TRANSPORT", transport).finish()
}

#[test]
fn a_job_over_tcp_needs_neither_library() {
    without_libraries("check -n 2", "tcp").expect(0);
}

#[test]
fn devices_says_which_library_cannot_be_loaded() {
    let devices = without_libraries("devices --json", "tcp").expect(0).json();
    for (_, library, note) in BUILT {
        assert!(devices[note].as_str().unwrap().contains(&format!("{library} cannot be loaded")), "{devices}");
    }
}

#[test]
fn a_job_that_asks_for_the_transport_fails_with_the_library_and_the_remedy() {
    for (transport, library, _) in BUILT {
        let finished = without_libraries("check -n 2", transport);
        assert!(finished.code > 0, "{finished:?}");
        finished.says(&format!("{library} cannot be loaded")).says("LD_LIBRARY_PATH").says("WIREUP_TRANSPORT=tcp");
    }
}
