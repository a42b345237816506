//! The content of device memory. An allocation takes host memory only for the pages written.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use super::errors::INVALID_VALUE;
use crate::driver::Reply;
use crate::driver::device::DeviceId;

const PAGE: usize = 1 << 16;

pub static STORE: Mutex<Store> = Mutex::new(Store { next: 0x7000_0000_0000, allocations: BTreeMap::new() });

pub struct Store {
    next: u64,
    allocations: BTreeMap<u64, Allocation>,
}

pub struct Allocation {
    pub device: DeviceId,
    pub size: u64,
    pages: BTreeMap<usize, Vec<u8>>,
}

impl Store {
    pub fn allocate(&mut self, device: DeviceId, size: u64) -> u64 {
        let address = self.next;
        self.next += size.next_multiple_of(512);
        self.allocations.insert(address, Allocation { device, size, pages: BTreeMap::new() });
        address
    }

    pub fn free(&mut self, address: u64) -> Reply<Allocation> {
        self.allocations.remove(&address).ok_or(INVALID_VALUE)
    }

    pub fn free_all(&mut self, device: DeviceId) {
        self.allocations.retain(|_, allocation| allocation.device != device);
    }

    pub fn read(&mut self, address: u64, length: usize) -> Reply<Vec<u8>> {
        let (allocation, offset) = self.locate(address, length)?;
        let mut bytes = vec![0; length];
        for (page, in_page, in_bytes) in pieces(offset, length) {
            if let Some(page) = allocation.pages.get(&page) {
                bytes[in_bytes].copy_from_slice(&page[in_page]);
            }
        }
        Ok(bytes)
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Reply {
        let (allocation, offset) = self.locate(address, bytes.len())?;
        for (page, in_page, in_bytes) in pieces(offset, bytes.len()) {
            let page = allocation.pages.entry(page).or_insert_with(|| vec![0; PAGE]);
            page[in_page].copy_from_slice(&bytes[in_bytes]);
        }
        Ok(())
    }

    /// The allocation that holds the whole range, and the range's offset in it.
    fn locate(&mut self, address: u64, length: usize) -> Reply<(&mut Allocation, usize)> {
        let (base, allocation) = self.allocations.range_mut(..=address).next_back().ok_or(INVALID_VALUE)?;
        let offset = address - base;
        if offset.saturating_add(length as u64) > allocation.size {
            return Err(INVALID_VALUE);
        }
        Ok((allocation, offset as usize))
    }
}

/// Cuts a range at page ends: the page, the part of it, and the part of the range.
fn pieces(offset: usize, length: usize) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
    let end = offset + length;
    (offset / PAGE..end.div_ceil(PAGE)).map(move |page| {
        let base = page * PAGE;
        let (from, to) = (base.max(offset), end.min(base + PAGE));
        (page, from - base..to - base, from - offset..to - offset)
    })
}
