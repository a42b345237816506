//! Text from people and from other processes: decoding it, showing it safely, hashing it.

use std::fmt::Display;

/// The longest piece of someone's input that a message quotes.
const QUOTED_CHARS: usize = 120;

/// Reads a file's bytes as editors save them: UTF-8 or UTF-16, with or without a byte-order mark.
/// Line ends become `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        [1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let line = line_at(bytes, error.utf8_error().valid_up_to());
            format!("line {line} is not UTF-8 text; save the file as UTF-8")
        })?,
    };
    let text = text.trim_start_matches('\u{feff}');
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, odd) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    String::from_utf16(&units)
        .ok()
        .filter(|_| odd.is_empty())
        .ok_or_else(|| "it is neither UTF-8 nor UTF-16 text; save the file as UTF-8".into())
}

/// The line, from 1, that holds the byte at `offset`.
pub fn line_at(bytes: &[u8], offset: usize) -> usize {
    bytes.iter().take(offset).filter(|&&b| b == b'\n').count() + 1
}

/// Whether a terminal would act on the character, or reorder text around it.
pub fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes whatever a terminal would act on, line ends included.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Whether it passes for ASCII, or for nothing at all.
pub fn is_lookalike(c: char) -> bool {
    (c.is_whitespace() && !c.is_ascii())
        || matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' | '！'..='～')
}

/// Someone's input, made safe and short, for a message.
pub fn shortened(text: &str) -> String {
    match text.char_indices().nth(QUOTED_CHARS) {
        Some((cut, _)) => format!("{}...", printable(&text[..cut])),
        None => printable(text),
    }
}

pub fn quoted(text: &str) -> String {
    format!("'{}'", shortened(text))
}

pub fn join<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    let parts: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    parts.join(separator)
}

/// "1 GPU", "2 GPUs".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The candidate most like a misspelt word.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(QUOTED_CHARS).collect();
    let likeness = |candidate: &str| {
        strsim::normalized_damerau_levenshtein(&word, candidate) + strsim::jaro_winkler(&word, candidate)
    };
    candidates.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// FNV-1a. File names depend on it, so unlike std's hasher it must never change.
pub fn stable_hash(bytes: impl AsRef<[u8]>) -> u64 {
    bytes.as_ref().iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0000_0100_0000_01b3)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let wide = |unit: fn(u16) -> [u8; 2], text: &str| -> Vec<u8> {
            text.encode_utf16().flat_map(unit).collect()
        };
        for bytes in [
            "a = 'é'\r\nb".into(),
            "\u{feff}a = 'é'\rb".into(),
            wide(u16::to_le_bytes, "\u{feff}a = 'é'\r\nb"),
            wide(u16::to_be_bytes, "\u{feff}a = 'é'\nb"),
            wide(u16::to_le_bytes, "a = 'é'\nb"),
        ] {
            assert_eq!(decode(&bytes).unwrap(), "a = 'é'\nb");
        }
        assert!(decode(b"a\n\xe9").unwrap_err().starts_with("line 2 "));
    }

    #[test]
    fn nothing_that_a_terminal_acts_on_survives() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}\u{202e}é"), r"a\u{1b}[2J\n\u{9b}\u{202e}é");
    }

    #[test]
    fn the_hash_is_fnv_1a() {
        assert_eq!(stable_hash("a"), 0xaf63_dc4c_8601_ec8c);
    }
}
