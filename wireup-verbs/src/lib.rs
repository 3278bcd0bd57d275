//! RDMA verbs transport for wireup, on InfiniBand and RoCE.
