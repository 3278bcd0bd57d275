//! Verdicts and screens for made-up reports, at sizes and with faults that are awkward to stage.

use wireup_group::{Error, ErrorKind};

use super::digest::Digest;
use super::gate::Gate;
use super::hosts::{Hosts, Witness};
use super::report::{BadPeer, BadRail, Link, Nic, NicState, Report, Trouble};
use super::run::Run;
use super::speed::Speeds;
use super::summary::{Setting, Summary};
use super::verdict::judge;
use crate::screen::Screen;

struct Job(Vec<Witness>);

fn nic(name: &str, address: Option<[u8; 4]>) -> Nic {
    Nic { name: name.into(), subnets: address.map(|ip| (ip.into(), 16)).into_iter().collect(), state: NicState::Up }
}

impl Job {
    /// Sound hosts with the rails `rail0` and so on, each with a round trip of 20 us and a rate of 1 Gbit/s.
    fn new(hosts: u32, ranks_per_host: u32, rails: u32) -> Job {
        let size = hosts * ranks_per_host;
        let witness = |rank: u32| {
            let link = |peer, device| Link { peer, device, peer_device: device, rtt_us: Some(20.0), rate: None };
            let peers = (0..size).filter(|&peer| peer != rank);
            let host = rank / ranks_per_host;
            let report = Report {
                devices: (0..rails).map(|rail| format!("rail{rail}")).collect(),
                links: peers.flat_map(|peer| (0..rails).map(move |rail| link(peer, rail))).collect(),
                nics: (0..rails)
                    .map(|rail| nic(&format!("rail{rail}"), Some([10, rail as u8, 0, host as u8])))
                    .collect(),
                ..Report::default()
            };
            Witness {
                host: format!("n{host}"),
                address: Some(format!("10.0.0.{host}")),
                network: Some(host.into()),
                report: Some(report),
                ..Witness::default()
            }
        };
        Job((0..size).map(witness).collect())
    }

    fn each_link(&mut self, mut change: impl FnMut(u32, &mut Link)) {
        for (rank, witness) in (0..).zip(&mut self.0) {
            witness.report.iter_mut().flat_map(|report| &mut report.links).for_each(|link| change(rank, link));
        }
    }

    /// Takes away `rail`, or every rail, between the ranks that `is_hit` picks in either order.
    fn cut(&mut self, rail: Option<u32>, trouble: Trouble, is_hit: impl Fn(u32, u32) -> bool) {
        let size = self.0.len() as u32;
        for (rank, report) in (0..).zip(&mut self.0).filter_map(|(rank, w)| Some((rank, w.report.as_mut()?))) {
            let is_hit = |peer| peer != rank && (is_hit(rank, peer) || is_hit(peer, rank));
            report.links.retain(|link| !is_hit(link.peer) || rail.is_some_and(|rail| rail != link.device));
            for peer in (0..size).filter(|&peer| is_hit(peer)) {
                match rail.map(|rail| format!("rail{rail}")) {
                    None => report.bad_peers.push(BadPeer { peer, trouble, reason: "why".into() }),
                    Some(device) => report.bad_rails.push(BadRail {
                        peer,
                        peer_device: device.clone(),
                        device,
                        peer_address: format!("@{peer}"),
                        problem: "why".into(),
                    }),
                }
            }
        }
    }

    /// Makes `rail1` of a rank carry nothing and draw no complaint, and changes what the rank says of its NICs.
    fn unplug(mut self, rank: u32, change: impl FnOnce(&mut Vec<Nic>)) -> Job {
        for (near, report) in (0..).zip(&mut self.0).filter_map(|(near, w)| Some((near, w.report.as_mut()?))) {
            report.links.retain(|link| link.device != 1 || near != rank && link.peer != rank);
        }
        change(&mut self.0[rank as usize].report.as_mut().unwrap().nics);
        self
    }

    fn error(&self, strict: bool) -> Error {
        judge(&self.0, &Hosts::new(&self.0), Gate { strict, ..Gate::default() }).failure.expect("it passed").error()
    }

