use super::*;
use crate::link::rails::info::RailState;
use crate::link::rails::probing::Host;
use crate::testing::{Recorder, identity, local};
use crate::transport::{LinkErrorKind, Nic};
use crate::types::arena::Key;
use crate::types::ids::Issuer;

const WAITING: Demand = Demand {
    open: false,
    heartbeats: true,
    wants_spares: true,
    is_hushed: false,
    is_covered: false,
    redial_at: Time::NEVER,
};
const OPEN: Demand = Demand { open: true, ..WAITING };

struct Rig {
    rails: Rails,
    local: Local,
    transport: Recorder,
}

fn error(kind: LinkErrorKind) -> Problem {
    Problem::Transport(LinkError::new(kind, "it went wrong"))
}

impl Rig {
    /// Two rails, both being dialled.
    fn new() -> Rig {
        let (local, owner) = (local(), ConnectionId(Key { index: 0, generation: 0 }, Issuer(0)));
        let layout = Layout { owner, connector: true, single: false, pinned: None };
        let mut rig =
            Rig { rails: Rails::new(layout, identity(2), Duration::ZERO, &local), local, transport: Recorder::new() };
        rig.dial(WAITING);
        rig
    }

    fn proven() -> Rig {
        let mut rig = Rig::new();
        for at in 0..2 {
            rig.rails.links[at].precedence.generation = 1;
            rig.rails.handle_proven(at, &mut rig.local);
        }
        assert_eq!(rig.events(), [RailEvent::Up(Rail(0)), RailEvent::Up(Rail(1))]);
        rig
    }

    fn dial(&mut self, demand: Demand) {
        self.rails.dial(demand, &mut self.local, &mut self.transport);
    }

    fn lose(&mut self, rail: u8, kind: LinkErrorKind) -> Vec<RailEvent> {
        let at = self.rails.links.iter().rposition(|link| link.rail == Rail(rail)).unwrap();
        self.rails.handle_link_lost(at, error(kind), &mut self.local);
        self.events()
    }

    fn events(&mut self) -> Vec<RailEvent> {
        let events = std::iter::from_fn(|| self.rails.poll_event());
        events.filter(|event| !matches!(event, RailEvent::Removed(_) | RailEvent::DialFailed)).collect()
    }

    /// Goes to the next deadline, and gives it in milliseconds.
    fn wake(&mut self) -> u128 {
        self.local.now = self.rails.next_deadline(OPEN, &self.local);
        self.rails.handle_timeout(OPEN, &mut self.local);
        (self.local.now - Time::ZERO).as_millis()
    }
}

#[test]
fn a_peer_is_absent_only_when_every_address_says_so() {
    let mut rig = Rig::new();
    assert_eq!(rig.lose(0, LinkErrorKind::Refused), []);
    assert_eq!(rig.lose(1, LinkErrorKind::Reset), []);
    rig.local.now = rig.local.now + Duration::from_secs(3);
    rig.dial(WAITING);
    let mut events = Vec::new();
    while let Some(rail) = rig.rails.links.first().map(|link| link.rail.0) {
        assert_eq!(events, []);
        events = rig.lose(rail, if rail == 0 { LinkErrorKind::Refused } else { LinkErrorKind::Unreachable });
    }
    assert_eq!(events, [RailEvent::Absent]);
}

#[test]
fn lost_links_are_reported_and_dialled_again_and_a_refusal_there_is_news() {
    let (mut rig, reset) = (Rig::proven(), error(LinkErrorKind::Reset));
    assert_eq!(rig.lose(0, LinkErrorKind::Reset), [RailEvent::Down(Rail(0), reset.clone())]);
    assert_eq!(rig.rails.best(), Some(rig.rails.links[0].id));
    rig.dial(OPEN);
    assert_eq!(rig.lose(0, LinkErrorKind::Refused), [RailEvent::Vacated]);
    assert_eq!(rig.lose(1, LinkErrorKind::Reset), [RailEvent::Down(Rail(1), reset.clone()), RailEvent::CutOff(reset)]);
    rig.dial(OPEN);
    assert_eq!((rig.rails.links.len(), rig.rails.has_link()), (2, false));
}

