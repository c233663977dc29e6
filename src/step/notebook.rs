//! Turns a notebook's cell, which may be indented and hold IPython's escapes, into Python.

use ruff_python_ast::statement_visitor::{self, StatementVisitor};
use ruff_python_ast::{IpyEscapeKind, Mod, Stmt, StmtIpyEscapeCommand};
use ruff_python_parser::Mode;

use super::nesting;
use crate::Value;

/// Options of `pip install` that ask for nothing that Pinfold's installer does not do anyway.
const HARMLESS_OPTIONS: &[&str] = &[
    "-q",
    "-qq",
    "-qU",
    "-U",
    "--disable-pip-version-check",
    "--no-cache-dir",
    "--quiet",
    "--upgrade",
    "--user",
];

/// Magics whose effect a cell has without them.
const NEEDLESS_MAGICS: &[&str] = &["autoreload", "config", "load_ext", "matplotlib"];

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Cell {
    pub(crate) code: String,
    /// What its `pip install` lines ask for. They are installed before any of it runs.
    pub(crate) requirements: Vec<String>,
    /// Whether it ends in `;`, which hides its value.
    pub(crate) quiet: bool,
}

impl Cell {
    /// The error names an escape that is not supported.
    pub(crate) fn read(source: &str) -> Result<Self, String> {
        let mut cell = Self { code: dedent(&super::normalize(source)), ..Self::default() };
        cell.quiet = cell.code.trim_end().ends_with(';');
        let (written, mut copied) = (std::mem::take(&mut cell.code), 0);
        for escape in escapes(&written) {
            let (start, end) = (escape.range.start().to_usize(), escape.range.end().to_usize());
            let replacement = cell.translate(escape.kind, &escape.value)?;
            // Line numbers stay true where an escape goes on over several lines.
            let continued = "\n".repeat(written[start..end].matches('\n').count());
            cell.code.extend([&written[copied..start], &replacement, &continued]);
            copied = end;
        }
        cell.code += &written[copied..];
        Ok(cell)
    }

    fn translate(&mut self, kind: IpyEscapeKind, line: &str) -> Result<String, String> {
        let words = shlex::split(line).unwrap_or_default();
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let literal = |text: &str| Value::from(text).repr();
        let (is_shell, is_magic) = (kind == IpyEscapeKind::Shell, kind == IpyEscapeKind::Magic);
        match words[..] {
            ["pip" | "pip3", "install", ref rest @ ..]
            | ["uv", "pip", "install", ref rest @ ..]
            | [_, "-m", "pip", "install", ref rest @ ..]
                if is_shell || is_magic =>
            {
                let requirements = rest.iter().filter(|word| !HARMLESS_OPTIONS.contains(word));
                self.requirements.extend(requirements.map(ToString::to_string));
                Ok("pass".into())
            }
            _ if is_shell => Ok(format!(
                "__import__('pinfold_kernel.notebook').notebook.shell({}, globals())",
                literal(line)
            )),
            ["cd", folder] if is_magic => {
                Ok(format!("__import__('os').chdir({})", literal(folder)))
            }
            [name, ..] if is_magic && NEEDLESS_MAGICS.contains(&name) => Ok("pass".into()),
            _ => Err(format!(
                "`{kind}{:.100}` is not supported; cells take `!command`, `%pip install` and `%cd`",
                line.lines().next().unwrap_or_default()
            )),
        }
    }
}

/// Takes the first line's indentation off each line that has it, as IPython does.
fn dedent(source: &str) -> String {
    let first = source.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    let indent = &first[..first.len() - first.trim_start_matches([' ', '\t']).len()];
    source.split_inclusive('\n').map(|line| line.strip_prefix(indent).unwrap_or(line)).collect()
}

/// None if the cell does not parse, which the kernel will then explain.
fn escapes(source: &str) -> Vec<StmtIpyEscapeCommand> {
    struct Finder(Vec<StmtIpyEscapeCommand>);
    impl StatementVisitor<'_> for Finder {
        fn visit_stmt(&mut self, statement: &Stmt) {
            self.0.extend(statement.as_ipy_escape_command_stmt().cloned());
            statement_visitor::walk_stmt(self, statement);
        }
    }

    let mut finder = Finder(Vec::new());
    if source.lines().any(|line| line.trim_start().starts_with(['!', '%']))
        && let Ok(stack) = nesting::stack_needed(source, Mode::Ipython)
    {
        stacker::maybe_grow(stack, stack, || {
            let parsed = ruff_python_parser::parse(source, Mode::Ipython.into());
            if let Ok(Mod::Module(module)) = parsed.map(ruff_python_parser::Parsed::into_syntax) {
                finder.visit_body(&module.body);
            }
        });
    }
    finder.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_become_python_and_strings_stay_as_they_are() {
        let cell = Cell::read("\n  text = '''\n  !pip install no\n  '''\n  if text:\n      %pip install -q 'a>=1' b\n").unwrap();
        assert_eq!(cell.code, "\ntext = '''\n!pip install no\n'''\nif text:\n    pass\n");
        assert_eq!(cell.requirements, ["a>=1", "b"]);
        assert!(Cell::read("%timeit 1").unwrap_err().contains("`%timeit 1` is not supported"));
    }
}
