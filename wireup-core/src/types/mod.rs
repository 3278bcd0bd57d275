//! Plain values that every layer shares.

pub(crate) mod arena;
pub(crate) mod config;
pub(crate) mod countdown;
pub(crate) mod error;
pub(crate) mod event;
pub(crate) mod group;
pub(crate) mod ids;
pub(crate) mod interfaces;
pub(crate) mod message;
pub(crate) mod rank_set;
pub(crate) mod region;
pub(crate) mod text;
pub(crate) mod time;
pub(crate) mod waits;
