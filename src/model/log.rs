//! Finds known failures in a job's output, in constant memory.
//!
//! Bytes are decoded, then cleaned of escapes and rank prefixes into a sliding window. Whenever the
//! last few letters there end some spelling, that spelling is compared backwards. Every look at the
//! window is bounded from the place of the match, so chunk boundaries cannot change a result.

use std::collections::VecDeque;
use std::ops::Range;

use super::signatures::{CODE_CALLS, CODE_LABELS, CODE_WORDS, SIGNATURES, Signature};

/// Input taken in one step; with `MARGIN`, it bounds the window.
const BLOCK: usize = 32 * 1024;
/// The most text that one spelling may cover, with its gaps and the padding of wrapped lines.
const REACH: usize = 1024;
/// Matches this close belong to one message. Also the most that ` * ` stands for.
const NEAR: usize = 320;
/// Text kept on both sides of the cursor: more than any match or excerpt reads.
const MARGIN: usize = 2 * REACH;
/// The part of a line in which prefixes are sought.
const HEAD: usize = 128;
/// Text shown on each side of a match.
const CONTEXT: usize = 80;
/// A key holds the latest letters, five bits each. The last six choose the patterns to try.
const LAST_SIX: u64 = (1 << 30) - 1;

/// A failure that the log shows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    pub signature: &'static Signature,
    /// The line of the first message, from 1.
    pub line: u64,
    /// How many messages there were. One that is spelled in several ways counts once.
    pub count: u64,
    /// Part of the first message. Untrusted: it may hold control characters.
    pub excerpt: String,
}

/// Reads a log in chunks of any size.
#[derive(Default)]
pub struct Scanner {
    decoder: Decoder,
    window: Window,
    index: Index,
    /// How much of the window has been searched.
    cursor: usize,
    /// The key of the letters before the cursor.
    key: u64,
    tally: Tally,
}

impl Scanner {
    pub fn feed(&mut self, bytes: &[u8]) {
        for block in bytes.chunks(BLOCK) {
            self.window.push(self.decoder.decode(block));
            if self.window.text.len() >= BLOCK {
                self.search(self.window.text.len() - MARGIN);
                self.tally.settle(&self.window, self.cursor);
                self.window.forget(self.cursor - MARGIN);
                self.cursor = MARGIN;
            }
        }
    }

    /// One finding for each signature, in the order of the log.
    pub fn finish(mut self) -> Vec<Finding> {
        self.window.strip_prefix();
        self.search(self.window.text.len());
        self.tally.settle(&self.window, self.cursor + NEAR + 1);
        self.tally.found.into_iter().map(|f| f.finding).collect()
    }

    fn search(&mut self, limit: usize) {
        let text = &self.window.text;
        while let Some(length) = self.index.next(&mut self.key, &text[self.cursor..limit]) {
            self.cursor += length;
            for pattern in self.index.with_key(self.key) {
                if let Some(hit) = pattern.hit(&self.window, self.cursor) {
                    self.tally.settle(&self.window, self.cursor);
                    self.tally.add(hit);
                }
            }
        }
        self.cursor = limit;
    }
}

