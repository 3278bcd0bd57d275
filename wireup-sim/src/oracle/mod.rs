//! What is right and what is wrong, for the model checker and the simulator alike.

pub mod blame;
pub mod collective;
pub mod invariant;
#[cfg(test)]
mod tests;
pub mod vector;
