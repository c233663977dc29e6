//! The compiled guest and the image of its memory, loaded from the cache.

use std::fs::File;
use std::path::Path;

use memmap2::Mmap;
use wasmtime::{Engine, InstancePre, Module, Result};

use super::host::{self, Host};
use super::traps;

pub(super) const CODE_FILE: &str = "guest.cwasm";
pub(super) const IMAGE_FILE: &str = "guest.image";

/// Native stack for the guest's calls. With this much, CPython's own check on its 1 MiB stack in
/// linear memory usually comes first, and raises a `RecursionError` that code can catch.
const WASM_STACK: usize = 16 << 20;
/// For host calls, which run on the guest's fiber.
const HOST_STACK: usize = 1 << 20;

pub(super) struct Guest {
    pub(super) code: InstancePre<Host>,
    pub(super) image_file: File,
    pub(super) image: Mmap,
}

pub(super) fn engine() -> Result<Engine> {
    let mut config = wasmtime::Config::new();
    config
        .epoch_interruption(true)
        .max_wasm_stack(WASM_STACK)
        .async_stack_size(WASM_STACK + HOST_STACK);
    // The image is mapped over the memory, so the memory must stay where it is.
    config.memory_may_move(false);
    // Tracebacks come from Python. These would only slow loading and traps.
    config.wasm_backtrace_max_frames(None).native_unwind_info(false).generate_address_map(false);
    #[cfg(all(target_arch = "x86_64", target_os = "linux", target_env = "gnu"))]
    target_common_processors(&mut config)?;
    Engine::new(&config).inspect(|_| traps::note_handler())
}

/// Compiles for x86-64-v3 if this processor has it, and for nothing newer. So a cache that was
/// prepared in an image serves any machine that runs the image.
#[cfg(all(target_arch = "x86_64", target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "wasmtime cannot know that the flags suit the processor")]
fn target_common_processors(config: &mut wasmtime::Config) -> Result<()> {
    use std::arch::is_x86_feature_detected as has;
    const FLAGS: [&str; 12] = [
        "sse3",
        "ssse3",
        "sse41",
        "sse42",
        "popcnt",
        "cmpxchg16b",
        "avx",
        "avx2",
        "fma",
        "bmi1",
        "bmi2",
        "lzcnt",
    ];
    if has!("avx2") && has!("fma") && has!("bmi1") && has!("bmi2") && has!("lzcnt") {
        config.target("x86_64-unknown-linux-gnu")?;
        for flag in FLAGS {
            // SAFETY: A processor with those five has all twelve, and wasmtime checks each again
            // before it runs any code.
            unsafe { config.cranelift_flag_enable(&format!("has_{flag}")) };
        }
    }
    Ok(())
}

impl Guest {
    #[expect(unsafe_code, reason = "loading compiled code and mapping a file cannot be checked")]
    pub(super) fn load(engine: &Engine, folder: &Path) -> Result<Self> {
        let image_file = File::open(folder.join(IMAGE_FILE))?;
        // SAFETY: Both files are in the private cache, which wrote them with this engine's
        // settings and has checked them. It replaces files by renaming, and never changes one.
        let (module, image) = unsafe {
            (Module::deserialize_file(engine, folder.join(CODE_FILE))?, Mmap::map(&image_file)?)
        };
        Ok(Self { code: host::linker(engine)?.instantiate_pre(&module)?, image_file, image })
    }
}
