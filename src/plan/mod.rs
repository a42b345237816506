//! Decisions, as pure functions on plain data: no I/O, clock or environment.
#![forbid(unsafe_code)]

pub mod advice;
pub mod bounds;
pub mod choose;
pub mod cpus;
pub mod deal;
pub mod decide;
pub mod environment;
pub mod hold;
pub mod oversight;
pub mod preference;
pub mod queue;
pub mod remap;
pub mod scope;
pub mod supply;
