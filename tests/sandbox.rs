//! The Rust API's promises, on every backend.

mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use pinfold::{
    Backend, Dialect, Error, ErrorKind, Mount, Object, Output, SandboxError, State, Tool,
    ToolError, Value,
};
use serde::{Deserialize, Serialize};
use support::{builder, eval, failure, start};

support::on_every_backend!(
    output_streams_before_the_step_ends,
    long_output_keeps_its_head_and_tail,
    a_cancel_stops_the_step_and_no_other,
    a_dropped_step_is_abandoned,
    tool_time_counts_toward_the_wall_limit_only,
    the_tool_call_limit_cannot_be_caught,
    a_final_answer_tool_decides,
    tool_errors_keep_their_type_and_text,
    tools_are_replaced_and_hidden_by_variables,
    variables_cross_as_rust_types,
    a_large_output_is_opaque_but_can_be_fetched,
    displays_are_returned_and_bounded,
    the_smolagents_dialect_gives_statements_a_value,
    workspace_paths_never_lead_outside,
    the_workspace_has_a_limit,
    mounts_are_read_only_unless_writable,
    the_host_is_invisible,
    sandboxes_do_not_share_randomness,
    cleanup_can_be_repeated,
);

const SHORT: Duration = Duration::from_millis(300);

async fn output_streams_before_the_step_ends(backend: Backend) {
    let mut sandbox = start(backend).await;
    let canceller = sandbox.canceller();
    let code =
        "import sys\nprint('oops', file=sys.stderr)\nprint('tick', end='')\nwhile True: pass";
    let on_output = |output: Output<'_>| {
        if matches!(output, Output::Stdout("tick")) {
            canceller.cancel();
        }
    };
    let error = failure(sandbox.run_streaming(code, on_output).await);
    assert_eq!(
        (&*error.type_name, &*error.logs, &*error.stderr),
        ("CancelledError", "tick", "oops\n")
    );
}

async fn long_output_keeps_its_head_and_tail(backend: Backend) {
    let mut sandbox =
        builder(backend).configure(|config| config.max_log_chars = 10).start().await.unwrap();
    assert_eq!(sandbox.run("print('é' * 9)").await.unwrap().logs, "ééééééééé\n");
    let step = sandbox.run("print('début', 'x' * 5_000_000, 'fini')").await.unwrap();
    assert_eq!(
        step.logs,
        "début\n..._This content has been truncated to stay below 10 characters_...\nfini\n"
    );
    assert!(failure(sandbox.run("raise ValueError('y' * 10**6)").await).message.len() < 100);
}

async fn a_cancel_stops_the_step_and_no_other(backend: Backend) {
    let mut sandbox = start(backend).await;
    let canceller = sandbox.canceller();
    canceller.cancel();
    sandbox.run("import time; keep = 1").await.unwrap();
    let from_another_thread = |_: Output<'_>| {
        let canceller = canceller.clone();
        std::thread::spawn(move || canceller.cancel());
    };
    let step = sandbox.run_streaming("print(end='x'); time.sleep(3600)", from_another_thread).await;
    assert_eq!(failure(step).type_name, "CancelledError");
    assert_eq!(eval(&mut sandbox, "keep").await, "1");
}

async fn a_dropped_step_is_abandoned(backend: Backend) {
    let mut sandbox = start(backend).await;
    sandbox.send_variables([("given", 1)]).await.unwrap();
    tokio::time::timeout(SHORT, sandbox.run("while True: print('old')")).await.unwrap_err();
    let step = sandbox.run("add(given, 1)").await.unwrap();
    assert_eq!((step.output, &*step.logs), (Value::Int(2), ""));

    // One that cannot be interrupted costs the variables, except on Wasm, and the next step says so.
    let started = tokio::sync::Notify::new();
    tokio::select! {
        ended = sandbox.run_streaming("print(end='x'); sum(range(10**12))", |_| started.notify_one()) => panic!("{ended:?}"),
        () = async { started.notified().await; tokio::time::sleep(SHORT).await } => {}
    }
    sandbox.send_variables([("more", 1)]).await.unwrap();
    let expected = if support::rolls_back(backend) { State::Kept } else { State::Lost };
    assert_eq!(sandbox.run("given + more").await.unwrap().state, expected);
}

