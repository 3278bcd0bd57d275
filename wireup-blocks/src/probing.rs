//! Every decoder of this crate behind one function, for the fuzzer and the property test.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::blob::Blob;
use crate::denial::Denial;
use crate::moves::Move;
use crate::place::{Access, Direction, Key};
use crate::regions::{Region, Regions};
use crate::request::Request;

const KEY: Key = Key([7; 16]);

/// Gives `input` to the decoder that its first byte picks, and says whether that accepted it. A request is also served.
///
/// # Panics
/// If anything does, as it would on reaching beyond a region.
pub fn probe_decoder(input: &[u8]) -> bool {
    let Some((which, bytes)) = input.split_first() else { return false };
    match which % 3 {
        0 => Blob::from_bytes(bytes).is_ok(),
        1 => Denial::decode(bytes).is_ok(),
        _ => {
            let (header, payload) = bytes.split_at(bytes.len().min(5));
            Request::decode(header, payload).map(serve).is_ok()
        }
    }
}

fn serve(Request { direction, side, .. }: Request) {
    let region = Region { memory: vec![0; 64], access: Access::ReadWrite, is_revoked: false };
    let mut regions = Regions(BTreeMap::from([(KEY, region)]));
    let denial = regions.check(&side, Some(direction)).err();
    let mut it = Move::new(Arc::new(side), direction == Direction::Read, denial);
    let segment = it.next_segment();
    let (payload, buffer) = (segment.payload(&mut regions), segment.buffer(&mut regions));
    assert_eq!(payload.total_len(), if denial.is_some() { 0 } else { segment.len });
    it.end_segment(segment, Some(buffer), &mut regions);
}

#[test]
fn the_bytes_are_pinned_and_no_mutation_of_them_panics() {
    use crate::place::{Block, place};

    let blocks = [Block::new(place(KEY, 0), place(KEY, 60), 4), Block::new(place(KEY, 4), place(KEY, 1), 2)];
    let plan = crate::list::Plan::new(Direction::Write, blocks).unwrap();
    let (header, payload) = crate::request::encode(&plan, "a", Some(b"!"));
    let request = [header, payload.into()].concat();
    let extent = |offset: u64, len: u64| [&[0, 0][..], &offset.to_le_bytes(), &len.to_le_bytes()].concat();
    assert_eq!(request, [&b"\x01\x01\x01\0a!\x01\0\0\0\x02\0\0\0"[..], &KEY.0, &extent(60, 4), &extent(1, 2)].concat());
    let address = b"\x01\0\0\x01\0\0\0incarnatnetwork.\x01\0\0\0\0\x01\0x";
    let blob = [&b"wireup-a\x01\x01\0a\x1f\0"[..], address, b"\x01\0\0\0", &KEY.0, b"\x40\0\0\0\0\0\0\0\x03"].concat();
    let blob = [&blob[..], &crate::blob::checksum(&blob[9..])].concat();
    assert_eq!(Blob::from_bytes(&blob).unwrap().to_bytes(), blob);
    for at in 0..blob.len() {
        let flipped: Vec<u8> = (0..).zip(&blob).map(|(index, byte)| byte ^ u8::from(index == at)).collect();
        assert!(Blob::from_bytes(&flipped).is_err() && Blob::from_bytes(&blob[..at]).is_err());
    }

    let mut rng = fastrand::Rng::with_seed(1);
    for (which, sample) in (0..).zip([blob, Denial::OutOfBounds(1, 2).encode(), request]) {
        assert!(probe_decoder(&[&[which], &sample[..]].concat()));
        for _ in 0..5000 {
            let mut input = sample.clone();
            (0..rng.u8(1..4)).for_each(|_| input[rng.usize(..sample.len())] = [0, 1, 255, rng.u8(..)][rng.usize(..4)]);
            input.truncate(if rng.bool() { sample.len() } else { rng.usize(..sample.len()) });
            probe_decoder(&[&[which], &input[..]].concat());
        }
    }
}
