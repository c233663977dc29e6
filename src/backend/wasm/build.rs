//! Builds the guest, once for each user and each version of its sources.

use std::path::Path;
use std::process::Command;

use wasmtime::error::Context;
use wasmtime::{Engine, Result};

use super::guest::{CODE_FILE, Guest, IMAGE_FILE};
use super::instance::Instance;
use super::link::link;
use crate::SandboxError;
use crate::setup::sources::{self, KERNEL_SOURCES, Sources, sources};
use crate::setup::{self, cache, python};

const REQUIREMENTS: &str = include_str!("../../../wasm/requirements.txt");
const GUEST_SOURCES: Sources = sources!("wasm":
    "world.wit",
    "guest/pinfold_gaps.py",
    "guest/pinfold_guest.py",
    "guest/pinfold_image.py",
    "guest/pinfold_random.py",
    "guest/pinfold_stdlib.py",
);
/// The Rust code that decides what is in a built guest.
const BUILDER_SOURCES: Sources = sources!("src/backend/wasm":
    "build.rs",
    "host/call.rs",
    "link/glue.rs",
    "link/graph.rs",
    "link/inline.rs",
    "link/mod.rs",
    "link/offsets.rs",
    "link/patches.rs",
);

const ADVICE: &str = "run `pinfold setup` to try again";

/// The guest for this engine, built first if the cache does not have it.
pub(super) fn cached_guest(engine: &Engine) -> Result<Guest, SandboxError> {
    let sources = (REQUIREMENTS, GUEST_SOURCES, KERNEL_SOURCES, BUILDER_SOURCES);
    let entry =
        cache::Entry::new("wasm-guest", &(sources, engine.precompile_compatibility_hash()))?;
    let failed = |error| {
        SandboxError::unavailable(format!("could not prepare the Wasm guest: {error:#}"), ADVICE)
    };
    let entry = entry.ensure(|folder| {
        let component = componentize()?;
        setup::progress("compiling the Wasm guest");
        compile(engine, &component, folder).map_err(failed)
    })?;
    Guest::load(engine, entry.path()).map_err(failed)
}

/// Runs CPython's start-up and the guest's imports, and snapshots the result as a component.
fn componentize() -> Result<Vec<u8>, SandboxError> {
    const MAIN: &str = "import sys; sys.path.insert(0, sys.argv.pop(1))
import componentize_py; componentize_py.script()";
    let tools = python::pinned_tools("componentize-py", REQUIREMENTS)?;
    setup::progress("building the Wasm guest (once; about half a minute)");
    let scratch = tempfile::tempdir()?;
    sources::write(GUEST_SOURCES, scratch.path())?;
    sources::write(KERNEL_SOURCES, &scratch.path().join("guest"))?;

    let mut command = Command::new(python::find(&[])?);
    command.args(["-I", "-B", "-c", MAIN]).arg(tools.path());
    command.args(["--wit-path", "world.wit", "--world", "guest", "componentize", "pinfold_guest"]);
    command
        .args(["--output", "guest.wasm", "--python-path", "guest", "--python-path"])
        .arg(tools.path());
    // It adds the packages of the Python environment that it finds. An empty one keeps the
    // user's packages, and their environment variables, out of the image.
    fs_err::create_dir_all(scratch.path().join("empty/lib/site-packages"))?;
    command.current_dir(&scratch).env_clear().env("VIRTUAL_ENV", scratch.path().join("empty"));
    command.envs(std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
    command.env("TMPDIR", scratch.path()).env("HOME", scratch.path());
    setup::run(&mut command, "build the Wasm guest", ADVICE)?;
    Ok(fs_err::read(scratch.path().join("guest.wasm"))?)
}

fn compile(engine: &Engine, component: &[u8], folder: &Path) -> Result<()> {
    let linked = link(component)?;
    fs_err::write(folder.join(CODE_FILE), engine.precompile_module(&linked.module)?)?;
    fs_err::write(folder.join(IMAGE_FILE), linked.image)?;
    let image = prepared_image(&Guest::load(engine, folder)?)?;
    fs_err::write(folder.join(IMAGE_FILE), image)?;
    Ok(())
}

/// Lets the guest finish its set-up with a real host, then makes all its objects immortal.
fn prepared_image(guest: &Guest) -> Result<Vec<u8>> {
    // From CPython 3.14's `refcount.h`, for a 32-bit build.
    const IMMORTAL_MINIMUM: u32 = 1 << 30;
    const IMMORTAL: u32 = 5 << 28;

    let mut instance = Instance::new(guest)?;
    let addresses = instance.chore("start", &[])?;
    instance.chore("settle", &[])?;
    let mut image = instance.memory().to_vec();
    for &address in addresses.as_chunks().0 {
        let object = image.get_mut(u32::from_le_bytes(address) as usize..);
        let references =
            object.and_then(<[u8]>::first_chunk_mut).context("an object is outside the memory")?;
        if u32::from_le_bytes(*references) < IMMORTAL_MINIMUM {
            *references = IMMORTAL.to_le_bytes();
        }
    }
    Ok(image)
}
