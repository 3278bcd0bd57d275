//! Delivery: sizes, order, buffers, limits and the budget.

use wireup_group::{
    ANY_RANK, Buffer, Builder, EAGER_BYTES, ErrorKind, MAX_HEADER_BYTES, Payload, RailState, Rank, Tag,
};

use crate::support::*;

const SIZES: [usize; 11] =
    [0, 1, 8, 65, 4096, EAGER_BYTES - 1, EAGER_BYTES, EAGER_BYTES + 1, 3, 1 << 20, (5 << 20) + 1];

#[test]
fn every_size_arrives_intact_and_in_order() {
    ranks(2, |group| {
        let mut buffer = Buffer::zeroed(6 << 20);
        for (i, len) in SIZES.into_iter().cycle().take(SIZES.len() * 4).enumerate() {
            let header = pattern(i, i * 37 % (MAX_HEADER_BYTES + 1));
            match (group.rank().0, i % 2) {
                (0, _) if i % 4 < 2 => group.send_with_header(Rank(1), TAG, &header, &pattern(i, len)).unwrap(),
                (0, _) => drop(group.post_send_with_header(Rank(1), TAG, &header, pattern(i, len))),
                (_, 0) => {
                    let message = group.recv(Rank(0), TAG).unwrap();
                    assert_eq!((message.header(), message.payload().len()), (&header[..], len));
                    assert!(is_pattern(i, message.payload()));
                }
                _ => {
                    let envelope = group.recv_into(ANY_RANK, TAG, &mut buffer).unwrap();
                    assert_eq!((envelope.source(), envelope.header(), buffer.len()), (Rank(0), &header[..], len));
                    assert!(is_pattern(i, &buffer));
                }
            }
        }
    });
}

#[test]
fn both_ranks_post_a_gibibyte_before_either_receives() {
    let payload = Payload::from(pattern(1, 1 << 30));
    let [a, b] = groups();
    let mut sends = [&a, &b].map(|group| group.post_send(other(group), TAG, payload.clone()));
    for group in [&a, &b] {
        let message = group.recv(other(group), TAG).unwrap();
        assert!(message.payload()[..] == payload[..]);
    }
    for send in &mut sends {
        assert_eq!(send.wait().unwrap().as_ptr(), payload.as_ptr());
    }
}

#[test]
fn threads_send_and_receive_at_once() {
    ranks(2, |group| {
        each(0..8, |thread| {
            let tag = Tag(thread / 2);
            for i in 0..200 {
                let len = if i % 50 == 7 { 300_000 } else { i * 13 };
                if thread % 2 == 0 {
                    group.send(other(group), tag, &pattern(i + tag.0 as usize, len)).unwrap();
                } else {
                    let message = group.within(PATIENCE).recv(other(group), tag).unwrap();
                    assert_eq!(message.payload().len(), len);
                    assert!(is_pattern(i + tag.0 as usize, message.payload()));
                }
            }
        });
    });
}

#[test]
fn all_ranks_dial_each_other_at_once() {
    for _ in 0..5 {
        ranks(8, |group| {
            let peers = || (0..8).map(Rank).filter(|&peer| peer != group.rank());
            for i in 0..20 {
                peers().for_each(|peer| group.send(peer, TAG, &[i]).unwrap());
            }
            for peer in peers() {
                (0..20).for_each(|i| assert_eq!(group.recv(peer, TAG).unwrap().payload()[..], [i]));
                assert_eq!(group.rails(peer).iter().filter(|rail| rail.state == RailState::Ready).count(), 1);
            }
            group.barrier().unwrap();
            assert_eq!(group.within(MOMENT / 10).recv(ANY_RANK, TAG).unwrap_err().kind(), ErrorKind::TimedOut);
            group.barrier().unwrap();
        });
    }
}

#[test]
fn a_rank_sends_to_itself() {
    let [group] = groups();
    for len in SIZES {
        let mut send = group.post_send(Rank(0), TAG, pattern(len, len));
        assert_eq!(group.within(PATIENCE).recv(Rank(0), TAG).unwrap().payload()[..], pattern(len, len));
        send.wait_timeout(PATIENCE).unwrap();
    }
    group.send(Rank(0), TAG, b"borrowed").unwrap();
    assert_eq!(group.recv(ANY_RANK, TAG).unwrap().source(), Rank(0));
}

