//! A payload's owner is dropped without the lock, however its send ends, and may do anything.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use wireup_group::{EAGER_BYTES, Group, Payload, Rank, Tag};

use crate::support::*;

const LENS: [usize; 3] = [8, EAGER_BYTES, 1 << 20];

struct Owner<F: FnOnce()>(Vec<u8>, Option<F>);

impl<F: FnOnce()> AsRef<[u8]> for Owner<F> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl<F: FnOnce()> Drop for Owner<F> {
    fn drop(&mut self) {
        self.1.take().unwrap()();
    }
}

/// By way of `Bytes`, which hides from the group that there is an owner.
fn owned(len: usize, on_drop: impl FnOnce() + Send + 'static) -> Payload {
    bytes::Bytes::from_owner(Owner(vec![1; len], Some(on_drop))).into()
}

/// A payload whose owner holds a request of `group`, and uses it when dropped. The channel says when that is done.
fn using(group: &Group, len: usize) -> (Payload, Receiver<()>) {
    let (mut request, (done, dropped)) = (group.post_recv(Rank(1), Tag(99), None), channel());
    let on_drop = move || {
        _ = request.test();
        drop(request);
        done.send(()).unwrap();
    };
    (owned(len, on_drop), dropped)
}

#[test]
fn an_owner_may_use_the_group_when_its_forgotten_send_is_delivered() {
    ends(|| {
        let [a, b] = groups();
        for len in LENS {
            let (payload, dropped) = using(&a, len);
            drop(a.post_send(Rank(1), TAG, payload));
            b.recv(Rank(0), TAG).unwrap();
            dropped.recv().unwrap();
        }
    });
}

#[test]
fn an_owner_may_use_the_group_when_its_finished_send_is_dropped() {
    ends(|| {
        let [a, b] = groups();
        for (len, to) in LENS.into_iter().flat_map(|len| [(len, 1), (len, 9)]) {
            let (payload, dropped) = using(&a, len);
            let request = a.post_send(Rank(to), TAG, payload);
            if to == 1 {
                b.recv(Rank(0), TAG).unwrap();
                b.send(Rank(0), TAG, b"taken").unwrap();
                a.recv(Rank(1), TAG).unwrap();
            }
            drop(request);
            dropped.recv().unwrap();
        }
    });
}

#[test]
fn an_owner_may_use_the_group_when_a_failure_or_a_close_ends_its_send() {
    let endings: [fn(Group, Group) -> Option<Group>; 4] = [
        |a, _b| Some(a).inspect(|a| a.abort("enough")),
        |a, b| Some(a).inspect(|_| b.abort("enough")),
        |a, b| Some(a).inspect(|_| drop(b)),
        |a, _b| a.close_within(MOMENT).map_or(None, |()| panic!("nothing was received")),
    ];
    each(endings, |ending| {
        ends(move || {
            let [a, b] = groups_with(2, |builder| builder.budget_bytes(0)).try_into().unwrap();
            // With these ahead, even the smallest is still waiting for credit at the end.
            (0..100).for_each(|_| drop(a.post_send(Rank(1), TAG, vec![0; 1000])));
            let owners = LENS.map(|len| {
                let (payload, dropped) = using(&a, len);
                drop(a.post_send(Rank(1), TAG, payload));
                dropped
            });
            let _still_open = ending(a, b);
            owners.into_iter().for_each(|dropped| dropped.recv().unwrap());
        });
    });
}

#[test]
fn an_owner_may_use_the_group_when_the_transport_has_its_last_clone() {
    ends(|| {
        let join = |(rank, builder): (usize, wireup_group::Builder)| builder.manual(rank == 1).join().unwrap();
        let [a, b] = each(builders(2).0.into_iter().enumerate(), join).try_into().unwrap();
        let (payload, dropped) = using(&a, 256 << 20);
        // The receiver learns to ask for more than the sockets hold. Then it asks, and reads nothing.
        for _ in 0..4 {
            drop(a.post_send(Rank(1), TAG, payload.clone()));
            b.recv(Rank(0), TAG).unwrap();
        }
        let mut send = a.post_send(Rank(1), TAG, payload);
        a.send(Rank(1), Tag(0), b"announced").unwrap();
        b.recv(Rank(0), Tag(0)).unwrap();
        let _receive = b.post_recv(Rank(0), TAG, None);
        drop(b.post_send(Rank(0), Tag(0), &b"asked"[..]));
        a.recv(Rank(1), Tag(0)).unwrap();
        a.abort("enough");
        send.wait().unwrap_err();
        drop(send);
        dropped.recv().unwrap();
    });
}

#[test]
fn an_owner_that_panics_stops_neither_the_standby_thread_nor_other_owners() {
    ends(|| {
        let [a, b] = groups();
        for len in LENS {
            let (payload, dropped) = using(&a, len);
            let request = a.post_send(Rank(1), TAG, owned(len, || resume_unwind(Box::new(()))));
            // If the send is over already, the payload goes with its request, and the panic is this thread's.
            _ = catch_unwind(AssertUnwindSafe(|| drop(request)));
            drop(a.post_send(Rank(1), TAG, payload));
            (0..2).for_each(|_| drop(b.recv(Rank(0), TAG).unwrap()));
            dropped.recv().unwrap();
        }
        // Only the standby thread can serve this.
        let _send = a.post_send(Rank(1), TAG, vec![0; 1 << 20]);
        b.recv(Rank(0), TAG).unwrap();
    });
}

#[test]
fn an_owner_may_wait_on_the_group_whose_driver_drops_it() {
    ends(|| {
        let [a, b] = groups_with(2, |builder| builder.manual(true)).try_into().unwrap();
        let a = Arc::new(a);
        let inner = a.clone();
        let ask = move || {
            inner.send(Rank(1), Tag(1), b"the buffer is free").unwrap();
            inner.recv(Rank(1), Tag(1)).unwrap();
            inner.send(Rank(1), Tag(1), b"thanks").unwrap();
        };
        drop(a.post_send(Rank(1), TAG, owned(1 << 20, ask)));
        std::thread::scope(|scope| {
            scope.spawn(move || a.recv(Rank(1), TAG).unwrap());
            b.recv(Rank(0), TAG).unwrap();
            b.recv(Rank(0), Tag(1)).unwrap();
            b.send(Rank(0), Tag(1), b"noted").unwrap();
            b.recv(Rank(0), Tag(1)).unwrap();
            b.send(Rank(0), TAG, b"done").unwrap();
            b.close().unwrap();
        });
    });
}

#[test]
fn a_payload_that_is_shared_while_it_is_sent_comes_back_as_it_was_given() {
    let [a, b] = groups();
    let payload = Payload::from(vec![1; 1 << 20]);
    let (place, mut send) = (payload.as_ptr(), a.post_send(Rank(1), TAG, payload.clone()));
    drop(payload);
    b.recv(Rank(0), TAG).unwrap();
    let back = Vec::from(send.wait().unwrap());
    assert_eq!(back.as_ptr(), place);
}
