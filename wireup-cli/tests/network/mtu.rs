//! A running job whose only path drops full-sized frames.

use crate::common::{Finished, Hosts, Running, finish_all};
use crate::support::*;

const HINT: &str = "compare the MTUs on the path";

fn stream(hosts: &Hosts) -> Vec<Running> {
    let rank = |host| hosts.wireup(host, "bench stream --bytes 65536 --steps 100000000");
    start(Hosts::ROOT, (0..2).map(|host| with(rank(host), "WIREUP_PEER_TIMEOUT", "4")))
}

fn first_and_last_words(rank: &Finished) -> [&str; 2] {
    [rank.stderr.lines().next().unwrap(), rank.stderr.lines().last().unwrap()]
}

#[test]
#[ignore = "needs root"]
fn the_first_warning_and_the_error_name_the_mtu() {
    let narrow = |mtu: u32, rule: &str| {
        let hosts = Hosts::new(2, 1);
        for host in 0..2 {
            hosts.sh(host, &format!("ip link set rail0 mtu {mtu} gso_max_segs 1"));
            hosts.switch_sh(&format!("ip link set h{host}r0 mtu {mtu}"));
        }
        hosts.switch_sh(rule);
        (stream(&hosts), hosts)
    };
    let one_way = "nft 'add table bridge test; add chain bridge test forward { type filter hook forward priority 0; }
                   add rule bridge test forward iifname h0r0 meta length > 1450 drop'";
    let jobs =
        [narrow(1500, "ip link set h1r0 mtu 1450"), narrow(9000, "ip link set h1r0 mtu 8950"), narrow(1500, one_way)];
    for (ranks, _hosts) in jobs {
        for rank in finish_all(ranks) {
            assert!(rank.code == 1 && first_and_last_words(&rank).iter().all(|line| line.contains(HINT)), "{rank:#?}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_host_that_is_down_or_a_stopped_process_is_no_matter_of_the_mtu() {
    let jobs = [true, false].map(|is_down| {
        let hosts = Hosts::new(2, 1);
        let mut ranks = stream(&hosts);
        assert!(crate::common::within(PROMPT, || sent(&hosts, 0, "rail0") + sent(&hosts, 1, "rail0") > 1 << 20));
        match is_down {
            true => drop(hosts.switch_sh("ip link set h1r0 nomaster")),
            false => ranks[1].signal(libc::SIGSTOP),
        }
        (ranks, hosts)
    });
    for (mut ranks, _hosts) in jobs {
        let rank = ranks.remove(0).finish().expect(1);
        assert!(!rank.says("has been silent").stderr.contains("MTU"), "{rank:#?}");
    }
}
