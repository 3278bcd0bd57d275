//! The real launchers are tested through the command line; these are the cases that they cannot be made to produce.

mod detection;
mod failures;
mod parsers;
