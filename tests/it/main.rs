//! The shipped binary, run as its users run it, against the simulated driver.
#![allow(clippy::unwrap_used, clippy::print_stderr)]

mod rig;

// One launch.
mod launch;

// A shared machine.

// Ranks and Slurm.

// Faults.

// The manual and the code's shape.
