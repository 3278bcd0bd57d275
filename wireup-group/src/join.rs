//! From settings to a group: finding the root, listening, meeting the others, and starting the standby thread.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use wireup_core::internal::Identity;
use wireup_core::{Error, ErrorKind, InterfaceFilter, Phase, Rank, Secret, Transport, printable};
use wireup_job::{JobConfig, RootRole, Voice};
use wireup_launch::internal::{
    Election, Entry, Exchange, Rendezvous, RootAddress, Settings, invalid, register, take_root_listener,
};
use wireup_os::errors::exhausted;
use wireup_os::unshared::{Unshared, without_forks};
use wireup_os::{descriptors, host, threads};

use crate::doubts::Doubter;
use crate::engine::Engine;
use crate::eventfd::EventfdSleeper;
use crate::group::Facts;
use crate::handover::{Engine as _, Handover};
use crate::job::{AnyTransport, Job};
use crate::options::{Options, Plan};
use crate::root::{self, Resolver};
use crate::shared::Shared;
use crate::watch::{SLOW, Subject, first_warning};
use crate::{Group, Notice, transports};

/// How long a waiter spins before it sleeps, if every rank on the host can have a core. It is several times what
/// waking a sleeper takes, so that two ranks that have both slept get back to spinning.
const SPIN: Duration = Duration::from_micros(250);
/// How long it yields otherwise, if all ranks are in shared memory. A poll there takes little from the rank that has work.
const YIELDING_IN_MEMORY: Duration = Duration::from_millis(1);
/// How long a rank 0 that finds its port taken looks there for another rank 0.
const RIVAL_TIMEOUT: Duration = Duration::from_secs(2);
/// Room is made for a full mesh and so many descriptors besides, but never for more than this many.
const OWN_DESCRIPTORS: usize = 48;
const MOST_ROOM: usize = 1000;
/// How long the lookup of one member may take, and how many of their addresses are tried.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_MEMBER_ADDRESSES: usize = 24;
/// How often a join that can be cancelled looks whether it has been.
const CANCEL_TICK: Duration = Duration::from_millis(50);

pub(crate) fn join(mut options: Options, cancelled: Option<&AtomicBool>) -> Result<Group, Error> {
    options.settings.place_by_host()?;
    let (started, plan) = (Instant::now(), options.plan());
    let size = check(&options, &plan)?;
    for warning in std::mem::take(&mut options.settings.warnings) {
        options.reporter.report(&Notice::Warning(warning));
    }
    let exchange = find_root(&mut options, size)?;
    // Until now a program could fork, and have its child be rank 0.
    let own_listener = options.root_listener.take().map(Unshared::from);
    let attempt = Attempt { options: &options, plan: &plan, size, started, cancelled };
    let root = match (&options.settings.root, plan.rank) {
        (Some(root), Some(Rank::ROOT)) => root,
        _ => return attempt.run(None, RootRole::Bound, exchange),
    };
    let given = match (own_listener, options.settings.root_fd) {
        (Some(listener), _) => Some(listener),
        (None, Some(fd)) => without_forks(|| take_root_listener(fd, root).map(|taken| taken.map(Unshared::from)))?,
        (None, None) => None,
    };
    if let Some(listener) = given {
        return attempt.run(Some(listener), RootRole::Bound, None);
    }
    let listener = match Unshared::open(|| root::bind(root)) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => match attempt.run(None, RootRole::Taken, None) {
            Err(rival) if matches!(rival.kind(), ErrorKind::Conflict | ErrorKind::Cancelled) => return Err(rival),
            // Whoever had the port may have been the last attempt on its way out.
            _ => Unshared::open(|| root::bind(root)),
        },
        result => result,
    };
    let listener = listener.map_err(|error| root::cannot_bind(root, &error).blaming(Rank::ROOT))?;
    let is_certainly_here = root::literal(root).is_some_and(|address| listener.local_addr().ok() == Some(address));
    attempt.run(Some(listener), if is_certainly_here { RootRole::Bound } else { RootRole::BoundElsewhere }, None)
}

