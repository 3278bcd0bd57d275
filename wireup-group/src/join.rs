//! From settings to a group: finding the root, listening, meeting the others, and starting the standby thread.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use wireup_core::internal::{JobConfig, RootRole};
use wireup_core::{Error, ErrorKind, InterfaceFilter, Phase, Rank, Secret, Transport, printable};

use crate::engine::{AnyTransport, Engine, Job};
use crate::group::Facts;
use crate::handover::{Engine as _, Handover};
use crate::launch::{Exchange, Rendezvous};
use crate::registry::{self, Entry};
use crate::root::{self, Resolver};
use crate::settings::{RootAddress, Settings, take_root_listener};
use crate::shared::Shared;
use crate::sys::{self, EventBed, Origin};
use crate::watch::{SLOW, Subject, first_warning};
use crate::{Builder, Group, Notice, Plan, transports};

/// How long a waiter spins before it sleeps, if every rank on the host can have a core. It is several times what
/// waking a sleeper takes, so that two ranks that have both slept get back to spinning.
const SPIN: Duration = Duration::from_micros(250);
/// How long a rank 0 that finds its port taken looks there for another rank 0.
const RIVAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a join that can be cancelled looks whether it has been.
const CANCEL_TICK: Duration = Duration::from_millis(50);

fn wrong(problem: impl AsRef<str>) -> Error {
    Error::new(ErrorKind::Settings, Phase::Setup, problem)
}

pub(crate) fn join(mut builder: Builder, cancelled: Option<&AtomicBool>) -> Result<Group, Error> {
    let (started, plan) = (Instant::now(), builder.plan());
    let size = check(&builder, &plan)?;
    for warning in std::mem::take(&mut builder.settings.warnings) {
        builder.reporter.report(&Notice::Warning(warning));
    }
    let exchange = find_root(&mut builder, size)?;
    let attempt = Attempt { builder: &builder, plan: &plan, size, started, cancelled };
    let root = match (&builder.settings.root, plan.rank) {
        (Some(root), Some(Rank::ROOT)) => root,
        _ => return attempt.run(None, RootRole::Bound, exchange),
    };
    let given = match (&builder.root_listener, builder.settings.root_fd) {
        (Some(listener), _) => Some(listener.try_clone().map_err(|error| sys::exhausted("listen", &error))?),
        (None, Some(fd)) => take_root_listener(fd, root)?,
        (None, None) => None,
    };
    if let Some(listener) = given {
        return attempt.run(Some(listener), RootRole::Bound, None);
    }
    let listener = match root::bind(root) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => match attempt.run(None, RootRole::Taken, None) {
            Err(rival) if matches!(rival.kind(), ErrorKind::Conflict | ErrorKind::Cancelled) => return Err(rival),
            // Whoever had the port may have been the last attempt on its way out.
            _ => root::bind(root),
        },
        result => result,
    };
    let listener = listener.map_err(|error| root::cannot_bind(root, &error).blaming(Rank::ROOT))?;
    let is_certainly_here = root::literal(root).is_some_and(|address| listener.local_addr().ok() == Some(address));
    attempt.run(Some(listener), if is_certainly_here { RootRole::Bound } else { RootRole::BoundElsewhere }, None)
}

/// Gives the size.
fn check(builder: &Builder, plan: &Plan) -> Result<u32, Error> {
    if let Some(mistake) = &builder.mistake {
        return Err(mistake.clone());
    }
    match (plan.rank, plan.size) {
        (_, None) => {
            let problem = "no launcher was found and no size was given: start this program with `wireup run -n N --`, \
                           srun, mpirun or torchrun, or set WIREUP_RANK, WIREUP_SIZE and WIREUP_ROOT";
            Err(wrong(builder.settings.warnings.iter().fold(problem.to_owned(), |all, hint| all + "; " + hint)))
        }
        (_, Some(0)) => Err(wrong("a group needs at least one rank")),
        (Some(rank), Some(size)) if rank.0 >= size => {
            Err(wrong(format!("there is no rank {rank} in a group of {size}")))
        }
        _ if plan.timeout.is_zero() => Err(wrong("the timeout must be longer than zero")),
        (rank, _) if builder.root_listener.is_some() && rank != Some(Rank::ROOT) => {
            Err(wrong("only rank 0 can have the root's listener"))
        }
        (_, Some(size)) => Ok(size),
    }
}

