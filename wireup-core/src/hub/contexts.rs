//! What concerns one context of a hub, whichever connection it is on.

use super::Hub;
use super::gate::Gate;
use crate::Error;
use crate::types::ids::{Context, Source};

impl<G: Gate> Hub<G> {
    /// Takes nothing more in `context`: fails its receives, and throws its messages away, now and when they come.
    pub fn retire(&mut self, context: Context, error: &Error) {
        self.fail_receives_in(context, None, error);
        let mail = self.shared.store.mailbox.retire(context);
        self.throw_away(mail);
    }

    /// Whether `context` is known to have been [retired](Hub::retire).
    pub fn is_retired(&self, context: Context) -> bool {
        self.shared.store.mailbox.retired.contains(context)
    }

    /// Fails the unmatched receives in `context`: those that name `source`, or all.
    pub fn fail_receives_in(&mut self, context: Context, source: Option<Source>, error: &Error) {
        let mailbox = &mut self.shared.store.mailbox;
        mailbox.fail_flows(|flow| flow.topic.context == context && source.is_none_or(|it| it == flow.source), error);
    }
}
