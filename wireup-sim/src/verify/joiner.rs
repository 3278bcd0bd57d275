//! A process that is only the production [`Rendezvous`], with one link for each channel and no handshake.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash};
use std::time::Duration;

use wireup_core::internal::{Advert, Identity, Incarnation};
use wireup_core::transport::{LinkError, LinkId, Sink};
use wireup_core::{Buffer, Rank, Time, Transport};
use wireup_job::{
    Channel, ChannelEnd, Claim, Entry, JoinAction, Rendezvous, RendezvousConfig, RootRole, Roster, Voice,
};

use super::process::{Process, digest};
use super::scenario::{Role, Start};
use super::view::{Activity, View};
use super::wire::{FINISHED, Pace, Wire};
use crate::oracle::blame::Conduct;
use crate::oracle::invariant::Invariant;

const RAILS: u8 = 2;
/// Short, because a joiner that has lost the root dials it again and again until then.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Hash)]
struct Joiner {
    wire: Wire,
    rendezvous: Rendezvous,
    size: u32,
    takes_partial: bool,
    channels: BTreeMap<LinkId, Channel>,
    view: View,
}

/// A process on `host` that claims `rank`. The root's address leads to host 0.
pub fn role(host: u8, rank: Option<u32>, size: u32, fanout: u32) -> Role {
    role_with(host, rank, size, fanout, None, None)
}

/// The same for one that takes a partial roster, and whose deadline is `timeout_ms`.
pub fn content_with_less(rank: u8, size: u32, fanout: u32, timeout_ms: u64) -> Role {
    role_with(rank, Some(rank.into()), size, fanout, Some(Duration::from_millis(timeout_ms)), None)
}

/// The same for one whose claim the process on host `speaker` takes to the root. The roster has pages of two ranks.
pub fn with_speaker(host: u8, rank: Option<u32>, size: u32, speaker: u8) -> Role {
    role_with(host, rank, size, 1, None, Some(speaker))
}

pub fn voice(host: u8, speaker: Option<u8>) -> Voice {
    match speaker {
        None => Voice::Own,
        Some(speaker) if speaker == host => Voice::Speaker,
        Some(speaker) => Voice::Through(Identity::whoever(&[vec![speaker, 0]])),
    }
}

fn role_with(
    host: u8,
    rank: Option<u32>,
    size: u32,
    fanout: u32,
    partial: Option<Duration>,
    speaker: Option<u8>,
) -> Role {
    let make = move |process: u8, now| {
        let mut wire = Wire::new(process, host, 0..RAILS, Pace::Eager, now);
        // Only a speaker acts on that news, and the root when it dials the holder of a contested rank.
        wire.reports_connected = host == 0 || speaker == Some(host);
        let advert = Advert { network: host.into(), revision: 0, nics: wire.info().nics.clone() };
        let incarnation = Incarnation(u64::from(process) + 1);
        let identity = Identity { incarnation, host: format!("h{host}"), pid: process.into(), advert };
        let (size_origin, transport, transport_origin) = Default::default();
        let entry = Entry { identity, data: None };
        let config = RendezvousConfig {
            claim: Claim {
                rank: rank.map(Rank),
                size,
                size_origin,
                transport,
                transport_origin,
                is_encrypted: false,
                entry,
            },
            root_role: if host == 0 { RootRole::Bound } else { RootRole::BoundElsewhere },
            root_label: "h0".into(),
            expected_hosts: [].into(),
            fanout,
            voice: voice(host, speaker),
            page_bits: if speaker.is_some() { 1 } else { 12 },
            timeout: partial.unwrap_or(TIMEOUT),
            peer_timeout: TIMEOUT / 2,
            seed: digest(&process),
        };
        let (mut rendezvous, channels, view) = (Rendezvous::new(config, now), BTreeMap::new(), View::default());
        if partial.is_some() {
            rendezvous.accept_partial_roster();
        }
        Box::new(Joiner { wire, rendezvous, size, takes_partial: partial.is_some(), channels, view })
            as Box<dyn Process>
    };
    let name = match rank {
        Some(rank) if rank == u32::from(host) => format!("rank {rank}"),
        Some(rank) => format!("another rank {rank}"),
        None => format!("joiner {host}"),
    };
    Role {
        name,
        host,
        rank,
        start: Start::First,
        conduct: Conduct::default(),
        allowed_pause: None,
        make: Box::new(make),
    }
}

impl Joiner {
    fn dial(&mut self, channel: Channel, locator: &[u8]) {
        self.channels.insert(self.wire.dial(None, locator).expect("any route will do"), channel);
    }

    fn link(&self, channel: Channel) -> Option<LinkId> {
        self.channels.iter().find(|entry| *entry.1 == channel).map(|entry| *entry.0)
    }