/// Settles the root and the interfaces that follow from it, or else gives the launcher's way to pass addresses round.
fn find_root(builder: &mut Builder, size: u32) -> Result<Option<Exchange>, Error> {
    let settings = &mut builder.settings;
    if let Some(bound) = builder.root_listener.as_ref().and_then(|listener| listener.local_addr().ok())
        && settings.root.as_ref().is_none_or(|root| root.port != bound.port())
    {
        settings.root = Some(bound.into());
    }
    let root = match settings.root.take() {
        Some(root) if root.port == 0 && size > 1 => {
            return Err(wrong(format!("nobody could find a root at {root}; to take any free port, use `bind_root`")));
        }
        Some(root) => root,
        None => match settings.launcher.rendezvous(size)? {
            Rendezvous::Exchange(exchange) => return Ok(Some(exchange)),
            Rendezvous::At(root) => root,
            Rendezvous::Alone => SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into(),
        },
    };
    if root.is_loopback() {
        settings.interfaces.get_or_insert_with(InterfaceFilter::loopback);
    }
    // A name would make the root listen everywhere, and with loopback alone it can only mean this host (S5).
    let by_name = root::literal(&root).is_none_or(|address| address.ip().is_unspecified());
    let local = by_name && wants_only_loopback(settings)?;
    settings.root = Some(if local { SocketAddr::from((Ipv4Addr::LOCALHOST, root.port)).into() } else { root });
    Ok(None)
}

fn wants_only_loopback(settings: &Settings) -> Result<bool, Error> {
    let Some(filter) = &settings.interfaces else { return Ok(false) };
    let interfaces = wireup_tcp::TcpTransport::builder().interfaces(filter.clone()).survey()?;
    Ok(interfaces.iter().all(|interface| !interface.used || interface.address.is_loopback()))
}

struct Attempt<'a> {
    builder: &'a Builder,
    plan: &'a Plan,
    size: u32,
    started: Instant,
    cancelled: Option<&'a AtomicBool>,
}

