#![doc = include_str!("../README.md")]
#![doc(hidden)]
#![forbid(unsafe_code)]

mod admission;
mod codec;
mod collectives;
mod gate;
mod generations;
mod job;
mod joining;
mod leaving;
mod members;
mod overlay;
mod probing;
mod rendezvous;
mod roster;
mod status;
mod survey;
mod together;
mod tree;
mod views;

pub use collectives::{Collective, Collectives, Drivers, Outcome, Shortcut, Vector};
pub use generations::agreement::{Agreement, AgreementAction, Note, Rules, Verdict, Wish, Word};
pub use generations::{Lineage, Settled, Step};
pub use job::Job;
pub use job::config::JobConfig;
pub use job::event::JobEvent;
pub use job::taking::Expected;
pub use overlay::{Overlay, OverlayAction};
pub use probing::probe_decoder;
pub use rendezvous::{
    Channel, ChannelEnd, Claim, JoinAction, Rendezvous, RendezvousConfig, RootDoubt, RootRole, Voice,
};
pub use roster::{Entry, MAX_RANKS, Roster};
pub use status::StatusQuery;
pub use tree::Placement;
pub use views::view::View;