#[test]
fn one_past_a_limit_is_refused_and_the_group_stays_usable() {
    const LIMIT: usize = 100_000;
    let groups = groups_with(2, |builder| builder.max_message_bytes(LIMIT));
    let (a, b) = (&groups[0], &groups[1]);
    assert_eq!(a.send(Rank(1), TAG, &[0; LIMIT + 1]).unwrap_err().kind(), ErrorKind::TooLarge);
    assert_eq!(a.broadcast(Rank(0), &[0; LIMIT + 1]).unwrap_err().kind(), ErrorKind::TooLarge);
    assert_eq!(
        a.send_with_header(Rank(1), TAG, &[0; MAX_HEADER_BYTES + 1], &[]).unwrap_err().kind(),
        ErrorKind::TooLarge
    );
    let mut refused = a.post_send(Rank(1), TAG, vec![0; LIMIT + 1]);
    assert_eq!(refused.test().unwrap_err().kind(), ErrorKind::TooLarge);
    assert_eq!(refused.reclaim().unwrap().len(), LIMIT + 1);

    assert_eq!(a.send(Rank(2), TAG, &[]).unwrap_err().kind(), ErrorKind::Usage);
    assert_eq!(a.recv(Rank(2), TAG).unwrap_err().kind(), ErrorKind::Usage);
    assert_eq!(a.connect(Rank(2)).unwrap_err().kind(), ErrorKind::Usage);
    assert_eq!(a.broadcast(Rank(2), &[]).unwrap_err().kind(), ErrorKind::Usage);

    let mut send = a.post_send(Rank(1), TAG, vec![1; LIMIT]);
    assert_eq!(b.recv(Rank(0), TAG).unwrap().payload().len(), LIMIT);
    send.wait().unwrap();
    assert_eq!(send.wait().unwrap_err().kind(), ErrorKind::Usage);
    run(groups, |group| group.barrier().unwrap());
}

#[test]
fn a_message_that_does_not_fit_waits_for_a_larger_buffer() {
    let [a, b] = groups();
    for len in [100, 1 << 20] {
        let mut send = a.post_send(Rank(1), TAG, pattern(2, len));
        let mut buffer = Buffer::zeroed(len - 1);
        assert_eq!(b.recv_into(Rank(0), TAG, &mut buffer).unwrap_err().kind(), ErrorKind::BufferTooSmall);
        assert_eq!(buffer.capacity(), len - 1);
        let mut buffer = b.allocate(len).unwrap();
        let place = buffer.as_ptr();
        b.recv_into(Rank(0), TAG, &mut buffer).unwrap();
        assert!(buffer.as_ptr() == place && buffer.len() == len && is_pattern(2, &buffer));
        send.wait().unwrap();
    }
}

#[test]
fn a_large_unread_message_blocks_no_other_tag() {
    let [a, b] = groups();
    let mut large = a.post_send(Rank(1), Tag(1), vec![1; 128 << 20]);
    a.send(Rank(1), Tag(2), b"small").unwrap();
    assert_eq!(&b.within(PATIENCE).recv(Rank(0), Tag(2)).unwrap().payload()[..], b"small");
    assert!(large.test().unwrap().is_none() && b.unmatched_bytes() < 1 << 20);
    assert_eq!(b.recv(Rank(0), Tag(1)).unwrap().payload().len(), 128 << 20);
    large.wait().unwrap();
}

