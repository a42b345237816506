//! The inside of the `gpuwrap` program; not a public API.
//!
//! Each module imports only those after it: `command`, `cli`, `input`, `probe`, `lease`, `exec`,
//! `sys`, `report`, `plan`, `error`, `model`.

pub mod cli;
mod command;
pub mod error;
mod exec;
mod input;
mod lease;
pub mod model;
pub mod plan;
mod probe;
pub mod report;
mod sys;

pub use command::run;