    fn check_roster(&mut self, roster: &Roster, rank: Rank) {
        let mut seen = Vec::new();
        let is_welcome = self.takes_partial || roster.shortfall().is_none();
        self.view.require(is_welcome, Invariant::I4, || "it takes a partial roster unasked".into());
        // The ranks that it blames are judged as those of any error.
        self.view.errors.extend(roster.shortfall().map(|error| (error.clone(), false)));
        for rank in (0..self.size).map(Rank) {
            if roster.shortfall().is_some() && roster.entry(rank).is_none() {
                seen.push(u32::MAX);
                continue;
            }
            let Some(Entry { identity, .. }) = roster.entry(rank) else {
                return self.view.require(false, Invariant::I4, || format!("its roster lacks rank {rank}"));
            };
            let count = identity.advert.nics.len();
            self.view.require(count == usize::from(RAILS), Invariant::I4, || {
                format!("its roster has {count} of the {RAILS} addresses of rank {rank}")
            });
            self.view.require(!seen.contains(&identity.pid), Invariant::I4, || "its roster has a process twice".into());
            seen.push(identity.pid);
        }
        let listed = seen.get(rank.index()) == Some(&self.wire.info().process.pid);
        self.view.require(listed, Invariant::I4, || "its roster has another process in its place".into());
    }

    fn run_actions(&mut self) {
        while let Some(action) = self.rendezvous.poll_action() {
            match action {
                JoinAction::DialRoot(channel) => self.dial(channel, &[0, 0]),
                JoinAction::Dial(channel, peer) => self.dial(channel, &peer.advert.nics[0].locator),
                JoinAction::Send(channel, bytes) => {
                    self.link(channel).map(|link| self.wire.send(link, &[&bytes]));
                }
                JoinAction::Close(channel) => {
                    self.link(channel).into_iter().for_each(|link| self.wire.close(link));
                    self.channels.retain(|_, other| *other != channel);
                }
                JoinAction::Joined(roster, rank) => {
                    self.wire.note(format!("joins as rank {rank}"));
                    self.check_roster(&roster, rank);
                    (self.view.joined, self.view.activity) = (Some((rank.0, digest(&roster))), Activity::Finished);
                }
                JoinAction::Failed(error) => {
                    self.wire.note(format!("fails: {error}"));
                    self.view.errors.push((error, false));
                    self.view.activity = Activity::Waiting;
                }
                JoinAction::Progress(_) | JoinAction::Suspect(_) => {}
            }
        }
        if self.view.activity == Activity::Waiting
            && !self.view.errors.is_empty()
            && self.rendezvous.lingers_until().is_none()
        {
            self.view.activity = Activity::Exited;
        }
    }
}

/// What a poll reports of one link.
enum Report {
    Accepted,
    Connected,
    Packet(Vec<u8>),
    Closed(LinkError),
}

struct Reports(Vec<(LinkId, Report)>);

impl Sink for Reports {
    fn accepted(&mut self, link: LinkId, _: &dyn Display) {
        self.0.push((link, Report::Accepted));
    }
    fn connected(&mut self, link: LinkId) {
        self.0.push((link, Report::Connected));
    }
    fn packet(&mut self, link: LinkId, bytes: &[u8]) {
        self.0.push((link, Report::Packet(bytes.to_vec())));
    }
    fn closed(&mut self, link: LinkId, error: LinkError) {
        self.0.push((link, Report::Closed(error)));
    }
    fn place(&mut self, _: LinkId, _: u64, _: usize) -> Option<Buffer> {
        None
    }
    fn filled(&mut self, _: LinkId, _: u64, _: Buffer) {}
    fn unfilled(&mut self, _: LinkId, _: u64, _: Buffer) {}
    fn writable(&mut self, _: LinkId) {}
    fn accept_failed(&mut self, _: LinkError) {}
}

impl Process for Joiner {
    fn fork(&self) -> Box<dyn Process> {
        Box::new(self.clone())
    }

    fn digest(&self, hasher: &mut DefaultHasher) {
        self.hash(hasher);
    }

    fn each_wire(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        visit(&mut self.wire);
    }

    fn poll(&mut self, _: bool) {
        let (now, mut reports) = (self.wire.now, Reports(Vec::new()));
        self.wire.poll(&mut reports);
        for (link, report) in reports.0 {
            match (report, self.channels.get(&link).copied()) {
                (Report::Accepted, _) => drop(self.channels.insert(link, self.rendezvous.handle_guest())),
                (Report::Connected, Some(channel)) => self.rendezvous.handle_ready(channel, now),
                (Report::Packet(bytes), Some(channel)) => {
                    self.view.was_spoken_for |= super::packet::describe_control(&bytes) == "kept";
                    self.rendezvous.handle_message(channel, &bytes.into(), now)
                }
                (Report::Closed(error), Some(channel)) => {
                    self.channels.remove(&link);
                    let end = match &*error.detail {
                        FINISHED => ChannelEnd::Goodbye,
                        detail => ChannelEnd::Broken(detail.into()),
                    };
                    self.rendezvous.handle_ended(channel, end, now);
                }
                (_, None) => {}
            }
            self.run_actions();
        }
        if self.rendezvous.next_deadline() <= now {
            self.rendezvous.handle_timeout(now);
            self.run_actions();
        }
    }

    fn resume(&mut self) {
        self.run_actions();
    }

    fn deadline(&mut self) -> Time {
        self.rendezvous.next_deadline()
    }

    fn view(&self) -> &View {
        &self.view
    }

    fn describe(&self, packet: &[u8]) -> String {
        super::packet::describe_control(packet).into()
    }
}
