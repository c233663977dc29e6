//! The Docker backend against the real engine: its defaults, its faults and its cleanup.

mod support;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use futures_util::future::join_all;
use pinfold::{Backend, Config, Error, ErrorKind, Sandbox, State, Value};
use serde_json::{Value as Json, json};
use support::{builder, eval, failure};

macro_rules! with_engine {
    ($($test:ident),+ $(,)?) => {
        mod with_engine {$(
            #[tokio::test]
            async fn $test() {
                if crate::support::is_available(pinfold::Backend::Docker) {
                    super::$test().await;
                }
            }
        )+}
    };
}

with_engine!(
    the_defaults_are_safe_and_the_settings_apply,
    large_values_and_floods_pass_the_gateway,
    a_dead_kernel_is_explained_and_files_survive,
    a_container_removed_from_outside_is_replaced,
    an_idle_sandbox_stays_connected,
    files_can_be_used_while_a_thread_floods,
    files_can_be_used_with_no_threads_left_and_displays_waiting,
    eight_start_at_once_and_none_is_left,
    a_warm_pool_hands_each_container_out_once,
    users_can_give_a_dockerfile_or_an_image,
    auto_picks_it_when_the_others_cannot,
    a_failed_build_or_start_says_why_and_leaves_nothing,
    the_container_goes_however_the_host_does,
);

async fn start(change: impl FnOnce(&mut Config)) -> Sandbox {
    builder(Backend::Docker).configure(change).start().await.unwrap()
}

async fn refusal(change: impl FnOnce(&mut Config)) -> String {
    match builder(Backend::Docker).configure(change).start().await {
        Err(Error::Sandbox(error)) => error.to_string(),
        other => panic!("{other:?}"),
    }
}

fn docker(args: &[&str]) -> String {
    String::from_utf8(Command::new("docker").args(args).output().unwrap().stdout).unwrap()
}

const CONTAINER_ID: &str = "import socket; socket.gethostname()";

async fn container(sandbox: &mut Sandbox) -> String {
    sandbox.run(CONTAINER_ID).await.unwrap().output.to_string()
}

fn inspect(id: &str) -> Json {
    serde_json::from_str::<Json>(&docker(&["container", "inspect", id])).unwrap()[0].clone()
}

async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    for _ in 0..600 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    panic!("never came true: {what}");
}

async fn the_defaults_are_safe_and_the_settings_apply() {
    let mut sandbox = start(|config| (config.docker.cpus, config.docker.pids) = (0.5, 99)).await;
    let facts = inspect(&container(&mut sandbox).await);
    let host = &facts["HostConfig"];
    let seen = ["NetworkMode", "ReadonlyRootfs", "CapDrop", "PidsLimit", "CpuQuota", "Privileged"]
        .map(|key| &host[key]);
    assert_eq!(json!(seen), json!(["none", true, ["ALL"], 99, 50_000, false]));
    assert!(host["Memory"].as_i64() > Some(0) && host["LogConfig"]["Type"] == "none");
    assert_eq!(facts["NetworkSettings"]["Ports"], json!({}));
    assert_eq!(facts["Config"]["Labels"]["pinfold.host-pid"], std::process::id().to_string());

    let code = "import os; os.getuid() != 0, 'CapEff:\\t0000000000000000' in open('/proc/self/status').read()";
    assert_eq!(eval(&mut sandbox, code).await, "(True, True)");
    for attempt in ["open('/var/tmp/file', 'w')", "open('/proc/1/fd/1', 'w')", "os.system('true')"]
    {
        assert!(failure(sandbox.run(attempt).await).type_name.ends_with("Error"), "{attempt}");
    }

    let mut open = start(|config| (config.network, config.allow_subprocess) = (true, true)).await;
    assert_eq!(inspect(&container(&mut open).await)["HostConfig"]["NetworkMode"], "bridge");
    assert_eq!(
        open.run("import os; print(1); os.system('echo 2'); print(3)").await.unwrap().logs,
        "1\n2\n3\n"
    );
}

async fn large_values_and_floods_pass_the_gateway() {
    let mut sandbox = start(|_| {}).await;
    let large = Value::bytes((0..30_000_000_u32).map(|n| n.to_le_bytes()[1]).collect::<Vec<_>>());
    sandbox.send_variables([("large", large.clone())]).await.unwrap();
    assert!(sandbox.run("final_answer(echo(large))").await.unwrap().output == large);

    let mut printed = 0;
    let count = |output: pinfold::Output<'_>| {
        if let pinfold::Output::Stdout(text) = output {
            printed += text.len();
        }
    };
    sandbox
        .run_streaming(
            "for _ in range(20_000): print('x', flush=True)\nprint('y' * 8_000_000)",
            count,
        )
        .await
        .unwrap();
    assert_eq!(printed, 8_040_001);
}

