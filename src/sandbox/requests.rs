//! Builds the requests that `kernels/pinfold_kernel/kernel.py` serves.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::step::HIDDEN_ATTRIBUTES;
use crate::{Config, Dialect, Tool, Value};

const MAX_BATCH: usize = 128;
const MAX_BATCHED_BYTES: usize = 4 << 10;

/// What smolagents authorizes besides the user's list.
const BASE_MODULES: &[&str] = &[
    "collections",
    "datetime",
    "itertools",
    "math",
    "queue",
    "random",
    "re",
    "stat",
    "statistics",
    "time",
    "unicodedata",
];

/// A call of one of the kernel's methods, with arguments that the host made and knows to be flat.
pub(super) fn request<const N: usize>(method: &str, arguments: [Value; N]) -> Bytes {
    let call = Value::Tuple([method.into()].into_iter().chain(arguments).collect());
    call.encode(usize::MAX).unwrap_or_default()
}

/// Whether [`request`] made this for that method. It does not decode the arguments.
#[cfg(feature = "daemon")]
pub(super) fn is_call_of(call: &[u8], method: &str) -> bool {
    // Two opcodes end the tuple and the message.
    let bare = request(method, []);
    call.starts_with(&bare[..bare.len() - 2])
}

/// One request that does what these do, in their order. It has no result.
pub(super) fn batch<'a>(requests: impl Iterator<Item = &'a Bytes>) -> Bytes {
    match &requests.collect::<Vec<_>>()[..] {
        [only] => Bytes::clone(only),
        many => {
            request("batch", [many.iter().map(|&each| each.clone()).collect::<Vec<_>>().into()])
        }
    }
}

/// Groups small requests, since each costs a round trip. A large one is not worth copying.
pub(super) fn batches<T>(items: &[T], request: impl Fn(&T) -> &Bytes) -> Vec<&[T]> {
    let is_small = |item: &T| request(item).len() <= MAX_BATCHED_BYTES;
    let runs = items.chunk_by(|a, b| is_small(a) && is_small(b));
    runs.flat_map(|run| run.chunks(MAX_BATCH)).collect()
}

pub(super) fn tools_request(globals: &BTreeSet<String>, tools: &BTreeMap<String, Tool>) -> Bytes {
    request("set_tools", [Value::dict(globals.iter().map(|name| (name, tools[name].doc.clone())))])
}

pub(super) fn configure_request(config: &Config) -> Bytes {
    let policy = config.authorized_imports.as_ref().map(|listed| {
        let modules = listed.iter().map(String::as_str).chain(BASE_MODULES.iter().copied());
        let modules: BTreeSet<_> = modules.collect();
        Value::Tuple(vec![Vec::from_iter(modules).into(), HIDDEN_ATTRIBUTES.to_vec().into()])
    });
    let (env, smolagents) = (Value::dict(&config.env), config.dialect == Dialect::Smolagents);
    request("configure", [env, policy.into(), smolagents.into(), config.allow_pickle.into()])
}

/// Whether [`configure_request`] would tell a new kernel nothing.
pub(super) fn suits_a_new_kernel(config: &Config) -> bool {
    config.env.is_empty()
        && config.authorized_imports.is_none()
        && config.dialect == Dialect::Python
        && !config.allow_pickle
}
