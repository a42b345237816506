//! Plain data, its parsers and its tables. Nothing here touches the outside world.
#![forbid(unsafe_code)]

pub mod builtin;
pub mod check;
pub mod devices;
pub mod document;
pub mod env;
pub mod flags;
pub mod grant;
pub mod launchers;
pub mod lease;
pub mod log;
pub mod machine;
pub mod mask;
pub mod matrix;
pub mod options;
pub mod policy;
pub mod queue;
pub mod refusal;
pub mod request;
pub mod scheduler;
pub mod settings;
pub mod signatures;
pub mod snapshot;
pub mod text;
pub mod topology;
pub mod units;
pub mod warning;
