//! The modelled connections, and what each step on them costs.

use super::*;

impl World {
    pub(super) fn count(&mut self, rank: u32, bytes: usize) {
        self.now = self.now + WORK;
        let load = &mut self.processes[rank as usize].load;
        (load.messages, load.bytes) = (load.messages + 1, load.bytes + (bytes + OVERHEAD_BYTES) as u64);
    }

    /// Sends something of `bytes` from `end`, which its other end gets as `event`.
    pub(super) fn transmit(&mut self, end: usize, bytes: usize, event: Event) {
        self.count(self.ends[end].rank, bytes);
        let sender = &mut self.processes[self.ends[end].rank as usize];
        sender.sending_until = sender.sending_until.max(self.now)
            + Duration::from_nanos((bytes + OVERHEAD_BYTES) as u64 * 8 / BITS_PER_NANOSECOND);
        let at = sender.sending_until + LATENCY;
        self.schedule(self.ends[end ^ 1].rank, at, event);
    }

    pub(super) fn flush(&mut self, end: usize) {
        let bodies = std::mem::take(&mut self.ends[end].queued);
        self.transmit(end, size_of_bodies(&bodies), Event::Packet(end ^ 1, bodies));
    }

    pub(super) fn open_socket(&mut self, end: usize) {
        self.now = self.now + WORK;
        self.ends[end].open = true;
        let process = &mut self.processes[self.ends[end].rank as usize];
        process.sockets += 1;
        process.load.sockets = process.load.sockets.max(process.sockets);
    }

    pub(super) fn close_socket(&mut self, end: usize) {
        let End { rank, guest, .. } = self.ends[end];
        if std::mem::take(&mut self.ends[end].open) {
            let process = &mut self.processes[rank as usize];
            (process.sockets, process.guests) = (process.sockets - 1, process.guests - u32::from(guest));
            if let Some(waiting) = process.backlog.pop_front() {
                self.handle(rank, Event::Syn(waiting));
            }
        }
    }

    pub(super) fn connection(&mut self, from: u32, to: u32) -> usize {
        self.ends.extend([from, to].map(|rank| End { rank, ..End::default() }));
        self.ends.len() - 2
    }

    pub(super) fn dial(&mut self, end: usize) {
        self.open_socket(end);
        self.schedule(self.ends[end ^ 1].rank, self.now + LATENCY, Event::Syn(end ^ 1));
    }

    pub(super) fn dial_channel(&mut self, rank: u32, to: u32, channel: Channel) {
        let end = self.connection(rank, to);
        (self.ends[end].channel, self.ends[end ^ 1].guest) = (Some(channel), true);
        self.processes[rank as usize].channels.insert(channel, end);
        self.dial(end);
    }

    /// This rank's end of the control link to `peer`. Of each pair one dials, as in a real job.
    pub(super) fn pair_end(&mut self, rank: u32, peer: u32) -> usize {
        let key =
            if (rank < peer) == (rank ^ peer).count_ones().is_multiple_of(2) { (peer, rank) } else { (rank, peer) };
        let first = self.pairs.get(&key).copied().unwrap_or_else(|| {
            let end = self.connection(key.0, key.1);
            self.pairs.insert(key, end);
            end
        });
        first + usize::from(key.0 != rank)
    }

