//! Each promise of the local backend's confinement, by trying what it forbids. Every target is
//! something that the test itself has made.

mod support;

use std::io::Write;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use pinfold::{Backend, Config, ErrorKind, Mount, Sandbox, State};
use support::{builder, eval, failure};

async fn start(change: impl FnOnce(&mut Config)) -> Sandbox {
    let mut sandbox = builder(Backend::Local).configure(change).start().await.unwrap();
    let prelude = "import ctypes, fcntl, os, resource, shutil, signal, socket, subprocess, sys, threading, time
libc = ctypes.CDLL(None, use_errno=True)
def c(result):
    if result == -1: raise OSError(ctypes.get_errno(), 'refused')";
    sandbox.run(prelude).await.unwrap();
    sandbox
}

/// Each attempt must fail because it is forbidden, and not for a mistake in the test.
async fn assert_refused(sandbox: &mut Sandbox, attempts: &[&str]) {
    for attempt in attempts {
        let code = format!(
            "import errno\ntry: {attempt}\nexcept OSError as e: print(end=errno.errorcode[e.errno])"
        );
        let errno = sandbox.run(&code).await.unwrap().logs;
        assert!(
            ["EACCES", "EPERM", "ENOSYS", "ENOTSUP", "EXDEV"].contains(&&*errno),
            "{attempt}: {errno:?}"
        );
    }
}

async fn set(sandbox: &mut Sandbox, name: &str, path: &Path) {
    sandbox.send_variables([(name, path.to_str().unwrap())]).await.unwrap();
}

