//! Development tasks of the wireup workspace.
