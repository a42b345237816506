//! The shape that docs/architecture.md describes.

use std::collections::BTreeSet;

use crate::tree::{self, product_code};

const PURE: [&str; 4] = ["report", "plan", "error", "model"];

/// `plan` for `src/plan/queue.rs`, and `exec` for `src/exec.rs`.
fn module(file: &str) -> &str {
    file.split(['/', '.']).nth(1).unwrap()
}

/// Every path in the code, with groups spelt out: `a::{b, c::d}` gives `a::b` and `a::c::d`.
fn paths(code: &str) -> BTreeSet<String> {
    let (mut found, mut groups) = (BTreeSet::new(), Vec::<String>::new());
    for piece in code.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_' && c != ':') {
        let word = piece.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
        let path = format!("{}{word}", groups.last().map_or("", String::as_str));
        if piece.ends_with("::{") {
            groups.push(path);
            continue;
        }
        if path.contains("::") && !word.is_empty() {
            found.insert(path.trim_start_matches("::").into());
        }
        if piece.ends_with('}') {
            groups.pop();
        }
    }
    found
}

fn is_under(path: &str, parent: &str) -> bool {
    path.strip_prefix(parent).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
}

#[test]
fn imports_point_down() {
    let root = tree::read("src/lib.rs");
    let list = root.split_once("after it:").unwrap().1.split_once('.').unwrap().0;
    let order: Vec<&str> = list.split('`').skip(1).step_by(2).collect();
    for (file, code) in product_code().iter().filter(|(file, _)| !matches!(module(file), "lib" | "main")) {
        let own = order.iter().position(|name| *name == module(file));
        let allowed = &order[own.unwrap_or_else(|| panic!("src/lib.rs does not list {file}"))..];
        // Enough of `super` reaches the root as well.
        let upward = "super::".repeat(file.trim_end_matches("/mod.rs").matches('/').count());
        for path in paths(code) {
            if let Some(rest) = path.strip_prefix("crate::").or(path.strip_prefix(&upward)) {
                assert!(allowed.iter().any(|name| is_under(rest, name)), "{file} imports {path}");
            }
        }
    }
}

#[test]
fn the_pure_modules_use_no_io_clock_or_environment() {
    const OUTSIDE: &str = "std::env std::fs std::io std::net std::os std::process std::thread std::time \
                           nix libc which glob::glob";
    const PLAIN_DATA: &str =
        "std::io::Error std::io::ErrorKind std::os::unix::ffi std::time::Duration nix::errno::Errno";
    const CALLS: &str = ".exists() .is_file() .is_dir() .canonicalize() metadata() .read_link() .read_dir() \
                         print!( println!( dbg!(";
    for (file, code) in product_code().iter().filter(|(file, _)| PURE.contains(&module(file))) {
        for path in paths(code) {
            let among = |list: &str| list.split_whitespace().any(|parent| is_under(&path, parent));
            let is_errno = path.starts_with("libc::E");
            assert!(!among(OUTSIDE) || among(PLAIN_DATA) || is_errno, "{file} uses {path}");
        }
        for call in CALLS.split_whitespace() {
            assert!(!code.contains(call), "{file} calls {call}");
        }
    }
}

#[test]
fn only_the_probe_reaches_the_driver() {
    for (file, code) in product_code().iter().filter(|(file, _)| module(file) != "probe") {
        for name in ["cudarc", "nvml_wrapper", "libloading", "dlopen("] {
            assert!(!code.contains(name), "{file} names {name}");
        }
    }
}
