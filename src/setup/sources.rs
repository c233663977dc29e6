//! The Python sources that are compiled into this crate.

use std::io;
use std::path::Path;

/// Files by their path below the folder that they are written to.
pub(crate) type Sources = &'static [(&'static str, &'static str)];

macro_rules! sources {
    ($folder:literal: $($path:literal),+ $(,)?) => {
        &[$(($path, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", $folder, "/", $path)))),+]
    };
}
pub(crate) use sources;

/// The kernel's source files, by path. A backend puts them on its interpreter's `sys.path`.
pub const KERNEL_SOURCES: &[(&str, &str)] = sources!("kernels":
    "pinfold_kernel/__init__.py",
    "pinfold_kernel/arrays.py",
    "pinfold_kernel/displays.py",
    "pinfold_kernel/failure.py",
    "pinfold_kernel/frames.py",
    "pinfold_kernel/kernel.py",
    "pinfold_kernel/matplotlib_backend.py",
    "pinfold_kernel/notebook.py",
    "pinfold_kernel/objects.py",
    "pinfold_kernel/packages.py",
    "pinfold_kernel/policy.py",
    "pinfold_kernel/preview.py",
    "pinfold_kernel/protocol.py",
    "pinfold_kernel/randomness.py",
    "pinfold_kernel/records.py",
    "pinfold_kernel/sources.py",
    "pinfold_kernel/state/__init__.py",
    "pinfold_kernel/state/classes.py",
    "pinfold_kernel/state/data_classes.py",
    "pinfold_kernel/state/enums.py",
    "pinfold_kernel/state/folders.py",
    "pinfold_kernel/state/foreign.py",
    "pinfold_kernel/state/format.py",
    "pinfold_kernel/state/functions.py",
    "pinfold_kernel/state/hints.py",
    "pinfold_kernel/state/instances.py",
    "pinfold_kernel/state/library.py",
    "pinfold_kernel/state/loading.py",
    "pinfold_kernel/state/pickler.py",
    "pinfold_kernel/state/saving.py",
    "pinfold_kernel/state/stand_ins.py",
    "pinfold_kernel/state/statements.py",
    "pinfold_kernel/stop.py",
    "pinfold_kernel/streams.py",
    "pinfold_kernel/tools.py",
    "pinfold_kernel/wire.py",
);

/// What serves the kernel from a native process.
#[cfg(any(feature = "docker", feature = "local", feature = "remote"))]
pub(crate) const HOST_SOURCES: Sources = sources!("kernels":
    "pinfold_host/__init__.py",
    "pinfold_host/channel.py",
    "pinfold_host/command.py",
    "pinfold_host/loop.py",
    "pinfold_host/processes.py",
    "pinfold_host/socket_stream.py",
);

pub(crate) fn write(sources: Sources, folder: &Path) -> io::Result<()> {
    for (path, text) in sources {
        let path = folder.join(path);
        fs_err::create_dir_all(path.parent().unwrap_or(folder))?;
        fs_err::write(path, text)?;
    }
    Ok(())
}
