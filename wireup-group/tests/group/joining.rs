//! Meeting at the root.

use std::net::TcpListener;
use std::time::Duration;

use wireup_group::{Builder, ErrorKind, Notice, Rank, Secret};

use crate::support::*;

fn is_missing(notice: &Notice, ranks: &str) -> bool {
    matches!(notice, Notice::Joining { missing, .. } if missing.to_string() == ranks)
}

#[test]
fn every_rank_gets_the_same_roster() {
    let groups = groups::<5>();
    for (rank, group) in (0..).zip(&groups) {
        assert_eq!((group.rank(), group.size(), group.epoch()), (Rank(rank), 5, groups[0].epoch()));
        assert_eq!((group.local_rank(), group.local_size(), group.transport_name()), (rank, 5, "tcp"));
        assert_eq!(group.member(Rank(4)).unwrap().pid, std::process::id());
        assert!(group.member(Rank(5)).is_none());
    }
}

#[test]
fn ranks_meet_at_addresses_that_the_program_hands_on() {
    let rank = |rank| builder(rank, 2, "unused:1").interfaces(wireup_group::InterfaceFilter::loopback());
    assert_eq!(rank(1).root_addresses([]).join().unwrap_err().kind(), ErrorKind::Settings);
    let (sender, listening) = std::sync::mpsc::channel();
    let root = rank(0).root_addresses([]).on_notice(move |notice| {
        if let Notice::Listening { addresses, .. } = notice {
            sender.send(addresses.clone()).unwrap();
        }
    });
    let root = std::thread::spawn(|| root.join().unwrap());
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let addresses = [silent.local_addr().unwrap()].into_iter().chain(listening.recv().unwrap());
    let other = rank(1).root_addresses(addresses).join().unwrap();
    run(vec![root.join().unwrap(), other], |group| group.barrier().unwrap());
}

#[test]
fn the_root_assigns_ranks_in_order_of_arrival() {
    let (builders, address) = builders(6);
    let groups = std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for (arrival, builder) in builders.into_iter().enumerate() {
            threads.push(
                scope.spawn(move || if arrival == 0 { builder } else { builder.assigned_rank() }.join().unwrap()),
            );
            eventually(|| wireup_group::status(&address, None, PATIENCE).unwrap().present.len() == arrival + 1);
        }
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });
    assert_eq!(groups.iter().map(|group| group.rank().0).collect::<Vec<_>>(), [0, 1, 2, 3, 4, 5]);
    run(groups, |group| group.barrier().unwrap());
}

#[test]
fn ranks_wait_for_a_late_root() {
    let (_reserved, port) = reserved_port();
    let notices = Notices::default();
    each(0..4, |rank| {
        if rank == 0 {
            eventually(|| notices.any(|notice| matches!(notice, Notice::Listening { .. })));
            std::thread::sleep(Duration::from_secs(1));
        }
        let group = notices.record(builder(rank, 4, &format!("localhost:{port}"))).join().unwrap();
        group.barrier().unwrap();
    });
}

#[test]
fn every_rank_names_the_one_that_never_starts() {
    let hosts = ["a", "b", "c", "lost-host"].map(String::from).to_vec();
    each(builders(4).0.into_iter().take(3), |builder| {
        let notices = Notices::default();
        let error =
            notices.record(builder).expected_hosts(hosts.clone()).timeout(Duration::from_secs(4)).join().unwrap_err();
        assert_blames(&error, ErrorKind::Missing, "3");
        assert!(error.message().contains("lost-host"), "{error}");
        assert!(notices.any(|notice| is_missing(notice, "3")) && notices.warned("for rank 3 "));
    });
}

#[test]
fn a_root_that_never_starts_is_named_with_its_address() {
    let (_reserved, port) = reserved_port();
    let error = builder(1, 2, &format!("127.0.0.1:{port}")).timeout(MOMENT * 10).join().unwrap_err();
    assert_eq!(error.blamed().to_string(), "0");
    assert!(error.message().contains(&port.to_string()) && error.message().contains("refused"), "{error}");
}

#[test]
fn two_claims_to_one_rank_fail_at_once() {
    for rank in [0, 1] {
        let (mut builders, address) = builders(3);
        builders.truncate(rank as usize + 1);
        builders.push(builder(rank, 3, &address));
        each(builders, |builder| {
            let error = builder.join().unwrap_err();
            assert_blames(&error, ErrorKind::Conflict, &rank.to_string());
            assert_eq!(error.message().matches(&std::process::id().to_string()).count(), 2, "{error}");
        });
    }
}

#[test]
fn ranks_that_disagree_on_the_size_fail_at_once() {
    let (mut builders, address) = builders(17);
    builders.truncate(1);
    builders.push(builder(1, 23, &address));
    each(builders, |builder| {
        let error = builder.join().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Conflict, "{error}");
        assert!(["17", "23", "the builder"].iter().all(|word| error.message().contains(word)), "{error}");
    });
}

