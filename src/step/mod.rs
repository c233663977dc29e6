//! Reads a step on the host, where that is fast and the guest cannot interfere.
//!
//! The step is rewritten by inserting text within its lines, so that line numbers stay true.

mod edits;
mod nesting;
#[cfg(feature = "daemon")]
pub(crate) mod notebook;
mod rules;
mod value;

use std::borrow::Cow;
use std::ops::Range;

use ruff_python_ast::Stmt;
use ruff_python_ast::visitor::Visitor;
use ruff_text_size::Ranged;

use self::edits::Edits;
pub(crate) use self::rules::{HIDDEN_ATTRIBUTES, Rules, Violation};
use crate::Dialect;

/// A step that parsed and breaks no rule.
#[derive(Debug, Default)]
pub(crate) struct Step {
    /// The code for the kernel to run.
    pub(crate) rewritten: String,
    /// Whether it leaves functions or generators behind, whose source may be needed later.
    pub(crate) defines_code: bool,
    /// Whether its value comes from a statement, and so is only there to be shown.
    pub(crate) implicit_value: bool,
    statements: Vec<Range<usize>>,
}

/// Why a step must not run as it is.
#[derive(Debug)]
pub(crate) enum Rejection {
    /// It is nested too deeply to give to any parser.
    TooDeep,
    /// It did not parse. CPython has the last word on that.
    Unparsed(String),
    /// It breaks a rule, in the top-level statement at this place.
    Policy(Violation, Range<usize>),
}

/// The source as Python reads a file: with no BOM, and any line ending as `\n`.
pub(crate) fn normalize(source: &str) -> Cow<'_, str> {
    let source = source.strip_prefix('\u{feff}').unwrap_or(source);
    if source.contains('\r') {
        source.replace("\r\n", "\n").replace('\r', "\n").into()
    } else {
        source.into()
    }
}

/// Whether code can refer to something by this name.
pub(crate) fn is_identifier(name: &str) -> bool {
    use ruff_python_parser::{Mode, lexer};
    let mut tokens = lexer::lex(name, Mode::Expression);
    let first = tokens.next_token();
    (first == ruff_python_ast::token::TokenKind::Name || first.is_soft_keyword())
        && !name.contains(|c: char| c.is_whitespace() || (c.is_ascii_punctuation() && c != '_'))
        && matches!(tokens.next_token(), end if end.is_any_newline() || end.is_eof())
}

impl Step {
    pub(crate) fn analyze(
        source: &str,
        rules: Rules<'_>,
        dialect: Dialect,
    ) -> Result<Self, Rejection> {
        let stack = nesting::stack_needed(source, ruff_python_parser::Mode::Module)?;
        stacker::maybe_grow(stack, stack, || {
            let parsed = ruff_python_parser::parse_module(source)
                .map_err(|error| Rejection::Unparsed(error.error.to_string()))?;
            let body = parsed.suite();

            let mut edits = Edits::default();
            let implicit_value = value::capture(source, body, dialect, &mut edits);
            let mut walk = rules::Walk::new(rules, &mut edits);
            for statement in body {
                walk.visit_stmt(statement);
                if let Some(violation) = walk.violation.take() {
                    return Err(Rejection::Policy(violation, span(statement)));
                }
            }
            Ok(Self {
                defines_code: walk.defines_code,
                implicit_value,
                rewritten: edits.apply(source),
                statements: body.iter().map(span).collect(),
            })
        })
    }

    /// A step that only CPython could parse. It runs as written, and has no value.
    pub(crate) fn verbatim(source: &str) -> Self {
        Self { rewritten: source.into(), defines_code: true, ..Self::default() }
    }

    /// The top-level statements on a line, which counts from 1.
    pub(crate) fn statement_at(&self, source: &str, line: usize) -> Option<Range<usize>> {
        let mut lines = source.split_inclusive('\n');
        let start: usize = lines.by_ref().take(line.checked_sub(1)?).map(str::len).sum();
        let text = lines.next()?;
        let mut on_line = self
            .statements
            .iter()
            .filter(|span| span.start < start + text.len() && start < span.end);
        let Some(first) = on_line.next() else {
            let indent = text.len() - text.trim_start().len();
            return Some(start + indent..start + indent + text.trim().len());
        };
        Some(first.start..on_line.next_back().unwrap_or(first).end)
    }
}

fn span(statement: &Stmt) -> Range<usize> {
    statement.range().into()
}
