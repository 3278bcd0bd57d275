//! What any machine can check, with or without RDMA.

use wireup_core::ErrorKind;
use wireup_verbs::VerbsTransport;

#[test]
fn a_device_that_is_not_there_is_explained() {
    let error = VerbsTransport::builder().devices("absent0").build().unwrap_err();
    let (kind, words) = match wireup_verbs::VerbsTransport::builder().devices("absent0").survey() {
        Ok(_) => (ErrorKind::Settings, ["WIREUP_RDMA_DEVICES", "absent0", "ports are"]),
        Err(_) => (ErrorKind::Unavailable, ["no RDMA", "ibv_devices", "/dev/infiniband"]),
    };
    assert_eq!(error.kind(), kind);
    assert!(words.iter().all(|word| error.message().contains(word)), "{error}");
}
