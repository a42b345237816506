//! The one reader of device lists: an inherited mask, `--devices`, `--exclude` and policy lists.

use std::str::FromStr;

use super::machine::{Fault, Gpu, MAX_DEVICES, Machine};
use super::text::quoted;
use super::units::parse_range;

const MAX_LIST_BYTES: usize = 64 << 10;
const MAX_ENTRIES: usize = 4 * MAX_DEVICES;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Entry {
    All,
    Index(usize),
    Instance {
        index: usize,
        slot: usize,
    },
    /// The leading hex digits of a UUID, in lower case.
    Uuid(String),
    /// `MIG-GPU-<uuid>/<gpu instance>/<compute instance>`, the form before driver 470.
    OldInstance(String, u32, u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceList {
    pub text: String,
    /// It comes from a policy, whose indices count the whole node.
    pub node_wide: bool,
    entries: Vec<Entry>,
}

/// What the indices of a list count.
#[derive(Clone, Copy)]
pub enum Numbering<'a> {
    Smi,
    Node,
    /// CUDA's ordinals in PCI order, which skip the GPUs that this process may not open.
    Cuda,
    /// CUDA's ordinals, given as UUIDs.
    Listed(&'a [String]),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Resolved {
    /// Positions, in the order written.
    pub gpus: Vec<usize>,
    /// Entries that name nothing here.
    pub missing: Vec<String>,
}

impl FromStr for DeviceList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_LIST_BYTES {
            return Err("a device list is at most 64 KiB".into());
        }
        let plain: String = text.chars().map(plain_char).collect();
        let plain = plain.replace(" - ", "-").replace(": ", ":");
        let mut entries = Vec::new();
        for (place, word) in plain.split(',').flat_map(|part| part.split_whitespace().enumerate()) {
            // "0 -3" may be a range.
            if ends_the_list(word) && (place == 0 || word == "-1" || !word.starts_with('-')) {
                break;
            }
            entries.extend(read_word(word).ok_or_else(|| {
                format!("{} is not a GPU's index, a range such as 0-3, or a UUID", quoted(word))
            })?);
            if entries.len() > MAX_ENTRIES {
                return Err(format!("a device list has at most {MAX_ENTRIES} entries"));
            }
        }
        Ok(Self { text: text.into(), node_wide: false, entries })
    }
}

/// Folds what keyboards, word processors and other languages' syntax put into a list.
fn plain_char(c: char) -> char {
    const SEPARATORS: &str =
        ";，；、()[]{}<>（）［］｛｝【】〈〉《》「」『』\"'`´‘’‚‛“”„‟«»‹›′″‴‵‶＂＇\u{200b}\u{feff}";
    match c {
        '０'..='９' => char::from_digit(c as u32 - '０' as u32, 10).unwrap_or(c),
        '‐'..='—' | '−' | '－' => '-',
        '：' => ':',
        _ if c.is_whitespace() => ' ',
        _ if SEPARATORS.contains(c) => ',',
        _ => c.to_ascii_lowercase(),
    }
}

fn ends_the_list(word: &str) -> bool {
    let negative = word.strip_prefix('-').and_then(number).is_some_and(|n| n > 0);
    negative || matches!(word, "none" | "nodevfiles")
}

fn number(text: &str) -> Option<usize> {
    text.parse().ok()
}

/// A UUID's hex digits, without the dashes that the driver also ignores.
fn hex_digits(text: &str) -> Option<String> {
    let digits: String = text.chars().filter(|&c| c != '-').collect();
    (!digits.is_empty() && digits.bytes().all(|b| b.is_ascii_hexdigit())).then_some(digits)
}

fn read_word(word: &str) -> Option<Vec<Entry>> {
    let word = word.strip_prefix("device=").unwrap_or(word);
    if word == "all" {
        return Some(vec![Entry::All]);
    }
    if let Some(rest) = word.strip_prefix("mig-gpu-") {
        let mut parts = rest.split('/');
        let uuid = hex_digits(parts.next()?)?;
        let ids = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        return Some(vec![Entry::OldInstance(uuid, ids.0, ids.1)]);
    }
    if let Some(rest) = word.strip_prefix("gpu-").or_else(|| word.strip_prefix("mig-")) {
        return Some(vec![Entry::Uuid(hex_digits(rest)?)]);
    }
    // Eight digits are a UUID's first group, and no index.
    if word.split('-').next().is_some_and(|group| group.len() >= 8)
        && let Some(digits) = hex_digits(word)
    {
        return Some(vec![Entry::Uuid(digits)]);
    }
    let prefixes = ["cuda:", "gpu:", "gpu"];
    let word = prefixes.iter().find_map(|prefix| word.strip_prefix(prefix)).unwrap_or(word);
    if let Some((index, slot)) = word.split_once(':') {
        return Some(vec![Entry::Instance { index: number(index)?, slot: number(slot)? }]);
    }
    let (first, last) = parse_range(word)?;
    (first <= last && last - first < MAX_ENTRIES).then(|| (first..=last).map(Entry::Index).collect())
}

/// Whether the UUID's hex digits begin with these.
pub fn uuid_starts_with(uuid: &str, digits: &str) -> bool {
    let own = uuid.get(4..).and_then(|rest| hex_digits(&rest.to_ascii_lowercase()));
    own.is_some_and(|own| own.starts_with(digits))
}

impl DeviceList {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_indices(&self) -> bool {
        self.entries.iter().any(|entry| matches!(entry, Entry::Index(_) | Entry::Instance { .. }))
    }

