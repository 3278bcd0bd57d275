//! Every decoder and parser of this crate behind one function, for the fuzzer and the property tests.

use crate::delivery::stream::RecvStream;
use crate::link::matching::match_rails;
use crate::types::ids::Incarnation;
use crate::wire::advert::Advert;
use crate::wire::codec::Reader;
use crate::wire::frame::{Frame, Record};
use crate::wire::handshake::{Hello, Welcome, sealed};
use crate::{Address, Config, InterfaceFilter, PortRange};

/// Gives `input` to the decoder that its first byte picks, and says whether that accepted it.
///
/// # Panics
/// If the decoder does, or what it accepted does not survive being written and read again.
pub fn probe_decoder(input: &[u8]) -> bool {
    let Some((which, bytes)) = input.split_first() else { return false };
    let (config, text) = (Config::default(), String::from_utf8_lossy(bytes));
    match which % 8 {
        0 => Address::from_bytes(bytes)
            .inspect(|a| assert_eq!(Address::from_bytes(a.as_bytes()).as_ref(), Ok(a)))
            .is_ok(),
        // With a sound proof, so that the input gets past it.
        1 => Hello::check(&sealed(&config, 1, &[], bytes), &config, Incarnation(1)).is_ok(),
        2 => Welcome::check(&sealed(&config, 2, &[0; 32], bytes), &config, &[0; 32]).is_ok(),
        3 => Frame::decode(&mut Reader(bytes))
            .inspect(|frame| {
                let mut again = Vec::new();
                frame.encode(&mut again);
                assert!(matches!(frame, Frame::Refusal(_)) || Frame::decode(&mut Reader(&again)).as_ref() == Ok(frame));
            })
            .is_ok(),
        4 => Record::decode(bytes)
            .inspect(|record| {
                let mut again = Vec::new();
                record.encode(&mut again);
                assert_eq!(Record::decode(&again).as_ref(), Ok(record));
            })
            .is_ok(),
        5 => {
            let whole = records(bytes, usize::MAX);
            assert_eq!(whole, records(bytes, 1 + usize::from(which / 8)), "records depend on where packets end");
            !whole.is_empty()
        }
        6 => {
            let reader = &mut Reader(bytes);
            let (Ok(a), Ok(b)) = (Advert::decode(reader), Advert::decode(reader)) else { return false };
            let ours = match_rails(&a, &b, true, true).into_iter().map(|c| (c.local, c.remote, c.tier));
            assert!(ours.eq(match_rails(&b, &a, false, true).into_iter().map(|c| (c.remote, c.local, c.tier))));
            true
        }
        _ => {
            let filter = text.parse::<InterfaceFilter>().inspect(|f| assert_eq!(f.to_string().parse().as_ref(), Ok(f)));
            filter.is_ok() | text.parse::<PortRange>().inspect(|p| assert_eq!(p.to_string().parse(), Ok(*p))).is_ok()
        }
    }
}

/// The records of a stream that arrives in packets of `packet_bytes`, up to the first that is malformed.
fn records(stream: &[u8], packet_bytes: usize) -> Vec<Vec<u8>> {
    let (mut inbound, mut found) = (RecvStream::default(), Vec::new());
    for mut packet in stream.chunks(packet_bytes) {
        while let Some(next) = inbound.next_record(&mut packet, 1000).transpose() {
            let Ok(record) = next else { return found };
            found.push(record.into_owned());
        }
    }
    found
}

#[cfg(test)]
mod tests;
