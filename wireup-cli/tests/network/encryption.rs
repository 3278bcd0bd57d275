//! What someone on the path sees of a job, and what becomes of ranks that disagree on encryption.

use std::io::Read;
use std::process::Command;
use std::time::Duration;

use socket2::{Domain, Protocol, Socket, Type};
use wireup_agent::{Access, Agent, Blob, Block, Direction};
use wireup_group::{Group, Rank, Reduction, Tag};

use crate::common::{Hosts, Launch, finish_all};
use crate::support::*;

const SECRET: &str = "0123456789abcdef0123456789abcdef";
/// Each is repeated so often that a packet holds it whole.
const MARKS: [&str; 6] = ["JOB-NAME", "A-HEADER", "SMALLMSG", "LARGEMSG", "A-VECTOR", "KV-BLOCK"];

fn keyed(command: Command, encryption: &str) -> Command {
    with(with(with(command, "WIREUP_SECRET", SECRET), "WIREUP_ENCRYPTION", encryption), "WIREUP_JOB", MARKS[0])
}

fn exchange() {
    let (group, agent) = (Group::from_env().unwrap(), Agent::from_env().unwrap());
    let (peer, [_, header, small, large, vector, block]) = (Rank(1 - group.rank().0), MARKS.map(str::as_bytes));
    for payload in [small.repeat(4), large.repeat(20_000)] {
        group.send_with_header(peer, Tag(0), &header.repeat(4), &payload).unwrap();
        assert!(**group.recv(peer, Tag(0)).unwrap().payload() == payload);
    }
    group.allreduce_in_place(&mut vector.repeat(1000), Reduction::Max).unwrap();
    let region = agent.register(block.repeat(10_000), Access::Read).unwrap();
    let blobs = group.allgather(&agent.export([&region]).unwrap().to_bytes()).unwrap();
    let blob = Blob::from_bytes(&blobs[peer.index()]).unwrap();
    let blocks = [Block::new(region.at(0), blob.regions()[0].at(40_000), 40_000)];
    agent.add_remote(&blob).unwrap().prepare(Direction::Read, blocks).unwrap().post().unwrap().wait().unwrap();
    // The answer has the job's name.
    let root = std::env::var("WIREUP_ROOT").unwrap();
    Command::new(crate::common::WIREUP).args(["status", &root]).finish().expect(0).says(MARKS[0]);
    group.barrier().unwrap();
    group.close().unwrap();
}

/// Prints the marks that cross this host's interfaces until the cue.
fn capture() {
    let all = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
    let (mut socket, mut frame) = (Socket::new(Domain::PACKET, Type::RAW, Some(all)).unwrap(), vec![0; 1 << 17]);
    socket.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    socket.set_recv_buffer_size(4 << 20).unwrap();
    println!("capturing");
    let mut seen = Vec::new();
    loop {
        match socket.read(&mut frame) {
            Ok(len) => seen.extend_from_slice(&frame[..len]),
            Err(_) if cue("stop").exists() => break,
            Err(_) => {}
        }
    }
    let text = String::from_utf8_lossy(&seen);
    assert!(seen.len() > 200_000, "only {} bytes were captured", seen.len());
    println!("found {:?}", MARKS.into_iter().filter(|mark| text.contains(mark)).collect::<Vec<_>>());
}

#[test]
#[ignore = "needs root"]
fn a_capture_holds_payloads_headers_and_the_jobs_name_only_with_encryption_off() {
    if is_rank() {
        return if std::env::var_os("WIREUP_RANK").is_some() { exchange() } else { capture() };
    }
    for (encryption, found) in [("off", &MARKS[..]), ("on", &[])] {
        let (hosts, cues) = (Hosts::shaped(2, 2, "50mbit"), Cues::new());
        let capture = cues.for_rank(this_test(&hosts, 1)).start();
        capture.wait_for("capturing");
        pass(start(Hosts::ROOT, (0..2).map(|host| keyed(this_test(&hosts, host), encryption))));
        cues.give("stop");
        capture.finish().expect(0).says(&format!("found {found:?}"));
    }
}

#[test]
#[ignore = "needs root"]
fn ranks_that_disagree_fail_at_once_with_both_values() {
    let hosts = Hosts::new(3, 1);
    for [root, odd] in [["on", "off"], ["off", "on"]] {
        let rank = |host, encryption| keyed(hosts.wireup(host, "check"), encryption).rank(host, 3, Hosts::ROOT).start();
        for ended in finish_all([rank(0, root), rank(2, odd)]) {
            let ended = ended.expect(1);
            ended.says("ranks disagree on the encryption: rank 2").says(&format!("has {odd}, from WIREUP_ENCRYPTION"));
            assert!(ended.says(&format!("has {root}, from WIREUP_ENCRYPTION")).took < PROMPT);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_stranger_is_told_why_and_fails_nobody() {
    let hosts = Hosts::new(2, 1);
    let rank = |host, encryption| keyed(hosts.wireup(host, "check"), encryption);
    let root = rank(0, "on").rank(0, 2, Hosts::ROOT).start();
    let other = "another secret that is long enough";
    for (encryption, secret, reason) in [
        ("on", other, "the secrets differ"),
        ("off", other, "the secrets differ"),
        ("off", "", "the listener has WIREUP_ENCRYPTION=on, and the dialler has it off"),
    ] {
        let mut stranger = with(with(rank(1, encryption), "WIREUP_SECRET", secret), "WIREUP_TIMEOUT", "2");
        stranger.rank(1, 2, Hosts::ROOT).finish().expect(1).says(reason);
    }
    for secret in ["", "fifteen letters"] {
        let mut rank = with(rank(1, "on"), "WIREUP_SECRET", secret);
        rank.rank(1, 2, Hosts::ROOT).finish().expect(2).says("at least 16 bytes").says("openssl rand -hex 32");
    }
    // An operator who has the secret need not know the setting.
    keyed(hosts.wireup(1, &format!("status {}", Hosts::ROOT)), "off").finish().says(MARKS[0]);
    rank(1, "on").rank(1, 2, Hosts::ROOT).finish().expect(0);
    root.finish().expect(0);
}
