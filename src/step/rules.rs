//! One walk over a step that protects tools' names, applies the static `authorized_imports`
//! rules, and makes sure that `final_answer` is reached and cannot be caught.

use std::collections::BTreeSet;

use ruff_python_ast::helpers::any_over_expr;
use ruff_python_ast::visitor::{self, Visitor};
use ruff_python_ast::{
    Alias, Comprehension, ExceptHandler, Expr, ExprContext, Identifier, Parameters, Pattern, Stmt,
    StmtTry,
};
use ruff_text_size::{Ranged, TextSize};

use super::edits::Edits;

/// The ways from an ordinary object to classes, frames and modules that were not authorized.
pub(crate) const HIDDEN_ATTRIBUTES: &[&str] = &[
    "__base__",
    "__bases__",
    "__builtins__",
    "__class__",
    "__closure__",
    "__code__",
    "__dict__",
    "__func__",
    "__getattribute__",
    "__globals__",
    "__import__",
    "__loader__",
    "__mro__",
    "__reduce__",
    "__reduce_ex__",
    "__self__",
    "__spec__",
    "__subclasses__",
    "f_builtins",
    "f_globals",
];
const HIDDEN_NAMES: &[&str] = &["__builtins__", "__import__", "__loader__"];

/// Makes `final_answer` into the builtin that the kernel calls `FINAL_ANSWER`.
const FINAL_ANSWER_PREFIX: &str = "_pinfold_";

#[derive(Clone, Copy)]
pub(crate) struct Rules<'a> {
    /// The names that the step may not rebind.
    pub(crate) tools: &'a BTreeSet<String>,
    /// Whether `authorized_imports` is set.
    pub(crate) restricted: bool,
    /// Whether `final_answer` means anything. In a notebook's cell it does not.
    pub(crate) final_answer: bool,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Violation {
    #[error("Cannot assign to name '{0}': doing this would erase the existing tool!")]
    RebindsTool(String),
    #[error("Forbidden access to dunder attribute: {0}")]
    HiddenAttribute(String),
    #[error("Forbidden access to name: {0}")]
    HiddenName(String),
}

/// A function, a class or a comprehension's targets.
#[derive(Default)]
struct Scope<'a> {
    declared_global: Vec<&'a str>,
    has_final_answer_parameter: bool,
}

pub(super) struct Walk<'a> {
    rules: Rules<'a>,
    edits: &'a mut Edits,
    scopes: Vec<Scope<'a>>,
    pub(super) violation: Option<Violation>,
    pub(super) defines_code: bool,
}

impl<'a> Walk<'a> {
    pub(super) fn new(rules: Rules<'a>, edits: &'a mut Edits) -> Self {
        Self { rules, edits, scopes: Vec::new(), violation: None, defines_code: false }
    }

    fn bind(&mut self, name: &str) {
        let global = self.scopes.last().is_none_or(|scope| scope.declared_global.contains(&name));
        if global && self.rules.tools.contains(name) {
            self.violation.get_or_insert_with(|| Violation::RebindsTool(name.into()));
        }
    }

    fn scoped(&mut self, parameters: Option<&Parameters>, walk: impl FnOnce(&mut Self)) {
        let has_final_answer_parameter = parameters.is_some_and(|all| all.includes("final_answer"));
        self.scopes.push(Scope { has_final_answer_parameter, ..Scope::default() });
        walk(self);
        self.scopes.pop();
    }

    /// A handler that could catch the end of the step gets a type that matches nothing by then.
    fn let_stop_through(&mut self, statement: &StmtTry) {
        let catches_exit = |part: &Expr| {
            part.as_name_expr()
                .is_some_and(|name| matches!(&*name.id, "BaseException" | "SystemExit"))
        };
        for (index, ExceptHandler::ExceptHandler(handler)) in statement.handlers.iter().enumerate()
        {
            match &handler.type_ {
                Some(caught) if any_over_expr(caught, &catches_exit) => {
                    self.edits.insert(caught.start(), "_pinfold_unless_stopping((");
                    self.edits.insert(caught.end(), "))");
                }
                // Anywhere else it is a syntax error, which must stay one.
                None if index + 1 == statement.handlers.len() && !statement.is_star => {
                    let after_keyword = handler.start() + TextSize::of("except");
                    self.edits.insert(after_keyword, " _pinfold_unless_stopping()");
                }
                _ => {}
            }
        }
    }
}

