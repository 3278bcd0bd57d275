//! Jobs over RDMA verbs. `cargo xtask hw-test` runs the ignored ones: `device::` anywhere, `guest::` in its guest.

#![cfg(feature = "verbs")]

mod common;
mod recovery;

use std::process::Command;

use common::{Launch, Port, Running, finish_all, wireup};

fn verbs(args: &str) -> Command {
    over_verbs(wireup(args))
}

fn over_verbs(mut command: Command) -> Command {
    command.env("WIREUP_TRANSPORT", "verbs").env("WIREUP_SHARED_MEMORY", "off").env("WIREUP_TIMEOUT", "100");
    command.envs(std::env::var("WIREUP_RDMA_DEVICES").map(|devices| ("WIREUP_RDMA_DEVICES", devices)));
    command
}

/// A short stream that checks every byte.
fn stream(bytes: usize, messages: usize) -> String {
    format!("bench stream --verify --bytes {bytes} --window {messages} --steps 1 --warmup 0")
}

/// Sizes on both sides of each change of path: inline, one slot, eager, copied, one bulk.
const SIZES: [usize; 7] = [0, 200, 8193, 32 << 10, (32 << 10) + 1, (64 << 10) + 1, (1 << 20) + 1];

fn messages_of(bytes: usize) -> usize {
    ((256 << 10) / bytes.max(1)).clamp(1, 64)
}

#[test]
fn without_a_device_the_error_says_what_to_check() {
    let result = verbs("check -n 2").env("WIREUP_RDMA_DEVICES", "absent0").finish();
    assert_ne!(result.code, 0);
    result.says(if wireup_verbs::VerbsTransport::builder().devices("absent0").survey().is_ok() {
        "absent0"
    } else {
        "ibv_devices"
    });
}

mod device {
    use super::*;

