//! The hand-over between callers and the standby thread, under shuttle's schedulers.
//!
//! No sleep on the descriptors ever times out here, so a lost wake-up is a deadlock or a run without end.

#[path = "../src/handover/mod.rs"]
#[allow(unused_imports, dead_code)]
mod handover;

mod sync {
    pub use shuttle::sync::{Condvar, Mutex, MutexGuard, atomic};
    pub use shuttle::thread::yield_now;
}

use std::sync::Arc;
use std::time::Duration;

use handover::{Deferred, Engine, Handover, Sleeper};
use shuttle::sync::mpsc::{Sender, channel};
use shuttle::sync::{Condvar, Mutex};
use shuttle::thread;

/// The longest nap that counts as a fast tick of the standby thread.
const FAST_TICK: Duration = Duration::from_millis(1);

/// The kernel, and a peer that echoes. Messages are bits.
#[derive(Default)]
struct Kernel {
    wire: Mutex<Wire>,
    stirred: Condvar,
}

#[derive(Default)]
struct Wire {
    sent: u32,
    inbox: u32,
    /// As with verbs and UCX, a poll disarms the descriptor.
    armed: bool,
    rung: [bool; 2],
}

impl Kernel {
    fn change<R>(&self, change: impl FnOnce(&mut Wire) -> R) -> R {
        let result = change(&mut self.wire.lock().unwrap());
        self.stirred.notify_all();
        result
    }

    fn until(&self, mut happened: impl FnMut(&mut Wire) -> bool) {
        let mut wire = self.wire.lock().unwrap();
        while !happened(&mut wire) {
            wire = self.stirred.wait(wire).unwrap();
        }
    }

    fn echo(self: &Arc<Kernel>, bit: u32) -> thread::JoinHandle<()> {
        let kernel = self.clone();
        thread::spawn(move || {
            kernel.until(|wire| wire.sent & bit != 0);
            kernel.change(|wire| wire.inbox |= bit);
        })
    }
}

#[derive(Default)]
struct Model {
    kernel: Arc<Kernel>,
    unflushed: u32,
    received: u32,
    /// Work that no flush finishes, as a collective is.
    is_busy: bool,
    /// Keeps drivers from sleeping.
    restless: bool,
    /// A future that waits for this bit.
    future: Option<(u32, Sender<()>)>,
}

impl Deferred for Sender<()> {
    fn run(self) {
        self.send(()).unwrap();
    }
}

impl Engine for Model {
    type Deferred = Sender<()>;

    fn poll(&mut self) {
        self.flush();
        self.received |= self.kernel.change(|wire| {
            wire.armed = false;
            std::mem::take(&mut wire.inbox)
        });
    }
    fn poll_hot(&mut self) {
        self.poll();
    }
    fn flush(&mut self) {
        if self.unflushed != 0 {
            self.kernel.change(|wire| wire.sent |= std::mem::take(&mut self.unflushed));
        }
    }
    fn changes(&self) -> u64 {
        self.received.into()
    }
    fn wants_progress(&self) -> bool {
        self.unflushed != 0 || self.is_busy
    }
    fn is_awaited(&self) -> bool {
        self.future.is_some()
    }
    fn prepare_wait(&mut self) -> Option<Duration> {
        self.kernel.change(|wire| wire.armed = true);
        (self.unflushed != 0 || self.restless).then_some(Duration::ZERO)
    }
    fn may_have_deferred(&self) -> bool {
        self.future.is_some()
    }
    fn take_deferred(&mut self) -> Option<Sender<()>> {
        let (_, waker) = self.future.take_if(|(bit, _)| self.received & *bit != 0)?;
        Some(waker)
    }
}

struct ModelSleeper {
    kernel: Arc<Kernel>,
    index: usize,
    /// Without them, a test shows that something happens promptly and not merely in the end.
    slow_ticks: bool,
}

impl Sleeper for ModelSleeper {
    fn watch(&self, timeout: Option<Duration>) {
        self.kernel.until(|wire| {
            std::mem::take(&mut wire.rung[self.index]) || timeout.is_some() || (wire.armed && wire.inbox != 0)
        });
    }
    fn nap(&self, timeout: Duration) {
        thread::yield_now();
        // A nap of a second or more is a parked thread's, which only a ring may end.
        let expires = timeout <= FAST_TICK || (self.slow_ticks && timeout < Duration::from_secs(1));
        self.kernel.until(|wire| std::mem::take(&mut wire.rung[self.index]) || expires);
    }
    fn ring(&self) {
        self.kernel.change(|wire| wire.rung[self.index] = true);
    }
}

type Shared = Arc<Handover<Model, ModelSleeper>>;

#[derive(Clone, Copy, PartialEq)]
enum Standby {
    None,
    OnlyFastTicks,
    AllTicks,
}

fn explore(standby: Standby, scenario: fn(&Arc<Kernel>, &Shared)) {
    let run = move || {
        let kernel = Arc::new(Kernel::default());
        let sleeper = |index| ModelSleeper { kernel: kernel.clone(), index, slow_ticks: standby == Standby::AllTicks };
        let model = Model { kernel: kernel.clone(), ..Model::default() };
        let shared = Arc::new(Handover::new(model, sleeper(0), (standby != Standby::None).then(|| sleeper(1))));
        // The clock is real, so a spin would make runs that cannot be replayed.
        shared.set_spin(Duration::ZERO);
        let thread = spawn(&shared, |shared| shared.stand_by());
        scenario(&kernel, &shared);
        shared.stop();
        thread.join().unwrap();
    };
    shuttle::check_random(run, 300);
    shuttle::check_pct(run, 300, 3);
}

