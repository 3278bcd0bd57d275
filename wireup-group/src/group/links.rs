//! Making links ahead of their use, and looking at them.

use wireup_core::{Error, ErrorKind, Phase, RailInfo, Rank, RankSet};
use wireup_job::View;
use wireup_os::descriptors;

use super::{Group, Timed};
use crate::Request;
use crate::engine::Engine;
use crate::handover::Engine as _;
use crate::request::{Extra, Ticket};
use crate::wakers::count_pongs;
use crate::watch::Subject;

/// # Links
///
/// None of this is needed in order to send. It moves the cost and the risk of connecting to a time of your choice.
impl Group {
    /// Waits until a link to `peer` has been proven. The peer need not call anything.
    pub fn connect(&self, peer: Rank) -> Result<(), Error> {
        self.untimed().connect(peer)
    }

    /// Starts links to all the other ranks at once, and waits until each is proven or has failed. The error blames
    /// those that failed; [`peer_error`](Group::peer_error) has the reason for each.
    ///
    /// If the process may not open that many descriptors, it is [`ErrorKind::Exhausted`] and starts none.
    pub fn connect_all(&self) -> Result<(), Error> {
        self.untimed().connect_all()
    }

    /// The posted form of [`connect`](Group::connect).
    pub fn post_connect(&self, peer: Rank) -> Request<()> {
        self.post_to(peer, Subject::Connect, |engine, _, ticket| {
            let Subject::Connect(peer) = ticket.subject else { return None };
            engine.job.poll_connect(peer).map(|ready| ready.then_some(())).transpose()
        })
    }

    /// The posted form of [`connect_all`](Group::connect_all).
    pub fn post_connect_all(&self) -> Request<()> {
        if let Err(error) = self.check_descriptors() {
            return Request::refused(&self.shared, Subject::ConnectAll, error);
        }
        self.shared.handover.with(|engine| {
            engine.job.connect_all(&self.shared.view);
            engine.flush();
        });
        Request::new(&self.shared, Subject::ConnectAll, None, finish_connect_all)
    }

    /// The rails of the connection to `peer`. There are none before the first use.
    pub fn rails(&self, peer: Rank) -> Vec<RailInfo> {
        self.shared.outer(peer).map_or(Vec::new(), |peer| self.shared.handover.read(|engine| engine.job.rails(peer)))
    }

    /// Measures a round trip on every ready rail to `peer`, connecting first if need be. It yields the
    /// [`rails`](Group::rails) once each of those has answered or gone down.
    pub fn post_ping(&self, peer: Rank) -> Request<Vec<RailInfo>> {
        let request = self.post_to(peer, Subject::Ping, finish_ping);
        let Ok(peer) = self.shared.outer(peer) else { return request };
        let mut ticket = Ticket { subject: Subject::Ping(peer), op: None, extra: Extra::None };
        self.shared.handover.with(|engine| finish_ping(engine, &self.shared.view, &mut ticket));
        request.with_extra(ticket.extra)
    }

    fn post_to<T>(&self, peer: Rank, subject: fn(Rank) -> Subject, finish: crate::request::Finish<T>) -> Request<T> {
        let peer = match self.shared.view.check(peer, Phase::Connect) {
            Ok(peer) => peer,
            Err(error) => return Request::refused(&self.shared, subject(peer), error),
        };
        self.shared.handover.with(|engine| {
            engine.job.connect(peer);
            engine.flush();
        });
        Request::new(&self.shared, subject(peer), None, finish)
    }

    /// Counts one descriptor for each rail of each peer. Other threads may need more.
    fn check_descriptors(&self) -> Result<(), Error> {
        if self.transport_name() != "tcp" {
            return Ok(());
        }
        let (limit, peers) = (descriptors::limit(), self.size() as usize - 1);
        // A peer seldom has more rails than this end has addresses, so the usual case needs no look at the roster.
        if descriptors::count() + peers * self.addresses().len().max(1) <= limit {
            return Ok(());
        }
        // Counted under the lock, so that a link that is being accepted meanwhile is not counted twice.
        let need =
            self.shared.handover.read(|engine| descriptors::count() + engine.job.links_lacking(&self.shared.view));
        if need <= limit {
            return Ok(());
        }
        let (me, size) = (self.rank(), self.size());
        let problem = format!(
            "rank {me} needs at least {need} file descriptors for a full mesh of {size} ranks, but its limit is {limit}; \
             raise it with `ulimit -n`"
        );
        Err(Error::new(ErrorKind::Exhausted, Phase::Connect, problem).blaming(me))
    }
}

fn finish_connect_all(engine: &mut Engine, view: &View, _: &mut Ticket) -> Option<Result<(), Error>> {
    if let Some(failure) = engine.job.failure() {
        return Some(Err(failure.clone()));
    }
    if engine.job.unconnected().iter().any(|rank| view.inner(rank).is_some()) {
        return None;
    }
    let (mut failed, mut first) = (RankSet::new(), None);
    for peer in view.members() {
        // A rank that has already closed is no failure of the mesh.
        match engine.job.poll_connect(peer) {
            Err(error) if error.kind() != ErrorKind::PeerLeft => {
                failed.insert(peer);
                first.get_or_insert(error);
            }
            _ => {}
        }
    }
    Some(match first {
        None => Ok(()),
        Some(error) if failed.len() == 1 => Err(error),
        Some(error) => {
            let problem = format!("no link to {}; for one, {error}", engine.job.describe(&failed));
            Err(Error::new(error.kind(), Phase::Connect, problem).blaming(failed))
        }
    })
}

fn finish_ping(engine: &mut Engine, _: &View, ticket: &mut Ticket) -> Option<Result<Vec<RailInfo>, Error>> {
    let Subject::Ping(peer) = ticket.subject else { return None };
    match engine.job.poll_connect(peer) {
        Ok(true) => {}
        Ok(false) => return None,
        Err(error) => return Some(Err(error)),
    }
    let rails = engine.job.rails(peer);
    let pongs = count_pongs(&rails);
    if let Extra::None = ticket.extra {
        ticket.extra = Extra::Pongs(pongs.clone());
        engine.job.ping(peer);
        engine.flush();
    }
    let Extra::Pongs(before) = &ticket.extra else { return None };
    let unanswered = pongs.iter().zip(before).any(|(now, before)| before.is_some() && now == before);
    (!unanswered).then_some(Ok(rails))
}

impl Timed<'_> {
    /// [`Group::connect`]. The attempt goes on after a timeout.
    pub fn connect(self, peer: Rank) -> Result<(), Error> {
        self.group.post_connect(peer).wait_within(self.limit)
    }

    /// [`Group::connect_all`]. The attempts go on after a timeout.
    pub fn connect_all(self) -> Result<(), Error> {
        self.group.post_connect_all().wait_within(self.limit)
    }
}