impl<'a> Visitor<'a> for Walk<'a> {
    fn visit_stmt(&mut self, statement: &'a Stmt) {
        let (name, parameters) = match statement {
            Stmt::FunctionDef(function) => (&function.name, Some(&*function.parameters)),
            Stmt::ClassDef(class) => (&class.name, None),
            _ => {
                match (statement, self.scopes.last_mut()) {
                    (Stmt::Global(global), Some(scope)) => {
                        scope.declared_global.extend(global.names.iter().map(Identifier::as_str));
                    }
                    (Stmt::Try(statement), _) => self.let_stop_through(statement),
                    _ => {}
                }
                return visitor::walk_stmt(self, statement);
            }
        };
        self.defines_code = true;
        self.bind(name);
        self.scoped(parameters, |walk| visitor::walk_stmt(walk, statement));
    }

    fn visit_expr(&mut self, expression: &'a Expr) {
        match expression {
            Expr::Name(name) if name.ctx != ExprContext::Load => self.bind(&name.id),
            Expr::Name(name) if self.rules.restricted && HIDDEN_NAMES.contains(&&*name.id) => {
                self.violation.get_or_insert_with(|| Violation::HiddenName(name.id.to_string()));
            }
            Expr::Attribute(access) if self.rules.restricted => {
                // `x.__class__.__name__` is an everyday idiom, and leads nowhere.
                if let ("__name__" | "__qualname__", Expr::Attribute(inner)) =
                    (&*access.attr, &*access.value)
                    && &inner.attr == "__class__"
                {
                    return self.visit_expr(&inner.value);
                }
                if HIDDEN_ATTRIBUTES.contains(&&*access.attr) {
                    let name = access.attr.to_string();
                    self.violation.get_or_insert(Violation::HiddenAttribute(name));
                }
            }
            // The call reaches the tool even if the code has a variable of the same name.
            Expr::Call(call)
                if self.rules.final_answer
                    && call.func.as_name_expr().is_some_and(|name| name.id == "final_answer")
                    && !self.scopes.iter().any(|scope| scope.has_final_answer_parameter) =>
            {
                self.edits.insert(call.func.start(), FINAL_ANSWER_PREFIX);
            }
            Expr::Lambda(lambda) => {
                self.defines_code = true;
                let parameters = lambda.parameters.as_deref();
                return self.scoped(parameters, |walk| visitor::walk_expr(walk, expression));
            }
            Expr::Generator(_) => self.defines_code = true,
            _ => {}
        }
        visitor::walk_expr(self, expression);
    }

    fn visit_comprehension(&mut self, comprehension: &'a Comprehension) {
        self.scoped(None, |walk| walk.visit_expr(&comprehension.target));
        self.visit_expr(&comprehension.iter);
        comprehension.ifs.iter().for_each(|condition| self.visit_expr(condition));
    }

    fn visit_alias(&mut self, alias: &'a Alias) {
        let name = alias.asname.as_ref().unwrap_or(&alias.name);
        self.bind(name.split('.').next().unwrap_or(name));
    }

    fn visit_except_handler(&mut self, handler: &'a ExceptHandler) {
        let ExceptHandler::ExceptHandler(clause) = handler;
        clause.name.iter().for_each(|name| self.bind(name));
        visitor::walk_except_handler(self, handler);
    }

    fn visit_pattern(&mut self, pattern: &'a Pattern) {
        let captured = match pattern {
            Pattern::MatchAs(pattern) => &pattern.name,
            Pattern::MatchStar(pattern) => &pattern.name,
            Pattern::MatchMapping(pattern) => &pattern.rest,
            _ => &None,
        };
        if let Some(name) = captured {
            self.bind(name);
        }
        visitor::walk_pattern(self, pattern);
    }
}
