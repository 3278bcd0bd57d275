//! The short ways of a connection at rest, held against the general ones.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::Tag;
use crate::types::ids::Topic;
use crate::wire::frame::Record;

#[derive(Clone, Debug)]
enum Step {
    /// Messages of these lanes, tags and lengths arrive in two packets, cut after so many bytes.
    Arrive(Vec<(bool, u64, usize)>, usize),
    /// The last packet comes again.
    Repeat,
    Take(u64),
    Post(u64),
    Send {
        len: usize,
        at_once: bool,
    },
    Flush,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let len = || prop_oneof![8 => 0..40usize, 1 => 4090..4100usize];
    let messages = vec((proptest::bool::weighted(0.1), 0..2u64, len()), 0..4);
    let step = prop_oneof![
        4 => (messages, prop_oneof![3 => Just(usize::MAX), 1 => 0..60usize]).prop_map(|(all, cut)| Step::Arrive(all, cut)),
        4 => (0..2u64).prop_map(Step::Take),
        1 => (0..2u64).prop_map(Step::Post),
        3 => (len(), any::<bool>()).prop_map(|(len, at_once)| Step::Send { len, at_once }),
        3 => Just(Step::Flush),
        1 => Just(Step::Repeat),
    ];
    vec(step, 0..30)
}

/// The hub afterwards, the stream that it has sent, and what was taken. Unless it `may_rest`, it takes no short way.
fn play(steps: &[Step], may_rest: bool) -> (Rig, Vec<u8>, Vec<Vec<u8>>) {
    let mut rig = Rig::new(Admission::Admit);
    let live = rig.connect(&rig.hello(1));
    let (id, link, source) = (live.id(), live.rails.links[0].id, live.inbox.source);
    let (Rig { hub, transport, .. }, mut offset, mut taken) = (&mut rig, 0, Vec::new());
    let topic = |lane: bool, tag| Topic::new(Lane::ALL[usize::from(lane)], Tag(tag));
    let mut last = Frame::stream_prefix(0, 0).to_vec();
    transport.packets.clear();
    for step in steps {
        if !may_rest {
            hub.slots.get_mut(id.0).into_iter().for_each(|slot| slot.resting = false);
        }
        match *step {
            Step::Arrive(ref messages, cut) => {
                let mut bytes = Vec::new();
                for &(lane, tag, len) in messages {
                    let payload = &vec![len as u8; len];
                    Record::Eager { topic: topic(lane, tag), header: &payload[..len % 3], payload }.encode(&mut bytes);
                }
                let (front, back) = bytes.split_at(cut.min(bytes.len()));
                for part in [front, back].into_iter().filter(|part| !part.is_empty()) {
                    last = [&Frame::stream_prefix(0, offset), part].concat();
                    hub.packet(link, &last);
                    offset += part.len() as u64;
                }
            }
            Step::Repeat => hub.packet(link, &last),
            Step::Take(tag) => {
                hub.take_now(id, topic(false, tag), |header, payload| {
                    taken.push([header, payload].concat());
                    true
                });
            }
            Step::Post(tag) => _ = hub.post_recv(source, topic(false, tag), None, None, None),
            Step::Send { len, at_once } => {
                if !(at_once && hub.send_at_once(id, topic(false, 0), &[], &vec![1; len], transport)) {
                    _ = hub.try_send(id, topic(false, 0), &[], &vec![1; len]);
                    at_once.then(|| hub.flush(transport));
                }
            }
            Step::Flush => hub.flush(transport),
        }
    }
    hub.touch(id);
    hub.flush(transport);
    let sent = transport.packets.iter().flat_map(|packet| Frame::lone_stream(&packet.1)).flat_map(|it| it.2);
    let sent = sent.copied().collect();
    (rig, sent, taken)
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_connection_at_rest_takes_and_sends_what_any_other_would(steps in steps()) {
        let [(quick, sent, taken), (plain, all_sent, all_taken)] = [true, false].map(|may_rest| play(&steps, may_rest));
        prop_assert_eq!((sent, taken), (all_sent, all_taken));
        prop_assert_eq!(&quick.hub.shared.store, &plain.hub.shared.store);
        prop_assert_eq!(quick.hub.connections().next(), plain.hub.connections().next());
        prop_assert_eq!(quick.hub.traffic().collect::<Vec<_>>(), plain.hub.traffic().collect::<Vec<_>>());
    }
}