#[test]
fn strangers_are_refused_and_the_job_is_unharmed() {
    let (builders, address) = builders(2);
    let secret = || Secret::new("open sesame");
    let groups = each(builders, |builder| builder.secret(secret()).join().unwrap());
    let stranger = || builder(1, 2, &address).secret(secret());
    for stranger in
        [stranger(), stranger().job("other"), stranger().attempt("2"), stranger().secret(Secret::new("guess"))]
    {
        let error = stranger.timeout(Duration::from_secs(1)).join().unwrap_err();
        assert!(error.message().contains("refused") || error.kind() == ErrorKind::Refused, "{error}");
    }
    assert_eq!(wireup_group::status(&address, None, PATIENCE).unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(wireup_group::status(&address, Some(secret()), PATIENCE).unwrap().present.len(), 2);
    run(groups, |group| group.barrier().unwrap());
}

#[test]
fn many_groups_start_at_once_in_one_process() {
    let epochs = each(0..12u8, |job| {
        let groups = groups_with(3, |builder| builder);
        let epoch = groups[0].epoch();
        run(groups, |group| assert_eq!(group.allgather(&[job]).unwrap(), [[job]; 3]));
        epoch
    });
    assert_eq!(epochs.iter().collect::<std::collections::HashSet<_>>().len(), 12);
}

#[test]
fn a_job_restarts_at_once_on_a_fixed_port() {
    let (_reserved, port) = reserved_port();
    for _ in 0..10 {
        let groups = each(0..3, |rank| builder(rank, 3, &format!("127.0.0.1:{port}")).join().unwrap());
        run(groups, |group| group.barrier().unwrap());
    }
}

#[test]
fn a_root_port_that_another_program_holds_is_reported() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = holder.local_addr().unwrap().to_string();
    let error = builder(0, 2, &address).join().unwrap_err();
    assert_blames(&error, ErrorKind::Unavailable, "0");
    assert!(error.message().contains(&address), "{error}");
}

#[test]
fn the_root_takes_a_listener_that_is_already_bound() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let other = builder(1, 2, &listener.local_addr().unwrap().to_string());
    let groups = each([Builder::new().size(2).root_listener(listener), other], |builder| builder.join().unwrap());
    run(groups, |group| assert!(group.addresses().iter().all(|address| address.ip().is_loopback())));
}

#[test]
fn wrong_settings_are_refused_before_anything_starts() {
    let sound = || builder(1, 2, "127.0.0.1:1");
    let no_root = Builder::new().rank(Rank(1)).size(2);
    let wrong = [
        sound().size(0),
        sound().size(1),
        sound().root("a:b:c"),
        sound().root("127.0.0.1:0"),
        sound().timeout(Duration::ZERO),
    ];
    for builder in wrong.into_iter().chain([Builder::new(), no_root]) {
        assert_eq!(builder.join().unwrap_err().kind(), ErrorKind::Settings);
    }
    Builder::new().size(1).timeout(Duration::MAX).join().unwrap().close().unwrap();
}

#[test]
fn a_callback_that_panics_stops_nothing() {
    let panics = |_: &Notice| std::panic::resume_unwind(Box::new(()));
    run(groups_with(2, |builder| builder.on_notice(panics)), |group| group.barrier().unwrap());
}

#[test]
fn a_large_group_is_told_who_is_missing_once_arrivals_pause() {
    let (mut builders, _) = builders(140);
    let last = builders.remove(77);
    let notices: Vec<_> = builders.iter().map(|_| Notices::default()).collect();
    let builders = builders.into_iter().zip(&notices).map(|(builder, notices)| Some(notices.record(builder)));
    let last = std::sync::Mutex::new(Some(last));
    let groups = each(builders.chain([None]), |builder| {
        let builder = builder.unwrap_or_else(|| {
            eventually(|| notices.iter().all(|notices| notices.any(|notice| is_missing(notice, "77"))));
            last.lock().unwrap().take().unwrap()
        });
        builder.join().unwrap()
    });
    // From this root, a broadcast needs links that are not control links.
    run(groups, |group| assert_eq!(group.broadcast(Rank(77), &group.rank().0.to_le_bytes()).unwrap(), [77, 0, 0, 0]));
}

#[test]
fn a_transport_of_the_callers_own_carries_the_messages() {
    let own =
        |builder: wireup_group::Builder| builder.shared_memory(false).transport_with(wireup_shm::ShmTransport::open);
    run(groups_with(2, own), |group| {
        let (peer, mut theirs) = (other(group), vec![0u8; 100_000]);
        group.send_recv((peer, TAG, &pattern(1, 100_000)), (peer, TAG, &mut theirs)).unwrap();
        assert!(is_pattern(1, &theirs));
        assert_eq!((group.transport_name(), &*group.rails(peer)[0].device), ("shm", "shm"));
        group.barrier().unwrap();
    });
}