    fn screen(&self, columns: Option<usize>) -> String {
        let hosts = Hosts::new(&self.0);
        let verdict = judge(&self.0, &hosts, Gate::default());
        let error = verdict.failure.as_ref().map(|failure| failure.error());
        let summary =
            Summary { witnesses: &self.0, hosts: &hosts, verdict: &verdict, speeds: Speeds::new(&self.0, &hosts) };
        let mut screen = Screen::new(columns, false);
        summary.draw(&mut screen, &Setting { transport: "tcp".into(), ..Setting::default() }, &[], error.as_ref());
        screen.finish()
    }

    fn warnings(&self) -> Vec<String> {
        self.screen(None).lines().filter_map(|line| Some(line.strip_prefix("warning: ")?.to_owned())).collect()
    }
}

fn told(error: Error) -> (String, String) {
    (error.to_string(), error.blamed().to_string())
}

#[test]
fn a_sound_job_passes_with_no_warning() {
    let job = Job::new(4, 2, 2);
    assert!(job.screen(None).starts_with("OK: 8 ranks on 4 hosts, 56 links verified over tcp\n"));
    assert_eq!(job.warnings(), [""; 0]);
}

#[test]
fn one_bad_host_is_that_host_and_not_its_pairs() {
    let mut job = Job::new(16, 4, 1);
    job.cut(None, Trouble::NoPath, |a, b| a / 4 == 5 && b / 4 != 5);
    let finding = "no path between host n5 (ranks 20-23) and all 15 other hosts: why";
    assert_eq!(told(job.error(false)), (finding.into(), "20-23".into()));
    assert!(job.screen(None).starts_with(&format!("FAILED: {finding}\n")));

    job.0[20..24].iter_mut().for_each(|witness| witness.report = None);
    assert_eq!(told(job.error(false)), ("host n5 (ranks 20-23) cannot be reached: why".into(), "20-23".into()));
}

#[test]
fn one_bad_rank_does_not_condemn_its_host() {
    for hosts in [1, 4] {
        let mut job = Job::new(hosts, 4, 1);
        job.cut(None, Trouble::NoPath, |a, _| a == 2);
        let (message, blamed) = told(job.error(false));
        assert!(message.starts_with("no path between rank 2 (host n0) and all 3 other"), "{message}");
        assert_eq!(blamed, "2");
    }
}

#[test]
fn every_fault_is_found_in_one_run() {
    let mut job = Job::new(8, 1, 2);
    job.0[6].report = None;
    job.cut(None, Trouble::Dead, |a, _| a == 6);
    job.cut(None, Trouble::NoPath, |a, b| (a, b) == (1, 2));
    job.cut(Some(1), Trouble::NoPath, |a, _| a == 4);
    assert_eq!(job.error(false).kind(), ErrorKind::PeerFailed);
    let findings = "why; no path between rank 1 (host n1) and rank 2 (host n2): why";
    assert_eq!(told(job.error(false)), (findings.into(), "1-2, 6".into()));
    assert_eq!(job.warnings(), ["rail1 of host n4 (rank 4) is unusable to 6 of the 7 other hosts (to @4): why"]);
}

#[test]
fn a_lone_bad_link_is_put_down_to_the_end_that_also_lacks_a_path_to_a_good_host() {
    let mut job = Job::new(3, 1, 2);
    job.cut(None, Trouble::NoPath, |a, b| (a, b) == (0, 2));
    job.cut(Some(0), Trouble::NoPath, |a, b| (a, b) == (1, 2));
    assert_eq!(told(job.error(true)).1, "0, 2");
    assert_eq!(job.warnings(), ["rail0 of host n2 (rank 2) is unusable to 1 of the 2 other hosts (to @2): why"]);

    // A host that lacks several paths says nothing of their other ends.
    let mut job = Job::new(5, 1, 2);
    job.cut(None, Trouble::NoPath, |a, b| a == 0 && b >= 2);
    job.cut(Some(0), Trouble::NoPath, |a, b| (a, b) == (1, 2));
    assert_eq!(told(job.error(true)).1, "0-2");
}

