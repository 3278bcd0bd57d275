//! Hosts that cannot be dialled, sit behind a proxy, or lose full-sized frames.

use wireup_core::ErrorKind::PeerFailed;

use super::cast::*;
use crate::oracle::invariant::Invariant::*;
use crate::verify::call::Call::*;
use crate::verify::message::*;
use crate::verify::scenario::Fault::*;
use crate::verify::scenario::Obstacle::*;
use crate::verify::scenario::Scenario;
use crate::verify::stack::Setup;

pub fn obstacles() -> Vec<Scenario> {
    // Of five ranks, 1 and 4 are not control neighbours.
    let strangers = |name, obstacle, doze_ms| {
        let stays = [Idle(3000), BARRIER, Close];
        let sends = [Idle(2000), Lend(4, SMALL), BARRIER, Close];
        let takes = [Idle(1500), Doze(doze_ms), Recv(1, SMALL), Wait, BARRIER, Close];
        let cast = ranks(Setup { fanout: 4, ..TWO }, &[&stays, &sends, &stays, &stays, &takes]);
        Scenario::new(name, I12, cast).behind(4, obstacle).warm().detours(0).within_ms(9000)
    };
    let talk = |peer| [Lend(peer, SMALL), Recv(peer, SMALL), Wait, Close];
    let two = |name, obstacle| Scenario::new(name, I12, ranks(TWO, &[&talk(1), &talk(0)])).behind(1, obstacle).warm();
    let large = ranks(TWO, &[&[Send(1, PULLED), Wait, Close], &[Recv(0, PULLED), Wait, Close]]);
    vec![
        strangers("obstacle/call-past-refusals", Rejects, 1).detours(1),
        strangers("obstacle/call-past-silence", Drops, 1),
        strangers("obstacle/vouched-for", Rejects, 3000),
        two("obstacle/refuses-after-a-reset", Rejects).faults(1, &[Reset]).detours(2).within_ms(5000),
        two("obstacle/death-behind-a-proxy", Proxy)
            .faults(1, &[Kill(1)])
            .detours(1)
            .reaches(PeerFailed)
            .within_ms(3000),
        Scenario::new("obstacle/narrow-path", I9, large)
            .behind(1, Narrow)
            .warm()
            .detours(1)
            .reaches(PeerFailed)
            .within_ms(12_000),
    ]
}