/// Gives the size.
fn check(options: &Options, plan: &Plan) -> Result<u32, Error> {
    if let Some(mistake) =
        options.mistake.as_ref().or(options.advertise_mistake.as_ref()).or(options.join_mistake.as_ref())
    {
        return Err(mistake.clone());
    }
    match (plan.rank, plan.size) {
        (_, None) => {
            let problem = "no launcher was found and no size was given: start this program with `wireup run -n N --`, \
                           srun, mpirun or torchrun, or set WIREUP_RANK, WIREUP_SIZE and WIREUP_ROOT";
            Err(invalid(options.settings.warnings.iter().fold(problem.to_owned(), |all, hint| all + "; " + hint)))
        }
        (_, Some(0)) => Err(invalid("a group needs at least one rank")),
        (Some(rank), Some(size)) if rank.0 >= size => {
            Err(invalid(format!("there is no rank {rank} in a group of {size}")))
        }
        _ if plan.timeout.is_zero() => Err(invalid("the timeout must be longer than zero")),
        (rank, _) if options.root_listener.is_some() && rank != Some(Rank::ROOT) => {
            Err(invalid("only rank 0 can have the root's listener"))
        }
        (_, Some(size)) => Ok(size),
    }
}

/// Settles the root and the interfaces that follow from it, or else gives the launcher's way to pass addresses round.
fn find_root(options: &mut Options, size: u32) -> Result<Option<Exchange>, Error> {
    let settings = &mut options.settings;
    if let Some(bound) = options.root_listener.as_ref().and_then(|listener| listener.local_addr().ok())
        && settings.root.as_ref().is_none_or(|root| root.port != bound.port())
    {
        settings.root = Some(bound.into());
    }
    let root = match settings.root.take().or_else(|| settings.join.first().cloned()) {
        Some(root) if root.port == 0 && size > 1 => {
            return Err(invalid(format!("nobody could find a root at {root}; to take any free port, use `bind_root`")));
        }
        Some(root) => root,
        None => match settings.launcher.rendezvous(size)? {
            Rendezvous::Exchange(exchange) => return Ok(Some(exchange)),
            Rendezvous::At(root) => root,
            Rendezvous::Alone => SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into(),
        },
    };
    if root.is_loopback() && settings.advertise.is_empty() {
        settings.interfaces.get_or_insert_with(InterfaceFilter::loopback);
    }
    // A name would make the root listen everywhere, and with loopback alone it can only mean this host.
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
    options: &'a Options,
    plan: &'a Plan,
    size: u32,
    started: Instant,
    cancelled: Option<&'a AtomicBool>,
}

