//! Seeded property tests: values cross exactly, and nothing that a guest or a model sends hurts
//! the host.

mod support;

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use num_bigint::BigInt;
use pinfold::{
    Backend, Error, Fault, Frame, FrameKind, Object, RemotePythonExecutor, SandboxError, State,
    Value, ValueError, Workspace,
};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

const LIMIT: usize = 1 << 20;

fn samples<S: Strategy>(strategy: &S, count: usize) -> Vec<S::Value> {
    let mut runner = TestRunner::deterministic();
    (0..count).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect()
}

fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::None),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-70_000..70_000).prop_map(Value::from),
        vec(any::<u8>(), 0..300).prop_map(|digits| BigInt::from_signed_bytes_le(&digits).into()),
        any::<f64>().prop_map(Value::from),
        vec(any::<char>(), 0..100).prop_map(|text| String::from_iter(text).into()),
        vec(any::<u8>(), 0..300).prop_map(Value::bytes),
        Just(Value::SurrogateStr(b"a\xed\xa0\x80".to_vec())),
        any::<i64>().prop_map(|item| Value::FrozenSet(vec![item.into()])),
        any::<(f64, f64)>().prop_map(|(real, imag)| Object::Complex { real, imag }.into()),
    ];
    leaf.prop_recursive(5, 60, 8, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..8).prop_map(Value::List),
            vec(inner.clone(), 0..8).prop_map(Value::Tuple),
            btree_map("[a-c]{0,2}", inner.clone(), 0..8).prop_map(Value::dict),
            btree_map(any::<i64>(), inner.clone(), 0..4).prop_map(Value::dict),
            vec(inner, 0..4).prop_map(|items| Object::Deque { items, maxlen: None }.into()),
        ]
    })
}

/// A real message with a few bytes changed, or a soup of opcodes. Both get far into the decoder.
fn hostile_bytes() -> impl Strategy<Value = Bytes> {
    let damaged =
        (value(), vec(any::<(prop::sample::Index, u8)>(), 0..4)).prop_map(|(value, edits)| {
            let mut body = value.encode(LIMIT).unwrap().to_vec();
            for (at, byte) in edits {
                *at.get_mut(&mut body) = byte;
            }
            body
        });
    let soup =
        vec(select(&b"](}\x8f)\x94\x94hh\x00\x01\x02NKaesu\x85\x86t\x90\x91R\x82\xf0."[..]), 0..60);
    prop_oneof![damaged, soup, vec(any::<u8>(), 0..60)].prop_map(Bytes::from)
}

support::on_every_backend!(values_cross_exactly);

async fn values_cross_exactly(backend: Backend) {
    let mut sandbox = support::start(backend).await;
    for value in samples(&value(), 300) {
        sandbox.send_variables([("value", value.clone())]).await.unwrap();
        assert_eq!(sandbox.run("echo(value)").await.unwrap().output, value);
    }
}

#[test]
fn any_bytes_decode_to_a_printable_value_or_an_error() {
    let decoded: Vec<_> = samples(&hostile_bytes(), 20_000)
        .iter()
        .filter_map(|body| Value::decode(body, LIMIT).ok())
        .collect();
    assert!(decoded.len() > 1000);
    for value in decoded {
        assert!(!value.repr().is_empty());
        serde_json::from_str::<&serde_json::value::RawValue>(&value.to_json()).unwrap();
    }
}

