//! What an agent and its handles share: the service, behind the progress engine.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use wireup_core::{Error, ErrorKind, Phase};
use wireup_os::errors::exhausted;
use wireup_os::fork::Origin;
use wireup_os::threads;
use wireup_runtime::eventfd::EventfdSleeper;
use wireup_runtime::handover::{self, Handover};
use wireup_runtime::transports::AnyTransport;

use crate::lent::Lent;

pub(crate) type Service = wireup_blocks::internal::Service<AnyTransport, Lent>;

/// Hands warnings to `tracing`, and to the user's callback or else to standard error.
#[derive(Clone, Default)]
pub(crate) struct Reporter(pub Option<Arc<Callback>>);

type Callback = dyn Fn(&str) + Send + Sync;

impl Reporter {
    pub fn warn(&self, text: &str) {
        tracing::warn!("{text}");
        match &self.0 {
            // A panic has been printed by now. Unwinding further would end the progress thread.
            Some(callback) => _ = catch_unwind(AssertUnwindSafe(|| callback(text))),
            None => _ = std::io::stderr().write_all(format!("wireup: {text}\n").as_bytes()),
        }
    }
}

pub(crate) struct Warning(Reporter, String);

impl handover::Deferred for Warning {
    fn run(self) {
        self.0.warn(&self.1);
    }
}

pub(crate) struct Engine {
    pub service: Service,
    reporter: Reporter,
}

impl handover::Engine for Engine {
    type Deferred = Warning;

    fn poll(&mut self) {
        self.service.poll();
    }

    fn poll_hot(&mut self) {
        self.service.poll();
    }

    fn flush(&mut self) {
        self.service.flush();
    }

    fn changes(&self) -> u64 {
        self.service.changes()
    }

    fn wants_progress(&self) -> bool {
        self.service.is_moving()
    }

    /// Another agent may ask at any moment, and its transfer must not wait for a tick.
    fn is_awaited(&self) -> bool {
        true
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        self.service.prepare_wait()
    }

    fn take_deferred(&mut self) -> Option<Warning> {
        self.service.poll_warning().map(|text| Warning(self.reporter.clone(), text))
    }
}

pub(crate) struct Shared {
    pub handover: Arc<Handover<Engine, EventfdSleeper>>,
    /// The ports stay open for as long as any handle of a closed agent, so the thread stays too, to turn diallers away.
    thread: Option<JoinHandle<()>>,
    pub reporter: Reporter,
    pub origin: Origin,
}

impl Shared {
    pub fn new(mut service: Service, reporter: Reporter, has_thread: bool) -> Result<Shared, Error> {
        let watched = [service.transport().descriptor().map(|fd| fd.as_raw_fd()), None];
        let sleeper = || EventfdSleeper::new(watched).map_err(|error| exhausted("make an eventfd", &error));
        let engine = Engine { service, reporter: reporter.clone() };
        let handover = Arc::new(Handover::new(engine, sleeper()?, has_thread.then(sleeper).transpose()?));
        let driver = handover.clone();
        let thread = has_thread.then(|| threads::spawn("wireup-agent", move || driver.stand_by()));
        let thread = thread.transpose().map_err(|error| exhausted("start the progress thread", &error))?;
        Ok(Shared { handover, thread, reporter, origin: Origin::here() })
    }

    fn check_process(&self) -> Result<(), Error> {
        match self.origin.is_forked() {
            true => Err(Error::new(ErrorKind::Usage, Phase::Transfer, "a forked child cannot use its parent's agent")),
            false => Ok(()),
        }
    }

    /// Acts on the service, and starts what that has posted.
    pub fn with<R>(&self, act: impl FnOnce(&mut Service) -> R) -> Result<R, Error> {
        self.check_process()?;
        Ok(self.handover.with(|engine| {
            let result = act(&mut engine.service);
            engine.service.flush();
            result
        }))
    }

    /// Drives the service until `ready` yields, or the timeout has passed.
    pub fn wait<R>(
        &self,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut Service) -> Option<R>,
    ) -> Result<Option<R>, Error> {
        self.check_process()?;
        Ok(self.handover.wait(|now: Instant| now.checked_add(timeout?), |engine| ready(&mut engine.service)))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.origin.is_another_process() {
            // The thread does not exist here, and the lock may be held for ever.
            return std::mem::forget((self.handover.clone(), self.thread.take()));
        }
        self.handover.stop();
        _ = self.thread.take().filter(|it| it.thread().id() != std::thread::current().id()).map(JoinHandle::join);
    }
}
