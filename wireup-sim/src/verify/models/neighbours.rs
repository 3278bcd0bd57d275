//! Two processes of one host: shared memory is their only link, the network serves where it is refused, and an exit is
//! acted on with no deadline having passed. A dial of the network that nothing justifies panics in the transport.

use wireup_core::ErrorKind::PeerFailed;

use super::cast::*;
use crate::oracle::invariant::Invariant::*;
use crate::verify::call::Call::*;
use crate::verify::message::*;
use crate::verify::scenario::Fault::*;
use crate::verify::scenario::Scenario;
use crate::verify::stack::Setup;
use crate::verify::wire::Memory;

pub fn neighbours() -> Vec<Scenario> {
    let trade = |memory, len| {
        let setup = Setup { memory, ..ONE_RAIL };
        pair(setup, &[Send(1, len), Recv(1, SMALL), Wait], &[Recv(0, len), Wait, Send(0, SMALL), Wait])
    };
    let talk = |memory| {
        let calls = |peer| [Lend(peer, SMALL), Recv(peer, SMALL), Wait, Close];
        ranks(Setup { memory, ..TWO }, &[&calls(1), &calls(0)])
    };
    let left_waiting = ranks(Setup { memory: Memory::Shared, ..TWO }, &[&[Recv(1, SMALL), Wait], &[Lend(0, SMALL)]]);
    vec![
        Scenario::new("neighbours/reset", I7, trade(Memory::Shared, PULLED)).faults(1, &[Reset]).within_ms(100),
        Scenario::new("neighbours/slow", I7, trade(Memory::Shared, SMALL)).delays(2, 2500).within_ms(5000),
        Scenario::new("neighbours/refused", I6, trade(Memory::BarredTo(0), SMALL)).faults(1, &[Reset]).within_ms(1500),
        Scenario::new("neighbours/one-refused", I7, talk(Memory::BarredTo(1)))
            .delays(1, 2500)
            .detours(2)
            .within_ms(5000),
        Scenario::new("neighbours/other-refused", I7, talk(Memory::BarredTo(0)))
            .delays(1, 2500)
            .detours(2)
            .within_ms(5000),
        Scenario::new("neighbours/close", I10, talk(Memory::Shared)).warm(),
        Scenario::new("neighbours/exit", I12, left_waiting).warm().faults(1, &[Kill(1)]).reaches(PeerFailed),
    ]
}
