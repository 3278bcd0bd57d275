//! The TCP transport of wireup: non-blocking sockets on every NIC, over IPv4 and IPv6, with no thread and no DNS.
//!
//! ```
//! use wireup_core::{InterfaceFilter, Transport};
//! use wireup_tcp::TcpTransport;
//!
//! let transport = TcpTransport::builder().interfaces(InterfaceFilter::loopback()).build()?;
//! let address = wireup_tcp::socket_address(&transport.info().nics[0].locator).unwrap();
//! assert!(address.ip().is_loopback());
//! # Ok::<(), wireup_core::Error>(())
//! ```

#[cfg(not(target_os = "linux"))]
compile_error!("wireup-tcp supports Linux only");

mod builder;
mod follow;
mod frame;
mod inbox;
mod interfaces;
mod link;
mod links;
mod listener;
mod locator;
mod offer;
mod outbox;
mod pool;
mod rivalry;
mod route;
mod sys;
mod transport;

pub use builder::TcpBuilder;
pub use interfaces::Interface;
#[doc(hidden)]
pub use locator::locator;
pub use locator::socket_address;
pub use transport::TcpTransport;
