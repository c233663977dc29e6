//! The little code that joins the guest to its host.
//!
//! Every import goes through one host function, `call`. A result that holds lists needs memory
//! from the guest's allocator. So that the host never has to call back into the guest, `call`
//! returns the size it needs, and `place` takes the address and returns the next size.

use wasm_encoder::{BlockType, EntityType, Function, ImportSection, MemArg, TypeSection, ValType};

use super::super::host::{Call, MAX_ARGS};
use super::graph::HostImport;

const CALL: u32 = 0;
const PLACE: u32 = 1;
pub(super) const GROW: u32 = 2;
pub(super) const IMPORTS: u32 = 3;

pub(super) fn imports(types: &mut TypeSection) -> ImportSection {
    let mut imports = ImportSection::new();
    imports.import("pinfold", "call", EntityType::Function(types.len()));
    // Which call, the address for its result, and its arguments.
    let parameters = [[ValType::I32; 2].as_slice(), &[ValType::I64; MAX_ARGS]].concat();
    types.ty().function(parameters, [ValType::I64]);
    imports.import("pinfold", "place", EntityType::Function(types.len()));
    imports.import("pinfold", "grow", EntityType::Function(types.len()));
    types.ty().function([ValType::I32], [ValType::I32]);
    imports
}

/// Stands in for one import. One that the host does not provide traps.
pub(super) fn host_call(import: &HostImport<'_>, [malloc, free]: [u32; 2]) -> Function {
    use wasmparser::ValType::{I32, I64};
    let mut function = Function::new([(1, ValType::I32)]);
    let mut code = function.instructions();
    let Some(call) = Call::for_import(import.interface, import.name) else {
        code.unreachable().end();
        return function;
    };
    let parameters = import.ty.params();
    let size = u32::try_from(parameters.len()).unwrap_or(u32::MAX);

    code.i32_const(call as i32);
    match parameters.last() {
        Some(I32) => code.local_get(size - 1),
        _ => code.i32_const(0),
    };
    for (local, index) in (0..).zip(0..MAX_ARGS) {
        match parameters.get(index) {
            Some(I32) => code.local_get(local).i64_extend_i32_u(),
            Some(_) => code.local_get(local),
            None => code.i64_const(0),
        };
    }
    code.call(CALL);
    // The pinned componentize-py copies the bytes that Python passes, and never frees the copy.
    match call {
        Call::Send => code.local_get(2).call(free),
        Call::Ask => code.local_get(0).call(free),
        _ => &mut code,
    };
    match import.ty.results() {
        [I64] => &mut code,
        [_] => code.i32_wrap_i64(),
        _ => {
            code.i32_wrap_i64().local_set(size).loop_(BlockType::Empty);
            code.local_get(size).if_(BlockType::Empty);
            code.local_get(size).call(malloc).call(PLACE).local_set(size).br(1);
            code.end().end()
        }
    }
    .end();
    function
}

/// `serve(size)`: has the host place a request of that size, handles it and sends the answer.
pub(super) fn serve(stack_top: i32, [malloc, handle, send, post_handle]: [u32; 4]) -> Function {
    let (size, address) = (0, 1);
    let field = |offset| MemArg { offset, align: 0, memory_index: 0 };
    let mut function = Function::new([(1, ValType::I32)]);
    let mut code = function.instructions();
    // The only state outside the memory, so nothing of it may carry over.
    code.i32_const(stack_top).global_set(0);
    code.local_get(size).call(malloc).local_tee(address).call(PLACE).drop();
    code.local_get(address).local_get(size).call(handle).local_tee(address);
    code.i32_load8_u(field(0)).i32_const(0);
    code.local_get(address).i32_load(field(4)).local_get(address).i32_load(field(8)).call(send);
    code.local_get(address).call(post_handle).end();
    function
}
