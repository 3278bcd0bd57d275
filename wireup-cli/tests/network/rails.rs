//! Rails that are cut in mid-stream, and return.

use std::time::{Duration, Instant};

use crate::common::{Hosts, PATIENCE, Running, finish_all, within};
use crate::support::*;

const MAX_STALL: Duration = Duration::from_secs(2);
const MAX_RETURN: Duration = Duration::from_secs(5);
/// More than probes and heartbeats ever add up to.
const REAL_TRAFFIC: u64 = 1 << 20;

/// A verified stream from host 0 to host 1, of 8 MiB a step.
struct Stream {
    ranks: Vec<Running>,
    hosts: Hosts,
}

impl Stream {
    fn start(rails: u32, steps: u32, peer_timeout: &str) -> Stream {
        let hosts = Hosts::shaped(2, rails, "200mbit");
        let args = format!("bench stream --bytes 131072 --warmup 0 --steps {steps} --verify");
        let ranks =
            start(Hosts::ROOT, (0..2).map(|host| with(hosts.wireup(host, &args), "WIREUP_PEER_TIMEOUT", peer_timeout)));
        let stream = Stream { ranks, hosts };
        (0..rails).for_each(|rail| stream.expect_traffic(rail, 4 * REAL_TRAFFIC, PATIENCE));
        stream
    }

    fn received(&self, rail: u32) -> u64 {
        traffic(self.ranks[1].pid(), &format!("rail{rail}")).map_or(0, |(received, _)| received)
    }

    #[track_caller]
    fn expect_traffic(&self, rail: u32, bytes: u64, limit: Duration) {
        let goal = self.received(rail) + bytes;
        let came = within(limit, || self.received(rail) >= goal);
        assert!(came, "rail {rail} stood still for {limit:?}:\n{}\n{}", self.ranks[0].stderr(), self.ranks[1].stderr());
    }

    /// Watches two whole steps cross `rail`, which they cannot unless what was lost has been sent again.
    #[track_caller]
    fn expect_flow(&self, rail: u32) {
        let mut longest = Duration::ZERO;
        for _ in 0..16 {
            let start = Instant::now();
            self.expect_traffic(rail, REAL_TRAFFIC, MAX_STALL);
            longest = longest.max(start.elapsed());
        }
        println!("longest stall: {longest:?}");
    }

    fn finish(self) {
        finish_all(self.ranks).into_iter().for_each(|rank| _ = rank.expect(0));
    }
}

/// Cuts rail 0, which carries the small messages and the control traffic too, and then mends it.
fn survives(cut: &str, mend: &str) {
    let stream = Stream::start(2, 24, "30");
    stream.hosts.switch_sh(cut);
    stream.expect_flow(1);
    stream.hosts.switch_sh(mend);
    let mended = Instant::now();
    stream.expect_traffic(0, REAL_TRAFFIC, MAX_RETURN);
    println!("back in use after: {:?}", mended.elapsed());
    stream.finish();
}

#[test]
#[ignore = "needs root"]
fn a_link_goes_down_at_the_sender() {
    survives("ip -n h0 link set rail0 down", "ip -n h0 link set rail0 up");
}

#[test]
#[ignore = "needs root"]
fn a_link_goes_down_at_the_receiver() {
    survives("ip -n h1 link set rail0 down", "ip -n h1 link set rail0 up");
}

#[test]
#[ignore = "needs root"]
fn a_rail_silently_drops() {
    survives(&black_hole(0), "nft flush ruleset");
}

#[test]
#[ignore = "needs root"]
fn the_second_rail_silently_drops_one_way() {
    let stream = Stream::start(2, 10, "30");
    stream.hosts.sh(1, &firewall("input", "iifname rail1 drop"));
    stream.expect_flow(0);
    stream.finish();
}

#[test]
#[ignore = "needs root"]
fn the_only_link_is_dialled_again_after_each_reset() {
    let stream = Stream::start(1, 12, "30");
    for host in [0, 1] {
        // As a firewall does that has lost its state: it resets the connection it knew, and passes a new one.
        let ports = stream.hosts.sh(
            host,
            "ss -Htn state established | awk '{ sub(/.*:/, \"\", $3); sub(/.*:/, \"\", $4); print $4 \" . \" $3 }'",
        );
        let known = ports.lines().collect::<Vec<_>>().join(", ");
        stream
            .hosts
            .sh(host, &firewall("input", &format!("tcp sport . tcp dport {{ {known} }} reject with tcp reset")));
        stream.expect_flow(0);
    }
    stream.finish();
}

#[test]
#[ignore = "needs root"]
fn with_all_rails_cut_both_ends_fail_and_name_each_other() {
    let mut stream = Stream::start(2, 1000, "2");
    stream.hosts.switch_sh(&(black_hole(0) + "ip -n h0 link set rail1 down"));
    let cut = Instant::now();
    assert!(within(Duration::from_secs(3), || !stream.ranks.iter_mut().any(Running::is_running)));
    println!("both ended after: {:?}", cut.elapsed());
    for (rank, other) in finish_all(stream.ranks).into_iter().zip(["rank 1 (", "rank 0 ("]) {
        rank.expect(1).says(other);
    }
}