async fn tool_time_counts_toward_the_wall_limit_only(backend: Backend) {
    let nap = Tool::new_async(|call| async move {
        let (seconds,): (f64,) = call.parse(&["seconds"])?;
        tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
        Ok(Value::None)
    });
    let block = Tool::new(|_| {
        std::thread::sleep(Duration::from_millis(2200));
        Ok(Value::None)
    });
    let builder =
        builder(backend).tool("nap", nap).tool("block", block).timeout(Duration::from_secs(2));
    let mut sandbox =
        builder.configure(|config| config.wall_timeout = Some(7.0)).start().await.unwrap();
    assert_eq!(eval(&mut sandbox, "nap(2.2); block(); 'awake'").await, "'awake'");
    let error = failure(sandbox.run("nap(3600.0)").await);
    assert!(
        error
            .message
            .starts_with("Code execution exceeded the maximum execution time of 7 seconds, tools")
    );
    assert_eq!(eval(&mut sandbox, "add(1, 1)").await, "2");
}

async fn the_tool_call_limit_cannot_be_caught(backend: Backend) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&calls);
    let count = Tool::new(move |_| Ok(counter.fetch_add(1, Ordering::SeqCst).into()));
    let builder =
        builder(backend).tool("count", count).configure(|config| config.max_tool_calls = 3);
    let mut sandbox = builder.start().await.unwrap();
    let error = failure(sandbox.run("while True:\n  try: last = count()\n  except: pass").await);
    assert_eq!(
        (error.kind, error.state, calls.load(Ordering::SeqCst)),
        (ErrorKind::Policy, State::Kept, 3)
    );
    assert_eq!(eval(&mut sandbox, "[last, count()]").await, "[2, 3]");
}

async fn a_final_answer_tool_decides(backend: Backend) {
    let judge =
        Tool::new(|call| match call.parse::<(i64, Option<String>), 2>(&["amount", "unit?"])? {
            (amount, Some(unit)) => Ok(format!("{amount} {unit}").into()),
            _ => Err(ToolError::new("ValueError", "give a unit")),
        });
    let mut sandbox = builder(backend).tool("final_answer", judge).start().await.unwrap();
    let step = sandbox
        .run("try: final_answer(3)\nexcept ValueError: final_answer(3, unit='kg')")
        .await
        .unwrap();
    assert_eq!((step.output, step.is_final_answer), ("3 kg".into(), true));
}

