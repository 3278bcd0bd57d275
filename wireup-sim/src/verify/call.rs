//! What the programs of the models are made of.

use crate::oracle::collective::Collective;

/// One call. Peers are ranks; the two endpoints are 0, which connects, and 1, which accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    /// Waits for the group to form.
    Join,
    /// Starts to connect.
    Connect(u8),
    /// Waits for that.
    Connected(u8),
    /// Waits for a connection.
    Accept,
    /// Waits until so many rails are ready.
    Rails(usize),
    /// Posts a send of so many bytes, and does not flush.
    Send(u8, usize),
    /// The same, borrowed. It waits for room.
    Lend(u8, usize),
    /// Posts a receive for the next message, with a buffer of so many bytes.
    Recv(u8, usize),
    /// The same with no buffer. If there is no memory for one, it is posted again with one.
    RecvBare(u8),
    /// Posts a receive that has to fail, because the peer has left and all that it sent has been received.
    RecvNothing(u8),
    /// Receives one message after another, until the peer has left.
    Drain(u8),
    /// Takes the next message if that can be done at once, with no operation.
    Take(u8),
    /// Waits for all that was posted.
    Wait,
    /// Cancels the latest operation, if it can.
    Cancel,
    /// Forgets the latest operation, unless its completion has been taken.
    Abandon,
    /// Recalls the latest operation, unless its completion has been taken, and waits until it has ended.
    Recall,
    /// Calls a collective, and waits for it.
    Together(Collective),
    Abort,
    /// Uses up all descriptors, or frees them again.
    Starve(bool),
    /// From now on there is no memory for a large receive.
    UseUpMemory,
    /// Lets any number of steps go by.
    Pause,
    /// Lets so many milliseconds go by, and polls meanwhile.
    Idle(u64),
    /// Does not poll for so many milliseconds.
    Doze(u64),
    /// Never polls again.
    Stop,
    /// Closes, waits for that, and exits. A program also comes here after an error, unless its group isolates it.
    Close,
}
