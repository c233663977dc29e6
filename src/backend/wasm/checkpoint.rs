//! A copy of the guest's memory, as the pages in which it differs from the image.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::pagemap;

const PAGE: usize = 4096;

#[derive(Clone, Default)]
pub(super) struct Checkpoint {
    /// The memory's size, or zero for the image itself.
    pub(super) size: usize,
    pages: BTreeMap<usize, Arc<[u8]>>,
}

impl Checkpoint {
    /// The checkpoint of `memory`. It shares the pages that have not changed since this one.
    pub(super) fn updated(mut self, memory: &[u8], image: &[u8]) -> Self {
        // A page that was restored from this checkpoint has been written, so none is missed.
        for start in pagemap::written(memory).into_iter().flat_map(|range| range.step_by(PAGE)) {
            let page = &memory[start..start + PAGE];
            let original = image.get(start..start + PAGE).unwrap_or(&[0; PAGE]);
            if page != self.pages.get(&start).map_or(original, |saved| saved) {
                self.pages.insert(start, page.into());
            }
        }
        Self { size: memory.len(), ..self }
    }

    /// Applies it to a memory of the same size that holds the image and zeros.
    pub(super) fn restore(&self, memory: &mut [u8]) {
        for (&start, page) in &self.pages {
            memory[start..start + PAGE].copy_from_slice(page);
        }
    }
}
