//! Holds every backend to the cases in `tests/cases`, from a thread with a small stack.
//!
//! `cargo test --test conformance -- wasm::` runs one backend.

mod support;

use std::path::Path;
use std::time::Duration;

use libtest_mimic::{Arguments, Trial};
use pinfold::{Backend, Error, ErrorKind, Object, Sandbox, State};
use serde::Deserialize;
use serde::de::DeserializeOwned;

#[derive(Deserialize, Clone, Default)]
#[serde(default, deny_unknown_fields)]
struct Case {
    name: String,
    imports: Vec<String>,
    variables: Option<String>,
    min_python: Option<i64>,
    restricted_only: bool,
    step: Vec<Step>,
}

#[derive(Deserialize, Clone, Default)]
#[serde(default, deny_unknown_fields)]
struct Step {
    code: String,
    logs: String,
    output: Option<String>,
    opaque: Option<String>,
    r#final: bool,
    error: Option<String>,
    kind: Option<ErrorKind>,
    message: Option<String>,
    traceback: Option<String>,
}

#[derive(Deserialize, Clone, Default)]
#[serde(default, deny_unknown_fields)]
struct Accident {
    name: String,
    code: String,
    repeat: Vec<(String, usize)>,
    expect: String,
    may_lose_state: bool,
}

fn main() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases");
    let mut trials = Vec::new();
    for &backend in support::BACKENDS.iter().filter(|&&each| support::is_available(each)) {
        for file in std::fs::read_dir(folder.join("steps")).unwrap() {
            let path = file.unwrap().path();
            for case in read::<Case>(&path, "case") {
                let name =
                    format!("{backend}::{}::{}", path.file_stem().unwrap().display(), case.name);
                trials.push(trial(name, move || run_case(backend, case)));
            }
        }
        for accident in read::<Accident>(&folder.join("accidents.toml"), "accident") {
            let name = format!("{backend}::accident::{}", accident.name);
            trials.push(trial(name, move || run_accident(backend, accident)));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn read<T: DeserializeOwned>(path: &Path, key: &str) -> Vec<T> {
    let mut file: toml::Table = std::fs::read_to_string(path).unwrap().parse().unwrap();
    file.remove(key).unwrap().try_into().unwrap()
}

fn trial<F: Future<Output = ()>>(name: String, test: impl FnOnce() -> F + Send + 'static) -> Trial {
    Trial::test(name, || {
        support::on_small_stack(test);
        Ok(())
    })
}

async fn run_case(backend: Backend, case: Case) {
    if let Some(needed) = case.min_python {
        let mut sandbox = support::start(backend).await;
        let version = sandbox.run("import sys; sys.version_info.minor").await;
        sandbox.cleanup().await.unwrap();
        if version.unwrap().output.as_i64() < Some(needed) {
            return eprintln!("SKIPPED {} on {backend}: it needs Python 3.{needed}", case.name);
        }
    }
    let unrestricted = (!case.restricted_only).then(|| support::builder(backend));
    let restricted = support::builder(backend).authorized_imports(&case.imports);
    for builder in unrestricted.into_iter().chain([restricted]) {
        let mut sandbox = builder.start().await.unwrap();
        let variables: pinfold::Overrides =
            serde_json::from_str(case.variables.as_deref().unwrap_or("{}")).unwrap();
        sandbox.send_variables(variables).await.unwrap();
        for step in &case.step {
            check_step(&mut sandbox, step).await;
        }
        sandbox.cleanup().await.unwrap();
    }
}

async fn check_step(sandbox: &mut Sandbox, step: &Step) {
    let code = &step.code;
    let check = |expected: &Option<String>, actual: &str| {
        assert_eq!(actual, expected.as_deref().unwrap_or(actual), "in:\n{code}");
    };
    match sandbox.run(code).await {
        Ok(done) => {
            assert_eq!(
                (&step.error, &step.logs, step.r#final),
                (&None, &done.logs, done.is_final_answer),
                "in:\n{code}"
            );
            assert_eq!(done.state, State::Kept);
            check(&step.output, &done.output.repr());
            if let Some(expected) = &step.opaque {
                assert!(
                    matches!(done.output.as_object(), Some(Object::Opaque { text, .. }) if text == expected),
                    "{done:?}"
                );
            }
        }
        Err(Error::Interpreter(error)) => {
            assert_eq!(
                (step.error.as_ref(), &step.logs),
                (Some(&error.type_name), &error.logs),
                "{error}"
            );
            assert_eq!((error.kind, error.state), (step.kind.unwrap_or(error.kind), State::Kept));
            check(&step.message, &error.message);
            check(&step.traceback, &error.traceback);
        }
        Err(error) => panic!("{error}"),
    }
}

async fn run_accident(backend: Backend, accident: Accident) {
    // On a busy machine, the deadline must not come before the accident does.
    let timeout = Duration::from_secs(if accident.expect == "timeout" { 1 } else { 10 });
    let builder = support::builder(backend).timeout(timeout).memory_mb(256);
    let mut sandbox =
        builder.configure(|config| config.max_tool_calls = 100).start().await.unwrap();
    sandbox.run("keep = [1, 2, 3]").await.unwrap();

    let repeated = accident.repeat.iter().map(|(piece, times)| piece.repeat(*times));
    let code: String = repeated.chain([accident.code]).collect();
    let (outcome, state, message) = match sandbox.run(&code).await {
        Ok(done) => ("ok".into(), done.state, String::new()),
        Err(Error::Interpreter(error)) => (error.kind.to_string(), error.state, error.message),
        Err(error) => panic!("{error}"),
    };
    assert_eq!(outcome, accident.expect, "{message}");

    let after = sandbox.run("print(sum(keep))").await;
    if state == State::Lost {
        assert!(accident.may_lose_state && !support::rolls_back(backend), "{message}");
        assert_eq!(support::failure(after).type_name, "NameError");
    } else {
        assert_eq!(after.unwrap().logs, "6\n");
    }
    sandbox.cleanup().await.unwrap();
}