#[test]
fn a_rank_that_its_reason_names_is_not_named_again() {
    let (mut job, reason) = (Job::new(3, 1, 1), "rank 2 (host n2, pid 4) could not be reached");
    job.0[2].report = None;
    job.0[0].report.as_mut().unwrap().bad_peers.push(BadPeer {
        peer: 2,
        trouble: Trouble::NoPath,
        reason: reason.into(),
    });
    assert_eq!(told(job.error(false)), (reason.into(), "2".into()));
}

#[test]
fn ranks_that_only_waited_are_not_blamed() {
    let mut job = Job::new(4, 1, 1);
    (job.0[2].report, job.0[3].report) = (None, None);
    job.cut(None, Trouble::Dead, |a, _| a == 3);
    job.cut(None, Trouble::Left, |a, _| a == 2);
    assert_eq!(told(job.error(false)).1, "3");
}

#[test]
fn a_check_that_is_incomplete_does_not_pass() {
    let mut job = Job::new(4, 1, 1);
    job.0[1].report.as_mut().unwrap().untested = 1;
    assert_eq!((job.error(false).kind(), told(job.error(false)).1), (ErrorKind::TimedOut, String::new()));
    job.0[2].report = None;
    assert_eq!(told(job.error(false)), ("rank 2 (host n2) did not report by the deadline".into(), "2".into()));
}

#[test]
fn an_unusable_rail_fails_only_when_strict() {
    let mut job = Job::new(3, 2, 2);
    job.cut(Some(1), Trouble::NoPath, |a, b| a / 2 == 2 && b / 2 != 2);
    let finding = "rail1 of host n2 (ranks 4-5) is unusable to both other hosts (to @4): why";
    assert!(job.screen(None).starts_with("OK: "));
    assert_eq!(job.warnings(), [finding]);
    assert_eq!(told(job.error(true)), (finding.into(), "4-5".into()));
}

#[test]
fn a_rail_that_works_nowhere_is_one_finding() {
    let mut job = Job::new(40, 1, 2);
    job.cut(Some(1), Trouble::NoPath, |_, _| true);
    assert_eq!(job.warnings(), ["rail1 is unusable between all hosts (to @0): why"]);
}

#[test]
fn hosts_that_share_a_name_are_told_apart_by_address() {
    let mut job = Job::new(3, 2, 1);
    job.0.iter_mut().for_each(|witness| witness.host = "box".into());
    job.0[5].report = None;
    job.cut(None, Trouble::NoPath, |a, _| a == 5);
    assert_eq!(told(job.error(false)).0, "rank 5 (host box at 10.0.0.2) cannot be reached: why");
    assert!(job.screen(None).contains("6 ranks on 3 hosts"));
}

#[test]
fn a_narrow_interface_is_named_in_whichever_direction_it_is_slow() {
    for (hosts, sends, receives) in [(2, true, false), (3, true, true), (4, true, false), (4, false, true)] {
        let mut job = Job::new(hosts, 1, 2);
        job.each_link(|rank, link| {
            let is_slow = link.device == 1 && (sends && link.peer == 1 || receives && rank == 1);
            link.rate = Some(if is_slow { 12.5e6 } else { 125e6 });
        });
        let verbs = [(sends, "sends"), (receives, "receives")].into_iter().filter(|(is, _)| *is);
        let finding = |(_, verb)| format!("rail1 of host n1 (rank 1) {verb} at 100 Mbit/s, against 1.0 Gbit/s");
        assert_eq!(job.warnings(), verbs.map(finding).collect::<Vec<_>>());
    }
}

