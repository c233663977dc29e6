//! Applies the config's rules.

use std::collections::BTreeMap;

use super::{Ledger, Proposal, Verdict};
use crate::tool::{CALL_METHOD, FINAL_ANSWER};
use crate::value::with_stack_for_nesting;
use crate::{Rule, SandboxError, Severity, Tool, Value};

/// What a rule makes of a call. It counts a refusal in the ledger.
pub(crate) fn judge(
    (place, rule): (usize, &Rule),
    call: &Proposal<'_>,
    ledger: &mut Ledger,
) -> Verdict {
    let Some(reason) = (rule.tool == call.tool).then(|| breach(rule, call, ledger)).flatten()
    else {
        return Verdict::Allow;
    };
    if rule.severity == Severity::Record {
        return Verdict::Record { rule: rule.name().into() };
    }
    let key = rule.name.clone().unwrap_or_else(|| format!("{} {place}", rule.tool));
    let refusals = ledger.refusals.entry(key).or_default();
    *refusals = refusals.saturating_add(1);
    if rule.severity == Severity::Stop || rule.attempts.is_some_and(|limit| *refusals > limit) {
        Verdict::stop(rule.name(), reason)
    } else {
        Verdict::block(rule.name(), reason)
    }
}

/// How the call breaks the rule, in words that tell the model what to do.
fn breach(rule: &Rule, call: &Proposal<'_>, ledger: &Ledger) -> Option<String> {
    let tally = |tool: &str| ledger.tools.get(tool).copied().unwrap_or_default();
    if let Some(first) = rule.after.as_ref().filter(|first| tally(first).returned == 0) {
        return Some(format!("call `{first}` first"));
    } else if let Some(limit) = rule.max_calls.filter(|&limit| tally(call.tool).started >= limit) {
        return Some(format!("it may be called {limit} times, and has been"));
    }
    let is_unnamed = |name: &str| name.starts_with(|c: char| c.is_ascii_digit());
    let (subject, wanted) = match &rule.argument {
        Some(name) => (format!("`{name}`"), Some(name)),
        None => ("each argument".into(), None),
    };
    if let Some(name) = wanted
        && !call.signature.has(name)
        && call.argument(name).is_none()
        && call.arguments.iter().any(|(name, _)| is_unnamed(name))
    {
        return Some(format!("pass {subject} by keyword"));
    }
    let arguments =
        call.arguments.iter().filter(|(name, _)| wanted.is_none_or(|each| each == name));
    let any_text = |matches: &dyn Fn(&str) -> bool| {
        with_stack_for_nesting(|| arguments.clone().any(|(_, value)| has_text(value, matches)))
    };
    if let Some(pattern) = &rule.require
        && any_text(&|text| !pattern.whole.is_match(text))
    {
        return Some(format!("{subject} must match the pattern {}", pattern.anywhere));
    }
    let pattern = rule.forbid.as_ref()?;
    any_text(&|text| pattern.anywhere.is_match(text))
        .then(|| format!("{subject} must not contain the pattern {}", pattern.anywhere))
}

/// Whether any text or number in the value, at any depth, matches.
fn has_text(value: &Value, matches: &dyn Fn(&str) -> bool) -> bool {
    let any = |items: &[Value]| items.iter().any(|item| has_text(item, matches));
    match value {
        Value::None => false,
        Value::Str(text) => matches(text),
        Value::SurrogateStr(text) => matches(&String::from_utf8_lossy(text)),
        Value::Bytes(data) | Value::ByteArray(data) => matches(&String::from_utf8_lossy(data)),
        Value::List(items) | Value::Tuple(items) | Value::Set(items) | Value::FrozenSet(items) => {
            any(items)
        }
        Value::Dict(items) => {
            items.iter().any(|(k, v)| has_text(k, matches) || has_text(v, matches))
        }
        // A path or a date is its text, and a record or a deque is what it holds.
        Value::Object(object) => match serde_json::Value::from(value) {
            serde_json::Value::String(text) => matches(&text),
            _ => any(&(**object).clone().into_parts().1),
        },
        scalar => matches(&scalar.repr()),
    }
}

/// Refuses a misspelt name, with which a rule would guard nothing. A rule for a tool that this
/// sandbox simply lacks is fine: tools may come later, and agents may share a config.
pub(crate) fn check_names(
    rules: &[Rule],
    tools: &BTreeMap<String, Tool>,
) -> Result<(), SandboxError> {
    for rule in rules {
        let refuse =
            |problem| Err(SandboxError::Config(format!("the rule `{}` {problem}", rule.name())));
        let names = tools.keys().map(String::as_str).filter(|&name| name != CALL_METHOD);
        let names = names.chain([FINAL_ANSWER]);
        for given in [&rule.tool].into_iter().chain(&rule.after) {
            let is_near = |name: &&str| {
                strsim::damerau_levenshtein(&name.to_lowercase(), &given.to_lowercase()) <= 1
            };
            if !names.clone().any(|name| name == given)
                && let Some(nearest) = names.clone().find(is_near)
            {
                return refuse(format!("names no tool; did you mean `{nearest}`?"));
            }
        }
        if let (Some(argument), Some(Tool { signature, .. })) =
            (&rule.argument, tools.get(&rule.tool))
            && !signature.has(argument)
            && !signature.is_open()
        {
            let (tool, names) = (&rule.tool, signature.names.join(", "));
            return refuse(format!("names no parameter of `{tool}({names})`"));
        }
    }
    Ok(())
}
