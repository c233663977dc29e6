//! Asks the OS which pages of a private mapping have been written.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::PerProcess;

static PAGEMAP: PerProcess<Option<File>> =
    PerProcess::new(|| File::open("/proc/self/pagemap").ok());

// Bits of a page's entry.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

/// Byte ranges that include every page of `memory` that was ever written. Where the OS will not
/// say, that is all of it.
pub(super) fn written(memory: &[u8]) -> Vec<Range<usize>> {
    let known = PAGEMAP.get().as_ref().and_then(|pagemap| read(pagemap, memory).ok());
    // A guest always writes its stack, so a page map that shows nothing is not to be believed.
    known
        .filter(|ranges| !ranges.is_empty())
        .unwrap_or_else(|| std::iter::once(0..memory.len()).collect())
}

fn read(pagemap: &File, memory: &[u8]) -> std::io::Result<Vec<Range<usize>>> {
    let page = rustix::param::page_size();
    let mut entries = vec![0; memory.len() / page * 8];
    pagemap.read_exact_at(&mut entries, (memory.as_ptr().addr() / page * 8) as u64)?;

    let mut ranges: Vec<Range<usize>> = Vec::new();
    for (start, &entry) in (0..).step_by(page).zip(entries.as_chunks().0) {
        let entry = u64::from_ne_bytes(entry);
        if entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0 {
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end += page,
                _ => ranges.push(start..start + page),
            }
        }
    }
    Ok(ranges)
}
