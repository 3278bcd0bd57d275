use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::time::Duration;

use proptest::prelude::*;
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use wireup_core::Rank;

use super::{read, refusal, seeded};
use crate::TransportKind;
use crate::address::RootAddress;
use crate::hostfile::parse_hosts;
use crate::inherited::take_root_listener;
use crate::launcher::Rendezvous;
use crate::registry::RuntimeDir;
use crate::values::parse_duration;

fn master(variables: &str) -> String {
    match read(&format!("RANK=1|WORLD_SIZE=2|{variables}")).unwrap().launcher.rendezvous(2).unwrap() {
        Rendezvous::At(root) => root.to_string(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_local_rank_and_size_come_from_one_launcher() {
    let settings = read("RANK=5|WORLD_SIZE=8|MASTER_ADDR=a|MASTER_PORT=1|LOCAL_RANK=1|LOCAL_WORLD_SIZE=4").unwrap();
    assert_eq!((settings.local_rank, settings.local_size), (Some(1), Some(4)));
}

#[test]
fn every_variable_is_read() {
    let settings = read(
        "WIREUP_RANK=0|WIREUP_SIZE=4|WIREUP_ROOT=a:1|WIREUP_JOB=j|WIREUP_ATTEMPT=2|WIREUP_SECRET=hunter2|\
         WIREUP_TRANSPORT=verbs|WIREUP_INTERFACES=^docker|WIREUP_RDMA_DEVICES==mlx5_0 : 2, rxe0,|WIREUP_LOCAL_RANK=3|\
         WIREUP_LISTEN_PORTS=40000-40100|WIREUP_TIMEOUT=10m|WIREUP_PEER_TIMEOUT=500ms|WIREUP_ROOT_FD=9|\
         WIREUP_RUNTIME_DIR=/run/w/",
    )
    .unwrap();
    assert!(!format!("{settings:?}").contains("hunter2"));
    assert_eq!((settings.rank, settings.size, settings.local_rank), (Some(Rank(0)), Some(4), Some(3)));
    assert_eq!((settings.root.unwrap().to_string(), settings.root_fd), ("a:1".to_owned(), Some(9)));
    assert_eq!((settings.job.as_deref(), settings.attempt.as_deref()), (Some("j"), Some("2")));
    assert_eq!(settings.secret.as_deref(), Some(&b"hunter2"[..]));
    assert_eq!((settings.transport, &*settings.transport_origin), (Some(TransportKind::Verbs), "WIREUP_TRANSPORT"));
    assert!(settings.interfaces.unwrap().is_exclusion());
    assert_eq!(settings.rdma_devices.as_deref(), Some("mlx5_0:2,rxe0"));
    assert_eq!(settings.listen_ports.unwrap().ports(), 40000..=40100);
    assert_eq!(settings.timeout, Some(Duration::from_secs(600)));
    assert_eq!(settings.peer_timeout, Some(Duration::from_millis(500)));
    assert_eq!(settings.runtime_dir, RuntimeDir::At("/run/w".into()));
    assert_eq!((&*settings.size_origin, settings.warnings), ("WIREUP_SIZE", vec![]));
}

#[test]
fn untidy_values_mean_what_the_clean_ones_do() {
    for root in ["a:1", " a:1\r", "tcp://a:1", "TCP://a:1/", "a : 1", "\"a:1\"\r", "'a:1'", "\u{a0}a:1"] {
        assert_eq!(read(&format!("WIREUP_ROOT={root}")).unwrap().root.unwrap().to_string(), "a:1", "{root:?}");
    }
    for root in ["[::1]:29500", "tcp://[::1]:29500", "127.0.0.9:1", "LocalHost:1"] {
        assert!(read(&format!("WIREUP_ROOT={root}")).unwrap().root.unwrap().is_loopback(), "{root}");
    }
    for address in ["::1", "[::1]", " ::1\r", "tcp://[::1]", "[::1]:29500"] {
        assert_eq!(master(&format!("MASTER_ADDR={address}|MASTER_PORT= 29500\r")), "[::1]:29500");
    }
    assert_eq!(master("MASTER_ADDR=tcp://a:7|MASTER_PORT="), "a:7");
    let settings = read("WIREUP_RANK= 1\r|WIREUP_SIZE=02 |WIREUP_TRANSPORT=TCP\r|WIREUP_SECRET=s\r").unwrap();
    assert_eq!((settings.rank, settings.size), (Some(Rank(1)), Some(2)));
    assert_eq!((settings.transport, settings.secret), (Some(TransportKind::Tcp), Some(b"s".to_vec())));
    let settings = read("WIREUP_RANK=|WIREUP_ROOT= |WIREUP_SECRET=\r|WIREUP_TIMEOUT=\"\"|WIREUP_TYPO=").unwrap();
    assert!(settings.root.is_none() && settings.secret.is_none() && settings.timeout.is_none());
    assert!(settings.rank.is_none() && settings.warnings.is_empty());
}

#[test]
fn a_doubtful_value_is_quoted_with_its_variable() {
    let cases: [(&str, &[&str]); 8] = [
        ("WIREUP_ROOT", &["::1:29500", "::1", "a", "a:", ":1", "a:0", "a:65536", "http://a:1", "a,b:1", "10.1:5"]),
        ("WIREUP_TIMEOUT", &["0", "-1", "1,5", "1m30", "soon", "5x", "1e3", "inf", "99999d", "."]),
        ("WIREUP_SIZE", &["0", "-1", "4.0", "4294967296", "$N"]),
        ("WIREUP_RANK", &["-1", "one"]),
        ("WIREUP_TRANSPORT", &["rdma"]),
        ("WIREUP_RDMA_DEVICES", &["a:0", "a:b", "^a", ",", "a b"]),
        ("WIREUP_LISTEN_PORTS", &["9-1"]),
        ("WIREUP_RUNTIME_DIR", &["here"]),
    ];
    for (name, value) in cases.iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value))) {
        let message = refusal(&format!("{name}={value}"));
        assert!(message.starts_with(&format!("{name}=\"{value}\" ")), "{message}");
    }
    assert!(refusal("WIREUP_RANK=4|WIREUP_SIZE=4").starts_with("WIREUP_RANK=\"4\" is not below the size, 4"));
    assert!(refusal("WIREUP_RANK=1").contains("but WIREUP_SIZE is not"));
    assert!(refusal("RANK=0|WORLD_SIZE=2|MASTER_ADDR=a:1|MASTER_PORT=2").contains("two different ports"));
    assert!(refusal("RANK=0|WORLD_SIZE=2|MASTER_ADDR=a").contains("but MASTER_PORT is not"));
    assert!(refusal("WIREUP_SIZE=\x1b[2J").contains(r"\u{1b}[2J"));
    assert!(refusal(&format!("WIREUP_JOB={}", "é".repeat(9999))).len() < 200);
}