async fn wait_until_gone(pid: &str) {
    for _ in 0..1000 {
        if std::fs::read_to_string(format!("/proc/{pid}/stat"))
            .ok()
            .is_none_or(|stat| stat.contains(") Z "))
        {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("process {pid} is still running");
}

#[tokio::test]
async fn host_files_can_be_neither_read_nor_changed() {
    let (hidden, shown) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let files = [hidden.path().join("file"), shown.path().join("file")];
    for file in &files {
        std::fs::write(file, "secret").unwrap();
    }
    let facts = || {
        files
            .each_ref()
            .map(|file| file.metadata().map(|m| (m.len(), m.ctime_nsec(), m.nlink())).unwrap())
    };
    let before = facts();

    for allow in [false, true] {
        let mounts = vec![Mount::read_only(shown.path())];
        let mut sandbox = start(|config| {
            (config.mounts, config.allow_subprocess, config.network) = (mounts, allow, allow);
        })
        .await;
        set(&mut sandbox, "path", &files[0]).await;
        assert_refused(&mut sandbox, &["open(path)", "os.listdir(os.path.dirname(path))"]).await;
        for file in &files {
            set(&mut sandbox, "path", file).await;
            let changes = [
                "open(path, 'a')",
                "open(path + '2', 'x')",
                "os.open(path, os.O_RDONLY | os.O_TRUNC)",
                "os.truncate(path, 0)",
                "os.remove(path)",
                "os.rename(path, 'here')",
                "os.link(path, 'here')",
                "os.chmod(path, 0o777)",
                "c(libc.chmod(path.encode(), 0o777))",
                "c(libc.fchmod(os.open(path, os.O_RDONLY), 0o777))",
                "c(libc.utimes(path.encode(), None))",
                "os.chown(path, -1, os.getgid())",
                "os.setxattr(path, 'user.a', b'')",
            ];
            assert_refused(&mut sandbox, &changes).await;
        }
    }
    assert_eq!(facts(), before);
}

#[tokio::test]
async fn a_descriptor_that_the_host_left_inheritable_is_closed() {
    let file = tempfile::tempfile().unwrap();
    rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty()).unwrap();
    // A mount of its own makes this sandbox start a new fork server.
    let folder = tempfile::tempdir().unwrap();
    let mut sandbox = start(|config| config.mounts = vec![Mount::read_only(folder.path())]).await;
    let code = "def inode(fd):
    try: return os.fstat(fd).st_ino
    except OSError: pass
[inode(fd) for fd in range(1024)]";
    let inodes: Vec<Option<u64>> = sandbox.run(code).await.unwrap().output.to_serde().unwrap();
    assert!(!inodes.contains(&Some(file.metadata().unwrap().ino())));
    // Its standard streams, its channel and its two pipes: not the server's socket.
    assert_eq!(inodes.iter().flatten().count(), 6);
}

#[tokio::test]
async fn its_own_files_have_modes_and_times() {
    let mut sandbox = start(|_| {}).await;
    let code = "open('a', 'w').close(); os.chmod('a', 0o4750); os.utime('a', (1, 2)); shutil.copy2('a', 'b')
oct(os.stat('b').st_mode), os.stat('b').st_mtime";
    assert_eq!(eval(&mut sandbox, code).await, "('0o100750', 2.0)");
}

#[tokio::test]
async fn sockets_are_refused_and_network_opens_only_ip() {
    let folder = tempfile::tempdir().unwrap();
    let _unix = (
        UnixListener::bind(folder.path().join("stream")).unwrap(),
        UnixDatagram::bind(folder.path().join("datagram")).unwrap(),
    );
    let (tcp, udp) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let connect =
        format!("socket.create_connection(('localhost', {}))", tcp.local_addr().unwrap().port());
    let numeric = connect.replace("localhost", "127.0.0.1");
    let send = format!(
        "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {}))",
        udp.local_addr().unwrap().port()
    );
    let unix = [
        "socket.socket(socket.AF_UNIX).connect(folder + '/stream')",
        "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', folder + '/datagram')",
        "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)",
        // io_uring_setup, which could make sockets out of a filter's sight.
        "c(libc.syscall(425, 1, ctypes.create_string_buffer(120)))",
    ];

    let mut closed = start(|_| {}).await;
    set(&mut closed, "folder", folder.path()).await;
    assert_refused(&mut closed, &[&unix[..], &[&numeric, &send]].concat()).await;

    let mut open = start(|config| config.network = true).await;
    set(&mut open, "folder", folder.path()).await;
    assert_refused(&mut open, &[&unix[..], &["os.fork()"]].concat()).await;
    open.run(&format!("connection = {connect}")).await.unwrap();
    tcp.accept().unwrap().0.write_all(b"hi").unwrap();
    assert_eq!(eval(&mut open, "connection.recv(2)").await, "b'hi'");
}

#[tokio::test]
async fn processes_are_refused_unless_allowed_and_then_confined() {
    let mut closed = start(|_| {}).await;
    let spawn = [
        "os.fork()",
        "subprocess.run(['true'])",
        "os.execv(sys.executable, ['python'])",
        "os.posix_spawn('/bin/true', ['true'], {})",
    ];
    assert_refused(&mut closed, &spawn).await;

    let secret = tempfile::NamedTempFile::new().unwrap();
    let mut open = start(|config| config.allow_subprocess = true).await;
    set(&mut open, "secret", secret.path()).await;
    let step = open
        .run("print(1); os.system('echo 2'); print(3); subprocess.run(['cat', secret]).returncode")
        .await
        .unwrap();
    assert_eq!((&*step.logs, step.output), ("1\n2\n3\n", 1.into()));
    assert_refused(&mut open, &["socket.socket()"]).await;

    let daemon =
        eval(&mut open, "subprocess.Popen(['sleep', '600'], start_new_session=True).pid").await;
    open.cleanup().await.unwrap();
    wait_until_gone(&daemon).await;
}

#[tokio::test]
async fn other_processes_and_sandboxes_are_out_of_reach() {
    let mut bystander = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    for allow in [false, true] {
        let mut sibling = start(|config| config.allow_subprocess = allow).await;
        let (pid, folder): (i64, String) = sibling
            .run("open('mine', 'w'); os.getpid(), os.getcwd()")
            .await
            .unwrap()
            .output
            .to_serde()
            .unwrap();
        let mut sandbox = start(|config| config.allow_subprocess = allow).await;
        set(&mut sandbox, "folder", folder.as_ref()).await;
        assert_refused(
            &mut sandbox,
            &["open(folder + '/mine')", "open(folder + '/new', 'w')", "os.listdir('../..')"],
        )
        .await;

        for target in [pid.to_string(), bystander.id().to_string(), "os.getppid()".into()] {
            sandbox.run(&format!("pid = {target}")).await.unwrap();
            let attempts = [
                "os.kill(pid, 0)",
                "c(libc.tgkill(pid, pid, 0))",
                "os.pidfd_open(pid)",
                "c(libc.ptrace(0x4206, pid, 0, 0))",
                "c(libc.process_vm_readv(pid, None, 0, None, 0, 0))",
                "open(f'/proc/{pid}/environ')",
                "open(f'/proc/{pid}/mem')",
                "open(f'/proc/{pid}/status')",
                "os.readlink(f'/proc/{pid}/cwd')",
                "resource.prlimit(pid, resource.RLIMIT_CORE)",
                "os.setpriority(os.PRIO_PROCESS, pid, 0)",
                "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
            ];
            assert_refused(&mut sandbox, &attempts).await;
        }
    }
    drop(bystander.stdin.take());
    assert!(bystander.wait().unwrap().success());
}

#[tokio::test]
async fn it_cannot_loosen_its_own_confinement() {
    let mut sandbox = start(|_| {}).await;
    let attempts = [
        "c(libc.prctl(1, 0))",
        "c(libc.unshare(0x10000000))",
        "os.setsid()",
        "os.memfd_create('x')",
        "c(libc.setrlimit(2, (ctypes.c_long * 2)(-1, -1)))",
    ];
    assert_refused(&mut sandbox, &attempts).await;
    assert_eq!(eval(&mut sandbox, "'libc' in open('/proc/self/maps').read()").await, "True");
    let status = std::fs::read_to_string(format!(
        "/proc/{}/status",
        eval(&mut sandbox, "os.getpid()").await
    ))
    .unwrap();
    assert!(status.contains("CapPrm:\t0000000000000000") && status.contains("NoNewPrivs:\t1"));
}

#[tokio::test]
async fn a_crash_is_explained_and_the_next_step_has_what_was_sent() {
    let mut sandbox = start(|config| config.memory_mb = 64).await;
    sandbox.send_variables([("given", 1)]).await.unwrap();
    sandbox.write_file("file", "2").await.unwrap();
    for (code, kind, cause) in [
        ("import ctypes; ctypes.string_at(0)", ErrorKind::Crashed, "SIGSEGV"),
        ("import os; os.kill(os.getpid(), 9)", ErrorKind::Crashed, "SIGKILL"),
        ("import os; os.closerange(3, 99)", ErrorKind::Crashed, "crashed the interpreter"),
        ("rows = []\nwhile True: rows.append(b'x' * 10000)", ErrorKind::Memory, "64 MiB"),
    ] {
        let error = failure(sandbox.run(&format!("print('before'); {code}")).await);
        assert_eq!(
            (error.kind, error.state, &*error.logs),
            (kind, State::Lost, "before\n"),
            "{error}"
        );
        assert!(error.message.contains(cause) && error.message.contains("are lost"), "{error}");
        assert_eq!(eval(&mut sandbox, "add(given, int(open('file').read()))").await, "3");
    }
}

#[tokio::test]
async fn a_sandbox_outlives_its_fork_server() {
    let folder = tempfile::tempdir().unwrap();
    let mut sandbox = start(|config| config.mounts = vec![Mount::read_only(folder.path())]).await;
    let (server, child): (i32, i32) =
        sandbox.run("os.getppid(), os.getpid()").await.unwrap().output.to_serde().unwrap();
    rustix::process::kill_process(
        rustix::process::Pid::from_raw(server).unwrap(),
        rustix::process::Signal::KILL,
    )
    .unwrap();
    wait_until_gone(&child.to_string()).await;
    assert_eq!(failure(sandbox.run("1").await).state, State::Lost);
    assert_eq!(eval(&mut sandbox, "add(1, 1)").await, "2");
}

#[tokio::test]
async fn a_timeout_stops_the_steps_threads_and_keeps_its_variables() {
    let mut sandbox = start(|config| config.timeout = Some(3.0)).await;
    let code = "def spin():\n  while True: pass\nthread = threading.Thread(target=spin); thread.start()\nwhile True: time.sleep(1)";
    assert_eq!(failure(sandbox.run(code).await).state, State::Kept);
    assert_eq!(eval(&mut sandbox, "thread.join(2); thread.is_alive()").await, "False");
}

#[tokio::test]
async fn subprocesses_share_the_limits() {
    let mut sandbox =
        start(|config| (config.allow_subprocess, config.memory_mb) = (true, 100)).await;
    let hog = "import os, time\nfor _ in range(4):\n  if not os.fork(): held = b'x' * 50_000_000; time.sleep(60)\ntime.sleep(60)";
    assert_eq!(failure(sandbox.run(hog).await).kind, ErrorKind::Memory);

    let mut sandbox = start(|config| config.allow_subprocess = true).await;
    let many = "held = [subprocess.Popen(['sleep', '60']) for _ in range(200)]; time.sleep(60)";
    assert!(failure(sandbox.run(many).await).message.contains("more than 128 processes"));
}

#[tokio::test]
async fn an_awkward_workspace_is_still_removed() {
    let mut sandbox = start(|_| {}).await;
    let folder: String =
        sandbox.run("os.mkfifo('pipe'); os.getcwd()").await.unwrap().output.to_serde().unwrap();
    assert!(
        sandbox.read_file("pipe").await.is_err() && sandbox.write_file("pipe", "x").await.is_err()
    );
    let deep = "for _ in range(3000): os.mkdir('d'); os.chdir('d')\nos.mkdir('closed', 0)";
    assert!(failure(sandbox.run(deep).await).message.contains("workspace"));
    sandbox.cleanup().await.unwrap();
    assert!(!Path::new(&folder).exists());
}

#[tokio::test]
async fn a_virtual_environment_can_be_the_interpreter() {
    let project = tempfile::tempdir().unwrap();
    let python: String =
        start(|_| {}).await.run("sys.executable").await.unwrap().output.to_serde().unwrap();
    assert!(
        Command::new(python)
            .args(["-m", "venv", "--without-pip"])
            .arg(project.path())
            .status()
            .unwrap()
            .success()
    );
    let library =
        std::fs::read_dir(project.path().join("lib")).unwrap().next().unwrap().unwrap().path();
    std::fs::write(library.join("site-packages/mine.py"), "ANSWER = 42").unwrap();
    std::fs::write(project.path().join(".env"), "secret").unwrap();

    let mut sandbox = start(|config| config.local.python = Some(project.path().into())).await;
    assert_eq!(eval(&mut sandbox, "import mine; mine.ANSWER").await, "42");
    assert_refused(&mut sandbox, &["open(sys.prefix + '/.env')"]).await;
}

#[tokio::test]
async fn auto_picks_it_for_what_wasm_lacks_and_says_why() {
    let sandbox = builder(Backend::Auto)
        .configure(|config| config.allow_subprocess = true)
        .start()
        .await
        .unwrap();
    assert_eq!(
        (sandbox.backend(), sandbox.backend_reason()),
        ("local", "the wasm backend has no processes")
    );
}

/// Root passes checks that other users fail, and the other way round.
#[test]
fn all_of_this_holds_for_an_unprivileged_user() {
    const NOBODY: u32 = 65534;
    if !rustix::process::geteuid().is_root() {
        return eprintln!("this user is unprivileged, so the other tests have shown it");
    }
    let home = tempfile::tempdir().unwrap();
    let tests = home.path().join("tests");
    std::fs::copy(std::env::current_exe().unwrap(), &tests).unwrap();
    std::fs::set_permissions(&tests, PermissionsExt::from_mode(0o755)).unwrap();
    std::os::unix::fs::chown(&home, Some(NOBODY), Some(NOBODY)).unwrap();

    let mut command = Command::new(tests);
    command.args(["--skip", "unprivileged"]).uid(NOBODY).gid(NOBODY).current_dir(&home);
    let output = command
        .env_clear()
        .env("HOME", home.path())
        .env("PATH", "/usr/local/bin:/usr/bin:/bin")
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}