impl Attempt<'_> {
    fn run(&self, listener: Option<TcpListener>, role: RootRole, exchange: Option<Exchange>) -> Result<Group, Error> {
        let Attempt { builder, plan, size, .. } = *self;
        let settings = &builder.settings;
        let control = transports::control(settings, listener)?;
        let addresses = transports::addresses(&control);
        let data = transports::data(settings)?;

        let left = || plan.timeout.saturating_sub(self.started.elapsed()).max(Duration::from_millis(1));
        // Rank 0 may have to keep answering the launcher's store, so the offer lives until the join has ended.
        let offer = match exchange {
            Some(exchange) if plan.rank == Some(Rank::ROOT) => Some(exchange.publish(addresses.clone(), left())?),
            Some(exchange) => Some(self.awaiting_root(|| exchange.fetch(left()))?),
            None => None,
        };
        if let Some(warning) = offer.as_ref().and_then(|offer| offer.warning.clone()) {
            builder.reporter.report(&Notice::Warning(warning));
        }
        let offered_secret = offer.as_ref().and_then(|offer| offer.secret.as_ref());
        let secret = builder.secret.clone().or(settings.secret.as_ref().or(offered_secret).map(Secret::new));
        let attempt = settings.attempt.as_ref().or(offer.as_ref().and_then(|offer| offer.attempt.as_ref()));
        let first_offered = offer.as_ref().and_then(|offer| offer.addresses.first()).map(SocketAddr::to_string);

        let mut config = self.config(role);
        config.endpoint.attempt = attempt.cloned().unwrap_or_default();
        config.endpoint.secret = secret.clone();
        config.root_label = settings.root.as_ref().map(RootAddress::to_string).or(first_offered).unwrap_or_default();

        let mut registration = None;
        if role != RootRole::Taken {
            let (job, attempt, root) = (&plan.job, &config.endpoint.attempt, &config.root_label);
            let bytes = secret.as_ref().map(wireup_core::internal::secret_bytes);
            let entry = Entry { job, attempt, root, rank: plan.rank, size, secret: bytes, addresses: &addresses };
            registration = registry::register(&settings.runtime_dir, &entry);
            builder.reporter.report(&Notice::Listening { addresses: addresses.clone(), job: job.clone() });
        }

        let (peer_timeout, max_message_bytes) = (config.endpoint.peer_timeout, config.endpoint.max_message_bytes);
        let info = data.as_ref().map_or(control.info(), |data| data.info());
        let (transport_name, transport_detail) = (info.name, info.detail.clone());
        let shared = self.share(Job::new(Box::new(control), data, config)?)?;
        let resolver = match (&offer, &settings.root) {
            _ if plan.rank == Some(Rank::ROOT) && role == RootRole::Bound => None,
            (Some(offer), _) => point_at(&shared, &offer.addresses),
            (None, Some(root)) => resolve(&shared, root)?,
            (None, None) => None,
        };
        let joined = self.meet(&shared);
        drop((resolver, offer));
        if let Err(error) = joined {
            // This spreads the cause to the ranks that can be reached, and is bounded.
            shared.handover.with(|engine| engine.job.close());
            shared.handover.wait(|now| Some(now + RIVAL_TIMEOUT * 5), |engine| engine.job.poll_close());
            return Err(error);
        }

        let (rank, epoch, local_rank, local_size) = shared.handover.read(|engine| place(&engine.job, size))?;
        if local_size as usize <= cores(plan.launcher) {
            shared.handover.set_spin(SPIN);
        }
        let driver = shared.clone();
        let standby = (!builder.manual).then(|| sys::spawn("wireup-standby", move || driver.handover.stand_by()));
        let standby = standby.transpose().map_err(|error| sys::exhausted("start the standby thread", &error))?;
        tracing::info!(rank = rank.0, size, %epoch, elapsed = ?self.started.elapsed(), "joined");
        let facts = Facts {
            rank,
            size,
            epoch,
            local_rank: settings.local_rank.unwrap_or(local_rank),
            local_size: settings.local_rank.and(settings.local_size).unwrap_or(local_size),
            launcher: plan.launcher,
            addresses,
            transport_name,
            transport_detail,
            timeout: plan.timeout,
            peer_timeout,
            max_message_bytes,
        };
        Ok(Group::new(shared, facts, standby, registration))
    }

    /// The launcher's calls block, so it takes a thread to say what they are waiting for (F2).
    fn awaiting_root<T>(&self, fetch: impl FnOnce() -> T) -> T {
        let (_fetching, fetched) = mpsc::channel::<()>();
        let (reporter, size, started) = (self.builder.reporter.clone(), self.size, self.started);
        let (mut pause, launcher) =
            (first_warning(Some(self.plan.timeout)), self.plan.launcher.unwrap_or("the launcher"));
        let host = self.builder.settings.expected_hosts.first().map_or(String::new(), |host| format!(" (host {host})"));
        _ = sys::spawn("wireup-launcher", move || {
            let goes_on = |pause| fetched.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout);
            if goes_on(SLOW) {
                reporter.report(&Notice::Joining { size, missing: Rank::ROOT.into() });
            }
            pause -= SLOW;
            while goes_on(pause) {
                pause = started.elapsed();
                let text = format!("waited {pause:.0?} for rank 0{host} to publish its address through {launcher}");
                reporter.report(&Notice::Warning(printable(&text)));
            }
        });
        fetch()
    }

    fn config(&self, role: RootRole) -> JobConfig {
        let Attempt { builder, plan, size, .. } = *self;
        let settings = &builder.settings;
        let mut config = JobConfig::new(plan.rank, size);
        let endpoint = &mut config.endpoint;
        endpoint.job = plan.job.clone();
        // What the launcher took counts towards the one deadline, in whole seconds so that errors quote round numbers.
        let spent = Duration::from_secs(self.started.elapsed().as_secs());
        endpoint.timeout = plan.timeout.saturating_sub(spent).max(Duration::from_millis(1));
        if role == RootRole::Taken {
            endpoint.timeout = endpoint.timeout.min(RIVAL_TIMEOUT);
        }
        endpoint.peer_timeout = settings.peer_timeout.unwrap_or(endpoint.peer_timeout);
        endpoint.heartbeats = !builder.manual;
        endpoint.budget_bytes = builder.budget_bytes.unwrap_or(endpoint.budget_bytes);
        endpoint.max_message_bytes = builder.max_message_bytes.unwrap_or(endpoint.max_message_bytes);
        endpoint.descriptor_limit = sys::descriptor_limit();
        config.size_origin = settings.size_origin.clone();
        if !settings.transport_origin.is_empty() {
            config.transport_origin = settings.transport_origin.clone();
        }
        config.connect_timeout = builder.connect_timeout.unwrap_or(plan.timeout);
        config.policy = builder.policy;
        config.expected_hosts = settings.expected_hosts.clone();
        config.root_role = role;
        config
    }

    fn share(&self, job: Job) -> Result<Arc<Shared>, Error> {
        let descriptor = |transport: &AnyTransport| transport.descriptor().map(|fd| fd.as_raw_fd());
        let watched = [descriptor(job.control()), job.data().and_then(descriptor)];
        let bed = || EventBed::new(watched).map_err(|error| sys::exhausted("make an eventfd", &error));
        let threaded = !self.builder.manual;
        let engine = Engine::new(job, self.size, threaded, self.builder.reporter.clone());
        let handover = Handover::new(engine, bed()?, threaded.then(bed).transpose()?);
        Ok(Arc::new(Shared { handover, origin: Origin::here() }))
    }

    /// The job keeps the deadline itself, because it knows whom to name.
    fn meet(&self, shared: &Shared) -> Result<(), Error> {
        let deadline = self.started.checked_add(self.plan.timeout);
        let watch = shared.handover.with(|engine| engine.watches.insert(Subject::Join, self.started, deadline));
        let result = loop {
            let tick = |now| self.cancelled.map(|_| now + CANCEL_TICK);
            let joined = |engine: &mut Engine| engine.job.poll_join().map(|joined| joined.then_some(())).transpose();
            if let Some(result) = shared.handover.wait(tick, joined) {
                break result;
            }
            if self.cancelled.is_some_and(|cancelled| cancelled.load(Ordering::Relaxed)) {
                break Err(Error::new(ErrorKind::Cancelled, Phase::Join, "the join was cancelled"));
            }
        };
        shared.handover.with(|engine| engine.watches.remove(watch));
        result
    }
}

