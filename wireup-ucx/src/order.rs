//! Puts a link's packets back in order. UCX keeps none: a message in several fragments, or on another lane, is
//! overtaken.

use std::collections::BTreeMap;

use crate::frame::{Position, weight};

/// The most weight that may wait for an overtaken packet. It is several times what a lane's socket buffers hold.
const WINDOW: Position = 32 << 20;

#[derive(Default)]
pub struct Order {
    next: Position,
    early: BTreeMap<Position, Box<[u8]>>,
    early_weight: Position,
}

/// The packet repeats another, or is too far ahead.
#[derive(Debug, PartialEq, Eq)]
pub struct OutOfWindow;

impl Order {
    /// How far packets have been delivered.
    #[inline]
    pub fn seen(&self) -> Position {
        self.next
    }

    /// Takes a packet, and delivers all that are now in turn.
    #[inline]
    pub fn take(&mut self, at: Position, packet: &[u8], mut deliver: impl FnMut(&[u8])) -> Result<(), OutOfWindow> {
        if at != self.next {
            return self.keep(at, packet);
        }
        self.next = at.wrapping_add(weight(packet.len()));
        deliver(packet);
        while let Some(packet) = self.early.remove(&self.next) {
            self.early_weight -= weight(packet.len());
            self.next = self.next.wrapping_add(weight(packet.len()));
            deliver(&packet);
        }
        Ok(())
    }

    #[cold]
    fn keep(&mut self, at: Position, packet: &[u8]) -> Result<(), OutOfWindow> {
        let total = self.early_weight + weight(packet.len());
        if at.wrapping_sub(self.next) > WINDOW || total > WINDOW || self.early.contains_key(&at) {
            return Err(OutOfWindow);
        }
        self.early_weight = total;
        self.early.insert(at, packet.into());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_arrival_order_is_restored_across_the_wrap() {
        let packets: [&[u8]; 3] = [b"first", b"2", b""];
        let start = Position::MAX - 70;
        let at = |i: usize| packets[..i].iter().fold(start, |at, packet| at.wrapping_add(weight(packet.len())));
        for arrival in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            let mut order = Order { next: start, ..Order::default() };
            let mut delivered = Vec::new();
            for i in arrival {
                order.take(at(i), packets[i], |packet| delivered.push(packet.to_vec())).unwrap();
            }
            assert_eq!(delivered, packets);
            assert_eq!((order.seen(), order.early_weight), (at(3), 0));
        }
    }

    #[test]
    fn repeats_and_floods_are_refused() {
        let mut order = Order::default();
        order.take(0, b"x", |_| {}).unwrap();
        assert_eq!(order.take(0, b"x", |_| {}), Err(OutOfWindow));
        assert_eq!(order.take(WINDOW + 100, b"x", |_| {}), Err(OutOfWindow));
        let packet = vec![0; 64 << 10];
        let kept = (1000..2000).take_while(|&at| order.take(at, &packet, |_| panic!("not in turn")).is_ok()).count();
        assert_eq!(kept as Position, WINDOW / weight(packet.len()));
        assert_eq!(order.take(1000, b"x", |_| {}), Err(OutOfWindow));
    }
}
