//! Fork servers: one confined interpreter, with its packages imported, for each kind of sandbox.

use std::collections::HashMap;
use std::io::{self, IoSlice, Read, Seek};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags,
    SocketType,
};
use rustix::process::{Pid, Signal};
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::interpreter::Interpreter;
use super::landlock::{Grants, Support};
use super::seccomp;
use crate::setup::sources::{self, HOST_SOURCES, KERNEL_SOURCES, Sources, sources};
use crate::setup::{self, cache};
use crate::{PerProcess, SandboxError, workspace};

const LOCAL_SOURCES: Sources = sources!("kernels":
    "pinfold_local/__init__.py",
    "pinfold_local/child.py",
    "pinfold_local/confine.py",
    "pinfold_local/metadata.py",
    "pinfold_local/server.py",
);
const MAIN: &str = "import sys; sys.path.append(sys.argv.pop(1))
from pinfold_local.server import main; sys.path.pop(); main(*sys.argv[1:])";

/// Time for the packages to import.
const START_TIMEOUT: Duration = Duration::from_mins(2);
/// How long a server outlives its last sandbox, in case another comes.
const LINGER: Duration = Duration::from_secs(30);

static NURSERIES: PerProcess<Mutex<HashMap<Arc<Spec>, Arc<Nursery>>>> =
    PerProcess::new(Mutex::default);

/// All that sandboxes must have in common to be forked from one server. A Landlock domain can only
/// shrink, so that includes what they may use.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Spec {
    pub(super) interpreter: Arc<Interpreter>,
    /// A folder of packages, and the distributions in it to import.
    pub(super) packages: Option<(PathBuf, Vec<String>)>,
    pub(super) grants: Grants,
    /// `None` runs unconfined.
    pub(super) support: Option<Support>,
}

/// The place of one kind of sandbox. It outlives its servers, as workspaces outlive a crash.
pub(super) struct Nursery {
    pub(super) spec: Arc<Spec>,
    /// Holds the workspaces. The server can write nowhere else but in writable mounts.
    pub(super) folder: PathBuf,
    server: tokio::sync::Mutex<Weak<Server>>,
}

pub(super) struct Server {
    pub(super) pid: Pid,
    /// The kernel's sources, which children read too.
    pub(super) sources: PathBuf,
    control: OwnedFd,
}

impl Nursery {
    pub(super) fn get(spec: Spec) -> io::Result<Arc<Self>> {
        let mut nurseries = NURSERIES.get().lock();
        if let Some(nursery) = nurseries.get(&spec).filter(|nursery| nursery.folder.is_dir()) {
            return Ok(Arc::clone(nursery));
        }
        let (spec, folder) = (Arc::new(spec), workspace::new_private_folder()?);
        let nursery =
            Arc::new(Self { spec: Arc::clone(&spec), folder, server: Weak::new().into() });
        nurseries.insert(spec, Arc::clone(&nursery));
        Ok(nursery)
    }

