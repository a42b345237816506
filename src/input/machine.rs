//! `--machine`: a built-in machine, or one described by a file.

use std::path::Path;

use super::file;
use crate::error::{Error, Result};
use crate::model::machine::Machine;
use crate::model::text::{join, quoted, stable_hash};
use crate::model::{builtin, matrix, snapshot};

#[derive(Clone, Debug)]
pub struct Described {
    pub name: String,
    pub machine: Machine,
    /// What the description left open.
    pub assumptions: Option<&'static str>,
}

impl Described {
    pub fn load(name: &Path) -> Result<Self> {
        let shown = name.to_string_lossy().into_owned();
        let (machine, assumptions) = match builtin::machine(&shown) {
            Some(machine) => (machine, None),
            None if !name.exists() => {
                let names = builtin::NAMES.join(", ");
                return Err(Error::Misuse(format!(
                    "the machine {} is neither a file nor one of {names}",
                    quoted(&shown)
                )));
            }
            None => file::read("machine file", name, parse)?,
        };
        Ok(Self { name: shown, machine, assumptions })
    }

    /// Its leases' namespace, which is the same under any file name.
    pub fn namespace(&self) -> u64 {
        stable_hash(join(self.machine.gpus.iter().map(|gpu| &gpu.uuid), ","))
    }
}

fn parse(text: &str) -> std::result::Result<(Machine, Option<&'static str>), String> {
    let is_toml = |line: &str| {
        ["format", "[[gpu]]"].iter().any(|start| line.trim_start().to_lowercase().starts_with(start))
    };
    if matrix::is_matrix(text) {
        Ok((matrix::parse(text)?, Some(matrix::ASSUMPTIONS)))
    } else if text.lines().any(is_toml) {
        Ok((snapshot::parse(text)?, None))
    } else {
        let problem = match text.lines().map(str::trim).zip(1..).find(|(line, _)| !line.is_empty()) {
            Some((line, number)) => {
                format!("line {number}: {} begins neither a snapshot nor a matrix", quoted(line))
            }
            None => "it is empty".into(),
        };
        Err(format!("{problem}; save the output of gpuwrap snapshot or nvidia-smi topo -m"))
    }
}
