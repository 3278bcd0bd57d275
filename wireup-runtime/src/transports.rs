//! Opening the transports that the settings ask for.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::Duration;

use wireup_core::{Error, ErrorKind, Phase, PortRange, Secret, Transport};
use wireup_launch::TransportKind;
use wireup_launch::internal::{Advertised, Settings, invalid};
use wireup_os::unshared::Unshared;
use wireup_secure::Secure;
use wireup_shm::WithSharedMemory;
use wireup_tcp::TcpTransport;

use crate::resolver;

/// A transport that is chosen at run time.
pub type AnyTransport = Box<dyn Transport + Send>;

/// The transport of the control links. With TCP it carries the messages too.
pub fn control(
    settings: &Settings,
    root_listener: Option<Unshared<TcpListener>>,
    timeout: Duration,
) -> Result<TcpTransport, Error> {
    let mut builder = TcpTransport::builder();
    if let Some(interfaces) = &settings.interfaces {
        builder = builder.interfaces(interfaces.clone());
    }
    let (is_root, listen_ports) = (root_listener.is_some(), listen_ports(settings, root_listener.is_some())?);
    if let Some(ports) = listen_ports {
        builder = builder.listen_ports(ports);
    }
    for Advertised { host, ports } in &settings.advertise {
        let mut ips =
            resolver::find(host, timeout).map_err(|problem| invalid(format!("WIREUP_ADVERTISE: {problem}")))?;
        if host.parse::<IpAddr>().is_err() {
            ips.retain(|ip| !ip.is_loopback());
        }
        if ips.is_empty() {
            return Err(invalid(format!("WIREUP_ADVERTISE: \"{host}\" is loopback on this host; give its address")));
        }
        let ports = ports.filter(|&ports| !(is_root && listen_ports.is_some() && is_the_roots(settings, ports)));
        let port = ports.map_or(0, |ports| *ports.ports().start());
        let of_each_family = [true, false].map(|v4| ips.iter().find(|ip| ip.is_ipv4() == v4));
        builder =
            of_each_family.into_iter().flatten().fold(builder, |builder, &ip| builder.advertise((ip, port).into()));
    }
    // A container that publishes the root's port alone, for a rank other than 0, has no rank 0 to leave it to.
    let needs_it =
        !is_root && !settings.advertise.is_empty() && listen_ports.is_some_and(|it| is_the_roots(settings, it));
    if let Some(root) = settings.root.as_ref().filter(|_| !needs_it) {
        builder = builder.avoid_port(root.port);
    }
    root_listener.into_iter().fold(builder, |builder, listener| builder.also_listen(listener)).build()
}

/// Whether `ports` is the root's port and no other.
fn is_the_roots(settings: &Settings, ports: PortRange) -> bool {
    settings.root.as_ref().is_some_and(|root| ports.ports() == (root.port..=root.port))
}

/// The ports to listen on. A port of the kernel's choice could not be mapped, so advertised ports stand in for a range
/// that is unset. They also narrow one that holds them. Rank 0 listens at the root's port in any case.
fn listen_ports(settings: &Settings, is_root: bool) -> Result<Option<PortRange>, Error> {
    let advertised = settings.advertise.iter().filter_map(|address| address.ports);
    let mut advertised = advertised.filter(|&ports| !(is_root && is_the_roots(settings, ports)));
    let holds = |all: PortRange, part: &PortRange| part.ports().all(|port| all.ports().contains(&port));
    let narrowed = advertised.clone().next().filter(|first| settings.listen_ports.is_none_or(|all| holds(all, first)));
    let Some(ports) = narrowed.or(settings.listen_ports) else { return Ok(None) };
    match advertised.find(|mapped| ![1, ports.ports().len()].contains(&mapped.ports().len())) {
        Some(mapped) => Err(invalid(format!(
            "WIREUP_ADVERTISE has the ports {mapped}, and this rank listens on {ports}: give as many of each, as the \
             first leads to the first, and so on"
        ))),
        None => Ok(Some(ports)),
    }
}

/// `network` as the settings ask for it: encrypted or not, and with or without shared memory beside it.
pub fn compose(
    network: impl Transport + Send + 'static,
    settings: &Settings,
    secret: Option<&Secret>,
) -> Result<AnyTransport, Error> {
    Ok(match settings.encryption {
        Some(true) => beside_memory(Secure::new(network, check_secret(secret)?)?, settings),
        _ => beside_memory(network, settings),
    })
}

/// The same for control links, which a rank encrypts also if only the other end asks for it. So ranks that disagree can
/// prove the secret, and the job fails at once for that reason.
pub fn compose_control(
    network: TcpTransport,
    settings: &Settings,
    secret: Option<&Secret>,
) -> Result<AnyTransport, Error> {
    match check_secret(secret) {
        Ok(secret) if settings.encryption != Some(true) => {
            Ok(beside_memory(Secure::on_demand(network, secret), settings))
        }
        _ => compose(network, settings, secret),
    }
}

/// The secret, if this process can encrypt with it.
pub fn check_secret(secret: Option<&Secret>) -> Result<&Secret, Error> {
    Secure::<TcpTransport>::check(secret)
}

fn beside_memory(network: impl Transport + Send + 'static, settings: &Settings) -> AnyTransport {
    if settings.shared_memory == Some(false) {
        return Box::new(network);
    }
    let both = WithSharedMemory::new(network);
    if let Some(why) = both.unavailable() {
        tracing::info!("ranks of this host use the network: {why}");
    }
    Box::new(both)
}

pub fn addresses(control: &TcpTransport) -> Vec<SocketAddr> {
    control.info().nics.iter().filter_map(|nic| wireup_tcp::socket_address(&nic.locator)).collect()
}

/// The builders of verbs and UCX have the same setters, but no trait in common.
#[allow(unused_macros)]
macro_rules! build {
    ($builder:expr, $settings:expr) => {{
        $settings.rdma.hints.ignored.iter().for_each(|note| tracing::warn!("{note}"));
        let mut builder = $builder.tuning($settings.rdma.clone());
        if let Some(interfaces) = &$settings.interfaces {
            builder = builder.interfaces(interfaces.clone());
        }
        if let Some(ports) = $settings.listen_ports {
            builder = builder.listen_ports(ports);
        }
        if let Some(devices) = &$settings.rdma_devices {
            builder = builder.devices(devices);
        }
        Ok(Some(Box::new(builder.build()?)))
    }};
}

/// The network of the messages, unless it is that of the control links.
pub fn data(settings: &Settings) -> Result<Option<AnyTransport>, Error> {
    match settings.transport.unwrap_or_default() {
        TransportKind::Tcp => Ok(None),
        #[cfg(feature = "verbs")]
        TransportKind::Verbs => build!(wireup_verbs::VerbsTransport::builder(), settings),
        #[cfg(any(feature = "ucx", feature = "ucx-system"))]
        TransportKind::Ucx => {
            build!(wireup_ucx::UcxTransport::builder().expected_peers(settings.size.unwrap_or(1)), settings)
        }
        #[allow(unreachable_patterns)]
        kind => {
            let origin = &settings.transport_origin;
            let problem =
                format!("{origin} asks for {kind}, but this program was built without the cargo feature `{kind}`");
            Err(Error::new(ErrorKind::Settings, Phase::Setup, problem))
        }
    }
}