    /// The running server, or a new one.
    pub(super) async fn server(self: &Arc<Self>) -> Result<Arc<Server>, SandboxError> {
        let mut current = self.server.lock().await;
        if let Some(server) = current.upgrade().filter(|server| server.is_alive()) {
            return Ok(server);
        }
        let (nursery, (started, outcome)) = (Arc::clone(self), mpsc::channel());
        // The OS signals the server when the thread that started it ends, so it needs its own.
        std::thread::Builder::new().name("pinfold-server".into()).spawn(move || {
            match nursery.launch() {
                Ok((server, process)) => {
                    started.send(Ok(Arc::clone(&server))).ok();
                    supervise(server, process);
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        let server = setup::blocking(move || outcome.recv().map_err(io::Error::other)?).await?;
        *current = Arc::downgrade(&server);
        Ok(server)
    }

    fn launch(&self) -> Result<(Arc<Server>, std::process::Child), SandboxError> {
        let Spec { interpreter, packages, .. } = &*self.spec;
        let sources = cache::Entry::new(
            "kernel",
            &(KERNEL_SOURCES, HOST_SOURCES, LOCAL_SOURCES, interpreter),
        )?
        .ensure(|folder| {
            sources::write(KERNEL_SOURCES, folder)?;
            sources::write(HOST_SOURCES, folder)?;
            sources::write(LOCAL_SOURCES, folder)?;
            let mut compile = Command::new(&interpreter.executable);
            setup::run(
                compile.args(["-I", "-m", "compileall", "-q"]).arg(folder),
                "compile the kernel",
                ADVICE,
            )
            .map(drop)
        })?;
        let sources = sources.path().to_owned();
        let home = tempfile::tempdir_in(&self.folder)?.keep();
        let mut log = tempfile::tempfile_in(&home)?;
        let (control, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .map_err(io::Error::from)?;

        let mut command = Command::new(&interpreter.executable);
        command.args(["-I", "-B", "-u", "-X", "utf8", "-c", MAIN]).arg(&sources);
        if let Some((folder, distributions)) = packages {
            command.arg(folder).args(distributions);
        }
        command
            .env_clear()
            .envs(environment(interpreter))
            .envs(["HOME", "TMPDIR", "MPLCONFIGDIR"].map(|name| (name, &home)));
        command.current_dir(&home).stdin(theirs).stdout(Stdio::null()).stderr(log.try_clone()?);
        self.confine(&mut command, &sources)?;
        let spawned = command.spawn();
        drop(command);
        let failed = |cause: &str| {
            SandboxError::unavailable(
                format!("the local interpreter did not start: {}", cause.trim()),
                ADVICE,
            )
        };
        let mut process = spawned.map_err(|error| failed(&error.to_string()))?;

        for timeout in [Timeout::Recv, Timeout::Send] {
            set_socket_timeout(&control, timeout, Some(START_TIMEOUT)).map_err(io::Error::from)?;
        }
        if rustix::io::retry_on_intr(|| rustix::io::read(&control, &mut [0])) != Ok(1) {
            process.kill()?;
            let mut printed = format!("{}. ", process.wait()?).into_bytes();
            log.rewind().and_then(|()| log.take(4000).read_to_end(&mut printed))?;
            return Err(failed(&String::from_utf8_lossy(&printed)));
        }
        Ok((Arc::new(Server { pid: Pid::from_child(&process), sources, control }), process))
    }

    /// Makes the process give up all that it is not granted, before it runs any of Python.
    #[expect(
        unsafe_code,
        reason = "only `pre_exec` can confine a process before its program starts"
    )]
    fn confine(&self, command: &mut Command, sources: &std::path::Path) -> io::Result<()> {
        let Spec { grants, support, .. } = &*self.spec;
        // A child can keep only what the server has, and needs a few files of its own in `/proc`.
        let mut confinement = match *support {
            Some(support) => Some((
                grants.ruleset(&[&self.folder], &[sources, "/proc".as_ref()])?,
                seccomp::for_server(grants, support)?,
            )),
            None => None,
        };
        let before_exec = move || {
            // Without a terminal, it cannot type into the user's, nor get their Ctrl-C.
            rustix::process::setsid()?;
            rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?;
            let none = CapabilitySet::empty();
            rustix::thread::set_capabilities(
                None,
                CapabilitySets { effective: none, permitted: none, inheritable: none },
            )?;
            rustix::thread::set_no_new_privs(true)?;
            let Some((ruleset, filters)) = confinement.take() else { return Ok(()) };
            // SAFETY: It takes three integers, and only sets a flag on descriptors. Those that the
            // host left inheritable would be a way around Landlock.
            if unsafe {
                libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
            } != 0
            {
                return Err(io::Error::last_os_error());
            }
            let enforced = ruleset
                .restrict_self()
                .is_ok_and(|status| status.ruleset != landlock::RulesetStatus::NotEnforced);
            let confined =
                enforced && filters.iter().all(|filter| seccompiler::apply_filter(filter).is_ok());
            std::mem::forget(filters);
            if confined { Ok(()) } else { Err(io::Error::last_os_error()) }
        };
        // SAFETY: The closure only makes system calls. It neither allocates, frees nor locks, as it
        // must not between `fork` and `exec`.
        unsafe { command.pre_exec(before_exec) };
        Ok(())
    }
}

const ADVICE: &str = "run `pinfold doctor`, or set `local.python` to another interpreter";

/// Nothing of the host's: only what makes the interpreter behave as it does on other backends.
fn environment(interpreter: &Interpreter) -> [(&'static str, String); 7] {
    // Each thread of a numeric library reserves memory that counts toward the loose limit.
    let threads =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8)).to_string();
    let bin =
        interpreter.executable.parent().map(|bin| bin.display().to_string()).unwrap_or_default();
    [
        ("LANG", "C.UTF-8".into()),
        ("MPLBACKEND", "module://pinfold_kernel.matplotlib_backend".into()),
        ("OMP_NUM_THREADS", threads.clone()),
        ("OPENBLAS_NUM_THREADS", threads),
        ("PATH", format!("{bin}:/usr/local/bin:/usr/bin:/bin")),
        ("TZ", "UTC".into()),
        ("USER", "sandbox".into()),
    ]
}

/// Keeps the server for as long as it has sandboxes, and a while longer.
fn supervise(mut server: Arc<Server>, mut process: std::process::Child) {
    let mut was_idle = false;
    while server.is_alive_after(LINGER / 2) {
        let is_idle = Arc::strong_count(&server) == 1;
        if is_idle && was_idle {
            let Err(still_used) = Arc::try_unwrap(server) else { break };
            server = still_used;
        }
        was_idle = is_idle;
    }
    process.kill().ok();
    process.wait().ok();
}

impl Server {
    /// Asks for a child that has these descriptors. It announces itself on the first.
    pub(super) fn fork(&self, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(descriptors));
        net::sendmsg(&self.control, &[IoSlice::new(b"f")], &mut attached, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Lets the server collect a child that has been killed.
    pub(super) fn reap(&self, child: Pid) {
        let command = [&b"r"[..], &child.as_raw_pid().to_le_bytes()].concat();
        net::send(&self.control, &command, SendFlags::NOSIGNAL).ok();
    }

    fn is_alive(&self) -> bool {
        self.is_alive_after(Duration::ZERO)
    }

    /// It never writes after it has started, so a readable socket is a closed one.
    fn is_alive_after(&self, wait: Duration) -> bool {
        let mut control = [rustix::event::PollFd::new(&self.control, rustix::event::PollFlags::IN)];
        !matches!(rustix::event::poll(&mut control, wait.try_into().ok().as_ref()), Ok(1..))
    }
}
