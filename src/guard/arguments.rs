//! Names the arguments of a call, however the code has passed them.

use std::borrow::Cow;

use crate::tool::CALL_METHOD;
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
}

impl<'a> Proposal<'a> {
    pub(crate) fn new(step: u64, call: &'a ToolCall, parameters: &'a [String]) -> Self {
        let (tool, args, parameters) = match &call.args[..] {
            [Value::Object(handle), Value::Str(method), args @ ..]
                if call.name == CALL_METHOD && exposes(handle, method) =>
            {
                (&**method, args, &[][..])
            }
            args => (&*call.name, args, parameters),
        };
        let name = |index: usize| {
            parameters.get(index).map_or_else(|| index.to_string().into(), Cow::from)
        };
        let positional = args.iter().enumerate().map(|(index, value)| (name(index), value));
        let keywords = call.kwargs.iter().map(|(name, value)| (name.into(), value));
        let mut arguments: Vec<_> = positional.chain(keywords).collect();
        // smolagents' tools take a sole dict of their parameters as keywords.
        if let ([Value::Dict(items)], []) = (args, &call.kwargs[..]) {
            let named = items.iter().map(|(key, value)| {
                Some((parameters.iter().find(|name| Some(&***name) == key.as_str())?.into(), value))
            });
            let named: Option<Vec<_>> = named.collect();
            arguments.extend(named.unwrap_or_default());
        }
        Self { step, tool, arguments }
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