#[test]
fn a_rail_is_given_up_only_when_another_has_answered() {
    let mut rig = Rig::proven();
    rig.rails.links[0].expecting_since = Some(Time::ZERO);
    assert_eq!((rig.wake(), rig.events()), (200, vec![RailEvent::Probed]));
    assert_eq!(rig.rails.next_deadline(OPEN, &rig.local), Time::NEVER);
    rig.rails.links[1].handle_heard(rig.local.now);
    rig.rails.handle_pong(1, rig.local.now, rig.local.now);
    assert_eq!(rig.rails.best(), Some(rig.rails.links[1].id));
    assert_eq!((rig.wake(), rig.events()), (1000, vec![RailEvent::Down(Rail(0), Problem::Silent)]));
}

#[test]
fn a_link_that_comes_while_another_owes_an_answer_is_pinged_too() {
    for is_owed in [false, true] {
        let mut rig = Rig::proven();
        rig.lose(1, LinkErrorKind::Reset);
        if is_owed {
            rig.rails.probe(rig.local.now);
        }
        rig.dial(OPEN);
        rig.rails.handle_proven(1, &mut rig.local);
        assert_eq!(rig.rails.links[1].ping, is_owed);
    }
}

#[test]
fn of_two_links_on_one_rail_the_later_generation_stays() {
    for (generation, stays) in [(0, LinkId(1)), (2, LinkId(9))] {
        let mut rig = Rig::proven();
        rig.rails.handle_accepted(LinkId(9), (0, 0), Precedence { generation, ..Default::default() }, &mut rig.local);
        assert_eq!((rig.rails.best(), rig.rails.links.len(), rig.events()), (Some(stays), 3, vec![]));
    }
}

#[test]
fn the_host_is_silent_only_if_nothing_shows_otherwise() {
    let mut rig = Rig::proven();
    for (answers, host) in [
        ([Some(false), Some(false)], Host::Silent),
        ([Some(false), None], Host::Unknown),
        ([None, Some(true)], Host::Answers),
    ] {
        rig.transport.answers = [LinkId(1), LinkId(2)].into_iter().zip(answers).collect();
        assert_eq!(rig.rails.host(&rig.transport), host);
    }
    rig.lose(0, LinkErrorKind::Unreachable);
    rig.lose(1, LinkErrorKind::Reset);
    assert_eq!(rig.rails.host(&rig.transport), Host::Unknown);
    rig.dial(OPEN);
    (0..2).for_each(|rail| _ = rig.lose(rail, LinkErrorKind::Unreachable));
    rig.rails.drop_links(|_| true, &mut rig.local);
    assert_eq!(rig.rails.host(&rig.transport), Host::Silent);

    let shortage = LinkError::new(LinkErrorKind::Exhausted, "no descriptor");
    (rig.transport.dial_error, rig.local.now) = (Some(shortage.clone()), rig.local.now + Duration::from_secs(1));
    rig.dial(OPEN);
    assert!(rig.events().contains(&RailEvent::Starved(shortage.clone(), 2)));
    assert_eq!(rig.rails.host(&rig.transport), Host::OutOfReach(shortage));
}

/// Two hosts with `count` NICs each, whose names and addresses do not show how they are cabled.
fn unmarked(count: u8, prefix: u8) -> Rig {
    let nics = |host: u8| {
        let nic =
            |n: u8| Nic::new(format!("h{host}n{n}"), Some(([10, 0, 0, 100 * host + 2 * n].into(), prefix)), vec![n]);
        (0..count).map(nic).collect()
    };
    let (mut local, mut peer) = (local(), identity(2));
    (local.me.advert.nics, peer.advert.nics) = (nics(1), nics(2));
    let owner = ConnectionId(Key { index: 0, generation: 0 }, Issuer(0));
    let rails =
        Rails::new(Layout { owner, connector: true, single: false, pinned: None }, peer, Duration::ZERO, &local);
    Rig { rails, local, transport: Recorder::new() }
}