    /// A GPU with MIG on stands for its instances. Fails on a prefix that fits two GPUs.
    pub fn resolve(&self, machine: &Machine, numbering: Numbering) -> Result<Resolved, String> {
        let mut resolved = Resolved::default();
        for entry in &self.entries {
            let found = entry.find(machine, numbering)?;
            if found.is_empty() {
                resolved.missing.extend(entry.name());
            }
            for position in found {
                if !resolved.gpus.contains(&position) {
                    resolved.gpus.push(position);
                }
            }
        }
        Ok(resolved)
    }
}

impl Numbering<'_> {
    /// nvidia-smi's index of the GPU that has this number.
    pub fn index(self, machine: &Machine, number: usize) -> Option<usize> {
        let mut cards = machine.gpus.iter().filter(|gpu| gpu.mig.is_none());
        let card = match self {
            Self::Smi => cards.find(|gpu| gpu.index == number),
            Self::Node => cards.find(|gpu| gpu.node_index.unwrap_or(gpu.index) == number),
            Self::Cuda => cards.filter(|gpu| gpu.fault != Some(Fault::Forbidden)).nth(number),
            Self::Listed(uuids) => machine.gpus.iter().find(|gpu| uuids.get(number) == Some(&gpu.uuid)),
        };
        card.map(|gpu| gpu.index)
    }
}

impl Entry {
    fn find(&self, machine: &Machine, numbering: Numbering) -> Result<Vec<usize>, String> {
        let select = |wanted: &dyn Fn(&Gpu) -> bool| -> Vec<usize> {
            (0..machine.gpus.len()).filter(|&position| wanted(&machine.gpus[position])).collect()
        };
        let by_uuid = |digits: &str| match select(&|gpu| uuid_starts_with(&gpu.uuid, digits))[..] {
            [] => Ok(None),
            [position] => Ok(Some(&machine.gpus[position])),
            _ => Err(format!("several UUIDs begin with {}; write more digits", quoted(digits))),
        };
        Ok(match self {
            Self::All => select(&|_| true),
            Self::Index(number) => {
                let index = numbering.index(machine, *number);
                select(&|gpu| Some(gpu.index) == index)
            }
            Self::Instance { index, slot } => {
                let index = numbering.index(machine, *index);
                select(&|gpu| {
                    Some(gpu.index) == index && gpu.mig.as_ref().is_some_and(|mig| mig.slot == *slot)
                })
            }
            Self::Uuid(digits) => match by_uuid(digits)? {
                Some(instance @ Gpu { mig: Some(_), .. }) => select(&|gpu| gpu.uuid == instance.uuid),
                card => select(&|gpu| card.is_some_and(|card| card.index == gpu.index)),
            },
            Self::OldInstance(digits, gpu_instance, compute_instance) => {
                let index = by_uuid(digits)?.map(|card| card.index);
                let ids = Some((Some(*gpu_instance), Some(*compute_instance)));
                select(&|gpu| {
                    Some(gpu.index) == index
                        && gpu.mig.as_ref().map(|mig| (mig.gpu_instance, mig.compute_instance)) == ids
                })
            }
        })
    }

    fn name(&self) -> Option<String> {
        match self {
            Self::All => None,
            Self::Index(index) => Some(index.to_string()),
            Self::Instance { index, slot } => Some(format!("{index}:{slot}")),
            Self::Uuid(digits) => Some(digits.clone()),
            Self::OldInstance(digits, gpu, compute) => Some(format!("{digits}/{gpu}/{compute}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::builtin;

    fn read(text: &str) -> Result<Resolved, String> {
        let machine = builtin::machine("h100x8").unwrap();
        text.parse::<DeviceList>()?.resolve(&machine, Numbering::Smi)
    }

    #[test]
    fn lists_are_read_as_meant() {
        for text in [
            "0,1",
            "0-1",
            "[0, 1]",
            "0 1",
            "0;1",
            "0，1",
            "cuda:0,cuda:1",
            "“0,1”",
            "′0′,″1″",
            "0,1,",
            "0,1\r",
            "('cuda:0'; 'CUDA:1')",
            "0,0,1",
            "0,1,-1,2",
            "0 1 -1 2",
            "0 – 1",
            "０、１",
            "+0,01",
            "«0» {1}",
        ] {
            assert_eq!(read(text), Ok(Resolved { gpus: vec![0, 1], missing: vec![] }), "{text}");
        }
        assert_eq!(read("ALL").unwrap().gpus.len(), 8);
        assert_eq!(read("3,1").unwrap().gpus, [3, 1]);
    }

    #[test]
    fn uuid_prefixes_in_any_case_mix_with_indices() {
        let uuid = builtin::machine("h100x8").unwrap().gpus[5].uuid.clone();
        for form in [&uuid, &uuid.to_uppercase(), &uuid[..12].to_lowercase(), &uuid[4..]] {
            assert_eq!(read(&format!("2,{form}")).unwrap().gpus, [2, 5], "{form}");
        }
    }

    #[test]
    fn an_ambiguous_prefix_is_refused() {
        let mut machine = builtin::machine("h100x8").unwrap();
        machine.gpus[0].uuid = "GPU-abc0".into();
        machine.gpus[1].uuid = "GPU-abc1".into();
        let list: DeviceList = "GPU-abc".parse().unwrap();
        assert!(list.resolve(&machine, Numbering::Smi).unwrap_err().contains("more digits"));
    }

    #[test]
    fn empty_missing_and_wrong_lists_are_told_apart() {
        for text in ["", "-1", "none", "NoDevFiles", "[]", "\"\""] {
            assert!(text.parse::<DeviceList>().unwrap().is_empty(), "{text}");
        }
        assert_eq!(read("0,9"), Ok(Resolved { gpus: vec![0], missing: vec!["9".into()] }));
        for text in ["junk", "0,junk", "3-1", "0.5", "GPU-", "0-9999999", "0 -3", "cuda"] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