#[test]
fn small_inputs_cannot_expand_past_the_limit() {
    // Each level is a pair of the level before.
    let doubling: Vec<u8> = (0..100).flat_map(|level| [b'h', level, 0x86, 0x94]).collect();
    let decode = |parts: &[&[u8]]| Value::decode(&parts.concat().into(), LIMIT);
    assert_eq!(decode(&[b"N\x94", &doubling, b"."]), Err(ValueError::TooLarge(LIMIT)));
    assert_eq!(decode(&[&vec![b']'; LIMIT], b"."]), Err(ValueError::TooLarge(LIMIT)));
    assert_eq!(decode(&[&vec![b'('; LIMIT], b"."]), Err(ValueError::TooDeep));
    assert_eq!(decode(&[b"N", &vec![0x85; 20_000], b"."]), Err(ValueError::TooDeep));
    assert!(decode(&[b"\x96", &u64::MAX.to_le_bytes(), b"."]).is_err());
    // A real pickle, which would call `builtins.print`.
    assert!(decode(&[b"\x80\x05\x8c\x08builtins\x8c\x05print\x93)R."]).is_err());
}

/// A kernel that answers its first request properly, and then sends whatever it was given.
struct Hostile {
    frames: VecDeque<Frame>,
    workspace: Arc<dyn Workspace>,
}

#[async_trait]
impl RemotePythonExecutor for Hostile {
    fn name(&self) -> &'static str {
        "hostile"
    }

    fn workspace(&self) -> Arc<dyn Workspace> {
        Arc::clone(&self.workspace)
    }

    async fn send(&mut self, _: Frame) -> Result<(), Fault> {
        Ok(())
    }

    async fn receive(&mut self) -> Result<Frame, Fault> {
        self.frames.pop_front().ok_or(Fault::Crashed("it ran dry".into()))
    }

    fn interrupt(&mut self) {}

    async fn recover(&mut self) -> Result<State, SandboxError> {
        Ok(State::RolledBack)
    }

    async fn cleanup(&mut self) -> Result<(), SandboxError> {
        Ok(())
    }
}

#[tokio::test]
async fn any_frames_end_in_a_result_or_an_interpreter_error() {
    let kind = (2..8_u8).prop_map(|number| FrameKind::from_kernel(number).unwrap());
    let text = |text: &str| Value::from(text);
    let failure = (select(&["syntax", "memory", "policy"][..]), any::<u8>(), any::<u64>())
        .prop_map(move |(kind, line, column)| {
            let fields = vec![
                text(kind),
                text("E"),
                text("m"),
                i64::from(line % 4).into(),
                column.into(),
                text(""),
            ];
            Value::Tuple(fields).encode(LIMIT).unwrap()
        });
    let frame = (kind, 0..3_u32, prop_oneof![hostile_bytes(), failure])
        .prop_map(|(kind, call, body)| Frame { kind, call, body });
    let workspace = support::start(Backend::Wasm).await.workspace();
    for frames in samples(&vec(frame, 0..6), 2000) {
        let set_up = std::iter::once(Frame::new(FrameKind::Done, "N."));
        let kernel =
            Hostile { frames: set_up.chain(frames).collect(), workspace: Arc::clone(&workspace) };
        let mut sandbox = support::builder(Backend::Auto).start_on(kernel).await.unwrap();
        assert!(matches!(sandbox.run("é = 1\né").await, Ok(_) | Err(Error::Interpreter(_))));
    }
}

#[test]
fn no_repetition_in_source_overflows_the_hosts_stack() {
    const TOKENS: &[&str] = &[
        "(", ")", "[", "]", "{", "}", "-", "not ", "a", "1", ".a", "+", "**", "*", ",", ":", "=",
        ";", "\n", " ", "lambda ", " if ", " else ", " for ", " in ", "await ", "yield ", "f'{",
        "'", "if a:", "match a:", "case ", "del ", "@", "\\\n", "$", "with ", "async ", "type ",
        "print ", ":=", "|", " as ",
    ];
    support::on_small_stack(async || {
        let mut sandbox = support::start(Backend::Wasm).await;
        for (tokens, times) in
            samples(&(vec(select(TOKENS), 1..5), select(&[150, 1500, 4900, 20_000][..])), 1500)
        {
            let outcome = sandbox.run(&(tokens.concat().repeat(times) + "a")).await;
            assert!(matches!(outcome, Ok(_) | Err(Error::Interpreter(_))), "{tokens:?}");
        }
    });
}