async fn tool_errors_keep_their_type_and_text(backend: Backend) {
    let quota = Tool::new(|_| {
        Err(ToolError { builtin: "OSError".into(), ..ToolError::new("Quota", "'''\n{x}") })
    });
    let mut sandbox =
        builder(backend).tool("quota", quota.with_doc("Fails.")).start().await.unwrap();
    let code =
        "try: quota()\nexcept OSError as e: seen = type(e).__name__, str(e), quota.__doc__\nseen";
    assert_eq!(eval(&mut sandbox, code).await, r#"('Quota', "'''\n{x}", 'Fails.')"#);
}

async fn tools_are_replaced_and_hidden_by_variables(backend: Backend) {
    let mut sandbox = start(backend).await;
    let constant = |value: i64| Tool::new(move |_| Ok(value.into()));
    sandbox.run("old = add").await.unwrap();
    sandbox.send_variables([("two", "variable")]).await.unwrap();
    sandbox.send_tools([("one", constant(1)), ("two", constant(2))]).await.unwrap();
    assert_eq!(eval(&mut sandbox, "two += '!'; [one(), two]").await, "[1, 'variable!']");
    for gone in ["add(1, 2)", "old(1, 2)"] {
        assert_eq!(failure(sandbox.run(gone).await).type_name, "NameError");
    }
    for name in ["class", "a-b", "", "a b", "1a", "a\n"] {
        let refused = sandbox.send_tools([(name, constant(0))]).await;
        assert!(matches!(refused, Err(Error::Sandbox(SandboxError::Config(_)))), "{name:?}");
    }
}

async fn variables_cross_as_rust_types(backend: Backend) {
    #[derive(Serialize, Deserialize, PartialEq, Debug)]
    struct Reading {
        id: u64,
        values: Vec<f64>,
        by_hour: std::collections::BTreeMap<u8, Option<String>>,
    }
    let mut reading =
        Reading { id: u64::MAX, values: vec![f64::INFINITY], by_hour: [(7, None)].into() };
    let mut sandbox = start(backend).await;
    sandbox.send_variables([("reading", Value::from_serde(&reading).unwrap())]).await.unwrap();
    sandbox.run("reading['by_hour'][8] = 'late'").await.unwrap();
    reading.by_hour.insert(8, Some("late".into()));
    assert_eq!(sandbox.get_variable("reading").await.unwrap().to_serde(), Ok(reading));
    let missing = sandbox.get_variable("nothing").await;
    assert!(matches!(missing, Err(Error::Interpreter(error)) if error.type_name == "NameError"));
}

async fn a_large_output_is_opaque_but_can_be_fetched(backend: Backend) {
    let builder =
        builder(backend).configure(|config| (config.max_output_mb, config.max_value_mb) = (1, 8));
    let mut sandbox = builder.start().await.unwrap();
    let step = sandbox.run("rows = [[n] * 20 for n in range(5000)]\nrows").await.unwrap();
    assert!(
        matches!(step.output.as_object(), Some(Object::Opaque { type_name, .. }) if type_name == "list")
    );
    assert!(
        matches!(sandbox.get_variable("rows").await, Ok(Value::List(rows)) if rows.len() == 5000)
    );
    assert!(
        failure(sandbox.run("final_answer(rows * 9)").await).message.ends_with("limit of 8 MiB")
    );
    let refused = sandbox.send_variables([("big", "x".repeat(9 << 20))]).await;
    assert!(matches!(refused, Err(Error::Sandbox(SandboxError::Variable { .. }))));
}

async fn displays_are_returned_and_bounded(backend: Backend) {
    let mut sandbox = start(backend).await;
    let code =
        "class Table:\n  def _repr_html_(self): return '<table>'\ndisplay(Table(), *range(200))";
    let step = sandbox.run(code).await.unwrap();
    assert_eq!(
        (&*step.displays[0].mime, &step.displays[0].data[..]),
        ("text/html", &b"<table>"[..])
    );
    assert_eq!((&*step.displays[1].mime, &*step.displays[1].text), ("text/plain", "0"));
    assert_eq!(step.displays.len(), 100);
    assert!(step.stderr.starts_with("101 displays were dropped"));
}

async fn the_smolagents_dialect_gives_statements_a_value(backend: Backend) {
    let mut sandbox = builder(backend)
        .configure(|config| config.dialect = Dialect::Smolagents)
        .start()
        .await
        .unwrap();
    for (code, value) in [
        ("a, b = 1, floor(sqrt(5))", "(1, 2)"),
        ("d: dict = {'k': 1}", "{'k': 1}"),
        ("d['k'] += 5  # more", "6"),
        ("if a:\n    c = 7\n    print(c)\nelse:\n    8", "7"),
        ("if not a: 1", "None"),
        ("for i in range(3):\n    if i < 2: i * 10", "10"),
        ("while a: a -= 1", "None"),
        ("log = []; log;", "[]"),
    ] {
        assert_eq!(eval(&mut sandbox, code).await, value, "{code}");
    }
    assert!(eval(&mut sandbox, "def f(): pass  # end").await.starts_with("<function f"));
}

async fn workspace_paths_never_lead_outside(backend: Backend) {
    let outside = tempfile::tempdir().unwrap();
    let secret = outside.path().join("secret");
    std::fs::write(&secret, "secret").unwrap();
    let mut sandbox = start(backend).await;
    sandbox.write_file("in/données.txt", "hello").await.unwrap();
    sandbox.send_variables([("secret", secret.to_str().unwrap())]).await.unwrap();
    let code = "import os\nos.symlink('../' * 20 + secret, 'link')\nopen('out', 'w').write(open('in/données.txt').read())";
    sandbox.run(code).await.unwrap();

    assert_eq!(sandbox.read_file("out").await.unwrap(), b"hello");
    assert_eq!(sandbox.workspace().list_files("").await.unwrap(), ["in/", "link", "out"]);
    for path in ["link", "../tmp/x", secret.to_str().unwrap(), "in"] {
        assert!(
            sandbox.read_file(path).await.is_err() && sandbox.write_file(path, "x").await.is_err(),
            "{path}"
        );
    }
    let refusal = failure(sandbox.run("open('link').read()").await).type_name;
    assert!(["PermissionError", "FileNotFoundError"].contains(&&*refusal));
    assert_eq!(std::fs::read(&secret).unwrap(), b"secret");
}

async fn the_workspace_has_a_limit(backend: Backend) {
    let mut sandbox =
        builder(backend).configure(|config| config.workspace_mb = 4).start().await.unwrap();
    assert!(sandbox.write_file("big", vec![0; 5 << 20]).await.is_err());
    let reuse =
        "import os\nfor _ in range(20):\n  open('f', 'wb').write(bytes(2**20)); os.remove('f')";
    sandbox.run(reuse).await.unwrap();
    let fill =
        "import itertools\nfor n in itertools.count(): open(str(n), 'wb').write(bytes(2**20))";
    let error = failure(sandbox.run(fill).await);
    let refusals = ["workspace, which holds 4 MiB", "No space left on device"];
    assert!(refusals.iter().any(|refusal| error.message.contains(refusal)), "{error}");
    let clear =
        "import os\nfor name in os.listdir(): os.remove(name)\nopen('again', 'w').write('ok')";
    assert_eq!(eval(&mut sandbox, clear).await, "2");
}

async fn mounts_are_read_only_unless_writable(backend: Backend) {
    let (input, output) = (support::open_folder(), support::open_folder());
    std::fs::write(input.path().join("data"), "42").unwrap();
    let builder = builder(backend)
        .mount(Mount::read_only(input.path()))
        .mount(Mount::writable(output.path()).at("out"));
    if matches!(backend, Backend::Sandboxd | Backend::E2b) {
        return assert!(builder.start().await.unwrap_err().to_string().contains("cannot mount"));
    }
    let mut sandbox = builder.start().await.unwrap();
    sandbox.send_variables([("data", input.path().join("data").to_str().unwrap())]).await.unwrap();

    sandbox
        .run("import os\nleft_open = open('out/result', 'w')\nleft_open.write(open(data).read())")
        .await
        .unwrap();
    for change in [
        "open(data, 'a')",
        "open(data + '2', 'w')",
        "os.remove(data)",
        "os.truncate(data, 0)",
        "os.utime(data, (0, 0))",
        "os.rename(data, 'out/moved')",
        "os.link(data, 'out/linked')",
    ]
    .into_iter()
    // Docker has no way to refuse a link.
    .chain((backend != Backend::Docker).then_some("os.symlink('../../etc', 'out/trap')"))
    {
        let refused = format!("try: {change}\nexcept OSError: print('refused')");
        assert_eq!(sandbox.run(&refused).await.unwrap().logs, "refused\n", "{change}");
    }
    sandbox.cleanup().await.unwrap();
    assert_eq!(std::fs::read(output.path().join("result")).unwrap(), b"42");
    assert_eq!(std::fs::read(input.path().join("data")).unwrap(), b"42");
}

async fn the_host_is_invisible(backend: Backend) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut sandbox = builder(backend).env("GIVEN", "a 'b' $c").start().await.unwrap();
    let code = "import os, socket\n[os.environ['GIVEN'], 'CARGO' in os.environ]";
    assert_eq!(eval(&mut sandbox, code).await, r#"["a 'b' $c", False]"#);
    let (path, port) = (file.path().display(), listener.local_addr().unwrap().port());
    for attempt in
        [format!("open('{path}')"), format!("socket.create_connection(('127.0.0.1', {port}))")]
    {
        let refused = format!("try: {attempt}\nexcept OSError: print('refused')");
        assert_eq!(sandbox.run(&refused).await.unwrap().logs, "refused\n", "{attempt}");
    }
}

async fn sandboxes_do_not_share_randomness(backend: Backend) {
    let mut seen = std::collections::BTreeSet::new();
    for _ in 0..5 {
        for code in [
            "import random; random.random()",
            "import statistics; statistics.NormalDist().samples(1)",
        ] {
            assert!(seen.insert(eval(&mut start(backend).await, code).await));
        }
    }
}

async fn cleanup_can_be_repeated(backend: Backend) {
    let mut sandbox = start(backend).await;
    sandbox.write_file("file", "x").await.unwrap();
    sandbox.cleanup().await.unwrap();
    sandbox.cleanup().await.unwrap();
    assert!(matches!(sandbox.run("1").await, Err(Error::Sandbox(SandboxError::Closed))));
    assert!(sandbox.read_file("file").await.is_err());
}
