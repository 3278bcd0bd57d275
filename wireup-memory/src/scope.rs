//! Loans of slices, for the length of one call.

use std::marker::PhantomData;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::hold::Hold;
use crate::{Span, View};

/// Lends slices that live for `'env`.
pub struct Scope<'env> {
    loans: SmallVec<[Arc<Hold>; 2]>,
    /// Invariant, so that no shorter lifetime can take its place.
    env: PhantomData<&'env mut &'env ()>,
}

/// Runs `work`, which may lend slices, and must have dropped every piece of them when it returns or unwinds.
///
/// If it has not, the process is aborted: a device could otherwise write to memory that has been freed.
#[inline]
pub fn scope<'env, R>(work: impl FnOnce(&mut Scope<'env>) -> R) -> R {
    work(&mut Scope { loans: SmallVec::new(), env: PhantomData })
}

impl<'env> Scope<'env> {
    #[inline]
    fn hold(&mut self) -> Arc<Hold> {
        let hold = Hold::borrowed();
        self.loans.push(hold.clone());
        hold
    }

    /// Lends bytes to be read.
    #[inline]
    pub fn lend(&mut self, bytes: &'env [u8]) -> View {
        // SAFETY: they stay borrowed until the scope has ended, which it does only when no piece is left.
        unsafe { View::borrowed(bytes, self.hold()) }
    }

    /// Lends bytes to be written.
    #[inline]
    pub fn lend_mut(&mut self, bytes: &'env mut [u8]) -> Span {
        // SAFETY: as above.
        unsafe { Span::borrowed(bytes, self.hold()) }
    }

    /// Whether every piece has been dropped.
    #[inline]
    pub fn is_back(&mut self) -> bool {
        while self.loans.last_mut().is_some_and(|hold| Arc::get_mut(hold).is_some()) {
            self.loans.pop();
        }
        self.loans.is_empty()
    }
}

impl Drop for Scope<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_back() {
            eprintln!("wireup: a call is ending while its memory is still in use, so the process cannot go on");
            std::process::abort();
        }
    }
}

#[test]
fn a_loan_is_back_when_its_last_piece_is_dropped() {
    let mut bytes = [0; 4];
    scope(|scope| {
        let mut tail = scope.lend_mut(&mut bytes);
        tail.split_to(1)[0] = 9;
        assert!(!scope.is_back());
        drop(tail);
        assert!(scope.is_back());
    });
    assert_eq!(bytes, [9, 0, 0, 0]);
}