fn spawn(shared: &Shared, work: impl FnOnce(&Shared) + Send + 'static) -> thread::JoinHandle<()> {
    let shared = shared.clone();
    thread::spawn(move || work(&shared))
}

fn receive(shared: &Shared, bit: u32) {
    shared.wait(|_| None, |model| (model.received & bit != 0).then_some(())).unwrap();
}

fn glance(shared: &Shared) {
    assert_eq!(shared.wait(Some, |_| None::<()>), None);
}

fn join(threads: impl IntoIterator<Item = thread::JoinHandle<()>>) {
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn every_waiter_gets_its_answer() {
    for standby in [Standby::None, Standby::AllTicks] {
        explore(standby, |kernel, shared| {
            let callers = [1, 2, 4].map(|bit| {
                spawn(shared, move |shared| {
                    shared.with(|model| model.unflushed |= bit);
                    receive(shared, bit);
                })
            });
            join([1, 2, 4].map(|bit| kernel.echo(bit)).into_iter().chain(callers));
        });
    }
}

#[test]
fn a_dash_that_takes_anothers_answer_strands_nobody() {
    for standby in [Standby::None, Standby::AllTicks] {
        explore(standby, |kernel, shared| {
            let waiter = spawn(shared, |shared| {
                shared.with(|model| model.unflushed |= 1);
                receive(shared, 1);
            });
            let dasher = spawn(shared, |shared| {
                let turn = |model: &mut Model, (): &mut ()| {
                    model.unflushed |= 2;
                    handover::Engine::poll(model);
                    if model.received & 2 != 0 { handover::Turn::Done } else { handover::Turn::Again }
                };
                shared.dash((&mut (), true), turn, |_, ()| ()).unwrap_or_else(|()| receive(shared, 2));
            });
            join([kernel.echo(1), kernel.echo(2), waiter, dasher]);
        });
    }
}

#[test]
fn a_dash_wakes_the_standby_thread_only_for_work_that_its_caller_will_not_wait_for() {
    let run = || {
        for is_done in [true, false] {
            let kernel = Arc::new(Kernel::default());
            let sleeper = |index| ModelSleeper { kernel: kernel.clone(), index, slow_ticks: false };
            let shared = Handover::new(Model { is_busy: true, ..Model::default() }, sleeper(0), Some(sleeper(1)));
            let turn = |_: &mut Model, (): &mut ()| if is_done { handover::Turn::Done } else { handover::Turn::GiveUp };
            assert_eq!(shared.dash((&mut (), false), turn, |_, ()| ()).is_ok(), is_done);
            assert_eq!(kernel.change(|wire| wire.rung[1]), is_done);
        }
    };
    shuttle::check_random(run, 1);
}

#[test]
fn a_sleeper_is_not_stranded_by_another_thread_that_posts_and_polls() {
    explore(Standby::None, |kernel, shared| {
        let threads = [spawn(shared, |shared| receive(shared, 1)), kernel.echo(1)];
        shared.with(|model| model.unflushed |= 1);
        glance(shared);
        join(threads);
    });
}

#[test]
fn sends_left_behind_go_out_without_waiting_for_a_slow_tick() {
    explore(Standby::OnlyFastTicks, |kernel, shared| {
        for bit in [1, 2, 4] {
            glance(shared);
            shared.with(|model| model.unflushed |= bit);
            kernel.until(|wire| wire.sent & bit != 0);
        }
    });
}

#[test]
fn the_standby_thread_takes_over_when_the_last_caller_leaves() {
    explore(Standby::AllTicks, |kernel, shared| {
        kernel.change(|wire| wire.inbox |= 1);
        receive(shared, 1);
        for bit in [2, 4] {
            kernel.change(|wire| wire.inbox |= bit);
            kernel.until(|wire| wire.inbox == 0);
            glance(shared);
        }
        assert_eq!(shared.read(|model| model.received), 7);
    });
}

#[test]
fn a_future_is_woken_whoever_drives() {
    explore(Standby::OnlyFastTicks, |kernel, shared| {
        let caller = spawn(shared, |shared| {
            shared.with(|model| model.unflushed |= 1);
            receive(shared, 1);
            glance(shared);
        });
        let echoes = [1, 2, 4].map(|bit| kernel.echo(bit));
        for bit in [2, 4] {
            let (waker, woken) = channel();
            shared.with(|model| (model.unflushed, model.future) = (model.unflushed | bit, Some((bit, waker))));
            woken.recv().unwrap();
        }
        join(echoes.into_iter().chain([caller]));
    });
}

#[test]
fn a_driver_that_leaves_empty_handed_passes_the_driving_on() {
    explore(Standby::None, |kernel, shared| {
        // It stands for a deadline: this driver stays awake, and gives up after a few rounds.
        let (mut rounds, mut waiter) = (0, None);
        let give_up = |model: &mut Model| {
            rounds += 1;
            model.restless = rounds < 9;
            if rounds == 3 {
                waiter = Some(spawn(shared, |shared| receive(shared, 1)));
            }
            (rounds == 9).then_some(())
        };
        shared.wait(|_| None, give_up);
        kernel.change(|wire| wire.inbox |= 1);
        join(waiter);
    });
}
