//! Replaces each call of a small function by its body.
//!
//! A call in Wasm checks the stack and the deadline, which is most of the work of the many tiny
//! functions in CPython. Wasmtime's own inliner grows the code so much that a cold step is slower.

use std::convert::Infallible;

use wasm_encoder::reencode::{self, Reencode, RoundtripReencoder};
use wasm_encoder::{BlockType, CodeSection, Encode, Function, Instruction, Module, ValType};
use wasmparser::{FuncType, FunctionBody, Operator, Parser, Payload};
use wasmtime::Result;

use super::{glue, offsets};

/// In bytes of Wasm. Inlining larger ones gains nothing more.
const MAX_INLINED: usize = 128;
/// How many inlined bodies may lie inside each other. It also ends a recursion.
const MAX_NESTING: u32 = 3;

/// Takes a linked module.
pub(super) fn inline(module: &[u8]) -> Result<Vec<u8>> {
    let (mut types, mut signatures, mut bodies) = (Vec::new(), Vec::new(), Vec::new());
    for payload in Parser::new(0).parse_all(module) {
        match payload? {
            Payload::TypeSection(all) => {
                types = all.into_iter_err_on_gc_types().collect::<Result<_, _>>()?;
            }
            Payload::FunctionSection(all) => {
                signatures = all.into_iter().collect::<Result<_, _>>()?;
            }
            Payload::CodeSectionEntry(body) => bodies.push(body),
            _ => {}
        }
    }
    let signatures = signatures.into_iter().map(|index: u32| &types[index as usize]);
    let defined = signatures.zip(bodies).map(|(ty, body)| Defined { ty, body }).collect();

    let mut inlined = Module::new();
    Inliner { defined }.parse_core_module(&mut inlined, Parser::new(0), module)?;
    Ok(inlined.finish())
}

struct Defined<'a> {
    ty: &'a FuncType,
    body: FunctionBody<'a>,
}

struct Inliner<'a> {
    defined: Vec<Defined<'a>>,
}

/// A function that is being written.
#[derive(Default)]
struct Draft {
    /// The parameters come first.
    locals: Vec<ValType>,
    code: Vec<u8>,
}

impl Reencode for Inliner<'_> {
    type Error = Infallible;

    fn parse_function_body(
        &mut self,
        section: &mut CodeSection,
        _: FunctionBody<'_>,
    ) -> Result<(), reencode::Error> {
        let (function, mut draft) = (&self.defined[section.len() as usize], Draft::default());
        draft.declare(function)?;
        self.copy(function, 0, 0, &mut draft)?;
        let locals = draft.locals.split_off(function.ty.params().len());
        section.function(Function::new_with_locals_types(locals).raw(draft.code));
        Ok(())
    }
}

impl Inliner<'_> {
    fn small(&self, index: u32) -> Option<&Defined<'_>> {
        let function = self.defined.get(index.checked_sub(glue::IMPORTS)? as usize)?;
        let is_small = function.body.as_bytes().len() <= MAX_INLINED;
        (is_small && function.ty.results().len() <= 1).then_some(function)
    }

    /// Writes a function's code, whose locals the draft has from number `first` on.
    fn copy(
        &self,
        function: &Defined<'_>,
        first: u32,
        nesting: u32,
        draft: &mut Draft,
    ) -> Result<(), reencode::Error> {
        let mut open_blocks = 0_u32;
        for operator in offsets::folded(&function.body)? {
            match operator {
                Operator::Block { .. }
                | Operator::Loop { .. }
                | Operator::If { .. }
                | Operator::TryTable { .. } => open_blocks += 1,
                Operator::End => open_blocks = open_blocks.saturating_sub(1),
                _ => {}
            }
            draft.push(&match operator {
                Operator::LocalGet { local_index } => Instruction::LocalGet(first + local_index),
                Operator::LocalSet { local_index } => Instruction::LocalSet(first + local_index),
                Operator::LocalTee { local_index } => Instruction::LocalTee(first + local_index),
                Operator::Return => Instruction::Br(open_blocks),
                Operator::Call { function_index }
                    if nesting < MAX_NESTING
                        && let Some(callee) = self.small(function_index) =>
                {
                    let first = draft.enter(callee)?;
                    self.copy(callee, first, nesting + 1, draft)?;
                    continue;
                }
                operator => RoundtripReencoder.instruction(operator)?,
            });
        }
        Ok(())
    }
}

impl Draft {
    fn push(&mut self, instruction: &Instruction<'_>) {
        instruction.encode(&mut self.code);
    }

    /// Adds a function's parameters and locals to its own.
    fn declare(&mut self, function: &Defined<'_>) -> Result<(), reencode::Error> {
        self.locals.extend(RoundtripReencoder.val_types(function.ty.params().into())?);
        for group in function.body.get_locals_reader()? {
            let (count, ty) = group?;
            self.locals
                .extend(std::iter::repeat_n(RoundtripReencoder.val_type(ty)?, count as usize));
        }
        Ok(())
    }

    /// Does what a call does, and opens a block for the callee's last `end` to close. Returns the
    /// number of the callee's first local.
    fn enter(&mut self, callee: &Defined<'_>) -> Result<u32, reencode::Error> {
        let number = |index| u32::try_from(index).unwrap_or(u32::MAX);
        let first = self.locals.len();
        self.declare(callee)?;
        for index in (first..self.locals.len()).rev() {
            // The arguments are on the stack. The rest start at zero, each time round a loop.
            if index >= first + callee.ty.params().len() {
                self.push(&zero(self.locals[index]));
            }
            self.push(&Instruction::LocalSet(number(index)));
        }
        let result = RoundtripReencoder.val_types(callee.ty.results().into())?.pop();
        self.push(&Instruction::Block(result.map_or(BlockType::Empty, BlockType::Result)));
        Ok(number(first))
    }
}

fn zero(ty: ValType) -> Instruction<'static> {
    match ty {
        ValType::I32 => Instruction::I32Const(0),
        ValType::I64 => Instruction::I64Const(0),
        ValType::F32 => Instruction::F32Const(0.0.into()),
        ValType::F64 => Instruction::F64Const(0.0.into()),
        ValType::V128 => Instruction::V128Const(0),
        ValType::Ref(ty) => Instruction::RefNull(ty.heap_type),
    }
}
