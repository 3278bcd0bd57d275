//! The wireup command: finds out why a cluster will not connect.
