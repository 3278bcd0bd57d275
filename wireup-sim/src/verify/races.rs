//! Puts each known race back into the production code, and demands that its model catches it.

use wireup_core::internal::Race;

use super::models;
use super::search::{Failure, explore};
use crate::oracle::invariant::Invariant;

const RACES: [(Race, &str, &str, Invariant); 7] = [
    (
        Race::ConnectYieldsEarly,
        "aws-ofi-nccl: connect yields before its last message has left",
        "handshake/connector-stops",
        Invariant::I2,
    ),
    (
        Race::PartialRoster,
        "rapidsmpf: the root counts a rank before it has its addresses",
        "rendezvous/chain",
        Invariant::I4,
    ),
    (
        Race::PeerByHalves,
        "Open MPI: a peer's record is filled in one NIC at a time",
        "handshake/two-rails",
        Invariant::I3,
    ),
    (
        Race::NotConnected,
        "NIXL: a send on a new connection fails as not connected",
        "handshake/early-sends",
        Invariant::I6,
    ),
    (
        Race::BorrowedHeader,
        "UCX: a header that waits for wire-up is not copied",
        "handshake/early-sends",
        Invariant::I5,
    ),
    (
        Race::SilentLoss,
        "wireup: a connection that ends for want of descriptors is forgotten, and the next send starts a new stream",
        "shortage/outlasting",
        Invariant::I11,
    ),
    (
        Race::SkippedMessage,
        "wireup: the messages behind a large one that was lost are still received",
        "isolate/late-receiver",
        Invariant::I11,
    ),
];

pub fn run(max_steps: usize) -> Result<(), String> {
    let mut caught = 0;
    for (race, story, model, invariant) in RACES {
        println!("{story} (model {model})");
        Race::put_back(Some(race));
        let scenario = models::all().into_iter().find(|scenario| scenario.name == model).expect("the model exists");
        match explore(scenario, max_steps).1 {
            Err(Failure::Breach(breach, trace)) if breach.invariant == invariant => {
                println!("{trace}  caught by {breach}\n");
                caught += 1;
            }
            Err(Failure::Breach(breach, trace)) => println!("{trace}  NOT CAUGHT by {invariant:?}, but by {breach}\n"),
            Err(Failure::Other(why)) => println!("  NOT CAUGHT: {why}\n"),
            Ok(()) => println!("  NOT CAUGHT\n"),
        }
    }
    let summary = format!("{caught} of {} faulty variants caught", RACES.len());
    if caught < RACES.len() {
        return Err(summary);
    }
    println!("{summary}");
    Ok(())
}