#[test]
fn the_collision_with_kubernetes_is_explained() {
    let pod = "RANK=0|WORLD_SIZE=2|MASTER_ADDR=a|MASTER_PORT=tcp://10.43.1.39:8000";
    assert!(refusal(pod).starts_with("MASTER_PORT=\"tcp://10.43.1.39:8000\" is not a port. Kubernetes"));
    assert_eq!(read(&format!("{pod}|WIREUP_ROOT=b:1")).unwrap().root.unwrap().host, "b");
}

#[test]
fn durations() {
    for (text, ms) in [("30", 30_000), ("1.5", 1500), ("30 S", 30_000), ("500ms", 500), ("1h 30min", 5_400_000)] {
        assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)), "{text}");
    }
}

#[test]
fn a_misspelt_variable_is_named_without_its_value() {
    for (name, meant) in [
        ("WIREUP_TIMOUT", "WIREUP_TIMEOUT"),
        ("WIREUP_SECERT", "WIREUP_SECRET"),
        ("wireup_rank", "WIREUP_RANK"),
        ("WIRE_UP_SIZE", "WIREUP_SIZE"),
        ("WIREUP_WORLD_SIZE", "WIREUP_SIZE"),
        ("WIREUP_SOCKET_IFNAME", "WIREUP_INTERFACES"),
        ("WIREUP_PORT", "WIREUP_ROOT"),
        ("WIREUP_PORTS", "WIREUP_LISTEN_PORTS"),
        ("WIREUP_JOB_NAME", "WIREUP_JOB"),
    ] {
        let expected = format!("{name} is not a setting of wireup and is ignored; did you mean {meant}?");
        assert_eq!(read(&format!("{name}=hunter2")).unwrap().warnings, [expected]);
    }
    for name in ["WIREUP_COLOUR", "WIREUP", "W_I_R_E_U_Pé"] {
        let expected = format!("{name} is not a setting of wireup and is ignored");
        assert_eq!(read(&format!("{name}=1")).unwrap().warnings, [expected]);
    }
    let service = "WIREUP_SERVICE_HOST=10.0.0.1|WIREUP_SERVICE_PORT=80|WIREUP_PORT=tcp://10.0.0.1:80|\
                   WIREUP_PORT_80_TCP_PROTO=tcp";
    assert_eq!(read(service).unwrap().warnings, [""; 0]);
}

