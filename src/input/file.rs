//! Reads a text file that a person saved.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result};
use crate::model::text::decode;

/// Ten times a snapshot of the largest machine. The parsed form takes some forty times as much.
const MAX_BYTES: u64 = 1 << 20;

/// Reads the file and parses it. `kind` names it in an error.
pub fn read<T>(
    kind: &'static str,
    path: &Path,
    parse: impl FnOnce(&str) -> std::result::Result<T, String>,
) -> Result<T> {
    let mut bytes = Vec::new();
    let text = match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
        Err(error) => {
            Err(format!("{}; check the path and its permissions", crate::report::error::os_text(&error)))
        }
        Ok(length) if length as u64 > MAX_BYTES => {
            Err("it is larger than the limit of 1 MiB; is it the right file?".into())
        }
        Ok(_) => decode(&bytes),
    };
    text.and_then(|text| parse(&text)).map_err(|problem| Error::File { kind, path: path.into(), problem })
}
