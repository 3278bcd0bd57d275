//! The async API. All ranks are tasks on one thread, so a call that blocked it would stop the others and hang.

#[path = "group/support.rs"]
mod support;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use support::*;
use tokio::task::JoinSet;
use tokio::time::timeout;
use wireup_group::{ANY_RANK, ErrorKind, Operation, Rank, Reduction, Request, Tag};

#[tokio::test]
async fn a_ring_and_collectives_run_on_one_thread() {
    let mut tasks = JoinSet::new();
    for builder in builders(5).0 {
        tasks.spawn(async {
            let group = builder.join_async().await.unwrap();
            let me = group.rank().0;
            group.post_connect_all().await.unwrap();
            for (round, len) in [0, 8, 1 << 20].repeat(10).into_iter().enumerate() {
                let send = group.post_send(Rank((me + 1) % 5), TAG, pattern(round, len));
                let (sent, received) = tokio::join!(send, group.post_recv(Rank((me + 4) % 5), TAG, None));
                assert_eq!(sent.unwrap()[..], received.unwrap().payload()[..]);
                group.post_barrier().await.unwrap();
            }
            assert_eq!(group.post_allgather(&[me as u8]).await.unwrap().concat(), [0, 1, 2, 3, 4]);
            let sum = Operation::allreduce(Reduction::Sum);
            assert!(group.post_collective_in_place(&sum, vec![me; 1 << 20]).await.unwrap().output == vec![10; 1 << 20]);
            group.close_async().await.unwrap();
        });
    }
    timeout(PATIENCE, tasks.join_all()).await.unwrap();
}

#[tokio::test]
async fn a_cancelled_receive_loses_no_message() {
    let [a, b] = groups();
    let len = |i| if i % 10 == 3 { 4 << 20 } else { 16 };
    for i in 0..100 {
        // It is dropped a moment after its first poll: before its message has left, on the way, or once that is here.
        let mut early = b.post_recv(Rank(0), TAG, None);
        assert!(std::future::poll_fn(|context| Poll::Ready(pin!(&mut early).poll(context))).await.is_pending());
        let send = a.post_send(Rank(1), TAG, pattern(i, len(i)));
        tokio::time::sleep(Duration::from_millis(i as u64 % 3)).await;
        drop(early);
        let message = timeout(PATIENCE, b.post_recv(ANY_RANK, TAG, None)).await.unwrap();
        send.await.unwrap();
        let payload = message.unwrap().into_payload();
        assert!(payload.len() == len(i) && is_pattern(i, &payload), "message {i}");
    }
}

#[tokio::test]
async fn an_abort_wakes_futures() {
    let [a, b] = groups();
    let mut tasks = JoinSet::new();
    (0..100).for_each(|tag| drop(tasks.spawn(a.post_recv(Rank(1), Tag(tag), None))));
    assert!(timeout(MOMENT, tasks.join_next()).await.is_err());
    b.abort("enough");
    for result in timeout(PATIENCE, tasks.join_all()).await.unwrap() {
        assert_blames(&result.unwrap_err(), ErrorKind::Aborted, "1");
    }
}

#[tokio::test]
async fn dropping_a_join_stops_it() {
    let (mut builders, address) = builders(2);
    assert!(timeout(MOMENT, builders.remove(0).timeout(PATIENCE * 10).join_async()).await.is_err());
    eventually(|| std::net::TcpStream::connect(&address).is_err());
}

struct Calls<F>(F);

impl<F: Fn()> Wake for Calls<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

fn leave_pending<T>(request: &mut Request<T>, on_wake: impl Fn() + Send + Sync + 'static) {
    let waker = Waker::from(Arc::new(Calls(on_wake)));
    assert!(pin!(request).poll(&mut Context::from_waker(&waker)).is_pending());
}

fn count_wakes<T>(request: &mut Request<T>) -> Arc<AtomicU32> {
    let wakes = Arc::new(AtomicU32::new(0));
    let counter = wakes.clone();
    leave_pending(request, move || _ = counter.fetch_add(1, SeqCst));
    wakes
}

