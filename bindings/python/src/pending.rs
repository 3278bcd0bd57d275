//! Operations of every kind behind one interface.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::thread;
use std::time::Duration;

use wireup_group::{Error, ErrorKind, Message, Operands, Payload, Request};

use crate::memory::Returned;
use crate::outcome::Outcome;
use crate::waiting::unparker;

/// How long a receive drives the group itself. A wait that does so takes the message before signals can be looked at.
const DRIVING: Duration = Duration::from_millis(5);

/// How a wait has ended.
pub enum Waited {
    Over(Result<Outcome, Error>),
    /// The operation goes on. The error says whom it is waiting for.
    Late(Error),
}

/// An operation under way. None of its methods needs the GIL, and none is called once it has given a result.
pub trait Pending: Send {
    fn wait(&mut self, timeout: Duration) -> Waited;

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Outcome, Error>>;

    /// Drives the group once.
    fn test(&mut self) -> Option<Result<Outcome, Error>> {
        match self.wait(Duration::ZERO) {
            Waited::Over(result) => Some(result),
            Waited::Late(_) => None,
        }
    }

    /// Gets the caller's memory back. It gives the result if that was too late to stop the operation.
    fn cancel(self: Box<Self>) -> Option<Outcome> {
        None
    }
}

struct Posted<T> {
    request: Request<T>,
    convert: fn(T) -> Outcome,
    recall: fn(&mut Request<T>) -> Option<T>,
}

/// For an operation that has none of the caller's memory, and so is cancelled by being dropped.
pub fn plain<T: 'static>(request: Request<T>, convert: fn(T) -> Outcome) -> Box<dyn Pending> {
    Box::new(Posted { request, convert, recall: |_| None })
}

pub fn send(request: Request<Payload>) -> Box<dyn Pending> {
    Box::new(Posted { request, convert: Outcome::Sent, recall: |request| request.recall().ok() })
}

/// Into new memory.
pub fn receive(request: Request<Message>) -> Box<dyn Pending> {
    let posted = Posted { request, convert: Outcome::Received, recall: |_| None };
    Box::new(Receive { posted, returned: None, driving: DRIVING })
}

pub fn fill(request: Request<Message>, returned: Returned) -> Box<dyn Pending> {
    let posted = Posted { request, convert: Outcome::Filled, recall: |request| request.recall().ok() };
    Box::new(Receive { posted, returned: Some(returned), driving: DRIVING })
}

pub fn collective(request: Request<Operands>) -> Box<dyn Pending> {
    let recall = |request: &mut Request<Operands>| {
        let result = request.test().ok().flatten();
        request.recall();
        result
    };
    Box::new(Posted { request, convert: Outcome::Operands, recall })
}

impl<T> Posted<T> {
    fn conclude(&mut self, result: Result<T, Error>) -> Result<Outcome, Error> {
        // The memory of a failed operation may still be with a transport.
        result.map(self.convert).inspect_err(|_| drop((self.recall)(&mut self.request)))
    }
}

impl<T> Pending for Posted<T> {
    fn wait(&mut self, timeout: Duration) -> Waited {
        match self.request.wait_timeout(timeout) {
            // The operation itself may have failed with another rank's timeout.
            Err(late) if late.kind() == ErrorKind::TimedOut => self.test().map_or(Waited::Late(late), Waited::Over),
            result => Waited::Over(self.conclude(result)),
        }
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Outcome, Error>> {
        Pin::new(&mut self.request).poll(context).map(|result| self.conclude(result))
    }

    fn test(&mut self) -> Option<Result<Outcome, Error>> {
        self.request.test().transpose().map(|result| self.conclude(result))
    }

    fn cancel(mut self: Box<Self>) -> Option<Outcome> {
        (self.recall)(&mut self.request).map(self.convert)
    }
}

/// Until its result has been taken, cancelling it leaves its message for the next receive.
struct Receive {
    posted: Posted<Message>,
    returned: Option<Returned>,
    /// What is left of [`DRIVING`].
    driving: Duration,
}

impl Pending for Receive {
    /// The message ends a sleep without being taken, and the next call takes it.
    fn wait(&mut self, timeout: Duration) -> Waited {
        let driving = self.driving.min(timeout);
        self.driving -= driving;
        let waited = self.posted.wait(driving);
        if matches!(waited, Waited::Late(_)) && driving.is_zero() && !timeout.is_zero() {
            if let Poll::Ready(result) = self.poll(&mut Context::from_waker(&unparker())) {
                return Waited::Over(result);
            }
            thread::park_timeout(timeout);
        }
        waited
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Outcome, Error>> {
        self.posted.poll(context)
    }

    fn cancel(self: Box<Self>) -> Option<Outcome> {
        let Receive { mut posted, returned, .. } = *self;
        // This spares a receive that has matched nothing the wait for a driver.
        posted.request.cancel();
        drop(posted);
        returned.into_iter().for_each(Returned::wait);
        None
    }
}
