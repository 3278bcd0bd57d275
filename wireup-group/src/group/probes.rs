//! Looking at a message before memory is given for it.

use wireup_core::{Error, Rank, Tag};
use wireup_job::View;

use super::{Group, Timed};
use crate::engine::Engine;
use crate::request::Ticket;
use crate::watch::Subject;
use crate::{Envelope, Request};

/// In place of a tag: probe for the oldest message of any.
pub const ANY_TAG: Option<Tag> = None;

/// # Probes
///
/// A probe finds a message that no receive has taken, and leaves it there. The next receive that names its source and
/// tag gets it, unless the sender has [recalled](Request::recall) it. A large payload has not moved yet.
///
/// ```
/// # wireup_group::doctest_ranks(2, |group| {
/// use wireup_group::{ANY_RANK, ANY_TAG, Rank, Tag};
///
/// if group.rank() == Rank(1) {
///     return group.send_slice(Rank(0), Tag(9), &[1.5f32; 20_000]);
/// }
/// let next = group.probe(ANY_RANK, ANY_TAG)?;
/// let mut numbers = vec![0f32; next.payload_bytes() / size_of::<f32>()];
/// group.recv_slice(next.source(), next.tag(), &mut numbers)?;
/// assert_eq!(numbers, [1.5; 20_000]);
/// # Ok(()) });
/// ```
impl Group {
    /// Waits until there is a message from one rank or [`ANY_RANK`](crate::ANY_RANK), with one tag or [`ANY_TAG`].
    pub fn probe(&self, from: impl Into<Option<Rank>>, tag: impl Into<Option<Tag>>) -> Result<Envelope, Error> {
        self.untimed().probe(from, tag)
    }

    /// The posted form of [`probe`](Group::probe). With [`test`](Request::test) it never waits.
    pub fn post_probe(&self, from: impl Into<Option<Rank>>, tag: impl Into<Option<Tag>>) -> Request<Envelope> {
        let (context, tag) = (self.shared.view.context(), tag.into());
        match self.shared.source(from.into()) {
            Ok(from) => Request::new(&self.shared, Subject::Probe(from, context, tag), None, finish),
            Err(error) => Request::refused(&self.shared, Subject::Probe(None, context, tag), error),
        }
    }
}

fn finish(engine: &mut Engine, view: &View, ticket: &mut Ticket) -> Option<Result<Envelope, Error>> {
    let Subject::Probe(from, context, tag) = ticket.subject else { return None };
    let found = engine.job.probe(context, from, tag).transpose()?;
    Some(found.map(|(source, found)| {
        Envelope::of(view.inner(source).unwrap_or_default(), found.tag(), found.header(), found.payload_bytes())
    }))
}

impl Timed<'_> {
    /// [`Group::probe`].
    pub fn probe(self, from: impl Into<Option<Rank>>, tag: impl Into<Option<Tag>>) -> Result<Envelope, Error> {
        self.group.post_probe(from, tag).wait_within(self.limit)
    }
}
