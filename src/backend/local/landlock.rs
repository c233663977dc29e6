//! Which files a confined process can use.

use std::io;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreated, RulesetCreatedAttr, Scope, make_bitflags,
};

/// The newest version whose rights are all decided on below. Older kernels enforce what they know,
/// and seccomp covers the rest.
const ABI_USED: ABI = ABI::V6;

const SYSTEM: &[&str] = &[
    "/dev/random",
    "/dev/urandom",
    "/dev/zero",
    "/etc/fonts",
    "/etc/ld.so.cache",
    "/etc/mime.types",
    "/etc/os-release",
    "/lib",
    "/lib64",
    "/proc/cpuinfo",
    "/sys/devices/system/cpu",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/usr/share/fonts",
    "/usr/share/locale",
    "/usr/share/zoneinfo",
];
const FOR_NETWORK: &[&str] = &[
    "/etc/ca-certificates",
    "/etc/gai.conf",
    "/etc/host.conf",
    "/etc/hosts",
    "/etc/nsswitch.conf",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/etc/protocols",
    "/etc/resolv.conf",
    "/etc/services",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/usr/share/ca-certificates",
];
const FOR_SUBPROCESSES: &[&str] =
    &["/bin", "/usr/bin", "/usr/libexec", "/usr/local/bin", "/usr/share"];

const READ: BitFlags<AccessFs> = make_bitflags!(AccessFs::{Execute | ReadFile | ReadDir});
const WRITE: BitFlags<AccessFs> = make_bitflags!(AccessFs::{
    Execute | ReadFile | ReadDir | WriteFile | Truncate | MakeReg | MakeDir | RemoveFile | RemoveDir | Refer
});
/// In a host folder, a link or a pipe would be a trap for whoever opens it next.
const OWN: BitFlags<AccessFs> = WRITE.union_c(make_bitflags!(AccessFs::{MakeSym | MakeFifo}));

/// What the running kernel's Landlock can enforce, beyond the basics.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Support {
    pub(super) truncation: bool,
    pub(super) signals: bool,
}

impl Support {
    /// `None` if it has no Landlock.
    pub(super) fn detect() -> Option<Self> {
        let strict = || Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        strict().handle_access(AccessFs::from_all(ABI::V1)).and_then(Ruleset::create).ok()?;
        Some(Self {
            truncation: strict().handle_access(AccessFs::Truncate).is_ok(),
            signals: strict().scope(Scope::Signal).is_ok(),
        })
    }
}

/// What all the sandboxes of one fork server may use.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Grants {
    pub(super) readable: Vec<PathBuf>,
    pub(super) writable: Vec<PathBuf>,
    pub(super) network: bool,
    pub(super) subprocesses: bool,
}

impl Grants {
    /// These grants, with a process's `own` folders and some more that it can read.
    pub(super) fn ruleset(&self, own: &[&Path], readable: &[&Path]) -> io::Result<RulesetCreated> {
        let optional = [(self.network, FOR_NETWORK), (self.subprocesses, FOR_SUBPROCESSES)];
        let system = SYSTEM
            .iter()
            .chain(optional.iter().filter(|(wanted, _)| *wanted).flat_map(|(_, paths)| *paths));
        let readable = system
            .map(Path::new)
            .chain(self.readable.iter().map(PathBuf::as_path))
            .chain(readable.iter().copied());
        let writable = self.writable.iter().map(PathBuf::as_path).chain([Path::new("/dev/null")]);
        let rules = readable
            .map(|path| (path, READ))
            .chain(writable.map(|path| (path, WRITE)))
            .chain(own.iter().map(|&path| (path, OWN)));

        let build = || {
            let mut ruleset = Ruleset::default()
                .handle_access(AccessFs::from_all(ABI_USED))?
                .scope(Scope::from_all(ABI_USED))?
                .create()?;
            for (path, rights) in rules {
                // A path that does not exist needs no rule.
                if let Ok(path) = PathFd::new(path) {
                    ruleset = ruleset.add_rule(PathBeneath::new(path, rights))?;
                }
            }
            Ok::<_, landlock::RulesetError>(ruleset)
        };
        build().map_err(io::Error::other)
    }
}
