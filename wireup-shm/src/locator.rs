//! Where a transport listens: a random name among the abstract Unix sockets of its network namespace.

use std::fmt;

const MARK: &[u8] = b"shm";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Name(pub u64);

impl Name {
    pub fn of(locator: &[u8]) -> Option<Name> {
        Some(Name(u64::from_be_bytes(locator.strip_prefix(MARK)?.try_into().ok()?)))
    }

    pub fn locator(self) -> Vec<u8> {
        [MARK, &self.0.to_be_bytes()].concat()
    }

    /// It has a fixed form, so that no peer's locator can lead to another program's socket.
    pub fn abstract_name(self) -> String {
        format!("wireup-{:016x}", self.0)
    }
}

/// As `ss -x` shows it.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "@{}", self.abstract_name())
    }
}

#[test]
fn the_bytes_are_pinned() {
    let name = Name::of(b"shm\0\0\0\0\0\0\x01\x02").unwrap();
    assert_eq!((&*name.to_string(), Name::of(&name.locator())), ("@wireup-0000000000000102", Some(name)));
    assert_eq!(Name::of(&name.locator()[..10]), None);
}