async fn a_dead_kernel_is_explained_and_files_survive() {
    let mut sandbox = start(|config| (config.memory_mb, config.timeout) = (64, Some(2.0))).await;
    sandbox.send_variables([("given", 1)]).await.unwrap();
    sandbox.write_file("file", "2").await.unwrap();
    for (code, kind, cause) in [
        ("import os; os.kill(os.getpid(), 9)", ErrorKind::Crashed, "SIGKILL"),
        ("rows = []\nwhile True: rows.append(b'x' * 10000)", ErrorKind::Memory, "64 MiB"),
        (
            "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(600)",
            ErrorKind::Timeout,
            "2 seconds",
        ),
    ] {
        let error = failure(sandbox.run(&format!("print('before'); {code}")).await);
        assert_eq!(
            (error.kind, error.state, &*error.logs),
            (kind, State::Lost, "before\n"),
            "{error}"
        );
        assert!(error.message.contains(cause), "{error}");
        assert_eq!(eval(&mut sandbox, "add(given, int(open('file').read()))").await, "3");
    }
}

async fn a_container_removed_from_outside_is_replaced() {
    let mut sandbox = start(|_| {}).await;
    let id = container(&mut sandbox).await;
    let remove = |_: pinfold::Output<'_>| {
        drop(Command::new("docker").args(["rm", "--force", &id]).stdout(Stdio::null()).status());
    };
    let error = failure(
        sandbox.run_streaming("import time; print(end='x'); time.sleep(600)", remove).await,
    );
    assert_eq!((error.kind, error.state), (ErrorKind::Crashed, State::Lost));
    assert!(error.message.contains("container has stopped or was removed"), "{error}");
    assert_ne!(container(&mut sandbox).await, id);
    sandbox.write_file("file", "2").await.unwrap();
    assert_eq!(eval(&mut sandbox, "add(1, int(open('file').read()))").await, "3");
}

async fn an_idle_sandbox_stays_connected() {
    let mut sandbox = start(|_| {}).await;
    sandbox.run("keep = 1").await.unwrap();
    // Past the gateway's usual ping timeout and the client's request timeout, and with the whole
    // runtime blocked, as it is while the REPL waits for a line.
    std::thread::sleep(Duration::from_secs(125));
    assert_eq!(eval(&mut sandbox, "keep").await, "1");
}

async fn files_can_be_used_while_a_thread_floods() {
    let mut sandbox = start(|_| {}).await;
    let flood = "import threading, time\ndef flood():\n  time.sleep(0.2)\n  while True: print('x' * 1000)\nthreading.Thread(target=flood).start()";
    sandbox.run(flood).await.unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    sandbox.write_file("file", "text").await.unwrap();
    assert_eq!(sandbox.read_file("file").await.unwrap(), b"text");
}

async fn files_can_be_used_with_no_threads_left_and_displays_waiting() {
    let mut sandbox = start(|config| config.docker.pids = 80).await;
    let code = "import threading, time
class Page:
    def _repr_html_(self): return 'x' * 5_000_000
(timer := threading.Timer(0.3, display, [Page()])).start()
try:
    while True: threading.Thread(target=time.sleep, args=[600], daemon=True).start()
except RuntimeError: pass";
    let early = sandbox.run(code).await.unwrap().displays.len();
    tokio::time::sleep(Duration::from_secs(1)).await;
    let data = vec![7; 5_000_000];
    sandbox.write_file("file", &data).await.unwrap();
    assert!(sandbox.read_file("file").await.unwrap() == data);
    assert!(
        sandbox
            .write_file("../outside", &data)
            .await
            .unwrap_err()
            .to_string()
            .contains("Permission denied")
    );
    assert_eq!(early + sandbox.run("timer.join()").await.unwrap().displays.len(), 1);
}

async fn eight_start_at_once_and_none_is_left() {
    let mut sandboxes = join_all((0..8).map(|_| start(|_| {}))).await;
    let ids = join_all(sandboxes.iter_mut().map(container)).await;
    assert_eq!(ids.iter().collect::<std::collections::BTreeSet<_>>().len(), 8);
    let dropped = sandboxes.split_off(4);
    let _workspace = dropped[0].workspace();
    drop(dropped);
    for (sandbox, id) in sandboxes.iter_mut().zip(&ids) {
        sandbox.cleanup().await.unwrap();
        assert!(inspect(id).is_null());
    }
    eventually("dropped containers go", || ids.iter().all(|id| inspect(id).is_null())).await;
}

