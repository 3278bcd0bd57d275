//! Opening the transports that the settings ask for.

use std::net::{SocketAddr, TcpListener};

use wireup_core::{Error, ErrorKind, Phase, Transport};
use wireup_tcp::TcpTransport;

use crate::TransportKind;
use crate::engine::AnyTransport;
use crate::settings::Settings;

/// The transport of the control links. With TCP it carries the messages too.
pub(crate) fn control(settings: &Settings, root_listener: Option<TcpListener>) -> Result<TcpTransport, Error> {
    let mut builder = TcpTransport::builder();
    if let Some(interfaces) = &settings.interfaces {
        builder = builder.interfaces(interfaces.clone());
    }
    if let Some(ports) = settings.listen_ports {
        builder = builder.listen_ports(ports);
    }
    if let Some(root) = &settings.root {
        builder = builder.avoid_port(root.port);
    }
    root_listener.into_iter().fold(builder, |builder, listener| builder.also_listen(listener)).build()
}

pub(crate) fn addresses(control: &TcpTransport) -> Vec<SocketAddr> {
    control.info().nics.iter().filter_map(|nic| wireup_tcp::socket_address(&nic.locator)).collect()
}

/// The builders of verbs and UCX have the same setters, but no trait in common.
#[allow(unused_macros)]
macro_rules! build {
    ($transport:ty, $settings:expr) => {{
        let mut builder = <$transport>::builder();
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

/// The transport of the messages, unless it is that of the control links.
pub(crate) fn data(settings: &Settings) -> Result<Option<AnyTransport>, Error> {
    match settings.transport.unwrap_or_default() {
        TransportKind::Tcp => Ok(None),
        #[cfg(feature = "verbs")]
        TransportKind::Verbs => build!(wireup_verbs::VerbsTransport, settings),
        #[cfg(any(feature = "ucx", feature = "ucx-system"))]
        TransportKind::Ucx => build!(wireup_ucx::UcxTransport, settings),
        #[allow(unreachable_patterns)]
        kind => {
            let origin = &settings.transport_origin;
            let problem =
                format!("{origin} asks for {kind}, but this program was built without the cargo feature `{kind}`");
            Err(Error::new(ErrorKind::Settings, Phase::Setup, problem))
        }
    }
}