#[test]
fn host_files_of_each_dialect_place_ranks_alike() {
    let utf16: Vec<u8> = "\u{feff}a1:2\r\na2\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [&[u8]; 10] = [
        b"a1\na1\na2\n",
        b"a1 slots=2\na2 slots=1 max_slots=8",
        b"# caf\xe9\n\n  a1\tSLOTS = 2 # two\r\nme@a2\r\n",
        b"a1:2\ra2:1 ifhn=x\r",
        b"a1*2, a2",
        b"\xef\xbb\xbfa1 2\na2 1\n",
        b"a[1,1-2]",
        b"a1 : 2\nspare slots=0\na2",
        b"\"a1\":2\n\"a2\"\n\x1a",
        &utf16,
    ];
    for file in files {
        assert_eq!(parse_hosts(file).unwrap(), ["a1", "a1", "a2"], "{}", file.escape_ascii());
    }
    assert_eq!(parse_hosts(b"fd00::1 slots=2\n10.0.0.1:1").unwrap(), ["fd00::1", "fd00::1", "10.0.0.1"]);
    for line in ["a b", "a slots=x", "a slot s=2", "a:2 slots=2", "a;2", "a,2", "a[2-1]", "a*9999999999", "\x1b"] {
        let message = parse_hosts(format!("ok\n{line}\n").as_bytes()).unwrap_err();
        assert!(message.starts_with("line 2: "), "{message}");
    }
}

#[test]
fn host_files_of_grid_engine_lsf_and_hydra_are_read() {
    for file in [
        "a1 2 all.q@a1 UNDEFINED\na2 1 all.q@a2.example.org <NULL>\n",
        "a1 1 all.q@a1 0,0:0,1\r\na1\t1\tlong.q@a1\t3\r\na2 1 a2.q UNDEFINED",
        "a1 2 a2 1 \n",
        "a1 a1 a2",
        "a1:2:ifhn=fd00::1\na2:ifhn=x:binding=user:0,3",
    ] {
        assert_eq!(parse_hosts(file.as_bytes()).unwrap(), ["a1", "a1", "a2"], "{file}");
    }
    for file in ["[fd00::2]:2\n[::1]", "me@[fd00::2] slots=2\n[::1]:1:ifhn=x", "fd00::2 2 ::1 1", "[fd00::2]*2,::1"] {
        assert_eq!(parse_hosts(file.as_bytes()).unwrap(), ["fd00::2", "fd00::2", "::1"], "{file}");
    }
    assert_eq!(parse_hosts(b"10.0.0.1 1 10.0.0.2 1").unwrap(), ["10.0.0.1", "10.0.0.2"]);
}

