//! Names the arguments of a call, however the code has passed them.

use std::borrow::Cow;

use crate::tool::{CALL_METHOD, Signature};
use crate::{ToolCall, Value};

/// A tool call that has not run yet.
#[derive(Debug)]
#[non_exhaustive]
pub struct Proposal<'a> {
    /// The number of the step that makes it.
    pub step: u64,
    /// The tool's name, or the name of a handle's method.
    pub tool: &'a str,
    /// Each argument with its parameter's name, or with its position where that is not known.
    pub arguments: Vec<(Cow<'a, str>, &'a Value)>,
    pub(super) signature: &'a Signature,
}

impl<'a> Proposal<'a> {
    pub(crate) fn new(step: u64, call: &'a ToolCall, signature: &'a Signature) -> Self {
        let (tool, args) = match &call.args[..] {
            [Value::Object(handle), Value::Str(method), args @ ..]
                if call.name == CALL_METHOD && exposes(handle, method) =>
            {
                (&**method, args)
            }
            args => (&*call.name, args),
        };
        let arguments = signature.unpack(call).unwrap_or_else(|| {
            let mut names = signature.names.iter().take_while(|name| !name.starts_with('*')).fuse();
            let positional = args.iter().enumerate().map(|(index, value)| {
                (names.next().map_or_else(|| index.to_string().into(), Cow::from), value)
            });
            positional.chain(call.kwargs.iter().map(|(name, value)| (name.into(), value))).collect()
        });
        Self { step, tool, arguments, signature }
    }

    /// The argument for this parameter.
    pub fn argument(&self, name: &str) -> Option<&'a Value> {
        self.arguments.iter().rev().find(|(each, _)| each == name).map(|&(_, value)| value)
    }
}

/// The handle is the sandbox's word. It only bounds the name: the host checks the method later.
fn exposes(handle: &crate::Object, method: &str) -> bool {
    matches!(handle, crate::Object::Handle { .. }) && method.len() <= 100
}