impl Attempt<'_> {
    fn run(
        &self,
        listener: Option<Unshared<TcpListener>>,
        role: RootRole,
        exchange: Option<Exchange>,
    ) -> Result<Group, Error> {
        let Attempt { options, plan, size, .. } = *self;
        let settings = &options.settings;
        let control = transports::control(settings, listener, plan.timeout)?;
        let addresses = transports::addresses(&control);
        if let Some(descriptor) = control.descriptor() {
            descriptors::make_room(descriptor, (size as usize * addresses.len() + OWN_DESCRIPTORS).min(MOST_ROOM));
        }
        let data = match &options.own_transport {
            Some(open) => Some(open()?),
            None => transports::data(settings)?,
        };

        let left = || plan.timeout.saturating_sub(self.started.elapsed()).max(Duration::from_millis(1));
        // Rank 0 may have to keep answering the launcher's store, so the offer lives until the join has ended.
        let offer = match exchange {
            Some(exchange) if plan.rank == Some(Rank::ROOT) => Some(exchange.publish(addresses.clone(), left())?),
            Some(exchange) => Some(self.awaiting_root(|| exchange.fetch(left()))?),
            None => None,
        };
        if let Some(warning) = offer.as_ref().and_then(|offer| offer.warning.clone()) {
            options.reporter.report(&Notice::Warning(warning));
        }
        let offered_secret = offer.as_ref().and_then(|offer| offer.secret.as_ref());
        let secret = options.secret.clone().or(settings.secret.as_ref().or(offered_secret).map(Secret::new));
        let attempt = settings.attempt.as_ref().or(offer.as_ref().and_then(|offer| offer.attempt.as_ref()));
        let first_offered = offer.as_ref().and_then(|offer| offer.addresses.first()).map(SocketAddr::to_string);

        let mut config = self.config(role);
        config.endpoint.attempt = attempt.cloned().unwrap_or_default();
        config.endpoint.secret = secret.clone();
        config.join_at = self.find_members(left());
        config.root_label = settings.root.as_ref().map(RootAddress::to_string).or(first_offered).unwrap_or_default();

        let mut registration = None;
        if role != RootRole::Taken {
            let (job, attempt, root) = (&plan.job, &config.endpoint.attempt, &config.root_label);
            let bytes = secret.as_ref().map(wireup_core::internal::secret_bytes);
            let entry = Entry { job, attempt, root, rank: plan.rank, size, secret: bytes, addresses: &addresses };
            registration = register(&settings.runtime_dir, &entry);
            options.reporter.report(&Notice::Listening { addresses: addresses.clone(), job: job.clone() });
        }

        // Where the root would take all ranks as its children, or has them all on its host, speakers save it nothing.
        let is_spread =
            !settings.root.as_ref().is_some_and(RootAddress::is_loopback) && settings.local_size != Some(size);
        let has_speakers = is_spread && size > config.fanout && plan.rank != Some(Rank::ROOT);
        let election = registration.as_ref().filter(|_| has_speakers).and_then(|it| it.elect_speaker());
        config.voice = election.as_ref().map_or(Voice::Own, voice);
        config.fanout = options.fanout.unwrap_or(config.fanout);

        let (peer_timeout, max_message_bytes) = (config.endpoint.peer_timeout, config.endpoint.max_message_bytes);
        let info = data.as_ref().map_or(control.info(), |data| data.info());
        let (transport_name, transport_detail) = (info.name, info.detail.clone());
        let data = data.map(|network| transports::compose(network, settings, secret.as_ref())).transpose()?;
        let control = transports::compose_control(control, settings, secret.as_ref())?;
        let shared = self.share(Job::new(control, data, config)?)?;
        let doubter = Doubter::new(settings, plan.rank, role);
        if let Some(root) = &settings.root {
            let doubt = doubter.doubt(root, root::literal(root).map(root::dialable).as_slice());
            shared.handover.with(|engine| engine.job.set_root_doubt(doubt));
        }
        let resolver = match (&offer, &settings.root) {
            _ if plan.rank == Some(Rank::ROOT) && role == RootRole::Bound => None,
            (Some(offer), _) => point_at(&shared, &offer.addresses),
            (None, Some(root)) => resolve(&shared, root, doubter)?,
            (None, None) => None,
        };
        let joined = self.meet(&shared);
        drop((resolver, offer, election));
        if let Err(error) = joined {
            // This spreads the cause to the ranks that can be reached, and is bounded.
            shared.handover.with(|engine| engine.job.close());
            shared.handover.wait(|now| Some(now + RIVAL_TIMEOUT * 5), |engine| engine.job.poll_close());
            return Err(error);
        }

        let (rank, epoch, local_rank, local_size) = shared.handover.read(|engine| place(&engine.job, size))?;
        if local_size as usize <= cores(plan.launcher) {
            shared.handover.set_spin(SPIN);
        } else if local_size == size && settings.shared_memory != Some(false) {
            shared.handover.set_yielding(YIELDING_IN_MEMORY);
        }
        let driver = shared.clone();
        let standby = (!options.manual).then(|| threads::spawn("wireup-standby", move || driver.handover.stand_by()));
        let standby = standby.transpose().map_err(|error| exhausted("start the standby thread", &error))?;
        tracing::info!(rank = rank.0, size, %epoch, elapsed = ?self.started.elapsed(), "joined");
        let facts = Facts {
            epoch,
            launcher: plan.launcher,
            addresses,
            transport_name,
            transport_detail,
            timeout: plan.timeout,
            peer_timeout,
            max_message_bytes,
        };
        let local_size = settings.local_rank.and(settings.local_size).unwrap_or(local_size);
        Ok(Group::first(&shared, facts, (settings.local_rank.unwrap_or(local_rank), local_size), standby, registration))
    }

    /// A name that cannot be resolved may be of a host that is gone, so it is only warned of.
    fn find_members(&self, timeout: Duration) -> Vec<Vec<u8>> {
        let find = |member: &RootAddress| {
            let found = root::literal(member).map_or_else(
                || {
                    Ok(root::find(&member.host, timeout.min(LOOKUP_TIMEOUT))?
                        .into_iter()
                        .map(|ip| SocketAddr::new(ip, member.port))
                        .collect())
                },
                |address| Ok(vec![root::dialable(address)]),
            );
            found.unwrap_or_else(|why: String| {
                self.options
                    .reporter
                    .report(&Notice::Warning(printable(&format!("the member at {member} is not tried: {why}"))));
                Vec::new()
            })
        };
        self.options.settings.join.iter().flat_map(find).take(MAX_MEMBER_ADDRESSES).map(wireup_tcp::locator).collect()
    }

    /// The launcher's calls block, so it takes a thread to say what they are waiting for.
    fn awaiting_root<T>(&self, fetch: impl FnOnce() -> T) -> T {
        let (_fetching, fetched) = mpsc::channel::<()>();
        let (reporter, size, started) = (self.options.reporter.clone(), self.size, self.started);
        let (mut pause, launcher) =
            (first_warning(Some(self.plan.timeout)), self.plan.launcher.unwrap_or("the launcher"));
        let host = self.options.settings.expected_hosts.first().map_or(String::new(), |host| format!(" (host {host})"));
        _ = threads::spawn("wireup-launcher", move || {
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
        let Attempt { options, plan, size, .. } = *self;
        let settings = &options.settings;
        let mut config = JobConfig::new(plan.rank, size);
        let endpoint = &mut config.endpoint;
        endpoint.job = plan.job.clone();
        endpoint.timeout = plan.timeout;
        endpoint.peer_timeout = settings.peer_timeout.unwrap_or(endpoint.peer_timeout);
        endpoint.heartbeats = !options.manual;
        endpoint.budget_bytes = options.budget_bytes.unwrap_or(endpoint.budget_bytes);
        endpoint.copy_budget_bytes = options.copy_budget_bytes.unwrap_or(endpoint.copy_budget_bytes);
        endpoint.max_message_bytes = options.max_message_bytes.unwrap_or(endpoint.max_message_bytes);
        endpoint.descriptor_limit = descriptors::limit();
        config.size_origin = settings.size_origin.clone();
        if !settings.transport_origin.is_empty() {
            config.transport_origin = settings.transport_origin.clone();
        }
        // What the launcher took counts towards the join alone, in whole seconds so that errors quote round numbers.
        let spent = Duration::from_secs(self.started.elapsed().as_secs());
        let left = plan.timeout.saturating_sub(spent).max(Duration::from_millis(1));
        config.join_timeout = Some(if role == RootRole::Taken { left.min(RIVAL_TIMEOUT) } else { left });
        config.connect_timeout = options.connect_timeout.unwrap_or(plan.timeout);
        config.policy = options.policy;
        config.quorum = options.quorum;
        config.expected_hosts = settings.expected_hosts.clone();
        config.root_role = role;
        config
    }

    fn share(&self, mut job: Job) -> Result<Arc<Shared>, Error> {
        if self.options.partial {
            job.accept_partial_roster();
        }
        let descriptor = |transport: &AnyTransport| transport.descriptor().map(|fd| fd.as_raw_fd());
        let watched = [descriptor(job.control()), job.data().and_then(descriptor)];
        let sleeper = || EventfdSleeper::new(watched).map_err(|error| exhausted("make an eventfd", &error));
        let threaded = !self.options.manual;
        let engine = Engine::new(job, threaded, self.options.reporter.clone());
        let handover = Handover::new(engine, sleeper()?, threaded.then(sleeper).transpose()?);
        Ok(Arc::new(Shared::new(handover)))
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

fn voice(election: &Election) -> Voice {
    let Election::Lost(addresses) = election else { return Voice::Speaker };
    let nearest = addresses.iter().find(|address| address.ip().is_loopback()).or(addresses.first());
    nearest.map_or(Voice::Own, |&address| Voice::Through(Identity::whoever(&[wireup_tcp::locator(address)])))
}

fn point_at(shared: &Shared, addresses: &[SocketAddr]) -> Option<Resolver> {
    shared.handover.with(|engine| {
        engine.job.set_root(addresses.iter().map(|&address| wireup_tcp::locator(address)).collect());
        engine.flush();
    });
    None
}

fn resolve(shared: &Arc<Shared>, root: &RootAddress, doubter: Doubter) -> Result<Option<Resolver>, Error> {
    if let Some(address) = root::literal(root) {
        return Ok(point_at(shared, &[root::dialable(address)]));
    }
    let silent = format!("the lookup of \"{}\" has not answered", root.host);
    shared.handover.with(|engine| engine.job.set_root_problem(silent));
    // A lookup that hangs must not keep the sockets open.
    let shared = Arc::downgrade(shared);
    let name = root.clone();
    let report = move |answer: Result<Vec<SocketAddr>, String>| match (shared.upgrade(), answer) {
        (Some(shared), Ok(addresses)) => {
            let doubt = doubter.doubt(&name, &addresses);
            shared.handover.with(|engine| engine.job.set_root_doubt(doubt));
            point_at(&shared, &addresses);
        }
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
        return host::online_cores();
    }
    std::thread::available_parallelism().map_or(1, usize::from)
}
