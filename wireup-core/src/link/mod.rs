//! Making links, proving them, and keeping one on each rail.

pub(crate) mod lobby;
pub(crate) mod local;
pub(crate) mod matching;
pub(crate) mod outside;
pub(crate) mod pace;
pub(crate) mod path;
pub(crate) mod race;
pub(crate) mod rails;
pub(crate) mod state;
pub(crate) mod window;
