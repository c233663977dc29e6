//! A copy of the guest's memory, as the pages in which it differs from the image.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use memmap2::Mmap;

use super::host::WASM_PAGE;
use super::pagemap;

const PAGE: usize = 4096;
/// The lowest pages are those that every step writes, so a fork is better off with copies.
const COPIED_PAGES: usize = 160;
/// With fewer pages of heap than this, copying them to each fork is as quick as mapping them.
const MIN_SHARED_PAGES: usize = 128;

#[derive(Clone, Default)]
pub(super) struct Checkpoint {
    /// The memory's size, or zero for the image itself.
    pub(super) size: usize,
    /// The top of the memory, unless `pages` has something newer.
    pub(super) shared: Option<Arc<SharedHeap>>,
    pages: BTreeMap<usize, Arc<[u8]>>,
}

/// A heap in a file that never changes, which forks map copy-on-write. Each page lies at its address.
pub(super) struct SharedHeap {
    pub(super) range: Range<usize>,
    pub(super) file: File,
    bytes: Mmap,
}

impl Checkpoint {
    /// The checkpoint of `memory`. It shares the pages that have not changed since this one.
    pub(super) fn updated(mut self, memory: &[u8], image: &[u8]) -> Self {
        // A page that was restored from this checkpoint has been written, so none is missed.
        for start in pagemap::written(memory).into_iter().flat_map(|range| range.step_by(PAGE)) {
            let page = &memory[start..start + PAGE];
            if page != self.page(start, image) {
                self.pages.insert(start, page.into());
            }
        }
        Self { size: memory.len(), ..self }
    }

    /// Applies its pages to a memory of the same size that holds the image and the shared heap.
    pub(super) fn restore(&self, memory: &mut [u8]) {
        for (&start, page) in &self.pages {
            memory[start..start + PAGE].copy_from_slice(page);
        }
    }

    /// Moves the heap into a file, if that is worth it, so that forks need not copy it.
    pub(super) fn share(&mut self, image: &[u8]) -> io::Result<()> {
        let beyond_copies = || self.pages.keys().nth(COPIED_PAGES).copied().unwrap_or(image.len());
        let start = self.shared.as_ref().map_or_else(beyond_copies, |heap| heap.range.start);
        let start = start.min(image.len()).next_multiple_of(WASM_PAGE);
        let range = start..self.size;
        let shared_pages = self.shared.as_ref().map_or(0, |heap| heap.range.len() / PAGE);
        if self.pages.range(range.start..).count() < MIN_SHARED_PAGES.max(shared_pages / 8) {
            return Ok(());
        }
        let file = file_in_memory()?;
        file.set_len(range.end as u64)?;
        for start in range.clone().step_by(PAGE) {
            let page = self.page(start, image);
            if page != [0; PAGE] {
                file.write_all_at(page, start as u64)?;
            }
        }
        #[expect(unsafe_code, reason = "mapping a file cannot be checked")]
        // SAFETY: The file has no name, and is not written again. Guests map it privately.
        let bytes = unsafe { Mmap::map(&file)? };
        self.pages.split_off(&range.start);
        self.shared = Some(Arc::new(SharedHeap { range, file, bytes }));
        Ok(())
    }

    fn page<'a>(&'a self, start: usize, image: &'a [u8]) -> &'a [u8] {
        let in_heap = || {
            let heap = self.shared.as_ref().filter(|heap| heap.range.contains(&start))?;
            heap.bytes.get(start..start + PAGE)
        };
        let saved = self.pages.get(&start).map(|page| &**page);
        saved.or_else(in_heap).or_else(|| image.get(start..start + PAGE)).unwrap_or(&[0; PAGE])
    }
}

fn file_in_memory() -> io::Result<File> {
    #[cfg(target_os = "linux")]
    return Ok(rustix::fs::memfd_create("pinfold-heap", rustix::fs::MemfdFlags::CLOEXEC)?.into());
    #[cfg(not(target_os = "linux"))]
    return tempfile::tempfile();
}
