//! What only the Wasm backend promises: rollback, and a standard library that explains its gaps.

mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use pinfold::{Backend, ErrorKind, Sandbox, State, Tool};
use support::{builder, eval, failure};

async fn start() -> Sandbox {
    builder(Backend::Wasm).memory_mb(128).start().await.unwrap()
}

/// Runs the code and then crashes, which rolls the step back without waiting for a timeout.
async fn roll_back(sandbox: &mut Sandbox, code: &str) {
    let error = failure(sandbox.run(&format!("{code}\nimport os; os._exit(1)")).await);
    assert_eq!((error.kind, error.state), (ErrorKind::Crashed, State::RolledBack), "{error}");
}

#[tokio::test]
async fn a_rollback_is_exact_and_repeats_no_effect() {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&calls);
    let ticket = Tool::new(move |_| Ok(counter.fetch_add(1, Ordering::SeqCst).into()));
    let builder = builder(Backend::Wasm).tool("ticket", ticket).timeout(Duration::from_secs(2));
    let mut sandbox = builder.start().await.unwrap();
    let setup = "import os, random, time
squares = (n * n for n in range(9)); next(squares)
facts = [ticket(), time.time(), random.random(), os.urandom(8)]
open('log', 'a').write('once'); print('set up')";
    sandbox.run(setup).await.unwrap();
    let facts = eval(&mut sandbox, "facts").await;

    let error = failure(
        sandbox.run("facts.clear(); next(squares); print('so far')\nwhile True: pass").await,
    );
    assert_eq!(
        (error.kind, error.state, &*error.logs),
        (ErrorKind::Timeout, State::RolledBack, "so far\n")
    );
    assert!(error.message.contains("rolled back"));

    let step = sandbox.run("facts").await.unwrap();
    assert_eq!((step.output.repr(), &*step.logs), (facts, ""));
    assert_eq!(eval(&mut sandbox, "next(squares), open('log').read()").await, "(1, 'once')");
    assert_eq!(calls.load(Ordering::SeqCst), 1);
}

#[tokio::test]
async fn a_sandbox_has_its_own_limit_whatever_the_last_one_took() {
    let take = |mib| format!("held = bytearray({mib} << 20); held.count(0) == len(held)");
    for (limit, mib, fits) in [(128, 100, true), (128, 90, true), (32, 60, false), (128, 100, true)]
    {
        let mut sandbox = builder(Backend::Wasm).memory_mb(limit).start().await.unwrap();
        if fits {
            assert_eq!(eval(&mut sandbox, &take(mib)).await, "True");
            sandbox.run("held[::4096] = b'x' * (len(held) // 4096)").await.unwrap();
        } else {
            assert_eq!(failure(sandbox.run(&take(mib)).await).kind, ErrorKind::Memory);
        }
    }
}

#[tokio::test]
async fn rollbacks_hold_across_checkpoints_and_growth() {
    let mut sandbox = start().await;
    sandbox.run("import zlib; blocks = []").await.unwrap();
    let digest = "len(blocks), zlib.crc32(repr([zlib.crc32(block) for block in blocks]).encode())";
    for round in 0..12 {
        // Alternately cheap to replay, slow to replay, and too large to record.
        let grow = [
            "bytearray(3_000_000)",
            "bytearray(str(sum(range(10**6))), 'ascii')",
            "bytearray(echo(b'x' * 9_000_000))",
        ];
        sandbox
            .run(&format!("blocks.append({}); blocks[0][{round}] = 1", grow[round % 3]))
            .await
            .unwrap();
        let before = eval(&mut sandbox, digest).await;
        roll_back(&mut sandbox, "blocks[0][99] = 9; blocks += [bytes(20_000_000)]").await;
        assert_eq!(eval(&mut sandbox, digest).await, before);
    }
}

#[tokio::test]
async fn exhausted_memory_and_stack_are_rolled_back() {
    let mut sandbox = start().await;
    sandbox.run("rows = []").await.unwrap();
    for (code, kind) in [
        ("while True: rows.append(None)", ErrorKind::Memory),
        ("while True:\n  try: rows.append([rows])\n  except MemoryError: pass", ErrorKind::Memory),
        (
            "rows = iter(())\nfor _ in range(500_000): rows = map(abs, rows)\nnext(rows)",
            ErrorKind::Crashed,
        ),
    ] {
        let error = failure(sandbox.run(code).await);
        assert_eq!((error.kind, error.state), (kind, State::RolledBack), "{error}");
        assert_eq!(eval(&mut sandbox, "rows, len(bytes(100 * 2**20))").await, "([], 104857600)");
    }
}

#[tokio::test]
async fn a_file_left_open_is_right_or_raises() {
    let mut sandbox = start().await;
    sandbox.write_file("lines", "line\n".repeat(100_000)).await.unwrap();
    let open = "import csv
def writer(name):
    file = open(name, 'w', newline=''); rows = csv.writer(file); rows.writerow(['before'])
    return file, rows
(flushed, flushed_rows), (buffered, buffered_rows) = writer('flushed'), writer('buffered')
lines = open('lines'); next(lines)";
    sandbox.run(open).await.unwrap();
    let step = "flushed_rows.writerow(['during']); flushed.flush(); buffered_rows.writerow(['during']); lines.read(); lines.close()";
    roll_back(&mut sandbox, step).await;

    assert_eq!(
        failure(sandbox.run("flushed_rows.writerow(['after']); flushed.close()").await).type_name,
        "OSError"
    );
    assert_eq!(sandbox.read_file("flushed").await.unwrap(), b"before\r\nduring\r\n");
    sandbox.run("buffered_rows.writerow(['after']); buffered.close()").await.unwrap();
    assert_eq!(sandbox.read_file("buffered").await.unwrap(), b"before\r\nafter\r\n");
    assert_eq!(eval(&mut sandbox, "len(lines.readlines())").await, "99999");
}

