//! Multi-NIC TCP transport for wireup.
