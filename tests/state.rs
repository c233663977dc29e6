//! Fork, save, guards and history through the Rust API. The Python tests cover them in depth.

mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use pinfold::{
    ApiKey, Backend, CallOutcome, Config, Error, Guard, Pattern, Rule, SandboxError, Saved,
    StepOutcome, Tool, Unsaveable, Value, Verdict,
};
use support::{builder, eval, failure, start};

support::on_every_backend!(a_refused_tool_never_runs, a_fork_and_a_save_keep_the_state);

async fn a_refused_tool_never_runs(backend: Backend) {
    let ran = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&ran);
    let send = Tool::new(move |_| Ok(counter.fetch_add(1, Ordering::SeqCst).into()));
    let mut inside = Rule::on("send");
    (inside.argument, inside.require) = (Some("to".into()), Pattern::new("in").ok());
    let guard = Guard::new(|call, earlier| {
        if call.tool == "send" && earlier.iter().any(|each| each.tool == "send" && each.ran()) {
            return Verdict::stop("once", "it was sent already");
        }
        Verdict::Allow
    });
    let builder = builder(backend).tool("send", send.with_parameters(["to"])).rule(inside);
    let mut sandbox = builder.guard(guard).start().await.unwrap();

    let error = failure(
        sandbox.run("for to in ['out', 'in', 'in', 'in']:\n  try: send(to)\n  except: pass").await,
    );
    assert!(error.message.ends_with("it was sent already"), "{error}");
    let outcomes: Vec<_> =
        sandbox.history().steps()[0].tool_calls.iter().map(|call| call.outcome).collect();
    assert_eq!(outcomes, [CallOutcome::Blocked, CallOutcome::Returned, CallOutcome::Stopped]);
    assert_eq!(ran.load(Ordering::SeqCst), 1);
    sandbox.cleanup().await.unwrap();
}

async fn a_fork_and_a_save_keep_the_state(backend: Backend) {
    let mut parent = start(backend).await;
    parent
        .run("def total(): return add(len(items), int(open('n').read()))\nitems = [1]")
        .await
        .unwrap();
    parent.write_file("n", "41").await.unwrap();
    let mut twin = parent.fork().await.unwrap();

    parent.run("numbers = (n for n in items)").await.unwrap();
    let refusal = parent.snapshot(Unsaveable::Refuse).await.unwrap_err();
    assert!(
        matches!(refusal, Error::Sandbox(SandboxError::Unsaveable(names)) if names.keys().eq(["numbers"]))
    );
    let file = parent.snapshot(Unsaveable::Skip).await.unwrap().to_bytes();
    parent.cleanup().await.unwrap();

    let mut resumed =
        builder(Backend::Wasm).resume(Saved::from_bytes(file).unwrap()).start().await.unwrap();
    for sandbox in [&mut twin, &mut resumed] {
        assert_eq!(eval(sandbox, "total()").await, "42");
        sandbox.cleanup().await.unwrap();
    }
}

#[tokio::test]
async fn a_dropped_step_and_its_tool_calls_are_still_recorded() {
    let reported = Arc::new(Mutex::new(Vec::new()));
    let (sink, called) = (Arc::clone(&reported), Arc::new(tokio::sync::Notify::new()));
    let signal = Arc::clone(&called);
    let hang = Tool::new_async(move |_| {
        signal.notify_one();
        std::future::pending()
    });
    let builder = builder(Backend::Wasm).tool("hang", hang);
    let mut sandbox =
        builder.on_step(move |step| sink.lock().push(step.outcome)).start().await.unwrap();
    tokio::select! { _ = sandbox.run("hang()") => unreachable!(), () = called.notified() => {} }

    assert_eq!(sandbox.run("1").await.unwrap().output, Value::Int(1));
    assert_eq!(*reported.lock(), [StepOutcome::Abandoned, StepOutcome::Ok]);
    assert_eq!(sandbox.history().steps()[0].tool_calls[0].outcome, CallOutcome::Abandoned);
}

#[test]
fn debug_output_shows_no_key() {
    let mut config = Config::default();
    config.e2b.api_key = Some(ApiKey::new("e2b_secret"));
    config.sandboxd.api_key.clone_from(&config.e2b.api_key);
    assert!(!format!("{:?}", pinfold::SandboxBuilder::new(config)).contains("e2b_secret"));
}
