//! The imports that the guest may call. Any other traps.

macro_rules! calls {
    ($($call:ident: $($name:pat_param)|+,)+) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Call {
            $($call,)+
        }

        impl Call {
            pub(crate) fn from_number(number: u32) -> Option<Self> {
                [$(Self::$call),+].get(number as usize).copied()
            }

            fn named(interface: &str, name: &str) -> Option<Self> {
                match (interface, name) {
                    $($($name)|+ => Some(Self::$call),)+
                    _ => None,
                }
            }
        }
    };
}

calls! {
    Send: ("$root", "send"),
    Ask: ("$root", "ask"),

    EmptyList: ("environment", _),
    Exit: ("exit", _),
    NoTerminal: (_, "get-terminal-stdin" | "get-terminal-stdout" | "get-terminal-stderr"),
    Stdin: (_, "get-stdin"),
    Stdout: (_, "get-stdout"),
    Stderr: (_, "get-stderr"),
    RandomBytes: (_, "get-random-bytes"),
    NoNetwork: (_, "create-tcp-socket" | "create-udp-socket" | "resolve-addresses"),

    Monotonic: ("monotonic-clock", "now"),
    MonotonicResolution: ("monotonic-clock", "resolution"),
    WallClock: ("wall-clock", "now"),
    WallClockResolution: ("wall-clock", "resolution"),
    TimerAt: (_, "subscribe-instant"),
    TimerAfter: (_, "subscribe-duration"),
    AlwaysReady: ("streams", "input-stream.subscribe" | "output-stream.subscribe") | (_, "instance-network"),
    Block: (_, "pollable.block"),
    Poll: ("poll", "poll"),

    StreamRead: (_, "input-stream.read"),
    StreamRoom: (_, "output-stream.check-write"),
    StreamWrite: (_, "output-stream.write" | "output-stream.blocking-write-and-flush"),
    StreamFlush: (_, "output-stream.blocking-flush"),

    Preopens: (_, "get-directories"),
    Close: (_, "[resource-drop]"),
    Open: (_, "descriptor.open-at"),
    StreamAt: (_, "descriptor.read-via-stream" | "descriptor.write-via-stream"),
    StreamAtEnd: (_, "descriptor.append-via-stream"),
    Read: (_, "descriptor.read"),
    Write: (_, "descriptor.write"),
    SetSize: (_, "descriptor.set-size"),
    Sync: (_, "descriptor.sync" | "descriptor.sync-data" | "descriptor.advise"),
    Flags: (_, "descriptor.get-flags"),
    Stat: (_, "descriptor.stat"),
    StatAt: (_, "descriptor.stat-at"),
    Identity: (_, "descriptor.metadata-hash"),
    IdentityAt: (_, "descriptor.metadata-hash-at"),
    SetTimes: (_, "descriptor.set-times"),
    SetTimesAt: (_, "descriptor.set-times-at"),
    List: (_, "descriptor.read-directory"),
    NextEntry: (_, "directory-entry-stream.read-directory-entry"),
    CreateFolder: (_, "descriptor.create-directory-at"),
    RemoveFolder: (_, "descriptor.remove-directory-at"),
    RemoveFile: (_, "descriptor.unlink-file-at"),
    Rename: (_, "descriptor.rename-at"),
    HardLink: (_, "descriptor.link-at"),
    Symlink: (_, "descriptor.symlink-at"),
    ReadLink: (_, "descriptor.readlink-at"),
}

impl Call {
    /// The call for an import such as `wasi:io/poll@0.2.0`, `[method]pollable.block`.
    pub(crate) fn for_import(interface: &str, name: &str) -> Option<Self> {
        let interface = interface.rsplit('/').next()?.split('@').next()?;
        let drop = "[resource-drop]";
        Self::named(
            interface,
            if name.starts_with(drop) { drop } else { name.trim_start_matches("[method]") },
        )
    }
}
