//! `CUDA_VISIBLE_DEVICES` as the driver itself reads it, to compare with what was meant.

use super::devices::{Numbering, uuid_starts_with};
use super::machine::Machine;

/// The positions that cuInit would show. An entry is its leading number or UUID, the first entry
/// fixes which, the first bad entry ends the list, and a repeat hides every GPU.
pub fn as_the_driver_reads(mask: &str, machine: &Machine, numbering: Numbering) -> Vec<usize> {
    let by_uuid = mask.starts_with("GPU-") || mask.starts_with("MIG-");
    let mut shown = Vec::new();
    for entry in mask.split(',') {
        let position = if by_uuid {
            find_uuid(entry, machine)
        } else {
            leading_number(entry)
                .and_then(|number| numbering.index(machine, number))
                .and_then(|index| machine.gpus.iter().position(|gpu| gpu.index == index))
        };
        match position {
            Some(position) if shown.contains(&position) => return Vec::new(),
            Some(position) => shown.push(position),
            None => break,
        }
    }
    shown
}

fn leading_number(entry: &str) -> Option<usize> {
    let entry = entry.trim_start();
    let unsigned = entry.strip_prefix(['+', '-']).unwrap_or(entry);
    let digits = unsigned.split(|c: char| !c.is_ascii_digit()).next()?;
    // The driver keeps the low 32 bits.
    let number = digits.parse::<u64>().ok()? as u32 as usize;
    (number == 0 || !entry.starts_with('-')).then_some(number)
}

fn find_uuid(entry: &str, machine: &Machine) -> Option<usize> {
    let rest = entry.strip_prefix("GPU-").or_else(|| entry.strip_prefix("MIG-"))?;
    let digits = rest.chars().filter(|&c| c != '-').take_while(char::is_ascii_hexdigit);
    let digits = digits.take(32).collect::<String>().to_ascii_lowercase();
    let mut found = (0..machine.gpus.len())
        .filter(|&position| !digits.is_empty() && uuid_starts_with(&machine.gpus[position].uuid, &digits));
    found.next().filter(|_| found.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::builtin;

    /// As observed on driver 580 with one GPU.
    #[test]
    fn it_agrees_with_a_real_driver() {
        let mut machine = builtin::machine("h100x8").unwrap();
        machine.gpus.truncate(1);
        let uuid = machine.gpus[0].uuid.clone();
        let shown =
            |mask: &str| as_the_driver_reads(&mask.replace("<U>", &uuid), &machine, Numbering::Cuda).len();
        for mask in [
            "0",
            "0,1,0",
            "0,-1,0",
            "0,,0",
            "00",
            "+0",
            "-0",
            "0x0",
            "0.5",
            "0-3",
            "0 0",
            "0，0",
            "4294967296",
            " 0",
            "0\r",
            "<U>",
            "<U>a",
            "<U>,0",
            "0,<U>",
        ] {
            assert_eq!(shown(mask), 1, "{mask}");
        }
        for mask in
            ["", "-1", "1,0", ",0", "[0]", "all", "cuda:0", "GPU-", " <U>", "0,0", "0abc,0", "<U>,<U>"]
        {
            assert_eq!(shown(mask), 0, "{mask}");
        }
    }
}
