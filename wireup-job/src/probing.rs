//! Every decoder of this crate behind one function, for the fuzzer and the property tests.

use bytes::Bytes;
use wireup_core::{FailurePolicy, Rank, Time, printable};

use crate::admission::messages::{AdmissionMessage, Welcome};
use crate::generations::agreement::{Agreement, Rules, Wish};
use crate::generations::messages::RecoveryMessage;
use crate::overlay::Overlay;
use crate::overlay::calls::CallMessage;
use crate::roster::{Binder, Page};
use crate::views::messages::ViewMessage;
use crate::{rendezvous, status};

/// Gives `input` to the decoder that its first byte picks, and says whether that accepted it.
///
/// # Panics
/// If the decoder does, or lets a peer's text through unescaped.
pub fn probe_decoder(input: &[u8]) -> bool {
    let Some((which, bytes)) = input.split_first() else { return false };
    match which % 9 {
        0 => rendezvous::is_well_formed(&Bytes::copy_from_slice(bytes), 1000),
        1 => Page::decode(Bytes::copy_from_slice(bytes)).is_ok_and(|page| {
            let mut binder = Binder::default();
            binder.add(page);
            binder.take(None).is_some_and(|roster| (0..4).any(|rank| roster.entry(Rank(rank)).is_some()))
        }),
        2 => Overlay::new(Rank(1), 1000, FailurePolicy::Isolate).handle_message(Rank(0), bytes, Time::ZERO).is_ok(),
        4 => CallMessage::decode(bytes, 1000).is_ok_and(|message| message.is_some()),
        5 => RecoveryMessage::decode(bytes).inspect(|(_, message)| probe_recovery(message)).is_ok(),
        6 => AdmissionMessage::decode(bytes).is_ok_and(|message| message.is_some()),
        7 => Welcome::decode(bytes).is_ok(),
        8 => ViewMessage::decode(bytes).is_ok(),
        _ => status::decode(bytes).inspect(|status| assert_eq!(status.job, printable(&status.job))).is_ok(),
    }
}

/// A note is also given to the agreement, at each place in the tree, whatever ranks it names.
fn probe_recovery(message: &RecoveryMessage) {
    match message {
        RecoveryMessage::Note(note) => {
            for (me, from) in [(0, 1), (1, 0), (1, 3), (4, 1)] {
                let mut agreement = Agreement::new(Rank(me), 5, Rules { fanout: 2, quorum: None });
                agreement.enter(Wish::Successor(None));
                agreement.handle_note(Rank(from), note.clone());
                assert!(agreement.gone().iter().chain(agreement.awaited().iter()).all(|rank| rank.0 < 5));
            }
        }
        RecoveryMessage::Interrupt(error) | RecoveryMessage::Dismiss(error) => {
            assert_eq!(error.message(), printable(error.message()))
        }
        RecoveryMessage::Waiting { .. } => {}
    }
}

#[cfg(test)]
mod tests;
