//! An all-reduce across four hosts, each with two ranks and two rails.

use crate::common::{Hosts, PATIENCE, finish_all, within};
use crate::support::*;

const LEN: u64 = 64 << 20;
/// What each host has to send: twice the three quarters of the vector that other hosts reduce.
const LEAST: u64 = LEN * 3 / 2;

#[test]
#[ignore = "needs root"]
fn an_allreduce_uses_both_rails_sends_no_byte_too_many_and_survives_a_cut_half_way() {
    let hosts = Hosts::shaped(4, 2, "1gbit");
    // Without `--verify` every element is still checked, once, which keeps an unoptimised build quick.
    let args = format!("bench allreduce --bytes {LEN} --warmup 0 --steps 1");
    let run = || start(Hosts::ROOT, (0..8).map(|rank| hosts.wireup(rank % 4, &args)));
    let sent_by = |host| [0, 1].map(|rail| sent(&hosts, host, &format!("rail{rail}")));

    finish_all(run()).into_iter().for_each(|rank| _ = rank.expect(0));
    for [first, second] in (0..4).map(sent_by) {
        let is_least = (LEAST..LEAST * 23 / 20).contains(&(first + second));
        assert!(is_least && first.min(second) > LEAST / 8, "a host has sent {first} and {second} bytes");
    }

    let ([first, second], ranks) = (sent_by(0), run());
    let sent_since =
        || Some(traffic(ranks[0].pid(), "rail0")?.1 + traffic(ranks[0].pid(), "rail1")?.1 - first - second);
    // The command is ready, so that the cut comes at once.
    let mut cutter = hosts.at_switch("ip").args(["-batch", "-"]).stdin(std::process::Stdio::piped()).spawn().unwrap();
    assert!(within(PATIENCE, || sent_since().is_some_and(|bytes| bytes > LEAST / 2)));
    std::io::Write::write_all(&mut cutter.stdin.take().unwrap(), b"link set br0 down\n").unwrap();
    assert!(cutter.wait().unwrap().success());
    let after_the_cut = sent_by(0)[1];
    finish_all(ranks).into_iter().for_each(|rank| _ = rank.expect(0));
    assert!(sent_by(0)[1] > after_the_cut + (1 << 20), "the all-reduce was over before the cut");
}
