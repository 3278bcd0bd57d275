//! A launcher that takes its time. The test binary is its own rank 0.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use wireup_group::{Builder, Error, ErrorKind, Group, InterfaceFilter, Rank, Secret, Tag};

use crate::common::{PATIENCE, clean};

const DELAY: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(8);
const AS_RANK: &str = "WIREUP_TEST_AS_RANK";

/// A PMI server whose barrier takes [`DELAY`]. It passes on what the rank puts.
fn serve(socket: &UnixStream, offers: &mpsc::Sender<String>) {
    let mut offer = "unknown".to_owned();
    for line in BufReader::new(socket).lines().map_while(Result::ok) {
        let answer = match line.split(' ').next().unwrap() {
            "cmd=init" => "response_to_init".to_owned(),
            "cmd=get_my_kvsname" => "my_kvsname kvsname=k".to_owned(),
            "cmd=put" => {
                offer = line.split_once("value=").unwrap().1.to_owned();
                "put_result".to_owned()
            }
            "cmd=barrier_in" => {
                thread::sleep(DELAY);
                offers.send(offer.clone()).unwrap();
                "barrier_out".to_owned()
            }
            "cmd=get" => format!("get_result value={offer}"),
            "cmd=finalize" => "finalize_ack".to_owned(),
            _ => panic!("{line}"),
        };
        writeln!(&mut &*socket, "cmd={answer} rc=0").unwrap();
    }
}

/// Runs the calling test again as rank 0 of two, where `root` gets the outcome of the join. Meanwhile `other` gets a
/// builder for rank 1, and its result is kept until rank 0 has ended.
fn under_slow_launcher<T>(root: impl FnOnce(Result<Group, Error>), other: impl FnOnce(Builder) -> T) {
    if std::env::var_os(AS_RANK).is_some() {
        return root(Builder::from_env().unwrap().interfaces(InterfaceFilter::loopback()).timeout(TIMEOUT).join());
    }
    let ((server, client), (offers, offered)) = (UnixStream::pair().unwrap(), mpsc::channel());
    thread::spawn(move || serve(&server, &offers));
    let root = clean(std::env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .envs([(AS_RANK, "1"), ("PMI_RANK", "0"), ("PMI_SIZE", "2"), ("PMI_FD", "0")])
        .stdin(OwnedFd::from(client))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let _other = offered.recv_timeout(PATIENCE).map(|offer| {
        let [_, secret, _, address, ..] = offer.split(',').collect::<Vec<_>>()[..] else { panic!("{offer}") };
        other(Builder::new().rank(Rank(1)).size(2).root(address).secret(Secret::new(secret)).timeout(TIMEOUT))
    });
    let printed = String::from_utf8(root.wait_with_output().unwrap().stdout).unwrap();
    assert!(printed.contains("1 passed"), "{printed}");
}

#[test]
fn the_wait_for_the_launcher_takes_nothing_from_the_deadline_of_close() {
    let root = |joined: Result<Group, Error>| {
        let group = joined.unwrap();
        // Too large to be delivered without a receive, which never comes.
        let _send = group.post_send(Rank(1), Tag(0), vec![0; 1 << 20]);
        let started = Instant::now();
        let error = group.close().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Undelivered, "{error}");
        // The job's clock may have been read a moment before this one.
        assert!(started.elapsed() > TIMEOUT - DELAY / 2, "gave up after {:?}: {error}", started.elapsed());
    };
    under_slow_launcher(root, Builder::join);
}

#[test]
fn the_wait_for_the_launcher_counts_towards_the_deadline_of_the_join() {
    let root = |joined: Result<Group, Error>| {
        let error = joined.unwrap_err();
        let quotes = |seconds| error.message().contains(&format!("within {seconds}s"));
        assert!(error.kind() == ErrorKind::Missing && (1..=(TIMEOUT - DELAY).as_secs()).any(quotes), "{error}");
    };
    under_slow_launcher(root, drop);
}