async fn a_warm_pool_hands_each_container_out_once() {
    // The limit on processes tells this test's containers from the others'.
    let warm = |config: &mut Config| (config.warm, config.docker.pids) = (1, 321);
    let running = || {
        let ids = docker(&[
            "ps",
            "--quiet",
            "--filter",
            &format!("label=pinfold.host-pid={}", std::process::id()),
        ]);
        ids.lines()
            .filter(|id| inspect(id)["HostConfig"]["PidsLimit"] == 321)
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let mut first = start(warm).await;
    first.run("secret = 1; open('secret', 'w')").await.unwrap();
    let used = container(&mut first).await;
    first.cleanup().await.unwrap();

    // A spare is handed out only once its kernel has started, so it may take a few tries.
    for _ in 0..10 {
        eventually("there is a spare", || !running().is_empty()).await;
        let spares = running();
        let mut next = start(warm).await;
        assert_eq!(
            eval(&mut next, "import os; 'secret' in globals(), os.listdir()").await,
            "(False, [])"
        );
        let id = container(&mut next).await;
        next.cleanup().await.unwrap();
        assert_ne!(id, used);
        if spares.contains(&id) {
            return;
        }
    }
    panic!("no spare was ever handed out");
}

async fn users_can_give_a_dockerfile_or_an_image() {
    let dockerfile = tempfile::NamedTempFile::new().unwrap();
    let base = support::base_image().unwrap();
    std::fs::write(&dockerfile, format!("FROM {base}\r\nRUN echo mine > /etc/motd\r\n")).unwrap();
    let mut sandbox =
        start(|config| config.docker.dockerfile = Some(dockerfile.path().into())).await;
    let built =
        inspect(&container(&mut sandbox).await)["Config"]["Image"].as_str().unwrap().to_owned();

    let mut sandbox = start(|config| config.docker.image = Some(built)).await;
    assert_eq!(eval(&mut sandbox, "open('/etc/motd').read()").await, "'mine\\n'");
    assert!(
        refusal(|config| config.docker.image = Some(base.into()))
            .await
            .contains("give it as `docker.base_image`")
    );
}

async fn auto_picks_it_when_the_others_cannot() {
    let sandbox = start(|config| {
        (config.backend, config.network, config.local.python) =
            (Backend::Auto, true, Some("/nonexistent".into()));
    });
    let sandbox = sandbox.await;
    assert_eq!(sandbox.backend(), "docker");
    assert!(sandbox.backend_reason().starts_with("the wasm backend has no network; could not use"));
}

async fn a_failed_build_or_start_says_why_and_leaves_nothing() {
    let dockerfile = tempfile::NamedTempFile::new().unwrap();
    let base = support::base_image().unwrap();
    for (instruction, cause) in
        [("RUN echo no $((6 * 7)); false", "no 42"), ("ENV PATH=/nowhere", "python3")]
    {
        std::fs::write(&dockerfile, format!("FROM {base}\n{instruction}")).unwrap();
        let problem =
            refusal(|config| config.docker.dockerfile = Some(dockerfile.path().into())).await;
        assert!(problem.contains(cause), "{problem}");
    }
    assert!(
        refusal(|config| config.docker.runtime = Some("absent".into())).await.contains("absent")
    );
    assert!(refusal(|config| config.docker.pids = 7).await.contains("the kernel did not start"));
    let all = docker(&["ps", "--all", "--quiet", "--filter", "label=pinfold.host-pid"]);
    assert!(all.lines().all(|id| inspect(id)["HostConfig"]["PidsLimit"] != 7));
}

async fn the_container_goes_however_the_host_does() {
    use rustix::process::{Pid, Signal, kill_process};
    for signal in [Signal::INT, Signal::KILL] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pinfold"));
        command.args([
            "run",
            "--backend=docker",
            "--docker-base-image",
            support::base_image().unwrap(),
            "-c",
        ]);
        command
            .arg("import socket; print(socket.gethostname())\nwhile True: pass")
            .stdout(Stdio::piped());
        let mut host = command.spawn().unwrap();
        let id = BufReader::new(host.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        assert!(!inspect(&id).is_null());
        kill_process(Pid::from_child(&host), signal).unwrap();
        host.wait().unwrap();
        eventually("the container goes", || inspect(&id).is_null()).await;
    }

    let mut sandbox = start(|_| {}).await;
    let id = container(&mut sandbox).await;
    let panicking = tokio::spawn(async move {
        let _held = sandbox;
        std::panic::resume_unwind(Box::new("on purpose"))
    });
    assert!(panicking.await.is_err());
    eventually("the container goes", || inspect(&id).is_null()).await;
}

#[test]
fn doctor_explains_an_engine_that_is_missing_or_denied() {
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::process::CommandExt;
    let folder = support::open_folder();
    let (socket, program) = (folder.path().join("docker.sock"), folder.path().join("pinfold"));
    std::fs::copy(env!("CARGO_BIN_EXE_pinfold"), &program).unwrap();
    let doctor = || {
        let mut command = Command::new(&program);
        command
            .args(["doctor", "--backend=docker"])
            .env_clear()
            .env("PATH", "")
            .env("DOCKER_HOST", format!("unix://{}", socket.display()));
        if rustix::process::geteuid().is_root() {
            command.uid(65534);
        }
        let output =
            command.env("PINFOLD_CACHE_DIR", folder.path().join("cache")).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        String::from_utf8(output.stdout).unwrap()
    };
    assert!(doctor().contains("docker  not usable: the Docker engine cannot be reached"));

    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    std::fs::set_permissions(&socket, PermissionsExt::from_mode(0o000)).unwrap();
    assert!(doctor().contains("add the user to the `docker` group"));
}
