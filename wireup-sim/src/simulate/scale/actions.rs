//! Carries out what the production state machines ask for.

use super::*;

impl World {
    /// Does all that the state machines of `rank` ask for. What is for one connection leaves in one packet.
    pub(super) fn act(&mut self, rank: u32) {
        let mut touched: Vec<usize> = Vec::new();
        while let Some(sends) = self.next_action(rank) {
            if let Some((end, body)) = sends {
                if self.ends[end].ready && self.ends[end].queued.is_empty() {
                    touched.push(end);
                }
                self.ends[end].closing |= matches!(body, Body::Close);
                self.ends[end].queued.push(body);
            }
        }
        touched.into_iter().for_each(|end| self.flush(end));
        let process = &mut self.processes[rank as usize];
        if !process.passed && process.barrier.passed() == 1 {
            process.passed = true;
            process.overlay.iter_mut().for_each(|overlay| overlay.handle_finished(1, true, self.now));
            self.passed = (self.passed.0 + 1, self.passed.1.max(self.now));
        }
        let deadlines = process
            .rendezvous
            .iter()
            .map(Rendezvous::next_deadline)
            .chain(process.overlay.iter().map(Overlay::next_deadline));
        if let Some(deadline) = deadlines.min().filter(|&deadline| deadline < process.timer) {
            process.timer = deadline;
            self.schedule(rank, deadline, Event::Timer);
        }
    }

    /// Runs one action, and gives what it sends. `None` if there is no action.
    pub(super) fn next_action(&mut self, rank: u32) -> Option<Option<(usize, Body)>> {
        let process = &mut self.processes[rank as usize];
        let rendezvous = process.rendezvous.as_mut()?;
        if process.overlay.as_ref().is_some_and(Overlay::is_linked) {
            rendezvous.release();
        }
        if let Some(action) = rendezvous.poll_action() {
            return Some(self.run_join_action(rank, action));
        }
        let Some(action) = process.overlay.as_mut()?.poll_action() else {
            let signal = process.barrier.poll_signal()?;
            return Some(Some((self.pair_end(rank, signal.to), Body::Signal(signal.number))));
        };
        match action {
            OverlayAction::Link { rank: peer, .. } => {
                let end = self.pair_end(rank, peer.0);
                if end.is_multiple_of(2) {
                    self.dial(end);
                }
            }
            OverlayAction::Send(peer, bytes) => return Some(Some((self.pair_end(rank, peer.0), Body::Control(bytes)))),
            OverlayAction::GroupFailed(error, _) => {
                error.blamed().iter().for_each(|rank| _ = self.blamed.insert(rank));
                self.alarmed = (self.alarmed.0 + 1, self.alarmed.1.max(self.now));
            }
            other => self.trouble = Some(format!("rank {rank} was told {other:?}")),
        }
        Some(None)
    }

    pub(super) fn run_join_action(&mut self, rank: u32, action: JoinAction) -> Option<(usize, Body)> {
        let process = &mut self.processes[rank as usize];
        match action {
            JoinAction::DialRoot(channel) => self.dial_channel(rank, 0, channel),
            JoinAction::Dial(channel, parent) => self.dial_channel(rank, parent.pid, channel),
            JoinAction::Send(channel, bytes) => return Some((*process.channels.get(&channel)?, Body::Control(bytes))),
            JoinAction::Close(channel) => return Some((process.channels.remove(&channel)?, Body::Close)),
            JoinAction::Progress(_) => {}
            JoinAction::Joined(roster, given) => {
                let overlay = process.overlay.insert(Overlay::new(given, roster.size(), FailurePolicy::FailGroup));
                overlay.handle_entered(process.barrier.enter().ok()?, None, self.now);
                self.joined = (self.joined.0 + 1, self.joined.1.max(self.now));
                std::mem::take(&mut process.early)
                    .into_iter()
                    .for_each(|end| self.schedule(rank, self.now, Event::Hello(end)));
            }
            other => self.trouble = Some(format!("rank {rank} was told {other:?}")),
        }
        None
    }
}
