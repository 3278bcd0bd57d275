//! Addresses that come late, go and move, before a job and during it.

use std::path::Path;
use std::process::Command;

use wireup_core::{Address, Completion, Config, Endpoint, RailState};
use wireup_group::{Group, Rank, Tag};
use wireup_tcp::TcpTransport;

use crate::common::{Hosts, Launch, PATIENCE, Running, finish_all, within};
use crate::support::*;

fn checker(hosts: &Hosts, host: u32) -> Command {
    with(hosts.wireup(host, "check --json"), "WIREUP_TIMEOUT", "15")
}

/// Runs a check of two ranks, and `change` once the one on `late` has chosen its first addresses.
fn check_after(hosts: &Hosts, root: &str, late: u32, change: impl FnOnce()) {
    let ranks = start(root, (0..2).map(|host| checker(hosts, host)));
    assert!(within(PATIENCE, || hosts.sh(late, "ss -Hltn").contains("127.0.0.1:")));
    change();
    assert_eq!(devices(&pass(ranks)[0].json(), 1), ["rail0"]);
}

#[test]
#[ignore = "needs root"]
fn the_only_carrier_comes_late() {
    for late in 0..2 {
        let hosts = Hosts::new(2, 1);
        hosts.switch_sh(&format!("ip link set h{late}r0 down"));
        check_after(&hosts, Hosts::ROOT, late, || _ = hosts.switch_sh(&format!("ip link set h{late}r0 up")));
    }
}

#[test]
#[ignore = "needs root"]
fn the_only_address_comes_late() {
    for late in 0..2 {
        let hosts = Hosts::new(2, 1);
        hosts.sh(late, "ip addr flush dev rail0");
        let add = format!("ip addr add 10.77.0.{}/24 dev rail0", late + 1);
        check_after(&hosts, Hosts::ROOT, late, || _ = hosts.sh(late, &add));
    }
}

#[test]
#[ignore = "needs root"]
fn addresses_that_are_still_under_duplicate_detection() {
    for filter in ["^none", "rail"] {
        let hosts = Hosts::new(2, 1);
        for host in 0..2 {
            let detect = "sysctl -qw net.ipv6.conf.rail0.accept_dad=1 net.ipv6.conf.rail0.dad_transmits=1";
            let add = format!("ip addr flush dev rail0; {detect}; ip addr add fd77::{}/64 dev rail0", host + 1);
            assert!(hosts.sh(host, &format!("{add}; ip addr")).contains("tentative"));
        }
        check_with("[fd77::1]:29500", (0..2).map(|host| with(checker(&hosts, host), "WIREUP_INTERFACES", filter)));
    }
}

#[test]
#[ignore = "needs root"]
fn a_deprecated_address_gives_way_to_a_stable_one() {
    let hosts = Hosts::new(2, 1);
    hosts.sh(1, "ip addr add 10.77.0.22/24 dev rail0; ip addr change 10.77.0.2/24 dev rail0 preferred_lft 0");
    let links = check(&hosts, &[0, 1])[0]["links"].to_string();
    assert!(links.contains("10.77.0.22:") && !links.contains("10.77.0.2:"), "{links}");
}