#[test]
fn a_busy_processor_is_not_taken_for_a_slow_link() {
    let mut job = Job::new(6, 1, 1);
    job.each_link(|rank, link| link.rtt_us = Some(if rank == 2 || link.peer == 2 { 4000.0 } else { 20.0 }));
    let slow = "rail0 of host n2 (rank 2) is slow to all 5 other hosts: a round trip takes 4.0 ms, against 20 us";
    assert_eq!(job.warnings(), [slow]);
    job.0[2].report.as_mut().unwrap().is_starved = true;
    assert_eq!(job.warnings(), [""; 0]);
    assert!(job.screen(None).contains("note: processors were busy on host n2 (rank 2)"));
}

#[test]
fn rdma_ports_that_tcp_left_idle_are_pointed_out() {
    let mut job = Job::new(2, 1, 1);
    job.0[1].report.as_mut().unwrap().idle_rdma = vec!["mlx5_0".into()];
    assert!(job.screen(None).contains("note: RDMA ports were left untested on 1 host (mlx5_0)"));
}

#[test]
fn the_screen_of_a_thousand_hosts_fits_a_terminal_and_shows_the_slow_one() {
    let mut job = Job::new(1000, 1, 1);
    (0..).zip(&mut job.0).for_each(|(i, w)| w.host = format!("a-very-long-name-of-node-{i:04}.cluster.example"));
    job.each_link(|rank, link| link.rtt_us = Some(if rank == 500 || link.peer == 500 { 5000.0 } else { 20.0 }));
    let screen = job.screen(Some(80));
    assert!(screen.lines().count() < 40 && screen.lines().all(|line| line.len() <= 80), "{screen}");
    assert_eq!(screen.matches("warning:").count(), 1, "{screen}");
    assert!(screen.contains("node-0500"), "{screen}");
    let slow_cells: Vec<_> = screen.lines().filter(|l| l.contains(" +")).map(|l| l.matches('#').count()).collect();
    assert_eq!(slow_cells, (0..24).map(|row| if row == 11 { 24 } else { 1 }).collect::<Vec<_>>(), "{screen}");
}

#[test]
fn a_report_that_points_out_of_range_is_unsound() {
    let mut report = Job::new(2, 1, 1).0.remove(0).report.unwrap();
    assert!(report.is_sound(2) && !report.is_sound(1));
    report.links[0].peer_device = 1;
    assert!(!report.is_sound(2));
}

#[test]
fn a_nic_that_is_out_is_known_by_its_subnet_its_name_or_the_count() {
    let known =
        [("rail1", Some([10, 1, 0, 99])), ("ens9", Some([10, 1, 0, 99])), ("rail1", None), ("ens9", Some([7; 4]))];
    for (hosts, (name, address)) in [2, 3, 100].into_iter().flat_map(|hosts| known.map(|known| (hosts, known))) {
        let out = Nic { state: NicState::NoCarrier, ..nic(name, address) };
        let job = Job::new(hosts, 1, 2).unplug(1, |nics| nics[1] = out);
        let (finding, blamed) = told(job.error(true));
        assert!(finding.starts_with(&format!("{name} of host n1 (rank 1) has no carrier, where")), "{finding}");
        assert_eq!((job.warnings(), &*blamed), (vec![finding], "1"));
    }
    let job = Job::new(3, 1, 2).unplug(0, |nics| nics[1] = nic("rail1", Some([7; 4])));
    assert!(told(job.error(true)).0.starts_with("rail1 of host n0 (rank 0) is up but reaches no other host"));
}

