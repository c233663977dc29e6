//! A guard written in Python. It is called as a tool is, so it runs where tools do.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use pinfold::{CallOutcome, Guard, Tool, ToolCall, Value, Verdict};

/// `judge` is what `pinfold._guard.judge_with` returns.
pub(crate) fn guard(judge: Tool) -> Guard {
    // Python keeps a copy of the calls, and gets only those that are new or may have changed.
    let copied = Arc::new(AtomicUsize::new(0));
    Guard::new_async(move |call, earlier| {
        let first = copied.load(Ordering::Relaxed).min(earlier.len());
        let news = &earlier[first..];
        let settled =
            first + news.iter().take_while(|each| each.outcome != CallOutcome::Running).count();
        let arguments = call.arguments.iter().map(|(name, value)| (&**name, (*value).clone()));
        let news = Value::from(serde_json::to_value(news).unwrap_or_default());
        let args =
            vec![call.step.into(), call.tool.into(), Value::dict(arguments), first.into(), news];
        let (answer, copied) = (judge.call(ToolCall::new("guard", args)), Arc::clone(&copied));
        async move {
            // A guard that fails allows nothing.
            let verdict =
                answer.await.and_then(|answer| Ok(answer.to_serde::<(String, String, String)>()?));
            let (action, rule, reason) = match verdict {
                Ok(verdict) => verdict,
                Err(error) => {
                    return Verdict::stop("guard", format!("the guard failed with {error}"));
                }
            };
            copied.store(settled, Ordering::Relaxed);
            match &*action {
                "allow" => Verdict::Allow,
                "note" => Verdict::Record { rule },
                "block" => Verdict::block(rule, reason),
                _ => Verdict::stop(rule, reason),
            }
        }
    })
}
