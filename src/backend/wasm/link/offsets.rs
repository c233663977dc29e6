//! Moves the offset of a field from an addition into the access itself, which saves an instruction.
//!
//! The two differ only if the addition wraps around, to the lowest bytes of the memory. Those are
//! the far end of the stack, which no pointer reaches that way.

use wasmparser::{FunctionBody, MemArg, Operator, Result};

const MAX_OFFSET: i32 = 1024;

pub(super) fn folded<'a>(body: &FunctionBody<'a>) -> Result<Vec<Operator<'a>>> {
    let mut code = Vec::new();
    for operator in body.get_operators_reader()? {
        let mut operator = operator?;
        if let Some((access, after_address)) = access(&mut operator, code.last())
            && let Some(start) = code.len().checked_sub(after_address + 2)
            && let [Operator::I32Const { value: offset @ 0..MAX_OFFSET }, Operator::I32Add, ..] =
                code[start..]
        {
            access.offset += u64::from(offset.cast_unsigned());
            code.drain(start..start + 2);
        }
        code.push(operator);
    }
    Ok(code)
}

/// For a load or a store: its offset, and how many operators lie between it and its address.
fn access<'a>(
    operator: &'a mut Operator<'_>,
    previous: Option<&Operator<'_>>,
) -> Option<(&'a mut MemArg, usize)> {
    use Operator as Op;
    match (operator, previous?) {
        (
            Op::I32Load { memarg }
            | Op::I32Load8U { memarg }
            | Op::I32Load16U { memarg }
            | Op::I64Load { memarg }
            | Op::F64Load { memarg },
            _,
        ) => Some((memarg, 0)),
        (
            Op::I32Store { memarg }
            | Op::I32Store8 { memarg }
            | Op::I32Store16 { memarg }
            | Op::I64Store { memarg }
            | Op::F64Store { memarg },
            Op::LocalGet { .. } | Op::I32Const { .. } | Op::I64Const { .. },
        ) => Some((memarg, 1)),
        _ => None,
    }
}