#[test]
fn a_nic_that_is_absent_is_a_note_and_one_that_is_excluded_or_spare_is_nothing() {
    let said = |job: Job| {
        let verdict = judge(&job.0, &Hosts::new(&job.0), Gate { strict: true, ..Gate::default() });
        assert!(verdict.failure.is_none(), "{:?}", verdict.failure);
        verdict.notes
    };
    let note = "host n1 (rank 1) has 1 NIC, where other hosts have 2: it has none like rail1";
    assert_eq!(said(Job::new(3, 1, 2).unplug(1, |nics| nics.truncate(1))), [note]);
    assert_eq!(said(Job::new(3, 1, 2).unplug(1, |nics| nics[1].state = NicState::Excluded)), [""; 0]);

    // Another model has its cable in the other port, and a head node has an uplink.
    let mut job = Job::new(4, 1, 1);
    for (host, witness) in job.0.iter_mut().enumerate() {
        let nics = &mut witness.report.as_mut().unwrap().nics;
        let spare = |name| Nic { state: NicState::NoCarrier, ..nic(name, None) };
        nics.push(if host == 0 { nic("wan", Some([7; 4])) } else { spare("wan") });
        if host == 1 {
            nics[0].name = "eno2".into();
            nics.push(spare("rail0"));
        }
    }
    assert_eq!(said(job), [""; 0]);
}

#[test]
fn the_page_of_a_thousand_hosts_is_small_marks_the_faulty_and_keeps_their_names_text() {
    let mut job = Job::new(1000, 1, 0);
    for (rank, witness) in (0..).zip(&mut job.0) {
        let peers: Vec<u32> = [1, 5, 25, 125, 875, 975, 995, 999].map(|step| (rank + step) % 1000).into();
        let link = |peer, device| {
            let rate = if device == 1 && peer == 500 { 60e6 } else { 120e6 + (rank * 7 % 13) as f32 * 4e5 };
            Link { peer, device, peer_device: device, rtt_us: Some(20.0), rate: Some(rate) }
        };
        witness.host = if rank == 77 { "<script>alert('&')</script>".into() } else { format!("gpu-{rank:04}") };
        witness.report = Some(Report {
            devices: vec!["rail0".into(), "rail1".into()],
            links: peers.iter().flat_map(|&peer| [link(peer, 0), link(peer, 1)]).collect(),
            sample: Some(peers),
            ..Report::default()
        });
    }
    job.cut(Some(0), Trouble::NoPath, |a, b| a == 77 && [78, 82, 102, 202, 952, 52, 72, 76].contains(&b));
    let (hosts, run) = (Hosts::new(&job.0), Run::default());
    let verdict = judge(&job.0, &hosts, Gate::default());
    let summary = Summary { witnesses: &job.0, hosts: &hosts, verdict: &verdict, speeds: Speeds::new(&job.0, &hosts) };
    let digest = Digest::new(&run, Some(&summary), None);
    assert_eq!(digest.bad_hosts, ["gpu-0500", "<script>alert('&')</script>"]);
    assert!(digest.warnings[0].contains("is unusable to all 8 sampled hosts"), "{:?}", digest.warnings);
    let page = super::page::render(&digest, Some(&summary));
    if let Some(folder) = std::env::var_os("KEEP_REPORTS") {
        std::fs::write(std::path::Path::new(&folder).join("1000.html"), &page).unwrap();
    }
    assert!(page.len() < 400_000 && page.contains("&lt;script&gt;"));
    assert!(["<script", "src=", "href=", "url("].iter().all(|outside| !page.contains(outside)));
    assert_eq!(["class=\"broken\" title", "class=\"worse\" title"].map(|tile| page.matches(tile).count()), [2, 1]);
}

#[test]
fn a_rank_0_that_has_lost_every_other_host_lists_none_of_them() {
    let mut job = Job::new(4, 1, 1);
    job.0[1..].iter_mut().for_each(|witness| witness.report = None);
    job.cut(None, Trouble::Dead, |a, _| a == 0);
    let (hosts, run, error) = (Hosts::new(&job.0), Run::default(), job.error(false));
    let verdict = judge(&job.0, &hosts, Gate::default());
    let summary = Summary { witnesses: &job.0, hosts: &hosts, verdict: &verdict, speeds: Speeds::new(&job.0, &hosts) };
    let digest = Digest::new(&run, Some(&summary), Some(&error));
    assert!(digest.bad_hosts.is_empty() && digest.notes[0].contains("host n0 (rank 0) itself may be cut off"));
    assert!(digest.hosts[1..].iter().all(|host| !host.ok));
}
