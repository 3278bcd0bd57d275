//! One test suite for any [`Transport`](wireup_core::Transport).
//!
//! Each case takes a factory, makes two or more transports with it, drives them from one thread, and panics if they
//! break the trait's contract. Each transport must be able to dial the first NIC of any other. Volumes are modest and
//! deadlines generous, so that the suite also passes on an emulated device.
//!
//! [`conformance_tests!`](crate::conformance_tests) makes a `#[test]` of each case, and [`run`] runs them all in turn:
//!
//! ```no_run
//! fn check<T: wireup_core::Transport>(open: fn() -> T) {
//!     wireup_sim::conformance::run(open);
//! }
//! ```

mod bulks;
mod endings;
mod endpoints;
mod harness;
mod memory;
mod packets;
mod waiting;

/// The cases, one function each, for the macros. Their names may change.
#[doc(hidden)]
pub mod cases {
    pub use super::bulks::*;
    pub use super::endings::*;
    pub use super::endpoints::*;
    pub use super::memory::*;
    pub use super::packets::*;
    pub use super::waiting::*;
}

/// Calls the macro `$each` once per case, with `$arguments` and the case's name.
#[doc(hidden)]
#[macro_export]
macro_rules! for_each_conformance_case {
    ($each:ident $arguments:tt) => {
        $crate::for_each_conformance_case! { @ $each $arguments
            it_describes_itself_within_the_limits
            packets_of_every_size_arrive_whole_and_in_order
            the_acceptor_may_speak_first
            links_are_independent_and_ids_are_not_reused
            a_full_link_pushes_back_and_recovers
            a_flushed_packet_needs_no_more_polling
            polling_one_link_delivers_its_packets
            bulks_arrive_in_the_lent_buffers
            bulks_and_packets_share_a_link_both_ways
            a_bulk_that_nobody_asked_for_is_not_stored
            lent_buffers_come_back_when_a_link_ends
            close_delivers_what_was_queued
            close_delivers_despite_unread_packets
            abort_is_seen_by_the_peer_alone
            a_dropped_peer_closes_its_links_and_refuses_dials
            an_aborted_dial_reports_nothing
            garbage_locators_fail_cleanly
            dials_wait_while_accepting_is_off
            the_descriptor_wakes_a_sleeper
            an_idle_transport_sleeps
            endpoints_exchange_messages_of_every_size
            early_sends_wait_with_their_headers
            a_closing_endpoint_delivers_and_leaves
            a_vanished_endpoint_fails_its_peers_receives
            the_callers_memory_carries_messages_and_comes_back
            a_recalled_receive_needs_nothing_of_a_frozen_sender
            a_recalled_send_needs_nothing_of_a_frozen_receiver
        }
    };
    (@ $each:ident $arguments:tt $($case:ident)*) => { $($crate::$each! { $arguments $case })* };
}

#[doc(hidden)]
#[macro_export]
macro_rules! conformance_test {
    ({ [$($attribute:tt)*] $factory:expr } $case:ident) => {
        #[test]
        $($attribute)*
        fn $case() {
            $crate::conformance::cases::$case(&mut $factory);
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! conformance_call {
    ({ $factory:ident } $case:ident) => {
        eprintln!("conformance: {}", stringify!($case));
        $crate::conformance::cases::$case(&mut $factory);
    };
}

/// Defines a `#[test]` for each case of the [conformance suite](crate::conformance).
///
/// The argument is the factory, after any attributes for the tests:
/// `conformance_tests!(#[ignore = "needs a device"] || MyTransport::open().unwrap());`
#[macro_export]
macro_rules! conformance_tests {
    (#[$attribute:meta] $factory:expr) => {
        $crate::for_each_conformance_case! { conformance_test { [#[$attribute]] $factory } }
    };
    ($factory:expr) => {
        $crate::for_each_conformance_case! { conformance_test { [] $factory } }
    };
}

/// Runs every case, naming each on standard error as it starts.
///
/// # Panics
/// At the first breach of the contract.
pub fn run<T: wireup_core::Transport>(mut factory: impl FnMut() -> T) {
    crate::for_each_conformance_case! { conformance_call { factory } }
}
