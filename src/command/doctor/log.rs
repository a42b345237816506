//! `doctor --log`: feeds a job's output to the scanner.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{Error, Result};
use crate::model::check::Check;
use crate::model::log::Scanner;
use crate::report::{doctor, error::os_text};

pub fn read(path: &Path) -> Result<Vec<Check>> {
    let failed = |error: io::Error| Error::File {
        kind: "log",
        path: path.into(),
        problem: format!("{}; name a file, or - for standard input", os_text(&error)),
    };
    let mut log: Box<dyn Read> = if path.as_os_str() == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).map_err(failed)?)
    };
    let (mut scanner, mut chunk) = (Scanner::default(), vec![0; 64 << 10]);
    let mut is_first = true;
    while let length @ 1.. = log.read(&mut chunk).map_err(failed)? {
        if std::mem::take(&mut is_first)
            && [&b"\x1f\x8b"[..], b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"]
                .iter()
                .any(|magic| chunk[..length].starts_with(magic))
        {
            return Err(Error::File {
                kind: "log",
                path: path.into(),
                problem: "it is compressed; unpack it into gpuwrap doctor --log -".into(),
            });
        }
        scanner.feed(&chunk[..length]);
    }
    Ok(doctor::findings(&scanner.finish()))
}
