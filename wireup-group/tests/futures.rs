//! The async API. All ranks are tasks on one thread, so a call that blocked it would stop the others and hang.

#[path = "group/support.rs"]
mod support;

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use support::*;
use tokio::task::JoinSet;
use tokio::time::timeout;
use wireup_group::{ANY_RANK, ErrorKind, Rank, Tag};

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
