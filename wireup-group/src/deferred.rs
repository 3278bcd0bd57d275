//! The caller's code that the engine has cause to run. It is queued under the lock, and run once that has been let go.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;

use crossbeam_queue::ArrayQueue;
use wireup_core::{Buffer, Payload};

use crate::handover;
use crate::notice::{Event, Notice, Reporter};

/// How many emptied lists are kept for reuse, and the longest that is.
const SPARE_LISTS: usize = 2;
const SPARE_TASKS: usize = 1024;

pub(crate) enum Task {
    /// Its owner's destructor may run.
    Drop(Payload),
    DropBuffer(Buffer),
    Wake(Waker),
    Report(Notice),
    /// A subscriber of `tracing` is the caller's code too.
    Trace(Event),
}

/// What the threads that run tasks share with the engine.
struct Common {
    reporter: Reporter,
    /// Lists come back here, so that a steady flow of tasks allocates nothing.
    spare: ArrayQueue<Vec<Task>>,
}

/// Tasks in the order in which they arose.
pub(crate) struct Tasks {
    list: Vec<Task>,
    common: Arc<Common>,
}

impl Tasks {
    pub(crate) fn new(reporter: Reporter) -> Tasks {
        Tasks { list: Vec::new(), common: Arc::new(Common { reporter, spare: ArrayQueue::new(SPARE_LISTS) }) }
    }

    pub(crate) fn push(&mut self, task: Task) {
        let is_joining = |task: &Task| matches!(task, Task::Report(Notice::Joining { .. }));
        if is_joining(&task) {
            self.list.retain(|earlier| !is_joining(earlier));
        }
        self.list.push(task);
    }

    pub(crate) fn warn(&mut self, text: String) {
        self.push(Task::Report(Notice::Warning(text)));
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// All that are queued, if any are.
    pub(crate) fn take(&mut self) -> Option<Tasks> {
        if self.is_empty() {
            return None;
        }
        let list = std::mem::replace(&mut self.list, self.common.spare.pop().unwrap_or_default());
        Some(Tasks { list, common: self.common.clone() })
    }
}

impl handover::Deferred for Tasks {
    fn run(mut self) {
        for task in self.list.drain(..) {
            contain(|| match task {
                Task::Drop(payload) => drop(payload),
                Task::DropBuffer(buffer) => drop(buffer),
                Task::Wake(waker) => waker.wake(),
                Task::Report(notice) => self.common.reporter.report(&notice),
                Task::Trace(event) => tracing::debug!(?event),
            });
        }
        if self.list.capacity() <= SPARE_TASKS {
            _ = self.common.spare.push(self.list);
        }
    }
}

/// A panic has been printed by the time it gets here. Unwinding further would end the standby thread, or a call that
/// has nothing to do with it.
fn contain(work: impl FnOnce()) {
    if let Err(panic) = catch_unwind(AssertUnwindSafe(work))
        // What it carries is the caller's as well.
        && let Err(another) = catch_unwind(AssertUnwindSafe(|| drop(panic)))
    {
        std::mem::forget(another);
    }
}
