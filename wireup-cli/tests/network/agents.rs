//! One-sided transfers between two hosts with four rails.

use crate::common::{Hosts, PATIENCE, finish_all, within};
use crate::support::*;

#[test]
#[ignore = "needs root"]
fn blocks_of_any_size_use_every_rail_and_verify_with_one_cut_half_way() {
    for (bytes, steps) in [(16 << 10, 8), (256, 400)] {
        let (hosts, total) = (Hosts::shaped(2, 4, "1gbit"), bytes * 1024 * steps);
        let args = format!("bench blocks --verify --bytes {bytes} --warmup 0 --steps {steps}");
        let mut cutter =
            hosts.at_switch("ip").args(["-batch", "-"]).stdin(std::process::Stdio::piped()).spawn().unwrap();
        let ranks = start(Hosts::ROOT, (0..2).map(|host| hosts.wireup(host, &args)));
        let sent_on = |rail| traffic(ranks[1].pid(), &format!("rail{rail}")).map_or(0, |traffic| traffic.1);
        assert!(within(PATIENCE, || (0..4).map(sent_on).sum::<u64>() > total / 2), "{}", ranks[0].stderr());
        let before = [0, 1, 2, 3].map(sent_on);
        std::io::Write::write_all(&mut cutter.stdin.take().unwrap(), b"link set br1 down\n").unwrap();
        assert!(cutter.wait().unwrap().success());
        let at_the_cut = sent(&hosts, 1, "rail0");
        finish_all(ranks).into_iter().for_each(|rank| _ = rank.expect(0));
        assert!(before.iter().all(|&sent| sent > total / 32), "{before:?} of {total}");
        assert!(sent(&hosts, 1, "rail0") > at_the_cut + (1 << 20), "the transfers were over before the cut");
    }
}
