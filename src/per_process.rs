//! Process-wide state that is made afresh in the child of a `fork`.

use std::sync::OnceLock;

/// Like a `LazyLock`, for what a forked child cannot use: threads, and locks that they held.
pub struct PerProcess<T> {
    first: OnceLock<Generation<T>>,
    make: fn() -> T,
}

/// An ancestor's value is left as it is. Dropping it could remove what the ancestor still uses.
struct Generation<T> {
    process: u32,
    value: T,
    next: OnceLock<Box<Generation<T>>>,
}

impl<T> PerProcess<T> {
    /// State that `make` creates on its first use in each process.
    pub const fn new(make: fn() -> T) -> Self {
        Self { first: OnceLock::new(), make }
    }

    /// This process's value.
    pub fn get(&self) -> &T {
        let process = std::process::id();
        let make = || Generation { process, value: (self.make)(), next: OnceLock::new() };
        let mut generation = self.first.get_or_init(make);
        while generation.process != process {
            generation = generation.next.get_or_init(|| Box::new(make()));
        }
        &generation.value
    }
}