#[test]
#[ignore = "needs root"]
fn an_address_is_replaced_while_its_rank_waits_for_another() {
    let hosts = Hosts::new(3, 1);
    let rank = |rank| checker(&hosts, rank).rank(rank, 3, Hosts::ROOT).start();
    let mut ranks = vec![rank(0), rank(1)];
    let status = || hosts.wireup(0, &format!("status --json {}", Hosts::ROOT)).finish().stdout;
    assert!(within(PATIENCE, || status().contains(r#""missing":[2]"#)), "{}", status());
    replace_address(&hosts, 1);
    ranks.push(rank(2));
    assert!(pass(ranks)[2].json()["links"].to_string().contains("10.77.0.102:"));
}

fn is_released() -> bool {
    Path::new(&std::env::var("RELEASED").unwrap()).exists()
}

/// Runs this test as a rank on each host, and `change` once all have said that they are ready for it.
fn change_in_mid_job(hosts: &Hosts, size: u32, change: impl FnOnce()) {
    let folder = tempfile::tempdir().unwrap();
    let released = folder.path().join("released");
    let rank =
        |host| with(with(this_test(hosts, host), "RELEASED", released.to_str().unwrap()), "WIREUP_TIMEOUT", "15");
    let mut ranks: Vec<Running> = start(Hosts::ROOT, (0..size).map(rank));
    ranks.iter_mut().for_each(|rank| rank.wait_for("ready for it"));
    change();
    std::fs::write(released, "").unwrap();
    finish_all(ranks).into_iter().for_each(|rank| _ = rank.expect(0));
}

/// Two ranks trade messages all through the change, and until `rails` are ready.
fn trade_until(rails: usize) {
    let group = Group::from_env().unwrap();
    let (me, peer) = (group.rank().0, Rank(1 - group.rank().0));
    let mut number = 0;
    let has_ended = within(PROMPT, || {
        let len = [100, 300_000][number as usize % 2];
        for turn in 0..2 {
            if turn == me {
                group.send(peer, Tag(0), &pattern(me, number, len)).unwrap();
            } else {
                assert!(**group.recv(peer, Tag(0)).unwrap().payload() == pattern(peer.0, number, len));
            }
        }
        number += 1;
        if number == 1 {
            println!("ready for it");
        }
        let is_done = is_released() && {
            let all = group.rails(peer);
            all.len() == rails && all.iter().all(|rail| rail.state == RailState::Ready)
        };
        group.allgather(&[is_done.into()]).unwrap().iter().all(|share| share[0] == 1)
    });
    assert!(has_ended, "{:#?}", group.rails(peer));
    group.barrier().unwrap();
    group.close().unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_second_nic_that_comes_up_in_mid_job_becomes_a_rail() {
    if is_rank() {
        return trade_until(2);
    }
    for late in 0..2 {
        let hosts = Hosts::new(2, 2);
        hosts.switch_sh(&format!("ip link set h{late}r1 down"));
        change_in_mid_job(&hosts, 2, || _ = hosts.switch_sh(&format!("ip link set h{late}r1 up")));
    }
}

fn replace_address(hosts: &Hosts, host: u32) {
    hosts.sh(host, &format!("ip addr del 10.77.0.{}/24 dev rail0", host + 1));
    hosts.sh(host, &format!("ip addr add 10.77.0.{}/24 dev rail0", host + 101));
}

#[test]
#[ignore = "needs root"]
fn the_address_of_the_only_rail_is_replaced_in_mid_job() {
    if is_rank() {
        return trade_until(1);
    }
    for host in 0..2 {
        let hosts = Hosts::new(2, 1);
        change_in_mid_job(&hosts, 2, || replace_address(&hosts, host));
    }
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_has_moved_is_found_by_one_that_never_had_a_link_to_it() {
    const SIZE: u32 = 8;
    const MOVED: Rank = Rank(5);
    if is_rank() {
        let group = Group::from_env().unwrap();
        assert!(group.rank() != Rank(2) || group.rails(MOVED).is_empty(), "the test needs a pair with no link");
        println!("ready for it");
        assert!(within(PATIENCE, is_released));
        if group.rank() == MOVED {
            (1..SIZE).for_each(|_| drop(group.recv(None, Tag(0)).unwrap()));
        } else {
            group.send(MOVED, Tag(0), b"found").unwrap();
        }
        group.barrier().unwrap();
        return group.close().unwrap();
    }
    let hosts = Hosts::new(SIZE, 1);
    change_in_mid_job(&hosts, SIZE, || replace_address(&hosts, MOVED.0));
}

/// Rank 0 listens and rank 1 connects. They trade a message before the change, if they are to be `early`, and after.
fn endpoints_trade(early: bool) {
    let mut endpoint = Endpoint::new(TcpTransport::builder().build().unwrap(), Config::default()).unwrap();
    let file = Path::new(&std::env::var("RELEASED").unwrap()).with_file_name("address");
    let drive = |endpoint: &mut Endpoint<TcpTransport>, done: &mut dyn FnMut(&mut Endpoint<TcpTransport>) -> bool| {
        assert!(within(PROMPT, || {
            endpoint.poll();
            done(endpoint)
        }));
    };
    let (mut listener, mut connection) = (None, None);
    if std::env::var("WIREUP_RANK").unwrap() == "0" {
        let (id, address) = endpoint.listen().unwrap();
        std::fs::write(file.with_extension("new"), address.as_bytes()).unwrap();
        std::fs::rename(file.with_extension("new"), &file).unwrap();
        listener = Some(id);
    } else {
        assert!(within(PATIENCE, || file.exists()));
        connection = Some(endpoint.connect(&Address::from_bytes(&std::fs::read(&file).unwrap()).unwrap()).unwrap());
    }
    let mut trade = |endpoint: &mut Endpoint<TcpTransport>| {
        drive(endpoint, &mut |endpoint| {
            connection = connection.or_else(|| endpoint.accept(listener?).unwrap());
            connection.is_some()
        });
        endpoint.post_send(connection.unwrap(), Tag(0), pattern(0, 0, 1000));
        let op = endpoint.post_recv(connection.unwrap(), Tag(0), None);
        drive(endpoint, &mut |endpoint| match endpoint.take(op) {
            Some(Completion::Received(message)) => **message.payload() == pattern(0, 0, 1000),
            Some(other) => panic!("{other:?}"),
            None => false,
        });
    };
    if early {
        trade(&mut endpoint);
    }
    println!("ready for it");
    drive(&mut endpoint, &mut |_| is_released());
    trade(&mut endpoint);
    endpoint.close();
    drive(&mut endpoint, &mut |endpoint| endpoint.is_closed());
}

#[test]
#[ignore = "needs root"]
fn endpoints_wait_for_a_late_carrier_and_a_late_address() {
    if is_rank() {
        return endpoints_trade(false);
    }
    let hosts = Hosts::new(2, 1);
    hosts.switch_sh("ip link set h0r0 down");
    hosts.sh(1, "ip addr flush dev rail0");
    change_in_mid_job(&hosts, 2, || {
        hosts.switch_sh("ip link set h0r0 up");
        hosts.sh(1, "ip addr add 10.77.0.2/24 dev rail0");
    });
}

#[test]
#[ignore = "needs root"]
fn endpoints_outlive_the_address_of_either() {
    if is_rank() {
        return endpoints_trade(true);
    }
    for host in 0..2 {
        let hosts = Hosts::new(2, 1);
        change_in_mid_job(&hosts, 2, || replace_address(&hosts, host));
    }
}