    #[test]
    #[ignore = "needs an RDMA device"]
    fn eight_ranks_pass_the_check() {
        let ports: Vec<_> =
            wireup_verbs::VerbsTransport::builder().survey().unwrap().into_iter().map(|port| port.name).collect();
        let lines = verbs("check -n 8 --json").finish().expect(0).json_lines();
        assert_eq!(lines.len(), 8);
        for line in lines {
            let links = line["links"].as_array().unwrap();
            assert!(line["ok"] == true && line["transport"] == "verbs" && links.len() >= 7, "{line}");
            assert!(links.iter().all(|link| ports.iter().any(|port| link["device"] == **port)), "{line}");
        }
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn streams_of_every_size_are_verified() {
        for bytes in SIZES.into_iter().chain([16 << 20]) {
            verbs(&stream(bytes, messages_of(bytes))).args(["-n", "2"]).finish().expect(0).says("msg/s");
        }
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_group_shrinks_after_a_kill_and_takes_the_rank_back() {
        recovery::play_adder();
        let port = Port::reserve();
        let start = |rank| over_verbs(recovery::adder()).rank(rank, 3, &port.address()).start();
        recovery::kill_and_rejoin(3, 1, start, |_, _| {});
    }
}

mod guest {
    use std::sync::{Mutex, MutexGuard};

    use super::*;
    use crate::common::{PATIENCE, WIREUP, clean, within};

    fn sh(script: &str) -> String {
        clean("sh").args(["-ec", script]).finish().expect(0).stdout
    }

    /// The guest, for one test at a time, changed until this is dropped.
    struct Guest(&'static str, #[allow(dead_code)] MutexGuard<'static, ()>);

    impl Guest {
        fn with(change: &str, undo: &'static str) -> Guest {
            static TURN: Mutex<()> = Mutex::new(());
            assert!(std::path::Path::new("/run/rxe-vm/job").exists(), "this changes the network: run it under rxe-vm");
            let guest = Guest(undo, TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner()));
            sh(change);
            guest
        }
    }

    impl Drop for Guest {
        fn drop(&mut self) {
            clean("sh").args(["-c", self.0]).finish();
        }
    }

    /// One rank on each of `devices`.
    fn job<const N: usize>(args: &str, devices: [&str; N], timeout: &str) -> ([Running; N], Port) {
        let port = Port::reserve_at("10.78.0.1:0");
        let start = |rank: usize| {
            let mut command = verbs(args);
            command.env("WIREUP_RDMA_DEVICES", devices[rank]).env("WIREUP_TIMEOUT", timeout);
            command.rank(rank as u32, N as u32, &port.address()).start()
        };
        (std::array::from_fn(start), port)
    }

    fn bytes_sent(interface: &str) -> u64 {
        std::fs::read_to_string(format!("/sys/class/net/{interface}/statistics/tx_bytes"))
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    }

    fn wait_for_traffic(interface: &str, bytes: u64) {
        let before = bytes_sent(interface);
        assert!(within(PATIENCE, || bytes_sent(interface) > before + bytes), "no traffic on {interface}");
    }

    #[test]
    #[ignore = "needs the Soft-RoCE guest"]
    fn ranks_on_two_devices_talk_over_the_cable() {
        let _guest = Guest::with("", "");
        let (devices, before) = (["rxe0", "rxe1", "rxe0", "rxe1"], bytes_sent("veth0"));
        let (ranks, _port) = job("check --json", devices, "100");
        for (rank, result) in finish_all(ranks).into_iter().enumerate() {
            let line = result.expect(0).json();
            let links = line["links"].as_array().unwrap();
            assert!(links.len() == 3 && links.iter().all(|link| link["device"] == devices[rank]), "{line}");
        }
        assert!(bytes_sent("veth0") > before + 4 * 1024);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE guest"]
    fn containers_on_one_device_meet_whatever_nccl_was_told() {
        let _guest = Guest::with(
            "ip netns add pod0; ip netns add pod1; ip -n pod0 link add eth0 type veth peer name eth0 netns pod1
             for n in 0 1; do
                 ip -n pod$n address add 10.82.0.1$n/24 dev eth0; ip -n pod$n link set eth0 up; ip -n pod$n link set lo up
             done",
            "ip netns del pod0; ip netns del pod1",
        );
        let settings = "WIREUP_SHARED_MEMORY=off WIREUP_TRANSPORT=verbs WIREUP_RDMA_DEVICES=rxe0 WIREUP_TIMEOUT=100 NCCL_IB_TC=106 NCCL_IB_SL=high \
                        NCCL_IB_GID_INDEX=0 NCCL_IB_PKEY=7 NCCL_IB_TIMEOUT=22 NCCL_IB_HCA=mlx5";
        let ranks = [0, 1].map(|rank| {
            let mut command = clean("nsenter");
            command.arg(format!("--net=/run/netns/pod{rank}")).arg("env").args(settings.split_whitespace());
            command.args([WIREUP, "check", "--strict", "--json"]).rank(rank, 2, "10.82.0.10:29500").start()
        });
        for result in finish_all(ranks) {
            result.expect(0).says("traffic class 106, retries for 120.3s");
        }
    }

    fn streams_with_loss(sizes: &[usize]) {
        let _guest = Guest::with(
            "tc qdisc add dev veth0 root netem loss 5%; tc qdisc add dev veth1 root netem loss 5%",
            "tc qdisc del dev veth0 root; tc qdisc del dev veth1 root",
        );
        for &bytes in sizes {
            let (ranks, _port) = job(&stream(bytes, messages_of(bytes).div_ceil(4)), ["rxe0", "rxe1"], "100");
            ranks.map(|rank| rank.finish_within(5 * PATIENCE).expect(0))[0].says("msg/s");
        }
        assert!(!sh("tc -s qdisc show dev veth0").contains("dropped 0,"));
    }

    #[test]
    #[ignore = "needs the Soft-RoCE guest"]
    fn streams_survive_5_percent_loss() {
        streams_with_loss(&[0, 8193, (1 << 20) + 1]);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE guest"]
    fn slow_streams_of_every_size_survive_5_percent_loss() {
        streams_with_loss(&[&SIZES[..], &[16 << 20]].concat());
    }

    #[test]
    #[ignore = "needs the Soft-RoCE guest"]
    fn blocked_rdma_fails_the_check_and_names_both_devices() {
        let _guest = Guest::with(
            "nft 'add table inet t; add chain inet t c { type filter hook input priority 0; }
                  add rule inet t c udp dport 4791 drop'",
            "nft delete table inet t",
        );
        let (ranks, _port) = job("check --json", ["rxe0", "rxe1"], "15");
        for result in finish_all(ranks) {
            let line = result.expect(1).json();
            let error = line["error"].as_str().unwrap();
            assert!(["rxe0", "rxe1", "10.78.0.1", "10.78.0.2"].iter().all(|word| error.contains(word)), "{line}");
            assert!(line["links"].as_array().is_none_or(Vec::is_empty), "{line}");
        }
    }

    #[test]
    #[ignore = "needs the Soft-RoCE guest"]
    fn a_killed_peer_is_named() {
        let _guest = Guest::with("", "");
        let ([survivor, mut victim], _port) = job("bench stream --bytes 1048576", ["rxe0", "rxe1"], "100");
        wait_for_traffic("veth0", 1 << 20);
        victim.signal(libc::SIGKILL);
        // Well short of the peer timeout, so silence is not what gives it away.
        survivor.finish_within(std::time::Duration::from_secs(15)).expect(1).says("rank 1");
    }

    #[test]
    #[ignore = "needs the Soft-RoCE guest"]
    fn one_of_two_cables_is_cut_in_mid_stream() {
        // The port's event reports the first cut. Only missing acknowledgements report the second.
        let silently = "tc qdisc add dev veth2 root netem loss 100%; tc qdisc add dev veth3 root netem loss 100%";
        for cut in ["ip link set veth2 down", silently] {
            let _guest = Guest::with(
                "ip link add veth2 type veth peer name veth3; ip link set veth2 up; ip link set veth3 up
                 ip address add 10.79.0.1/24 dev veth2; ip address add 10.79.0.2/24 dev veth3
                 rdma link add rxe2 type rxe netdev veth2; rdma link add rxe3 type rxe netdev veth3",
                "rdma link del rxe2; rdma link del rxe3; ip link del veth2",
            );
            let (mut ranks, _port) = job(&stream(2 << 20, 12), ["rxe2,rxe0", "rxe3,rxe1"], "100");
            wait_for_traffic("veth2", 1 << 20);
            // Held still, so that however slow the cut is, most of the stream comes after it.
            ranks[0].signal(libc::SIGSTOP);
            sh(cut);
            let before = bytes_sent("veth0");
            ranks[0].signal(libc::SIGCONT);
            ranks.map(|rank| rank.finish().expect(0))[0].says("msg/s");
            assert!(bytes_sent("veth0") > before + (8 << 20));
        }
    }

    /// As nobody, with a limit on locked memory.
    fn unprivileged(limit_kib: u32, args: &str) -> common::Finished {
        let _guest = Guest::with(&format!("cp '{WIREUP}' /dev/shm/wireup"), "rm /dev/shm/wireup");
        let user = "setpriv --reuid 65534 --regid 65534 --clear-groups";
        let script = format!(
            "cd /; ulimit -l {limit_kib}; WIREUP_SHARED_MEMORY=off WIREUP_TRANSPORT=verbs exec {user} /dev/shm/wireup {args}"
        );
        clean("bash").args(["-ec", &script]).start().finish_within(3 * PATIENCE)
    }

    #[test]
    #[ignore = "needs the Soft-RoCE guest"]
    fn sixteen_ranks_of_an_ordinary_user_fit_in_8_mib() {
        let lines = unprivileged(8192, "check -n 16 --json --strict").expect(0).json_lines();
        assert_eq!(lines.len(), 16);
        assert!(lines.iter().all(|line| line["links"].as_array().unwrap().len() >= 2 * 15));
    }

    #[test]
    #[ignore = "needs the Soft-RoCE guest"]
    fn a_low_limit_is_explained() {
        let result = unprivileged(64, "check -n 2");
        assert_ne!(result.code, 0);
        result.says("is 64 KiB").says("needs at least").says("ulimit -l unlimited");
    }
}
