//! One rank's measurement of bandwidth.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use wireup_group::{Error, Rail, Rank};

use super::load::Load;
use super::probe::{Findings, carried, rail_now};
use super::report::Timing;
use super::session::{MAX_BULK_BYTES, Note, Session, bulk_buffer};

/// The number of hosts that each host times, at most.
const TIMED_HOSTS: usize = 4;
/// How long to go on timing one rail.
const TIMING: Duration = Duration::from_millis(150);

/// Times each rail from `peers`. A rank sends to one rank and receives from one at a time, so no two measurements
/// share an interface in the same direction.
pub fn measure(found: &mut Findings, session: &mut Session<'_>, peers: &[Rank]) -> Result<(), Error> {
    session.progress.set(|| "measuring bandwidth".into());
    let (deadline, load) = (session.after(if session.round == 0 { 0.45 } else { 0.9 }), Load::now());
    for &peer in peers {
        let tag = session.fresh_tag();
        let mut turn = session.group.post_recv(peer, tag, None);
        session.tell(peer, &Note::Reserve { tag: tag.0 });
        if let Some(Ok(_)) = session.finish(&mut turn, deadline) {
            for index in found.links_to(peer) {
                let link = &mut found.links[index];
                link.rate =
                    time_rail(session, peer, link.info.rail, deadline)?.into_iter().chain(link.rate).reduce(f64::max);
            }
        }
        session.tell(peer, &Note::Release);
    }
    if !peers.is_empty() {
        found.was_just_starved = load.is_starved_since();
        found.timing = found.timing.max(if found.was_just_starved { Timing::Starved } else { Timing::Quiet });
    }
    Ok(())
}

/// The first rank of each host acts for it, and times a few of the others. On one host, the first two ranks do.
pub fn peers_to_time(found: &Findings, session: &Session<'_>) -> Vec<Rank> {
    let (group, mut seen) = (session.group, HashSet::new());
    let mut known: Vec<Rank> = session.peers().filter(|&peer| found.is_sound(peer)).chain([group.rank()]).collect();
    known.sort_unstable();
    let mut actors: Vec<Rank> = known.iter().copied().filter(|&rank| seen.insert(group.placement(rank))).collect();
    if actors.len() == 1 {
        actors = known.into_iter().take(2).collect();
    }
    let Some(place) = actors.iter().position(|&actor| actor == group.rank()) else { return Vec::new() };
    let others = actors.len() - 1;
    let timed = others.min(TIMED_HOSTS);
    // Spread over the job, so that some paths leave the rack.
    (0..timed).map(|i| actors[(place + 1 + i * others / timed) % actors.len()]).collect()
}

/// Bytes a second. Messages grow until one takes long enough, so a slow link costs little more time than a fast one.
fn time_rail(session: &mut Session<'_>, peer: Rank, rail: Rail, deadline: Instant) -> Result<Option<f64>, Error> {
    let mut buffer = bulk_buffer(session.group)?;
    let (begun, mut bytes, mut rate) = (Instant::now(), MAX_BULK_BYTES / 16, None::<f64>);
    for round in 0..16 {
        // The time to fault the pages in is not the link's.
        buffer.set_len(bytes);
        buffer.fill(1);
        let (before, tag, start) = (rail_now(session, peer, rail), session.fresh_tag(), Instant::now());
        let mut request = session.group.post_recv_on(peer, tag, buffer, rail);
        session.tell(peer, &Note::Bulk { tag: tag.0, bytes });
        let Some(Ok(message)) = session.finish(&mut request, deadline) else { break };
        let took = start.elapsed();
        if !before.zip(rail_now(session, peer, rail)).is_some_and(|(before, after)| carried(&before, &after, bytes)) {
            break;
        }
        let this = bytes as f64 / took.as_secs_f64();
        // A busy processor can only make a link look slower than it is. The first message may look faster: a shaper lets
        // a burst through after a rest.
        rate = Some(rate.filter(|_| round > 1).map_or(this, |best| best.max(this)));
        buffer = message.into_payload();
        if round > 0 && begun.elapsed() > TIMING {
            break;
        }
        if took < TIMING / 4 {
            bytes = MAX_BULK_BYTES.min(bytes * 4);
        }
    }
    Ok(rate)
}
