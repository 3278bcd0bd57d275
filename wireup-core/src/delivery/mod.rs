//! Getting messages across, once and in order, whatever becomes of the links.

pub(crate) mod budget;
pub(crate) mod inbox;
pub(crate) mod line;
pub(crate) mod mailbox;
pub(crate) mod outbox;
mod pieces;
pub(crate) mod returns;
pub(crate) mod store;
pub(crate) mod stream;
pub(crate) mod transfers;
