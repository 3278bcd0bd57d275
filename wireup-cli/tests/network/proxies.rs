//! A host whose every incoming connection is accepted by a proxy first, as in a service mesh.

use std::io::Read;
use std::net::{Ipv4Addr, Shutdown, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Duration;

use wireup_group::{Group, Rank, Tag};

use crate::common::{Hosts, Launch, Running, finish_all, within};
use crate::support::*;

const PROXY: &str = "NETWORK_TEST_PROXY";
const VICTIM: usize = 2;

/// Where a connection was going before it was redirected.
fn destination(near: &TcpStream) -> SocketAddrV4 {
    // SAFETY: the fields are plain integers, for which zero is valid.
    let mut to: libc::sockaddr_in = unsafe { std::mem::zeroed() };
    let (socket, mut len) = (near.as_raw_fd(), size_of_val(&to) as libc::socklen_t);
    // SAFETY: `to` is valid for `len` bytes.
    let status =
        unsafe { libc::getsockopt(socket, libc::SOL_IP, libc::SO_ORIGINAL_DST, (&raw mut to).cast(), &mut len) };
    assert_eq!(status, 0);
    SocketAddrV4::new(Ipv4Addr::from(u32::from_be(to.sin_addr.s_addr)), u16::from_be(to.sin_port))
}

fn pump(mut from: &TcpStream, mut to: &TcpStream) {
    let _ = std::io::copy(&mut from, &mut to);
    let _ = to.shutdown(Shutdown::Both);
}

/// Relays a connection. If nothing listens behind, it ends it in that `manner`.
fn relay(mut near: TcpStream, manner: &str) {
    match (TcpStream::connect(destination(&near)), manner) {
        (Ok(far), _) => std::thread::scope(|scope| {
            scope.spawn(|| pump(&far, &near));
            pump(&near, &far);
        }),
        // A socket that is dropped with unread bytes is reset.
        (Err(_), "reset") => drop(near.peek(&mut [0])),
        (Err(_), _) => {
            if manner == "close" {
                let _ = near.shutdown(Shutdown::Write);
            }
            let _ = near.read_to_end(&mut Vec::new());
        }
    }
}

/// Plays the proxy or a rank, if this process is one.
fn play(rank: impl FnOnce(Group)) -> bool {
    if let Ok(manner) = std::env::var(PROXY) {
        let listener = TcpListener::bind("10.77.0.2:15006").unwrap();
        println!("relaying");
        std::thread::scope(|scope| {
            for near in listener.incoming().take(10_000) {
                scope.spawn(|| relay(near.unwrap(), &manner));
            }
        });
    } else if is_rank() {
        let group = Group::from_env().unwrap();
        group.barrier().unwrap();
        println!("waiting");
        rank(group);
    }
    is_rank()
}

/// Three ranks that have passed a barrier, the last of them behind a proxy, and that proxy.
fn behind_a_proxy(hosts: &Hosts, manner: &str, peer_timeout: &str) -> (Vec<Running>, Running) {
    let proxy = with(this_test(hosts, 1), PROXY, manner).start();
    proxy.wait_for("relaying");
    hosts.sh(
        1,
        "sysctl -qw net.ipv6.conf.rail0.disable_ipv6=1
         nft 'add table ip mesh; add chain ip mesh in { type nat hook prerouting priority -100; }
         add rule ip mesh in iifname rail0 ip protocol tcp redirect to :15006'",
    );
    let rank = |host| with(this_test(hosts, host), "WIREUP_PEER_TIMEOUT", peer_timeout);
    let ranks = start(Hosts::ROOT, [0, 0, 1].map(rank));
    ranks.iter().for_each(|rank| rank.wait_for("waiting"));
    (ranks, proxy)
}

#[test]
#[ignore = "needs root"]
fn a_killed_rank_is_named_whatever_its_proxy_does_with_a_dial() {
    if play(|group| println!("ended: {}", group.recv(None, Tag(0)).unwrap_err())) {
        return;
    }
    for (manner, peer_timeout, words) in
        [("close", "60", "has died"), ("reset", "60", "has died"), ("hold", "2", "does not answer the hello")]
    {
        let hosts = Hosts::new(2, 1);
        let (mut ranks, _proxy) = behind_a_proxy(&hosts, manner, peer_timeout);
        ranks.remove(VICTIM).signal(libc::SIGKILL);
        assert!(within(PROMPT / 2, || ranks.iter().all(|rank| rank.stdout().contains("ended"))), "{manner}");
        for rank in finish_all(ranks) {
            assert!(!rank.expect(0).says("ended: rank 2 (").says(words).stdout.contains("MTU"));
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_is_stopped_and_loses_its_links_is_waited_for() {
    if play(|group| {
        if group.rank() == Rank(0) {
            assert!(within(PROMPT, || group.rails(Rank(2)).iter().any(|rail| rail.failures > 0)));
        }
        group.barrier().unwrap();
        group.close().unwrap();
    }) {
        return;
    }
    let hosts = Hosts::new(2, 1);
    let (mut ranks, _proxy) = behind_a_proxy(&hosts, "close", "30");
    ranks[VICTIM].signal(libc::SIGSTOP);
    hosts.sh(0, "ss -K dst 10.77.0.2");
    assert!(!within(Duration::from_secs(3), || !ranks[0].is_running()), "{}", ranks[0].stderr());
    ranks[VICTIM].signal(libc::SIGCONT);
    assert!(pass(ranks).iter().all(|rank| !rank.stderr.contains("MTU")));
}