#[tokio::test]
async fn a_database_left_open_is_right_or_raises() {
    let insert = "db.executemany('insert into t values (?)', [('x' * 500,)] * 2000)";
    let one = "db.execute('insert into t values (1)')";
    // What is pending before the step, what the step does, and the rows that were committed.
    for (pending, step, committed) in [
        ("", format!("{insert}; db.commit()"), 2001),
        ("", insert.into(), 1),
        ("", "db.execute('select * from t').fetchall()".into(), 1),
        (one, format!("{insert}; db.commit()"), 2002),
        (one, insert.into(), 1),
        (one, "db.rollback()".into(), 1),
        (insert, "db.close()".into(), 1),
    ] {
        let mut sandbox = start().await;
        let setup =
            "import sqlite3; db = sqlite3.connect('db'); db.execute('pragma cache_size = 5')";
        sandbox
            .run(&format!(
                "{setup}; db.execute('create table t (x)'); {one}; db.commit(); {pending}"
            ))
            .await
            .unwrap();
        roll_back(&mut sandbox, &step).await;

        let went_on = sandbox.run(&format!("{one}; db.commit()")).await.is_ok();
        let check = "db.close(); db = sqlite3.connect('db', timeout=0)
db.execute('pragma integrity_check').fetchone() + db.execute('select count(*) from t').fetchone()";
        let expected = format!("('ok', {})", committed + i32::from(went_on));
        assert_eq!(eval(&mut sandbox, check).await, expected, "{pending} / {step}");
    }
}

#[tokio::test]
async fn a_deleted_file_that_is_still_open_counts_toward_the_workspace() {
    let mut sandbox =
        builder(Backend::Wasm).configure(|config| config.workspace_mb = 4).start().await.unwrap();
    let code =
        "import os; f = open('f', 'wb'); os.remove('f')\nfor _ in range(50): f.write(bytes(2**20))";
    assert!(failure(sandbox.run(code).await).message.contains("filled the workspace"));
}

#[tokio::test]
async fn a_name_that_is_not_unicode_hides_nothing() {
    use std::os::unix::ffi::OsStrExt;
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(std::ffi::OsStr::from_bytes(b"caf\xe9")), "found").unwrap();
    let mut sandbox = builder(Backend::Wasm)
        .mount(pinfold::Mount::read_only(folder.path()).at("in"))
        .start()
        .await
        .unwrap();
    assert_eq!(
        eval(&mut sandbox, "import glob; [open(name).read() for name in glob.glob('in/*')]").await,
        "['found']"
    );
}

#[tokio::test]
async fn every_standard_module_imports_or_names_a_backend_that_has_it() {
    let code = "import importlib, sys
other_platforms = {'msvcrt', 'nt', 'nturl2path', 'winreg', 'winsound'}
desktop = {'antigravity', 'ensurepip', 'idlelib', 'pydoc_data', 'this', 'turtledemo'}
unexplained = {}
for name in sorted(sys.stdlib_module_names - other_platforms - desktop):
    try: name.startswith('_') or importlib.import_module(name)
    except ImportError as error:
        if 'backend=\"local\"' not in str(error): unexplained[name] = str(error)
unexplained";
    assert_eq!(eval(&mut start().await, code).await, "{}");
}

#[tokio::test]
async fn what_cannot_work_names_a_backend_where_it_does() {
    let mut sandbox = start().await;
    for code in [
        "import threading; threading.Thread(target=print).start()",
        "import subprocess; subprocess.run(['true'])",
        "import os; os.system('true')",
        "import multiprocessing; multiprocessing.Pool(2)",
        "import concurrent.futures as f; f.ProcessPoolExecutor().submit(print)",
        "import urllib.request; urllib.request.urlopen('http://127.0.0.1:9')",
        "import urllib.request; urllib.request.urlopen('https://127.0.0.1:9')",
        "import asyncio; await asyncio.create_subprocess_exec('true')",
        "import asyncio; await asyncio.open_connection('127.0.0.1', 9)",
        "import ssl",
    ] {
        let error = failure(sandbox.run(code).await);
        assert!(error.message.contains(r#"backend="docker""#), "{error}");
        assert_eq!(error.message.contains(r#"backend="local""#), !code.contains("Pool"), "{error}");
    }
    let networked = builder(Backend::Wasm).configure(|config| config.network = true).start().await;
    assert!(networked.unwrap_err().to_string().starts_with("the wasm backend has no network"));
}

#[tokio::test]
async fn what_has_gone_to_the_host_takes_no_memory() {
    let mut sandbox = builder(Backend::Wasm).memory_mb(32).start().await.unwrap();
    sandbox.run("text = 'x' * 2**20").await.unwrap();
    for _ in 0..64 {
        let step = sandbox.run("print(text); echo(text)").await.unwrap();
        assert_eq!(step.output.as_str().map(str::len), Some(1 << 20));
    }
}
