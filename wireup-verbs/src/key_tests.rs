//! That a key opens no more memory, and for no longer, than its transfer needs.

use std::time::{Duration, Instant};

use wireup_core::{Buffer, Payload};
use wireup_os::rdma::Tuning;

use crate::choice::{End, choose_path};
use crate::ffi::{Allocation, Completion, QueuePair, Source, Target, Window};
use crate::locked::Use;
use crate::ports::Policy;
use crate::rail::Rail;

const LEN: usize = 4096;

/// Two queue pairs of one port, connected to each other.
struct Loop {
    writer: QueuePair,
    owner: QueuePair,
    rail: Rail,
}

impl Loop {
    fn new() -> Loop {
        let devices = std::env::var("WIREUP_RDMA_DEVICES").ok().map(|list| list.parse().unwrap());
        let (addresses, tuning) = (&crate::host::addresses().unwrap(), &Tuning::default());
        let policy = Policy { addresses, filter: None, tuning, devices_named: devices.is_some() };
        let ports = crate::survey::find(devices.as_ref(), policy).unwrap();
        let port = ports.into_iter().find_map(|found| found.usable).unwrap();
        let subnet = (port.entry.gid.into(), 64);
        let mut rail = Rail::open("port".into(), port, subnet, None, tuning).unwrap();
        let key_index = rail.keys.first().map_or(0, |key| key.index);
        let [mut writer, mut owner] =
            [1, 2].map(|link| QueuePair::new(&rail.take_seat().unwrap().1, rail.number, key_index, link).unwrap());
        let [a, b] = [&writer, &owner].map(|pair| End { queue_pair: pair.number(), ..rail.end().unwrap() });
        writer.connect(&choose_path(&a, rail.entry.index as u8, &b).unwrap(), key_index, rail.service).unwrap();
        owner.connect(&choose_path(&b, rail.entry.index as u8, &a).unwrap(), key_index, rail.service).unwrap();
        for pair in [&mut writer, &mut owner] {
            pair.post_receive(rail.extra_slot().unwrap()).unwrap();
        }
        Loop { writer, owner, rail }
    }

    fn charge(&self) -> crate::locked::Charge {
        self.rail.allowance.charge(2 * LEN, Use::Link).unwrap()
    }

    fn completion(&mut self, link: u64, receive: bool) -> Completion {
        let (start, mut completions) = (Instant::now(), Vec::new());
        loop {
            assert!(start.elapsed() < Duration::from_secs(60), "no completion");
            self.rail.poll(false, &mut completions).unwrap();
            if let Some(found) = completions.drain(..).find(|it| (it.link(), it.is_receive()) == (link, receive)) {
                return found;
            }
        }
    }

    /// Whether the owner's device lets `len` bytes be written.
    fn write(&mut self, (address, key): (u64, u32), len: usize, byte: u8) -> bool {
        let source = Source::register(&self.rail.device, &Payload::from(vec![byte; len]), self.charge()).unwrap();
        self.writer.write(source, address, key, None).unwrap();
        self.completion(1, false).fault().is_none()
    }

    /// The first half of some memory, opened to the writer, and the second half.
    fn open(&mut self, window: bool) -> (Target, Buffer, Allocation) {
        let (allocation, memory) = Allocation::new(vec![(&self.rail.device, self.charge())], 2 * LEN).unwrap();
        let mut rest = bytes::BytesMut::from(memory);
        let mut first = Buffer::from(rest.split_to(LEN));
        let target = match window {
            true => Target::through(Window::new(&self.rail.device).unwrap(), &allocation, 0, &mut first),
            false => Target::register(&self.rail.device, &mut first, self.charge()).unwrap(),
        };
        self.owner.bind(&target).unwrap();
        self.owner.send_inline(0, &[self.owner.padding()], false).unwrap();
        assert!(self.completion(1, true).fault().is_none());
        (target, rest.into(), allocation)
    }
}

fn ways_to_open(windows: bool) -> Vec<bool> {
    if windows { vec![false, true] } else { vec![false] }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_key_reaches_no_byte_past_its_buffer() {
    for window in ways_to_open(Loop::new().rail.use_windows) {
        let mut ends = Loop::new();
        let (target, rest, _allocation) = ends.open(window);
        assert!(ends.write((target.address(), target.key()), LEN, 1));
        assert!(!ends.write((target.address() + LEN as u64, target.key()), 1, 2));
        assert_eq!(*target.close(None).unwrap().0, [1; LEN]);
        assert_eq!(*rest, [0; LEN]);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_key_is_dead_once_its_buffer_is_given_back() {
    let ways = ways_to_open(Loop::new().rail.device.has_windows);
    for (window, peer_gives_up) in ways.into_iter().flat_map(|window| [(window, false), (window, window)]) {
        let mut ends = Loop::new();
        let (target, _, _allocation) = ends.open(window);
        let grant = (target.address(), target.key());
        assert!(ends.write(grant, LEN, 1));
        let invalidated = peer_gives_up.then(|| {
            ends.writer.invalidate(grant.1).unwrap();
            let completion = ends.completion(2, true);
            ends.owner.received(completion).unwrap().1.invalidated.unwrap()
        });
        let (buffer, idle_window) = target.close(invalidated).unwrap();
        assert_eq!(idle_window.is_some(), peer_gives_up);
        assert!(!ends.write(grant, LEN, 2));
        assert_eq!(*buffer, [1; LEN]);
    }
}