impl Rig {
    /// Runs for `millis`, in which only the dials that `cabled` picks are answered. Gives the most guesses in flight.
    fn search(&mut self, millis: u64, cabled: impl Fn(u8, u8) -> bool) -> usize {
        let (end, mut most) = (self.local.now + Duration::from_millis(millis), 0);
        while self.local.now < end {
            self.rails.handle_timeout(OPEN, &mut self.local);
            self.dial(OPEN);
            let ends = |rails: &Rails, link: &Link| rails.path_of(link).ends;
            most = most.max(self.rails.links.iter().filter(|link| self.rails.path_of(link).is_guess()).count());
            while let Some(at) = self.rails.links.iter().position(|link| {
                !link.is_proven() && cabled(ends(&self.rails, link).local, ends(&self.rails, link).remote)
            }) {
                self.rails.links[at].precedence.generation = 1;
                self.rails.handle_proven(at, &mut self.local);
            }
            self.rails
                .links
                .iter_mut()
                .filter(|link| link.carries())
                .for_each(|link| link.handle_heard(self.local.now));
            self.local.now = self.local.now + Duration::from_millis(10);
        }
        most
    }

    /// How many rails are listed as ready, trying and down.
    fn listing(&self) -> [usize; 3] {
        let rails = self.rails.info(&self.local, &self.transport);
        let count = |state| rails.iter().filter(|rail| rail.state == state).count();
        [RailState::Ready, RailState::Trying, RailState::Down].map(count)
    }
}

#[test]
fn a_late_peer_draws_few_guesses_and_none_outlives_its_answer() {
    let mut rig = unmarked(8, 24);
    assert_eq!((rig.search(300, |_, _| false), rig.rails.links.len()), (4, 12));
    assert_eq!(rig.search(3000, |_, _| false), 4);
    rig.search(10, |ours, theirs| ours == theirs);
    assert_eq!((rig.rails.links.len(), rig.listing()), (8, [8, 0, 0]));
}

#[test]
fn eight_rails_are_found_however_they_are_cabled_and_however_late_the_peer_is() {
    for (step, shift, prefix, late) in [(1, 3, 31, 0), (3, 1, 31, 0), (7, 7, 31, 60_000), (5, 2, 24, 0), (7, 0, 24, 0)]
    {
        let mut rig = unmarked(8, prefix);
        rig.search(late, |_, _| false);
        let cabled = |ours, theirs| (ours * step + shift) % 8 == theirs;
        assert!(rig.search(if late > 0 { 20_000 } else { 3900 }, cabled) <= 8);
        assert_eq!(rig.listing(), [8, 0, 0], "{step} {shift} {prefix}");
        rig.events();
        rig.search(20_000, cabled);
        assert_eq!((rig.rails.links.len(), rig.events()), (8, vec![]), "wrong first choices are no failures");
    }
}

#[test]
fn the_search_ends_with_one_entry_for_a_dead_routed_rail() {
    let mut rig = unmarked(8, 31);
    let cabled = |ours, theirs| ours != 2 && (ours + 3) % 8 == theirs;
    rig.search(300, cabled);
    assert!(rig.listing()[1] > 0);
    rig.search(8000, cabled);
    assert_eq!(rig.listing(), [7, 0, 1]);
    let dead = rig.rails.info(&rig.local, &rig.transport).into_iter().find(|rail| rail.state == RailState::Down);
    assert_eq!(dead.map(|rail| rail.device + &rail.peer_device).as_deref(), Some("h1n2h2n5"));
}

#[test]
fn a_rail_follows_the_peers_address_and_never_goes_back() {
    let mut rig = Rig::proven();
    let revised = |revision, nic: Nic| Advert {
        revision,
        nics: vec![identity(2).advert.nics[0].clone(), nic],
        ..identity(2).advert
    };
    rig.rails.handle_peer_moved(revised(1, identity(2).advert.nics[1].withdrawn()), &mut rig.local);
    rig.dial(OPEN);
    assert_eq!((rig.events(), rig.rails.links.len()), (vec![RailEvent::Down(Rail(1), Problem::Withdrawn)], 1));
    rig.rails.handle_peer_moved(revised(3, identity(9).advert.nics[1].clone()), &mut rig.local);
    rig.rails.handle_peer_moved(revised(2, identity(8).advert.nics[1].clone()), &mut rig.local);
    rig.dial(OPEN);
    assert_eq!((rig.rails.links[1].rail, rig.rails.peer().advert.locator(1)), (Rail(1), &[9, 1][..]));
}
