//! A libpmix that is absent, or that cannot reach its server.

use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;

use super::environment;
use crate::channel::beacon::Beacon;
use crate::channel::exchange::{Channel, Exchange};
use crate::channel::pmix::Pmix;

/// Its `PMIx_Init` fails as that of a container's libpmix does under a newer Slurm.
const UNREACHABLE: &str = r#"
    macro_rules! give { ($($name:ident $status:expr),*) => {
        $(#[no_mangle] extern "C" fn $name() -> i32 { $status })*
    } }
    give!(PMIx_Initialized 0, PMIx_Init -25, PMIx_Finalize 0, PMIx_Put 0, PMIx_Commit 0, PMIx_Fence 0, PMIx_Get 0);
    #[no_mangle] extern "C" fn PMIx_Error_string() -> *const u8 { b"UNREACHABLE\0".as_ptr() }
"#;

#[test]
fn a_libpmix_that_cannot_start_is_named_and_srun_does_without() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("pmix.rs"), UNREACHABLE).unwrap();
    let mut rustc = Command::new("rustc");
    rustc.arg("--crate-type=cdylib").arg(folder.path().join("pmix.rs")).arg("--out-dir").arg(folder.path());
    assert!(rustc.status().unwrap().success());
    let library = folder.path().join("libpmix.so").display().to_string();
    let pmix = Pmix::new(&environment(&format!("WIREUP_PMIX_LIBRARY={library}|PMIX_VERSION=3.2.5")));
    let exchange = |fallback| {
        let channel = Channel::Pmix(pmix.clone());
        Exchange { launcher: "test", channel, fallback, root_host: None, size: 2, group: 0 }
    };
    let (root, patience) = (vec!["127.0.0.1:7".parse().unwrap()], Duration::from_secs(60));

    let error = exchange(None).fetch(patience).unwrap_err().to_string();
    assert!(
        ["PMIx_Init failed with UNREACHABLE", &library, "3.2.5"].iter().all(|word| error.contains(word)),
        "{error}"
    );

    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let beacon = Beacon { step: "1.0".to_owned(), hosts: vec!["127.0.0.1".to_owned()], range: port..=port };
    let published = exchange(Some(beacon.clone())).publish(root.clone(), patience).unwrap();
    assert!(published.warning.as_ref().is_some_and(|warning| warning.contains("PMIx_Init")));
    assert_eq!(exchange(Some(beacon)).fetch(patience).unwrap().addresses, root);
}

#[test]
fn open_mpi_4_is_not_taken_to_have_a_libpmix() {
    let advice = |variables| Pmix::new(&environment(variables)).library.how_to_get_one();
    assert!(advice("OMPI_COMM_WORLD_SIZE=2|OMPI_MCA_orte_launch=1").contains("Open MPI 4 often has its PMIx built in"));
    assert_eq!(advice("OMPI_COMM_WORLD_SIZE=2|PRTE_LAUNCHED=1"), "set WIREUP_PMIX_LIBRARY to its path");
}
