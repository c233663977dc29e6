//! Host functions that code in a sandbox can call.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;

use crate::{Value, ValueError};

/// The tool that ends a step with its result.
pub(crate) const FINAL_ANSWER: &str = "final_answer";
/// The tool behind the methods of an [`Object::Handle`](crate::Object::Handle).
pub(crate) const CALL_METHOD: &str = "_pinfold_call_method";

/// What a tool gives back.
pub type ToolResult = Result<Value, ToolError>;

/// A function on the host. It keeps its closures and secrets; only arguments and results cross.
///
/// ```
/// use pinfold::Tool;
///
/// let add = Tool::new(|call| {
///     let (a, b): (i64, i64) = call.parse(&["a", "b"])?;
///     Ok((a + b).into())
/// });
/// ```
#[derive(Clone)]
pub struct Tool {
    function: Arc<dyn Fn(ToolCall) -> BoxFuture<'static, ToolResult> + Send + Sync>,
    pub(crate) doc: Option<String>,
    pub(crate) signature: Arc<Signature>,
}

impl Tool {
    /// A synchronous tool. It runs on the thread that polls the step, which waits for it.
    pub fn new(function: impl Fn(ToolCall) -> ToolResult + Send + Sync + 'static) -> Self {
        Self::new_async(move |call| std::future::ready(function(call)))
    }

    /// An asynchronous tool. Its future is dropped if the step is stopped first.
    pub fn new_async<F>(function: impl Fn(ToolCall) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ToolResult> + Send + 'static,
    {
        Self {
            function: Arc::new(move |call| function(call).boxed()),
            doc: None,
            signature: Arc::default(),
        }
    }

    /// Sets the tool's `__doc__` in the sandbox.
    #[must_use]
    pub fn with_doc(mut self, doc: impl Into<String>) -> Self {
        self.doc = Some(doc.into());
        self
    }

    /// Names its parameters, so that rules and the history can name its arguments. As in Python,
    /// those after `"*"` take only keywords, and `"**"` stands for any others.
    #[must_use]
    pub fn with_parameters(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Arc::make_mut(&mut self.signature).names = names.into_iter().map(Into::into).collect();
        self
    }

    /// Says that it takes a sole dict of its parameters as keywords, as smolagents' tools do.
    #[must_use]
    pub fn with_dict_as_keywords(mut self) -> Self {
        Arc::make_mut(&mut self.signature).takes_dict_as_keywords = true;
        self
    }

    /// Calls it directly.
    pub fn call(&self, call: ToolCall) -> BoxFuture<'static, ToolResult> {
        (self.function)(call)
    }
}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tool").field("doc", &self.doc).finish_non_exhaustive()
    }
}

/// What is known about a tool's parameters.
#[derive(Debug, Clone, Default)]
pub(crate) struct Signature {
    /// As [`Tool::with_parameters`] takes them.
    pub(crate) names: Vec<String>,
    pub(crate) takes_dict_as_keywords: bool,
}

impl Signature {
    pub(crate) fn has(&self, name: &str) -> bool {
        self.names.iter().any(|each| each == name)
    }

    /// Whether a call can have a keyword that is not among its names.
    pub(crate) fn is_open(&self) -> bool {
        self.names.is_empty() || self.has("**")
    }

    /// The dict that stands for a call's keywords.
    pub(crate) fn unpack<'a>(&self, call: &'a ToolCall) -> Option<Vec<(Cow<'a, str>, &'a Value)>> {
        let ([Value::Dict(items)], [], true) =
            (&call.args[..], &call.kwargs[..], self.takes_dict_as_keywords)
        else {
            return None;
        };
        let named = |(key, value): &'a (Value, Value)| {
            Some((key.as_str().filter(|key| self.has(key))?.into(), value))
        };
        items.iter().map(named).collect()
    }
}

/// One call of a tool, with the arguments as the code gave them.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The tool's name.
    pub name: String,
    /// The positional arguments.
    pub args: Vec<Value>,
    /// The keyword arguments.
    pub kwargs: Vec<(String, Value)>,
    /// Whether a secondary thread made the call, so that others may come while it runs.
    pub concurrent: bool,
}

impl ToolCall {
    /// A call with positional arguments only.
    pub fn new(name: impl Into<String>, args: Vec<Value>) -> Self {
        Self { name: name.into(), args, kwargs: Vec::new(), concurrent: false }
    }

    /// Matches the arguments to `parameters` as Python does, and raises its `TypeError` if they
    /// do not fit. A parameter whose name ends in `?` is optional, and defaults to `None`.
    pub fn bind<const N: usize>(self, parameters: &[&str; N]) -> Result<[Value; N], ToolError> {
        let misuse = |problem| ToolError::new("TypeError", format!("{}() {problem}", self.name));
        if self.args.len() > N {
            return Err(misuse(format!("takes {N} arguments but {} were given", self.args.len())));
        }
        let mut args = self.args.into_iter();
        let mut slots: [Option<Value>; N] = std::array::from_fn(|_| args.next());
        for (name, value) in self.kwargs {
            let index = parameters.iter().position(|each| each.trim_end_matches('?') == name);
            let index = index
                .ok_or_else(|| misuse(format!("got an unexpected keyword argument '{name}'")))?;
            if slots[index].replace(value).is_some() {
                return Err(misuse(format!("got multiple values for argument '{name}'")));
            }
        }
        match parameters.iter().zip(&slots).find(|(p, slot)| slot.is_none() && !p.ends_with('?')) {
            Some((name, _)) => Err(misuse(format!("missing required argument: '{name}'"))),
            None => Ok(slots.map(Option::unwrap_or_default)),
        }
    }

    /// [Binds](Self::bind) the arguments, then converts them to a tuple of Rust types.
    pub fn parse<T: DeserializeOwned, const N: usize>(
        self,
        parameters: &[&str; N],
    ) -> Result<T, ToolError> {
        Ok(Value::Tuple(self.bind(parameters)?.into()).to_serde()?)
    }
}

/// An exception that a tool raises in the sandbox.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{type_name}: {message}")]
pub struct ToolError {
    /// The name of the exception's type.
    pub type_name: String,
    /// The built-in exception that catches it. An unknown name stands for `Exception`.
    pub builtin: String,
    /// Its `str`.
    pub message: String,
    /// Its `args`.
    pub args: Vec<Value>,
}

impl ToolError {
    /// An exception of this type, such as `ValueError`.
    pub fn new(type_name: &str, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self {
            type_name: type_name.into(),
            builtin: type_name.into(),
            args: vec![message.as_str().into()],
            message,
        }
    }
}

impl From<ValueError> for ToolError {
    fn from(error: ValueError) -> Self {
        let wrong_type = matches!(error, ValueError::Invalid(_));
        Self::new(if wrong_type { "TypeError" } else { "ValueError" }, error)
    }
}

impl From<std::io::Error> for ToolError {
    fn from(error: std::io::Error) -> Self {
        Self::new("OSError", error)
    }
}