/// Turns UTF-16, which PowerShell writes, into UTF-8, and passes anything else through.
#[derive(Default)]
struct Decoder {
    encoding: Option<Encoding>,
    /// Bytes that do not yet make a unit.
    held: Vec<u8>,
    output: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Encoding {
    Bytes,
    Utf16(fn([u8; 2]) -> u16),
}

impl Decoder {
    fn decode<'a>(&'a mut self, block: &'a [u8]) -> &'a [u8] {
        if let Some(Encoding::Bytes) = self.encoding {
            return block;
        }
        self.held.extend_from_slice(block);
        self.output.clear();
        self.encoding = self.encoding.or(match self.held[..] {
            [0xff, 0xfe, _, _, ..] | [1..=127, 0, 1..=127, 0, ..] => {
                Some(Encoding::Utf16(u16::from_le_bytes))
            }
            [0xfe, 0xff, _, _, ..] | [0, 1..=127, 0, 1..=127, ..] => {
                Some(Encoding::Utf16(u16::from_be_bytes))
            }
            [_, _, _, _, ..] => Some(Encoding::Bytes),
            _ => None,
        });
        match self.encoding {
            None => {}
            Some(Encoding::Bytes) => self.output.append(&mut self.held),
            Some(Encoding::Utf16(unit)) => {
                let (pairs, odd) = self.held.as_chunks();
                for &pair in pairs {
                    // No spelling needs a surrogate pair, so its halves are not joined.
                    match char::from_u32(unit(pair).into()).unwrap_or('\u{fffd}') {
                        '\u{feff}' => {}
                        c if c.is_ascii() => self.output.push(c as u8),
                        c => self.output.extend(c.encode_utf8(&mut [0; 4]).bytes()),
                    }
                }
                self.held = odd.to_vec();
            }
        }
        &self.output
    }
}

/// The recent text, without escapes, line prefixes, or control characters other than LF and CR.
#[derive(Default)]
struct Window {
    text: Vec<u8>,
    /// The bytes and the lines that came before `text`.
    offset: u64,
    lines: u64,
    /// Where the last line starts, and whether its prefix has been dealt with.
    line_start: usize,
    stripped: bool,
    escape: Option<Escape>,
}

#[derive(Clone, Copy)]
enum Escape {
    Start,
    /// Colours and cursor movements.
    Control,
    /// Titles and links, with the bytes left before one counts as cut off.
    Command(u8),
}

impl Window {
    fn push(&mut self, mut bytes: &[u8]) {
        while let [byte, rest @ ..] = bytes {
            if *byte < b' ' {
                self.control(*byte);
                bytes = rest;
            } else if let Some(escape) = self.escape {
                self.escape = match (escape, byte) {
                    (Escape::Start, b'[') | (Escape::Control, b' '..=b'?') => Some(Escape::Control),
                    (Escape::Start, b']') => Some(Escape::Command(u8::MAX)),
                    (Escape::Start, b' '..=b'/') => Some(Escape::Start),
                    (Escape::Command(left), _) => left.checked_sub(1).map(Escape::Command),
                    _ => None,
                };
                bytes = rest;
            } else {
                let (plain, rest) = bytes.split_at(plain_length(bytes));
                self.text.extend_from_slice(plain);
                if !self.stripped && self.text.len() - self.line_start >= HEAD {
                    self.strip_prefix();
                }
                bytes = rest;
            }
        }
    }

    fn control(&mut self, byte: u8) {
        match byte {
            // The padding of UTF-16 that starts in the middle of a log.
            0 => return,
            b'\n' | b'\r' => {
                self.strip_prefix();
                self.text.push(byte);
                self.line_start = self.text.len();
                self.stripped = false;
            }
            b'\t' => {
                self.escape = None;
                self.push(b" ");
            }
            _ => {}
        }
        self.escape = (byte == 0x1b).then_some(Escape::Start);
    }

    fn strip_prefix(&mut self) {
        if std::mem::replace(&mut self.stripped, true) {
            return;
        }
        let start = self.line_start;
        let head = &self.text[start..self.text.len().min(start + HEAD)];
        let mut length = 0;
        while let Some(label) = label_length(&head[length..]) {
            length += label;
        }
        if length > 0 {
            self.text.drain(start..start + length);
        }
    }

    fn forget(&mut self, length: usize) {
        self.lines = self.lines_before(length);
        self.offset += length as u64;
        self.line_start = self.line_start.saturating_sub(length);
        self.text.drain(..length);
    }

    fn lines_before(&self, at: usize) -> u64 {
        // Summing in bytes lets the compiler use wide vectors.
        let count = |part: &[u8]| part.iter().map(|&b| u8::from(b == b'\n')).sum::<u8>();
        let parts = self.text[..at].chunks(128);
        self.lines + parts.map(|part| u64::from(count(part))).sum::<u64>()
    }

