//! Bounds how deep a step's syntax tree can be, from its tokens alone. The parser recurses.

use ruff_python_ast::token::TokenKind as Token;
use ruff_python_parser::{Mode, lexer};

use super::Rejection;

/// CPython's own limits.
const MAX_BRACKETS: usize = 200;
const MAX_INDENTS: usize = 100;
/// Operators chained in one expression. CPython's compiler gives up at about as many.
const MAX_DEPTH: usize = 5000;

const STACK_BASE: usize = 64 << 10;
const STACK_PER_LEVEL: usize = 8 << 10;
/// Recovering from a syntax error, the parser nests in ways that valid code cannot. But each level
/// takes an operator or a keyword. This is address space: only what is used becomes memory.
const STACK_PER_OPERATOR: usize = 2 << 10;

/// One pair of brackets, or the statement outside all of them.
#[derive(Default)]
struct Level {
    closer: Option<Token>,
    /// Operators in the current item. Any of them may add a level to the tree.
    chain: usize,
    /// The part of `chain` that goes on past a comma, as in `lambda a, b: lambda c, d: 0`.
    carried: usize,
    in_lambda_parameters: usize,
    /// The deepest brackets within the current item.
    inner: usize,
    deepest: usize,
}

impl Level {
    fn depth(&self) -> usize {
        self.deepest.max(self.chain + self.inner)
    }

    fn next_item(&mut self) {
        if self.in_lambda_parameters == 0 {
            *self = Self {
                closer: self.closer,
                chain: self.carried,
                carried: self.carried,
                deepest: self.depth(),
                ..Self::default()
            };
        }
    }
}

/// Stack that is enough to parse the source, and to walk and drop its tree.
pub(super) fn stack_needed(source: &str, mode: Mode) -> Result<usize, Rejection> {
    let unbalanced = || Rejection::Unparsed("unbalanced brackets".into());
    let mut tokens = lexer::lex(source, mode);
    let (mut level, mut outer) = (Level::default(), Vec::new());
    let (mut indents, mut most_indents, mut operators) = (0_usize, 0, 0);
    loop {
        let token = tokens.next_token();
        operators +=
            usize::from(token.is_keyword() || (token.is_operator() && token != Token::Comma));
        match token {
            Token::EndOfFile if outer.is_empty() => {
                return Ok(STACK_BASE
                    + (level.depth() + most_indents) * STACK_PER_LEVEL
                    + operators * STACK_PER_OPERATOR);
            }
            Token::EndOfFile => return Err(unbalanced()),
            // Recovering from a bad token, the parser would see other tokens than these.
            Token::Unknown => return Err(Rejection::Unparsed("invalid token".into())),
            Token::Lpar | Token::Lsqb | Token::Lbrace => {
                level.chain += 1;
                let inside = Level { closer: Some(closer(token)), ..Level::default() };
                outer.push(std::mem::replace(&mut level, inside));
            }
            Token::Rpar | Token::Rsqb | Token::Rbrace => {
                let around = outer.pop().filter(|_| level.closer == Some(token));
                let inside = std::mem::replace(&mut level, around.ok_or_else(unbalanced)?);
                level.inner = level.inner.max(inside.depth() + 1);
            }
            Token::Indent => {
                indents += 1;
                most_indents = most_indents.max(indents);
            }
            Token::Dedent => indents = indents.saturating_sub(1),
            Token::Newline | Token::Semi if outer.is_empty() => {
                level = Level { deepest: level.depth(), ..Level::default() };
            }
            Token::Comma => level.next_item(),
            _ if token.is_operator() || token.is_non_soft_keyword() => {
                level.chain += 1;
                match token {
                    Token::Yield => level.carried = level.chain,
                    Token::Lambda => level.in_lambda_parameters += 1,
                    Token::Colon => {
                        level.in_lambda_parameters = level.in_lambda_parameters.saturating_sub(1);
                    }
                    _ => {}
                }
            }
            _ => {}
        }
        if outer.len() > MAX_BRACKETS || indents > MAX_INDENTS || level.depth() > MAX_DEPTH {
            return Err(Rejection::TooDeep);
        }
    }
}

fn closer(opener: Token) -> Token {
    match opener {
        Token::Lpar => Token::Rpar,
        Token::Lsqb => Token::Rsqb,
        _ => Token::Rbrace,
    }
}
