//! Makes a step store its value where the kernel will look for it.

use ruff_python_ast::helpers::any_over_expr;
use ruff_python_ast::{Expr, Stmt, StmtAnnAssign, StmtAugAssign, StmtClassDef, StmtFunctionDef};
use ruff_text_size::{Ranged, TextSize};

use super::edits::Edits;
use crate::Dialect;

/// The globals that `kernels/pinfold_kernel/protocol.py` calls `OUTPUT` and `CANDIDATE`.
const OUTPUT: &str = "_pinfold_output";
const CANDIDATE: &str = "_pinfold_candidate";

/// Returns whether the value is that of a statement, not of a trailing expression.
pub(super) fn capture(source: &str, body: &[Stmt], dialect: Dialect, edits: &mut Edits) -> bool {
    let Some(last) = body.last() else { return false };
    let implicit = !last.is_expr_stmt();
    if implicit && dialect == Dialect::Python {
        return false;
    }
    match last {
        Stmt::FunctionDef(StmtFunctionDef { name, .. })
        | Stmt::ClassDef(StmtClassDef { name, .. }) => {
            edits.insert(TextSize::of(source), format!("\n{OUTPUT} = {name}"));
        }
        _ => Capture { source, edits }.statement(last, false),
    }
    implicit
}

struct Capture<'a> {
    source: &'a str,
    edits: &'a mut Edits,
}

impl Capture<'_> {
    /// With `unless_none`, a value of `None` leaves the one before it in place.
    fn statement(&mut self, statement: &Stmt, unless_none: bool) {
        let name = if unless_none { CANDIDATE } else { OUTPUT };
        match statement {
            Stmt::Expr(_) | Stmt::Assign(_) => {
                self.edits.insert(statement.start(), format!("{name} = "));
            }
            Stmt::AnnAssign(StmtAnnAssign { target, value: Some(_), .. })
            | Stmt::AugAssign(StmtAugAssign { target, .. }) => {
                let text = &self.source[target.range()];
                if text.contains('\n') || !is_pure(target) {
                    return;
                }
                self.edits.insert(statement.end(), format!("; {name} = {text}"));
            }
            // An `if` gives the last value of its branch that is not `None`.
            Stmt::If(choice) => {
                let others = choice.elif_else_clauses.iter().flat_map(|clause| &clause.body);
                return choice
                    .body
                    .iter()
                    .chain(others)
                    .for_each(|each| self.statement(each, true));
            }
            Stmt::For(repeat) => {
                return repeat.body.last().map_or((), |last| self.statement(last, unless_none));
            }
            _ => return,
        }
        if unless_none {
            let keep = format!("; {OUTPUT} = {OUTPUT} if {CANDIDATE} is None else {CANDIDATE}");
            self.edits.insert(statement.end(), keep);
        }
    }
}

/// Whether evaluating an assignment's target a second time calls nothing.
fn is_pure(target: &Expr) -> bool {
    !any_over_expr(target, &|part| matches!(part, Expr::Call(_) | Expr::Await(_) | Expr::Named(_)))
}