    fn excerpt(&self, span: Range<usize>) -> String {
        let (before, after) = (&self.text[..span.start], &self.text[span.end..]);
        let extent = |side: &mut dyn Iterator<Item = &u8>| {
            let length = side.take(CONTEXT + 1).take_while(|b| !is_break(b)).count();
            let mark = if length > CONTEXT { "..." } else { "" };
            (length.min(CONTEXT), mark)
        };
        let (left, opening) = extent(&mut before.iter().rev());
        let (right, closing) = extent(&mut after.iter());
        let text = String::from_utf8_lossy(&self.text[span.start - left..span.end + right]);
        let words: Vec<_> = text.split_whitespace().collect();
        format!("{opening}{}{closing}", words.join(" "))
    }
}

/// How many bytes come before the first control character.
fn plain_length(bytes: &[u8]) -> usize {
    let is_plain = |part: &&[u8; 16]| part.iter().fold(true, |all, &b| all & (b >= b' '));
    let whole = 16 * bytes.as_chunks().0.iter().take_while(is_plain).count();
    whole + bytes[whole..].iter().take_while(|&&b| b >= b' ').count()
}

/// The length of one label that a launcher puts before a line: `[1,0]`, `<stderr>:`, `[rank0]:`,
/// `(Worker pid=7)`, ` 3: `, `node1: ` or a time.
fn label_length(line: &[u8]) -> Option<usize> {
    let body = line.trim_ascii_start();
    let word = |extra: fn(u8) -> bool, from: usize| {
        let inside = |b: &&u8| b.is_ascii_alphanumeric() || extra(**b);
        &body[from..from + body[from..].iter().take_while(inside).count()]
    };
    let has_digit = |word: &[u8]| word.iter().any(u8::is_ascii_digit);
    let length = match body.first()? {
        b'[' => {
            let tag = word(|b| matches!(b, b',' | b':' | b'.' | b'-' | b'@'), 1);
            (has_digit(tag) && body.get(tag.len() + 1) == Some(&b']')).then_some(tag.len() + 2)?
        }
        b'<' => (body.starts_with(b"<stdout>") || body.starts_with(b"<stderr>")).then_some(8)?,
        b'(' => {
            let end = body.iter().position(|&b| b == b')')?;
            let has_pid = body[..end].windows(4).any(|part| part == b"pid=");
            has_pid.then_some(end + 1)?
        }
        _ => {
            let tag = word(|b| matches!(b, b':' | b'.' | b'-' | b'+'), 0);
            let is_time = tag.contains(&b':') && !tag.iter().any(u8::is_ascii_lowercase);
            let is_host = tag.ends_with(b":") && !tag.contains(&b'.');
            let is_label = (is_time && body[0].is_ascii_digit()) || (is_host && has_digit(tag));
            (is_label && body.get(tag.len()) == Some(&b' ')).then_some(tag.len())?
        }
    };
    let colon = usize::from(body.get(length) == Some(&b':'));
    Some(line.len() - body.len() + length + colon)
}

fn is_break(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// What wrapping may put anywhere in a message. Frames round a message are not ASCII.
fn is_padding(byte: &u8) -> bool {
    *byte <= b' ' || !byte.is_ascii()
}

/// Every pattern of the table, by the hash of its last letters.
struct Index {
    patterns: Vec<Pattern>,
    /// For each hash, the place of its first pattern, from 1. Nearly all are 0.
    slots: Box<[u16; 1 << 14]>,
}

impl Default for Index {
    fn default() -> Self {
        let labels = CODE_LABELS.iter().map(|text| (text, Meaning::Label));
        let calls = CODE_CALLS.iter().map(|text| (text, Meaning::Call));
        let spellings = SIGNATURES.iter().flat_map(|signature| {
            let numbered = signature.spellings.iter().zip(1..);
            numbered.map(move |(text, number)| (text, Meaning::Spelling(signature, number)))
        });
        let mut patterns: Vec<_> = (labels.chain(calls).chain(spellings))
            .map(|(text, meaning)| Pattern::new(text, meaning))
            .collect();
        patterns.sort_by_key(|pattern| hash(pattern.key));
        let mut slots = Box::new([0; 1 << 14]);
        for (at, pattern) in patterns.iter().enumerate().rev() {
            slots[hash(pattern.key)] = at as u16 + 1;
        }
        Self { patterns, slots }
    }
}

impl Index {
    /// Rolls `key` over `text` up to the next letter that may end a pattern.
    fn next(&self, key: &mut u64, text: &[u8]) -> Option<usize> {
        let mut rolling = *key;
        let found = text.iter().position(|&byte| {
            rolling = roll(rolling, byte);
            self.slots[hash(rolling)] != 0 && byte.is_ascii_alphabetic()
        });
        *key = rolling;
        found.map(|at| at + 1)
    }

    fn with_key(&self, key: u64) -> impl Iterator<Item = &Pattern> {
        let first = usize::from(self.slots[hash(key)]).saturating_sub(1);
        let rest = self.patterns[first..].iter();
        rest.take_while(move |pattern| hash(pattern.key) == hash(key))
            .filter(move |pattern| key & pattern.mask == pattern.key)
    }
}

/// Shifts a letter into a key and ignores any other byte, without a branch.
fn roll(key: u64, byte: u8) -> u64 {
    static STEPS: [(u8, u8); 256] = {
        let mut steps = [(1, 0); 256];
        let mut letter = 0;
        while letter < 26 {
            steps[(b'a' + letter) as usize] = (32, letter + 1);
            steps[(b'A' + letter) as usize] = (32, letter + 1);
            letter += 1;
        }
        steps
    };
    let (factor, code) = STEPS[usize::from(byte)];
    key.wrapping_mul(factor.into()) | u64::from(code)
}

fn hash(key: u64) -> usize {
    (((key & LAST_SIX) as u32).wrapping_mul(0x9e37_79b1) >> 18) as usize
}

struct Pattern {
    /// The key of the last part, and the bits that its letters fill.
    key: u64,
    mask: u64,
    /// The parts between gaps, last first.
    parts: Vec<&'static [u8]>,
    /// An error's name, which may be the start of another's.
    is_name: bool,
    meaning: Meaning,
}

#[derive(Clone, Copy)]
enum Meaning {
    /// With its place among the signature's spellings, from 1.
    Spelling(&'static Signature, u32),
    Label,
    Call,
}

impl Pattern {
    fn new(text: &'static str, meaning: Meaning) -> Self {
        let last = text.rsplit(" * ").next().unwrap_or(text);
        let letters = last.bytes().filter(u8::is_ascii_alphabetic);
        Self {
            key: last.bytes().fold(0, roll),
            mask: letters.fold(0, |mask, _| mask << 5 | 31),
            parts: text.rsplit(" * ").map(str::as_bytes).collect(),
            is_name: matches!(meaning, Meaning::Spelling(..)) && !text.contains(' '),
            meaning,
        }
    }

    /// The match that ends at `end`, if there is one.
    fn hit(&self, window: &Window, end: usize) -> Option<Hit> {
        let floor = end.saturating_sub(REACH);
        let before = &window.text[floor..end];
        let after = &window.text[end..window.text.len().min(end + NEAR)];
        let (last, earlier) = self.parts.split_first()?;
        let start = match_back(last, before, self.is_name)?;
        (earlier.iter()).try_fold(start, |next, part| find_back(part, &before[..next]))?;
        let (signature, spelling) = match self.meaning {
            Meaning::Spelling(..) if self.is_name && continues_word(after) => return None,
            Meaning::Spelling(signature, number) => (signature, number),
            Meaning::Label => (coded(after, false)?, 0),
            Meaning::Call => (coded(skip_arguments(after), true)?, 0),
        };
        Some(Hit {
            signature,
            spelling: 1 << spelling,
            span: window.offset + (floor + start) as u64..window.offset + end as u64,
            hidden: false,
        })
    }
}

/// Where `part` starts, if `text` ends with it. Only a line break may split a name.
fn match_back(part: &[u8], text: &[u8], is_name: bool) -> Option<usize> {
    let mut end = text.len();
    for wanted in part.iter().rev().filter(|&&b| b != b' ') {
        let at = text[..end].iter().rposition(|b| !is_padding(b))?;
        let padding = &text[at + 1..end];
        if is_name && padding.contains(&b' ') && !padding.iter().any(is_break) {
            return None;
        }
        end = if *wanted == b'#' && text[at].is_ascii_digit() {
            let in_number = |b: &u8| b.is_ascii_digit() || is_padding(b);
            text[..at].iter().rposition(|b| !in_number(b))? + 1
        } else {
            text[at].eq_ignore_ascii_case(wanted).then_some(at)?
        };
    }
    Some(end)
}

/// Where `part` starts, if it ends near the end of `text`.
fn find_back(part: &[u8], text: &[u8]) -> Option<usize> {
    let floor = text.len().saturating_sub(NEAR);
    let last = part.last()? | 0x20;
    let mut rest = &text[floor..];
    loop {
        let at = rest.iter().rposition(|b| b | 0x20 == last)?;
        if let Some(start) = match_back(part, &text[..=floor + at], false) {
            return Some(start);
        }
        rest = &rest[..at];
    }
}

fn continues_word(text: &[u8]) -> bool {
    matches!(text, [b, ..] if b.is_ascii_alphanumeric() || *b == b'_')
}

fn skip_arguments(text: &[u8]) -> &[u8] {
    let text = text.strip_prefix(b"_v2").unwrap_or(text);
    match text.iter().position(|&b| b == b')') {
        Some(end) if text.starts_with(b"(") => &text[end + 1..],
        _ => text,
    }
}

/// The signature of the error number that `text` leads up to.
fn coded(mut text: &[u8], mut needs_word: bool) -> Option<&'static Signature> {
    let mut wrapped = false;
    while !text.first()?.is_ascii_digit() {
        wrapped |= text[0] == b'\n';
        let length = text.iter().take_while(|b| b.is_ascii_alphabetic()).count();
        let is_next = |word: &&str| word.as_bytes().eq_ignore_ascii_case(&text[..length]);
        if CODE_WORDS.iter().any(is_next) {
            needs_word = false;
        } else if !b" \r\n:=([#".contains(&text[0]) {
            return None;
        }
        text = &text[length.max(1)..];
    }
    let (digits, rest) = text.split_at(text.iter().take_while(|b| b.is_ascii_digit()).count());
    let is_quantity = matches!(rest, [b'%' | b'/', ..] | [b'.' | b',', b'0'..=b'9', ..]);
    if needs_word || is_quantity || continues_word(rest) {
        return None;
    }
    // Many lines start with a number, so one there needs a sign that the message goes on.
    if wrapped && !(rest.starts_with(b")") || rest.starts_with(b" in call")) {
        return None;
    }
    let code = str::from_utf8(digits).ok()?.parse().ok()?;
    // A wrap inside 217 must not read as 2.
    if code < 100 && matches!(rest, [b'\n' | b'\r', ..]) && may_continue(digits, rest) {
        return None;
    }
    SIGNATURES.iter().find(|s| s.codes.contains(&code))
}

/// Whether `digits` and the number that opens the next line make a known code together.
fn may_continue(digits: &[u8], rest: &[u8]) -> bool {
    let more = rest.trim_ascii_start().iter();
    let whole = digits.iter().chain(more.take_while(|b| b.is_ascii_digit()));
    let code = (whole.take(4)).fold(0, |code, digit| 10 * code + u32::from(digit - b'0'));
    code >= 100 && SIGNATURES.iter().any(|s| s.codes.contains(&code))
}

struct Hit {
    signature: &'static Signature,
    /// One bit for the spelling; the lowest stands for an error number.
    spelling: u64,
    /// Counted from the start of the cleaned log.
    span: Range<u64>,
    hidden: bool,
}

/// Turns hits into findings.
#[derive(Default)]
struct Tally {
    /// Hits that a more specific one may still hide, or that may hide a later one.
    recent: VecDeque<Hit>,
    found: Vec<Found>,
}

struct Found {
    finding: Finding,
    /// Where the latest message began, and the spellings seen in it.
    message: u64,
    spellings: u64,
}

impl Tally {
    fn add(&mut self, mut hit: Hit) {
        for earlier in &mut self.recent {
            earlier.hidden |= hit.signature.hides.contains(&earlier.signature.name);
            hit.hidden |= earlier.signature.hides.contains(&hit.signature.name);
        }
        self.recent.push_back(hit);
    }

    /// Counts the hits that are no longer near `cursor`.
    fn settle(&mut self, window: &Window, cursor: usize) {
        let horizon = (window.offset + cursor as u64).saturating_sub(NEAR as u64);
        while let Some(hit) = self.recent.front().filter(|hit| hit.span.end < horizon) {
            if !hit.hidden {
                count(&mut self.found, hit, window);
            }
            self.recent.pop_front();
        }
    }
}

fn count(found: &mut Vec<Found>, hit: &Hit, window: &Window) {
    let same = |known: &&mut Found| std::ptr::eq(known.finding.signature, hit.signature);
    if let Some(known) = found.iter_mut().find(same) {
        // A message may give an error's number, name and text, but each of them only once.
        if known.spellings & hit.spelling != 0 || hit.span.end - known.message > NEAR as u64 {
            known.finding.count += 1;
            known.message = hit.span.end;
            known.spellings = 0;
        }
        known.spellings |= hit.spelling;
        return;
    }
    let [start, end] = [hit.span.start, hit.span.end].map(|at| (at - window.offset) as usize);
    found.push(Found {
        finding: Finding {
            signature: hit.signature,
            line: window.lines_before(start) + 1,
            count: 1,
            excerpt: window.excerpt(start..end),
        },
        message: hit.span.end,
        spellings: hit.spelling,
    });
}

#[cfg(test)]
mod tests;