#[test]
fn an_ambiguous_host_file_is_refused_with_the_cause() {
    for (line, cause) in [
        ("a 2 b", "gives none for \"b\""),
        ("a 2 b c 2", "gives none for \"b\""),
        ("a 2 me@b 2", "may be a queue or another host"),
        ("a:2:ifhn=x,b:2", "another host after its options"),
        ("a:slots=2", "the option \"slots\""),
        ("a 2 2", "where one slots=N was expected"),
    ] {
        let message = parse_hosts(line.as_bytes()).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
    let places = parse_hosts(b"fd00::2:2").unwrap();
    assert!(crate::hostfile::fit(places, Some(2)).unwrap_err().contains("[fd00::2]:4"));
}

#[test]
fn a_host_file_has_to_cover_the_job() {
    let folder = tempfile::tempdir().unwrap();
    let (file, fifo) = (folder.path().join("hosts"), folder.path().join("fifo"));
    std::fs::write(&file, "a slots=2\nb slots=2\n").unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
    let with = |size, path: &std::path::Path| format!("WIREUP_SIZE={size}|WIREUP_HOSTFILE={}", path.display());
    assert_eq!(read(&with(3, &file)).unwrap().expected_hosts, ["a", "a", "b"]);
    assert!(refusal(&with(5, &file)).contains("has places for 4 of the 5 ranks"));
    assert!(refusal(&with(1, &fifo)).contains("is not a regular file"));
    assert!(refusal(&with(1, &folder.path().join("none"))).contains("cannot be read"));
}

#[test]
fn an_inherited_listener_is_checked_and_taken_once() {
    let inherit = |socket: OwnedFd| {
        fcntl_setfd(&socket, FdFlags::empty()).unwrap();
        socket
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let root = RootAddress::from(listener.local_addr().unwrap());
    let why = |fd: i32, root: &RootAddress| take_root_listener(fd, root).unwrap_err().to_string();
    let unbound = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();

    assert!(why(i32::MAX, &root).contains("was not inherited"));
    assert!(why(listener.as_raw_fd(), &root).contains("was not inherited"));
    assert!(why(inherit(tempfile::tempfile().unwrap().into()).as_raw_fd(), &root).contains("not a stream socket"));
    assert!(why(inherit(UdpSocket::bind("127.0.0.1:0").unwrap().into()).as_raw_fd(), &root).contains("not a stream"));
    assert!(why(inherit(unbound.into()).as_raw_fd(), &root).contains("not a listening TCP socket"));
    let fd = inherit(listener.into()).into_raw_fd();
    assert!(why(fd, &RootAddress { port: root.port ^ 1, ..root.clone() }).contains("but the root is"));
    assert!(why(fd, &RootAddress { host: "127.0.0.2".into(), ..root.clone() }).contains("but the root is"));

    let taken = take_root_listener(fd, &root).unwrap().unwrap();
    assert_eq!((taken.local_addr().unwrap().port(), fcntl_getfd(&taken)), (root.port, Ok(FdFlags::CLOEXEC)));
    assert!(take_root_listener(fd, &root).unwrap().is_none());
    assert_eq!(read("WIREUP_RANK=1|WIREUP_SIZE=2|WIREUP_ROOT=a:1|WIREUP_ROOT_FD=3").unwrap().root_fd, None);
    assert!(refusal("WIREUP_RANK=0|WIREUP_SIZE=2|WIREUP_ROOT_FD=3").contains("but WIREUP_ROOT is not"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_address_is_read_back(ip: std::net::IpAddr, port in 1u16.., scheme in "(tcp://)?", pad in "[ \t\r]{0,2}") {
        let address = std::net::SocketAddr::new(ip, port);
        let root = read(&format!("WIREUP_ROOT={pad}{scheme}{address}{pad}")).unwrap().root.unwrap();
        prop_assert_eq!((root.host.parse(), root.port), (Ok(ip), port));
        prop_assert_eq!(master(&format!("MASTER_ADDR={ip}{pad}|MASTER_PORT={port}")), address.to_string());
    }

    #[test]
    fn durations_add_up(h in 0u64..999, m in 0u64..999, s in 0u64..999, ms in 1u64..999) {
        let read = parse_duration(&format!("{h}h{m}m {s}s{ms}ms")).unwrap();
        let exact = Duration::from_millis(((h * 60 + m) * 60 + s) * 1000 + ms);
        prop_assert!(read.abs_diff(exact) < Duration::from_micros(1));
    }

    #[test]
    fn a_host_file_gives_each_host_its_count(lines in prop::collection::vec(
        ("[a-z][a-z0-9.-]{0,9}", prop::sample::select(vec![":", "*", " ", " slots="]), 1usize..5, "\r?\n(#[ -~]*\n)?"), 1..9,
    )) {
        let text: String = lines.iter().map(|(host, mark, count, end)| {
            format!("{host}{mark}{count}{end}")
        }).collect();
        let expected: Vec<_> = lines.iter().flat_map(|(host, _, count, _)| vec![host.clone(); *count]).collect();
        prop_assert_eq!(parse_hosts(text.as_bytes()), Ok(expected));
    }
}