fn point_at(shared: &Shared, addresses: &[SocketAddr]) -> Option<Resolver> {
    shared.handover.with(|engine| {
        engine.job.set_root(addresses.iter().map(|&address| wireup_tcp::locator(address)).collect());
        engine.flush();
    });
    None
}

fn resolve(shared: &Arc<Shared>, root: &RootAddress) -> Result<Option<Resolver>, Error> {
    if let Some(address) = root::literal(root) {
        return Ok(point_at(shared, &[root::dialable(address)]));
    }
    let silent = format!("the lookup of \"{}\" has not answered", root.host);
    shared.handover.with(|engine| engine.job.set_root_problem(silent));
    // A lookup that hangs must not keep the sockets open.
    let shared = Arc::downgrade(shared);
    let report = move |answer: Result<Vec<SocketAddr>, String>| match (shared.upgrade(), answer) {
        (Some(shared), Ok(addresses)) => drop(point_at(&shared, &addresses)),
        (Some(shared), Err(problem)) => shared.handover.with(|engine| engine.job.set_root_problem(problem)),
        (None, _) => {}
    };
    Resolver::start(root.clone(), report).map(Some)
}

/// This rank, the epoch, and this rank's place among how many on its host.
fn place(job: &Job, size: u32) -> Result<(Rank, wireup_core::Epoch, u32, u32), Error> {
    let no_roster = || Error::new(ErrorKind::Protocol, Phase::Join, "the join ended without a roster");
    let (rank, epoch) = job.rank().zip(job.epoch()).ok_or_else(no_roster)?;
    let local = (0..size).map(Rank).filter(|&other| job.share_host(rank, other));
    let (before, all) = local.fold((0, 0), |(before, all), other| (before + u32::from(other < rank), all + 1));
    Ok((rank, epoch, before, all))
}

/// The cores that the ranks on this host have between them.
fn cores(launcher: Option<&str>) -> usize {
    // These bind each rank to its share, so this process's own affinity says nothing about the others'.
    if launcher.is_some_and(|name| name.starts_with("srun") || name.starts_with("mpi")) {
        return sys::online_cores();
    }
    std::thread::available_parallelism().map_or(1, usize::from)
}
