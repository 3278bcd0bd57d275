//! The settings of an RDMA fabric, as sites write them.

use std::time::Duration;

use wireup_os::rdma::{Gid, Hints, Tuning};

use super::{read, refusal};

fn tuning(variables: &str) -> Tuning {
    let settings = read(variables).unwrap();
    assert_eq!(settings.warnings, [""; 0]);
    settings.rdma
}

fn within(ip: &str, prefix: u8) -> Option<Gid> {
    Some(Gid::Within(ip.parse().unwrap(), prefix))
}

#[test]
fn our_settings_are_read_as_people_write_them() {
    let all = "WIREUP_RDMA_TRAFFIC_CLASS=0x6A|WIREUP_RDMA_SERVICE_LEVEL=\"3\"\r|WIREUP_RDMA_PKEY=0x8001|\
               WIREUP_RDMA_GID=3|WIREUP_RDMA_RETRY_TIME=30s|WIREUP_RDMA_RELAXED_ORDERING=Off";
    let expected = Tuning {
        traffic_class: Some(106),
        service_level: Some(3),
        partition_key: Some(0x8001),
        gid: Some(Gid::Index(3)),
        retry_time: Some(Duration::from_secs(30)),
        relaxed_ordering: Some(false),
        hints: Hints::default(),
    };
    assert_eq!(tuning(all), expected);
    assert_eq!(tuning("WIREUP_RDMA_PKEY=auto|WIREUP_RDMA_GID=-1"), Tuning::default());
    for (text, key) in [("ffff", 0xffff), ("800A", 0x800a), ("32769", 0x8001), ("5", 5), ("0X7fff", 0x7fff)] {
        assert_eq!(tuning(&format!("WIREUP_RDMA_PKEY={text}")).partition_key, Some(key), "{text}");
    }
    for (text, gid) in [
        ("10.1.0.0/16", within("10.1.0.0", 16)),
        ("fd00::/8", within("fd00::", 8)),
        ("0000:0000:0000:0000:0000:ffff:0a01:0002", within("10.1.0.2", 32)),
        ("::ffff:10.1.0.0/112", within("10.1.0.0", 16)),
    ] {
        assert_eq!(tuning(&format!("WIREUP_RDMA_GID={text}")).gid, gid, "{text}");
    }
}

#[test]
fn a_doubtful_setting_names_the_cause() {
    for (name, value, cause) in [
        ("TRAFFIC_CLASS", "256", "from 0 to 255"),
        ("TRAFFIC_CLASS", "AF31", "DSCP"),
        ("SERVICE_LEVEL", "16", "from 0 to 15"),
        ("PKEY", "8001", "write 0x8001 or 0x1f41"),
        ("PKEY", "0", "not its index"),
        ("PKEY", "0x8000", "not a partition key"),
        ("PKEY", "0x18001", "not a partition key"),
        ("GID", "10.0.0.0/33", "subnet"),
        ("GID", "mlx5_0:3", "index"),
        ("RETRY_TIME", "0", "no time"),
        ("RELAXED_ORDERING", "2", "on nor off"),
    ] {
        let message = refusal(&format!("WIREUP_RDMA_{name}={value}"));
        assert!(
            message.starts_with(&format!("WIREUP_RDMA_{name}=\"{value}\" ")) && message.contains(cause),
            "{message}"
        );
    }
    for (written, meant) in [
        ("IB_TC", "TRAFFIC_CLASS"),
        ("RDMA_DSCP", "TRAFFIC_CLASS"),
        ("IB_SL", "SERVICE_LEVEL"),
        ("IB_PKEY", "PKEY"),
        ("IB_GID_INDEX", "GID"),
        ("RDMA_GID_INDEX", "GID"),
        ("IB_RETRY_CNT", "RETRY_TIME"),
    ] {
        let warnings = read(&format!("WIREUP_{written}=1")).unwrap().warnings;
        assert!(warnings[0].ends_with(&format!("did you mean WIREUP_RDMA_{meant}?")), "{warnings:?}");
    }
}

#[test]
fn hints_mean_what_they_mean_to_nccl() {
    let hints = |variables: &str| tuning(variables).hints;
    let all = "NCCL_IB_TC=106 # lossless|NCCL_IB_SL=010|NCCL_IB_PKEY=0x2|NCCL_IB_GID_INDEX=3|\
               NCCL_IB_ADDR_RANGE=10.0.0.0/8|NCCL_IB_PCI_RELAXED_ORDERING=0";
    let expected = Hints {
        traffic_class: Some(106),
        service_level: Some(8),
        partition_index: Some(2),
        gid: Some(Gid::Index(3)),
        relaxed_ordering: Some(false),
        ..Hints::default()
    };
    assert_eq!(hints(all), expected);
    assert_eq!(hints("NCCL_IB_TC=-1|NCCL_IB_SL=-1|NCCL_IB_GID_INDEX=-1|NCCL_IB_HCA=^mlx5"), Hints::default());
    assert_eq!(hints("NCCL_IB_GID_INDEX=-1|NCCL_IB_ADDR_RANGE=10.0.0.0/8").gid, within("10.0.0.0", 8));
    assert_eq!(hints("NCCL_IB_ADDR_FAMILY=AF_INET6").gid, within("::", 0));
    for (variables, seconds) in [
        ("NCCL_IB_TIMEOUT=22", 137),
        ("NCCL_IB_RETRY_CNT=13", 34),
        ("NCCL_IB_TIMEOUT=18|NCCL_IB_RETRY_CNT=3", 4),
        ("NCCL_IB_TIMEOUT=0", 70_368),
        ("NCCL_IB_TIMEOUT=1000", 70_368),
    ] {
        assert_eq!(hints(variables).retry_time.map(|time| time.as_secs()), Some(seconds), "{variables}");
    }
}

#[test]
fn a_hint_that_makes_no_sense_is_noted_and_changes_nothing() {
    for name in ["TC", "SL", "PKEY", "GID_INDEX", "TIMEOUT", "RETRY_CNT", "PCI_RELAXED_ORDERING", "ADDR_RANGE"] {
        for value in ["auto", "-7", "99999999999999999999", "0x", "$X", "é"] {
            let mut found = tuning(&format!("NCCL_IB_{name}={value}"));
            let notes = std::mem::take(&mut found.hints.ignored);
            assert!(notes.len() == 1 && notes[0].starts_with(&format!("NCCL_IB_{name}=")), "{notes:?}");
            assert_eq!(found, Tuning::default());
        }
    }
}
