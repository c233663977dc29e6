//! Insertions into a step's source.

use std::borrow::Cow;

use ruff_text_size::TextSize;

#[derive(Default)]
pub(super) struct Edits(Vec<(TextSize, Cow<'static, str>)>);

impl Edits {
    /// Insertions at the same place keep the order in which they were made.
    pub(super) fn insert(&mut self, at: TextSize, text: impl Into<Cow<'static, str>>) {
        self.0.push((at, text.into()));
    }

    pub(super) fn apply(mut self, source: &str) -> String {
        self.0.sort_by_key(|(at, _)| *at);
        let mut edited = String::with_capacity(source.len() + 32 * self.0.len());
        let mut copied = 0;
        for (at, text) in &self.0 {
            edited.extend([&source[copied..at.to_usize()], text]);
            copied = at.to_usize();
        }
        edited + &source[copied..]
    }
}