#[test]
fn a_future_of_any_kind_is_woken_only_when_it_is_ready() {
    let groups =
        each(builders(8).0.into_iter().enumerate(), |(rank, builder)| builder.manual(rank == 3).join().unwrap());
    // Rank 5 has no link to rank 3, which answers nothing until it is called.
    let (me, slow, busy) = (&groups[5], &groups[3], &groups[4]);
    let (mut link, mut mesh, mut barrier) = (me.post_connect(Rank(3)), me.post_connect_all(), me.post_barrier());
    let (mut ping, mut send) = (me.post_ping(Rank(3)), me.post_send(Rank(3), TAG, vec![0]));
    let mut receive = me.post_recv(Rank(3), TAG, None);
    let mut wakes = vec![count_wakes(&mut link), count_wakes(&mut mesh), count_wakes(&mut barrier)];
    wakes.extend([count_wakes(&mut ping), count_wakes(&mut send), count_wakes(&mut receive)]);
    let counts = |wakes: &[Arc<AtomicU32>]| wakes.iter().map(|count| count.load(SeqCst)).collect::<Vec<_>>();
    let chat = || {
        for _ in 0..20 {
            busy.send(Rank(5), TAG, b"other news").unwrap();
            me.recv(Rank(4), TAG).unwrap();
        }
    };
    chat();
    assert_eq!(counts(&wakes), [0; 6]);

    slow.send(Rank(5), TAG, b"").unwrap();
    each(groups.iter().filter(|group| group.rank() != Rank(5)), |group| group.barrier().unwrap());
    eventually(|| counts(&wakes) == [1; 6]);
    for mut request in [link, mesh, barrier] {
        assert!(request.test().unwrap().is_some());
    }
    assert!(send.test().unwrap().is_some() && receive.test().unwrap().is_some());

    // This one has its link, and waits only for the answer.
    let mut ping = me.post_ping(Rank(3));
    let wakes = [count_wakes(&mut ping)];
    chat();
    assert_eq!(counts(&wakes), [0]);
    eventually(|| {
        slow.progress(MOMENT);
        counts(&wakes) == [1]
    });
    assert!(ping.test().unwrap().is_some());
    run(groups, |_| {});
}

#[test]
fn a_failure_wakes_futures_of_every_kind() {
    let groups =
        each(builders(8).0.into_iter().enumerate(), |(rank, builder)| builder.manual(rank == 3).join().unwrap());
    let me = &groups[5];
    let mut requests = [me.post_connect(Rank(3)), me.post_connect_all(), me.post_barrier()];
    let (mut ping, mut wakes) = (me.post_ping(Rank(3)), Vec::from(requests.each_mut().map(count_wakes)));
    wakes.push(count_wakes(&mut ping));
    groups[4].abort("enough");
    eventually(|| wakes.iter().all(|count| count.load(SeqCst) == 1));
    requests.iter_mut().for_each(|request| assert_blames(&request.test().unwrap_err(), ErrorKind::Aborted, "4"));
    assert_blames(&ping.test().unwrap_err(), ErrorKind::Aborted, "4");
}

#[test]
fn a_waker_that_panics_or_uses_the_group_stops_no_other() {
    ends(|| {
        let [a, b] = groups();
        let a = Arc::new(a);
        let mut requests = [0, 1, 2].map(|_| a.post_recv(Rank(1), TAG, None));
        leave_pending(&mut requests[0], || std::panic::resume_unwind(Box::new(())));
        let inner = a.clone();
        leave_pending(&mut requests[1], move || inner.send(Rank(1), TAG, b"woken").unwrap());
        let wakes = count_wakes(&mut requests[2]);
        (0..3).for_each(|_| b.send(Rank(0), TAG, b"").unwrap());
        b.recv(Rank(0), TAG).unwrap();
        eventually(|| wakes.load(SeqCst) == 1);
    });
}