    pub(super) fn handle(&mut self, rank: u32, event: Event) {
        let process = &mut self.processes[rank as usize];
        match event {
            Event::Start => {
                let voice = match (rank > 0).then(|| *self.speakers.entry(rank / RANKS_PER_HOST).or_insert(rank)) {
                    None => Voice::Own,
                    Some(speaker) if speaker == rank => Voice::Speaker,
                    Some(speaker) => Voice::Through(identity(speaker)),
                };
                process.rendezvous = Some(Rendezvous::new(config(rank, self.size, voice), self.now));
            }
            Event::Timer => {
                process.timer = Time::NEVER;
                process.rendezvous.iter_mut().for_each(|rendezvous| rendezvous.handle_timeout(self.now));
                process.overlay.iter_mut().for_each(|overlay| overlay.handle_timeout(self.now));
            }
            Event::Syn(end) if self.ends[end].guest && process.guests >= MAX_GUESTS => process.backlog.push_back(end),
            Event::Syn(end) => {
                process.guests += u32::from(self.ends[end].guest);
                self.open_socket(end);
                self.schedule(self.ends[end ^ 1].rank, self.now + LATENCY, Event::SynAck(end ^ 1));
            }
            Event::SynAck(end) => self.transmit(end, HANDSHAKE_BYTES, Event::Hello(end ^ 1)),
            Event::Hello(end) if !self.ends[end].guest && process.overlay.is_none() => process.early.push(end),
            Event::Hello(end) => {
                self.count(rank, HANDSHAKE_BYTES);
                self.transmit(end, HANDSHAKE_BYTES, Event::Welcome(end ^ 1));
            }
            Event::Welcome(end) => {
                self.count(rank, HANDSHAKE_BYTES);
                self.handle_ready(end);
                self.flush(end);
            }
            Event::Packet(end, bodies) => {
                self.count(rank, size_of_bodies(&bodies));
                if !self.ends[end].ready {
                    self.handle_ready(end);
                    if !self.ends[end].queued.is_empty() {
                        self.flush(end);
                    }
                }
                bodies.into_iter().for_each(|body| self.handle_body(end, body));
            }
            Event::CloseAck(end) => {
                self.count(rank, 0);
                self.close_socket(end);
            }
            Event::Gone(peer) => {
                let error = Error::new(ErrorKind::PeerFailed, Phase::Transfer, format!("rank {peer} has died"))
                    .blaming(Rank(peer));
                process.overlay.iter_mut().for_each(|overlay| overlay.handle_failure(error.clone(), false, self.now));
            }
        }
    }

    pub(super) fn handle_ready(&mut self, end: usize) {
        let (peer, near) = (Rank(self.ends[end ^ 1].rank), &mut self.ends[end]);
        let process = &mut self.processes[near.rank as usize];
        near.ready = true;
        match (&mut process.rendezvous, &mut process.overlay, near.channel) {
            (Some(rendezvous), _, None) if near.guest => {
                process.channels.insert(*near.channel.insert(rendezvous.handle_guest()), end);
            }
            (Some(rendezvous), _, Some(channel)) => rendezvous.handle_ready(channel, self.now),
            (_, Some(overlay), None) => overlay.handle_linked(peer),
            _ => {}
        }
    }

    pub(super) fn handle_body(&mut self, end: usize, body: Body) {
        let (peer, End { rank, channel, closing, .. }) = (self.ends[end ^ 1].rank, &self.ends[end]);
        let (process, now, closing) = (&mut self.processes[*rank as usize], self.now, *closing);
        let result = match (body, *channel, &mut process.rendezvous, &mut process.overlay) {
            (Body::Signal(number), ..) => process.barrier.handle_signal(peer, number).map_err(|e| e.to_string()),
            (Body::Control(bytes), None, _, Some(overlay)) => {
                overlay.handle_message(Rank(peer), &bytes, now).map_err(|e| e.to_string())
            }
            (Body::Control(bytes), Some(channel), Some(rendezvous), _) => {
                return rendezvous.handle_message(channel, &bytes, now);
            }
            (Body::Close, Some(channel), Some(rendezvous), _) => {
                if process.channels.remove(&channel).is_some() {
                    rendezvous.handle_ended(channel, ChannelEnd::Goodbye, now);
                }
                if !closing {
                    self.transmit(end, 0, Event::CloseAck(end ^ 1));
                }
                return self.close_socket(end);
            }
            _ => Err("a message reached a process that was not ready for it".into()),
        };
        self.trouble = self.trouble.take().or(result.err());
    }
}

fn size_of_bodies(bodies: &[Body]) -> usize {
    bodies.iter().map(|body| 16 + if let Body::Control(bytes) = body { bytes.len() } else { 0 }).sum()
}
