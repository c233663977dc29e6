//! The `pinfold` command, as a user runs it.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value as Json, json};

struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

fn pinfold(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pinfold"));
    // Docker has tests of its own.
    command.env("DOCKER_HOST", "unix:///nonexistent/docker.sock");
    command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn finish(mut child: Child, input: &[u8]) -> Outcome {
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome {
        status: output.status.code().unwrap(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

fn run(command: &mut Command) -> Outcome {
    finish(command.spawn().unwrap(), b"")
}

fn json(command: &mut Command) -> (i32, Json) {
    let outcome = run(command.arg("--json"));
    (outcome.status, serde_json::from_str(&outcome.stdout).unwrap())
}

fn wait_for_line(child: &mut Child, expected: &str) {
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == expected));
}

#[test]
fn json_reports_an_answer() {
    let expected = json!({
        "output": 42, "logs": "hi\n", "stderr": "", "displays": [], "is_final_answer": true, "backend": "wasm", "error": null,
    });
    assert_eq!(json(&mut pinfold(&["run", "-c", "print('hi'); final_answer(6*7)"])), (0, expected));
    let exact =
        run(&mut pinfold(&["run", "--json", "-c", "{(1, 'a'): 10**50, 2: [float('nan'), b'hi']}"]));
    assert!(
        exact.stdout.starts_with(&format!(
            r#"{{"output":{{"[1,a]":1{},"2":["NaN","aGk="]}}"#,
            "0".repeat(50)
        ))
    );
}

#[test]
fn the_exit_status_tells_code_from_machinery() {
    let (status, report) = json(&mut pinfold(&["run", "-c", "print(1); 1/0"]));
    assert_eq!(
        (status, &report["logs"], &report["error"]["kind"]),
        (1, &json!("1\n"), &json!("exception"))
    );
    let (status, report) = json(&mut pinfold(&["run", "missing.py"]));
    assert!(status == 2 && report["error"]["message"].as_str().unwrap().contains("missing.py"));
    assert_eq!(run(&mut pinfold(&["run"])).status, 2);
}

#[test]
fn scripts_are_read_as_python_reads_them() {
    let script = |bytes: &[u8]| finish(pinfold(&["run", "-"]).spawn().unwrap(), bytes);
    for bytes in [
        "s = '''é\n'''\nprint(ascii(s))\n".as_bytes(),
        "\u{feff}s = '''é\r\n'''\r\nprint(ascii(s))\r\n".as_bytes(),
        b"#!/usr/bin/env python\r# -*- coding: latin-1 -*-\rs = '''\xe9\r'''\rprint(ascii(s))",
        b"# coding=cp1252\r\ns = '''\xe9\r\n'''\r\nprint(ascii(s))",
    ] {
        assert_eq!(script(bytes).stdout, "'\\xe9\\n'\n");
    }
    let undeclared = script(b"print('\xe9')");
    assert!(
        undeclared.status == 1 && undeclared.stderr.contains("# coding:"),
        "{}",
        undeclared.stderr
    );
}

#[test]
fn a_flag_beats_the_environment_which_beats_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("pinfold.toml");
    std::fs::create_dir(folder.path().join("data")).unwrap();
    std::fs::write(
        &file,
        "\u{feff}mounts = ['data:in']\r\n[env]\r\nA = 'file'\r\nB = 'file'\r\nC = 'file'\r\n",
    )
    .unwrap();
    let code = "import os; [os.environ[name] for name in 'ABC'] + os.listdir()";
    let mut command = pinfold(&["run", "-c", code, "--env", "C=flag"]);
    command.env("PINFOLD_CONFIG", &file).env("PINFOLD_ENV", "{B = 'env', C = 'env'}");
    assert_eq!(run(&mut command).stdout, "['file', 'env', 'flag', 'in']\n");

    let unnamed = run(pinfold(&["run", "-c", "import os; os.listdir()"]).current_dir(&folder));
    assert_eq!(unnamed.stdout, "[]\n");
}

#[test]
fn a_wrong_setting_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, expected) in [
        ("timeot = 3", "unknown setting `timeot`; did you mean `timeout`?"),
        ("memory = 3", "did you mean `memory_mb`?"),
        ("timeout = 'soon'", "setting `timeout`: invalid type"),
        ("timeout = -1", "`timeout` must be more than 0"),
        ("backend = 'wsam'", "unknown choice `wsam`"),
        ("mounts = ['nowhere']", "cannot mount"),
        ("timeout = ", "line 1"),
        ("timeout =\u{a0}1", "its U+00A0 is not a plain space"),
    ] {
        std::fs::write(&file, text).unwrap();
        let outcome = run(pinfold(&["run", "-c", "1", "--config"]).arg(file.path()));
        assert!(outcome.status == 2 && outcome.stderr.contains(expected), "{}", outcome.stderr);
    }
    let outcome = run(pinfold(&["run", "-c", "1"]).env("PINFOLD_MEMORY_MB", "lots"));
    assert!(outcome.stderr.starts_with("pinfold: PINFOLD_MEMORY_MB: setting `memory_mb`"));
    let outcome = run(pinfold(&["run", "-c", "1"]).env("PINFOLD_MEMORY", "64"));
    assert!(outcome.stderr.contains("did you mean PINFOLD_MEMORY_MB?"), "{}", outcome.stderr);
}

