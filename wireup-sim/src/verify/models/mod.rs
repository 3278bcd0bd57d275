//! The models. `docs/protocol.md` says what each covers.

mod agents;
pub mod cast;
mod endpoints;
mod groups;
mod hardship;
mod moves;
mod neighbours;
mod obstacles;
mod start;
mod traffic;
mod vectors;

use super::scenario::Scenario;

pub fn all() -> Vec<Scenario> {
    let families = [
        endpoints::handshake,
        endpoints::delivery,
        endpoints::closing,
        groups::rendezvous,
        groups::groups,
        groups::collectives,
        vectors::vectors,
        traffic::fast_paths,
        traffic::two_transports,
        traffic::cancellation,
        traffic::recalls,
        traffic::budgets,
        hardship::deaths,
        hardship::shortages,
        hardship::pauses,
        neighbours::neighbours,
        obstacles::obstacles,
        moves::moves,
        start::speakers,
        start::first_messages,
        start::closing_together,
        agents::transfers,
    ];
    families.into_iter().flat_map(|family| family()).collect()
}
