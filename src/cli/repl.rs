//! `pinfold repl`.

use std::io::{self, IsTerminal};

use ruff_python_ast::token::TokenKind as Token;
use ruff_python_parser::{LexicalErrorType, Mode, lexer};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::settings::Settings;
use super::{SUCCESS, terminal};
use crate::{Error, Result, SandboxBuilder, Value};

pub(super) async fn repl(settings: &Settings) -> Result<u8> {
    let mut sandbox = SandboxBuilder::new(settings.load()?).start().await?;
    let mut editor = DefaultEditor::new().map_err(io::Error::other)?;
    editor.bind_sequence(rustyline::KeyEvent::from('\t'), rustyline::Cmd::Insert(1, "    ".into()));
    if io::stdin().is_terminal() {
        let backend = sandbox.backend();
        terminal::print_line(&format!(
            "Pinfold, on {backend}. Ctrl-C stops a step, and Ctrl-D leaves."
        ))?;
    }
    loop {
        // On another thread, so that a remote sandbox's life is renewed while the prompt waits.
        let read = tokio::task::spawn_blocking(move || (read_step(&mut editor), editor));
        let code;
        (code, editor) = read.await.map_err(io::Error::from)?;
        let Some(code) = code? else { break };
        if matches!(code.trim(), "exit" | "exit()" | "quit" | "quit()") {
            break;
        }
        let outcome = terminal::run_step(&mut sandbox, &code, true).await;
        // The prompt would erase a line that is left unfinished.
        if outcome.as_ref().is_ok_and(|step| !step.logs.is_empty() && !step.logs.ends_with('\n')) {
            terminal::print_line("")?;
        }
        match outcome {
            Ok(step) if step.is_final_answer => {
                terminal::print_line("Final answer:")?;
                terminal::print_value(&step.output, ToString::to_string)?;
            }
            Ok(step) => terminal::print_value(&step.output, Value::repr)?,
            Err(error @ Error::Interpreter(_)) => drop(terminal::report(&error)),
            Err(error) => return Err(error),
        }
    }
    sandbox.cleanup().await?;
    Ok(SUCCESS)
}

/// Reads lines until they make a whole step. `None` at the end of input.
fn read_step(editor: &mut DefaultEditor) -> io::Result<Option<String>> {
    let mut code = String::new();
    loop {
        match editor.readline(if code.is_empty() { ">>> " } else { "... " }) {
            Ok(line) => {
                code.extend([&line, "\n"]);
                if is_complete(&code, line.trim().is_empty()) {
                    editor.add_history_entry(code.trim_end()).map_err(io::Error::other)?;
                    return Ok(Some(code));
                }
            }
            Err(ReadlineError::Interrupted) => code.clear(),
            Err(ReadlineError::Eof) => return Ok(Some(code).filter(|code| !code.is_empty())),
            Err(error) => return Err(io::Error::other(error)),
        }
    }
}

/// As in Python's own prompt, an open bracket or string goes on, and so does a block until a
/// blank line.
fn is_complete(code: &str, ends_blank: bool) -> bool {
    let mut tokens = lexer::lex(code, Mode::Module);
    let (mut brackets, mut in_block, mut line_start) = (0, false, true);
    loop {
        let token = tokens.next_token();
        match token {
            Token::EndOfFile => break,
            Token::Lpar | Token::Lsqb | Token::Lbrace => brackets += 1,
            Token::Rpar | Token::Rsqb | Token::Rbrace => brackets -= 1,
            Token::At | Token::If | Token::For | Token::While | Token::Try if line_start => {
                in_block = true;
            }
            Token::Indent => in_block = true,
            _ => {}
        }
        line_start = token.is_any_newline() && brackets == 0;
    }
    let open_string = tokens.finish().iter().any(|error| match error.error() {
        LexicalErrorType::UnclosedStringError => code.contains("\"\"\"") || code.contains("'''"),
        LexicalErrorType::FStringError(_) => error.to_string().contains("triple-quoted"),
        _ => false,
    });
    let last_line = code.lines().last().unwrap_or_default();
    let opens_block =
        last_line.split('#').next().is_some_and(|text| text.trim_end().ends_with(':'));
    brackets <= 0
        && !open_string
        && !last_line.ends_with('\\')
        && (ends_blank || !(in_block || opens_block))
}