#[test]
fn the_repl_reads_blocks_and_survives_ctrl_c() {
    let mut repl = pinfold(&["repl"]).spawn().unwrap();
    let first = "def f(n):\n    return [n,\n\n  n]\n\ns = '''a\n\nb'''\n1/0\nwhile print('looping') or True:\n  while True: pass\n\n";
    repl.stdin.as_mut().unwrap().write_all(first.as_bytes()).unwrap();
    wait_for_line(&mut repl, "looping");
    kill_process(Pid::from_child(&repl), Signal::INT).unwrap();
    let outcome = finish(repl, b"f(s)\n");
    assert_eq!((outcome.status, &*outcome.stdout), (0, "['a\\n\\nb', 'a\\n\\nb']\n"));
    assert!(
        outcome.stderr.contains("ZeroDivisionError") && outcome.stderr.contains("was cancelled")
    );
}

#[test]
fn nothing_outlives_the_command_however_it_ends() {
    let wasm = ("wasm", "[]");
    let local = ("local", "[os.getpid(), os.getppid(), subprocess.Popen(['sleep', '600']).pid]");
    for ((backend, processes), signal) in
        [(wasm, Signal::INT), (wasm, Signal::KILL), (local, Signal::INT), (local, Signal::KILL)]
    {
        assert_eq!(run(&mut pinfold(&["setup", "--backend", backend])).status, 0);
        let temp = tempfile::tempdir().unwrap();
        let code = format!(
            "import os, subprocess; open('file', 'w'); print({processes})\nwhile True: pass"
        );
        let mut command = pinfold(&["run", "--backend", backend, "-c", &code]);
        let mut child = command
            .args((backend == "local").then_some("--allow-subprocess"))
            .env("TMPDIR", temp.path())
            .spawn()
            .unwrap();
        let line = BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        let processes: Vec<u32> = serde_json::from_str(&line).unwrap();

        let is_running = |pid: &&u32| {
            std::fs::read_to_string(format!("/proc/{pid}/stat"))
                .is_ok_and(|stat| !stat.contains(") Z "))
        };
        let leftovers = || {
            std::fs::read_dir(&temp).unwrap().count() + processes.iter().filter(is_running).count()
        };
        assert_eq!(leftovers(), 1 + processes.len());
        kill_process(Pid::from_child(&child), signal).unwrap();
        child.wait().unwrap();
        let gone = (0..1000).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            leftovers() == 0
        });
        assert!(gone, "{backend}, {signal:?}");
    }
}

#[test]
fn without_landlock_the_local_backend_needs_consent() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    // A filter holds for this thread and for the processes that it starts.
    let test = || {
        let (calls, absent) = (
            [(libc::SYS_landlock_create_ruleset, Vec::new())],
            SeccompAction::Errno(libc::ENOSYS.unsigned_abs()),
        );
        let filter = SeccompFilter::new(
            calls.into(),
            SeccompAction::Allow,
            absent,
            std::env::consts::ARCH.try_into().unwrap(),
        );
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();

        for choice in ["--backend=local", "--network"] {
            let refused =
                run(pinfold(&["run", "-c", "1", choice]).env("PINFOLD_ALLOW_UNCONFINED", "1"));
            assert!(
                refused.status == 2 && refused.stderr.contains("has no Landlock"),
                "{}",
                refused.stderr
            );
            assert_eq!(
                run(&mut pinfold(&["run", "-c", "1", choice, "--allow-unconfined"])).stdout,
                "1\n"
            );
        }
    };
    std::thread::spawn(test).join().unwrap();
}

#[test]
fn doctor_explains_a_missing_python() {
    let cache = tempfile::tempdir().unwrap();
    let outcome = run(pinfold(&["doctor"])
        .env("PATH", "")
        .env_remove("PINFOLD_PYTHON")
        .env("PINFOLD_CACHE_DIR", cache.path()));
    assert_eq!(outcome.status, 2);
    assert!(
        outcome.stdout.contains(
            "wasm    not usable: no suitable Python was found on PATH; install Python 3.11"
        )
    );
    assert!(run(&mut pinfold(&["doctor"])).stdout.contains("wasm    usable: CPython 3.14"));
}

#[test]
fn a_cache_that_others_can_write_to_is_refused() {
    let cache = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&cache, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let outcome = run(pinfold(&["run", "-c", "1"]).env("PINFOLD_CACHE_DIR", cache.path()));
    assert!(outcome.status == 2 && outcome.stderr.contains("other users can write to it"));
}

#[test]
fn the_cache_survives_a_kill_a_race_and_damage() {
    let cache = tempfile::tempdir().unwrap();
    let spawn =
        || pinfold(&["run", "-c", "6 * 7"]).env("PINFOLD_CACHE_DIR", cache.path()).spawn().unwrap();

    let mut killed = spawn();
    assert!(
        BufReader::new(killed.stderr.take().unwrap())
            .lines()
            .any(|line| line.unwrap().contains("compiling"))
    );
    killed.kill().unwrap();
    killed.wait().unwrap();

    let racers = [spawn(), spawn()].map(|child| finish(child, b""));
    assert!(racers.iter().all(|outcome| outcome.stdout == "42\n"));
    assert_eq!(racers.iter().filter(|outcome| outcome.stderr.contains("compiling")).count(), 1);

    let code = find(cache.path(), "guest.cwasm");
    let mut bytes = std::fs::read(&code).unwrap();
    bytes[100_000..200_000].fill(0xcc);
    std::fs::write(&code, bytes).unwrap();
    let repaired = finish(spawn(), b"");
    assert!(repaired.stdout == "42\n" && repaired.stderr.contains("is damaged"));
}

fn find(cache: &Path, name: &str) -> PathBuf {
    let mut candidates =
        std::fs::read_dir(cache).unwrap().map(|entry| entry.unwrap().path().join(name));
    candidates.find(|path| path.exists()).unwrap()
}