#[test]
fn deadlines_and_cancellations_lose_nothing() {
    let [a, b] = groups();
    assert_blames(&b.within(MOMENT).recv(Rank(0), TAG).unwrap_err(), ErrorKind::TimedOut, "0");
    let mut buffer = Buffer::zeroed(64 << 20);
    let place = buffer.as_ptr();
    assert_blames(&b.within(MOMENT).recv_into(Rank(0), TAG, &mut buffer).unwrap_err(), ErrorKind::TimedOut, "0");

    let mut cancelled = b.post_recv(Rank(0), TAG, buffer);
    assert_eq!(cancelled.wait_timeout(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(cancelled.cancel());
    assert_eq!(cancelled.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    let mut buffer = cancelled.reclaim().unwrap();
    assert_eq!(buffer.as_ptr(), place);

    // This receive has its message, and is then dropped.
    let dropped = b.post_recv(Rank(0), TAG, None);
    [(TAG, 1), (TAG, 2), (Tag(0), 3)].into_iter().for_each(|(tag, byte)| a.send(Rank(1), tag, &[byte]).unwrap());
    b.recv(Rank(0), Tag(0)).unwrap();
    drop(dropped);
    [1, 2].into_iter().for_each(|byte| assert_eq!(b.recv(Rank(0), TAG).unwrap().payload()[..], [byte]));

    // These deadlines pass while the message is on its way.
    let mut send = a.post_send(Rank(1), TAG, pattern(3, 64 << 20));
    eventually(|| b.within(MOMENT / 50).recv_into(Rank(0), TAG, &mut buffer).is_ok());
    assert!(buffer.len() == 64 << 20 && is_pattern(3, &buffer));
    send.wait().unwrap();
}

#[test]
fn both_ranks_send_a_large_borrowed_message_first() {
    ranks(2, |group| {
        group.within(PATIENCE).send(other(group), TAG, &pattern(5, 16 << 20)).unwrap();
        assert!(group.within(PATIENCE).recv(other(group), TAG).unwrap().payload()[..] == pattern(5, 16 << 20));
    });
}

#[test]
fn a_receiver_that_takes_nothing_from_127_senders_keeps_its_budget_and_passes_barriers() {
    const BUDGET: usize = 4 << 20;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        rustix::process::Rlimit { current: limit.maximum, ..limit }
    })
    .unwrap();
    run(groups_with(128, |builder| builder.budget_bytes(BUDGET)), |group| {
        let mut sent = 0u32;
        if group.rank() != Rank(0) {
            group.connect(Rank(0)).unwrap();
            let error = loop {
                match group.within(MOMENT * 10).send(Rank(0), TAG, &sent.to_le_bytes().repeat(1024)) {
                    Ok(()) => sent += 1,
                    Err(error) => break error,
                }
                assert!(sent < 10_000, "nothing pushes back");
            };
            assert_blames(&error, ErrorKind::TimedOut, "0");
        }
        group.barrier().unwrap();
        let counts = group.allgather(&sent.to_le_bytes()).unwrap();
        if group.rank() == Rank(0) {
            assert!((BUDGET / 8..=BUDGET).contains(&group.unmatched_bytes()), "{}", group.unmatched_bytes());
            for (peer, count) in (0..).zip(counts) {
                for i in 0..u32::from_le_bytes(count.try_into().unwrap()) {
                    let message = group.within(PATIENCE).recv(Rank(peer), TAG).unwrap();
                    assert_eq!(message.payload()[..], i.to_le_bytes().repeat(1024));
                }
            }
        }
        group.barrier().unwrap();
        assert_eq!(group.unmatched_bytes(), 0);
    });
}

#[test]
fn a_wait_that_the_budget_blocks_says_so() {
    let groups = groups_with(2, |builder| builder.budget_bytes(1 << 20));
    let sends: Vec<_> = (0..1000).map(|_| groups[0].post_send(Rank(1), TAG, vec![0; 4096])).collect();
    let mut last = groups[0].post_send(Rank(1), Tag(0), vec![0; 4096]);
    eventually(|| last.wait_timeout(MOMENT).unwrap_err().message().contains("budget"));
    eventually(|| groups[1].within(MOMENT).recv(Rank(0), Tag(0)).unwrap_err().message().contains("budget"));
    sends.iter().for_each(|_| drop(groups[1].recv(Rank(0), TAG).unwrap()));
    groups[1].recv(Rank(0), Tag(0)).unwrap();
}

#[test]
fn copies_keep_one_bound_whatever_their_tags_and_the_wait_names_it() {
    const LEN: usize = 100_000;
    for manual in [false, true] {
        let join = |(rank, builder): (usize, Builder)| {
            builder.manual(manual && rank == 0).copy_budget_bytes(10 * LEN).join().unwrap()
        };
        let groups = each(builders(3).0.into_iter().enumerate(), join);
        let sender = &groups[0];
        sender.connect_all().unwrap();
        // In manual mode, a send that has been announced when it times out counts as sent.
        let send = |to, tag| sender.within(MOMENT).send(Rank(to), Tag(tag), &pattern(tag as usize, LEN));
        (0..10).for_each(|tag| send(1, tag).unwrap());
        let error = send(1, 10).unwrap_err();
        assert_blames(&error, ErrorKind::TimedOut, "1");
        assert!(error.message().contains("copy_budget_bytes"), "{error}");
        assert!(!sender.try_send(Rank(1), TAG, &[0; LEN]).unwrap());
        // One slow receiver holds up no other.
        send(2, 0).unwrap();
        assert_blames(&send(2, 1).unwrap_err(), ErrorKind::TimedOut, "2");

        run(groups, |group| match group.rank().0 {
            0 => (10..30).for_each(|tag| group.send(Rank(1), Tag(tag), &pattern(tag as usize, LEN)).unwrap()),
            1 => (0..30)
                .for_each(|tag| assert!(is_pattern(tag as usize, group.recv(Rank(0), Tag(tag)).unwrap().payload()))),
            _ => drop(group.recv(Rank(0), Tag(0)).unwrap()),
        });
    }
}

#[test]
fn a_large_send_that_is_refused_keeps_no_room_for_copies() {
    for manual in [false, true] {
        let group = groups_with(1, |builder| builder.manual(manual).copy_budget_bytes(0)).remove(0);
        let refused = group.send_with_header(Rank(0), TAG, &[0; MAX_HEADER_BYTES + 1], &[0; 100_000]);
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::TooLarge);
        assert!(group.try_send(Rank(0), TAG, &[0; 100_000]).unwrap());
        group.recv(Rank(0), TAG).unwrap();
    }
}

#[test]
fn a_mesh_is_pinged_and_tested_rail_by_rail() {
    ranks(5, |group| {
        group.connect_all().unwrap();
        for peer in (0..5).map(Rank).filter(|&peer| peer != group.rank()) {
            drop(group.post_send(peer, TAG, pattern(peer.index(), 100_000)));
        }
        for peer in (0..5).map(Rank).filter(|&peer| peer != group.rank()) {
            let rails = group.post_ping(peer).wait_timeout(PATIENCE).unwrap();
            let rail = rails.iter().find(|rail| rail.state == RailState::Ready).unwrap();
            let device = if has_shared_memory() { "shm" } else { "lo" };
            assert!(rail.rtt.is_some() && (rail.device == device || group.transport_name() != "tcp"));
            let message = group.post_recv_on(peer, TAG, None, rail.rail).wait().unwrap();
            assert!(is_pattern(group.rank().index(), message.payload()));
        }
        group.barrier().unwrap();
    });
}
