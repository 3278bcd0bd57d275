//! Barrier, broadcast and allgather as pure state machines, over any messaging.
