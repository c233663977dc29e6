//! Wrappers that correct functions of the guest's libc and CPython. All callers get the wrapper.
//!
//! The offsets here are those of the pinned build. The conformance cases cover each wrapper.

use wasm_encoder::{BlockType, Function, InstructionSink, MemArg, ValType};

/// Writes a wrapper's body. It is given a way to find a function's original, by name.
type Body = fn(&mut InstructionSink<'_>, &dyn Fn(&str) -> u32);

pub(super) const PATCHES: &[(&str, Body)] = &[
    ("__wasilibc_find_relpath_alloc", refuse_empty_path),
    ("__wasilibc_nocwd_fstatat", |code, find| {
        add_permissions(code, find("__wasilibc_nocwd_fstatat"), 4, 2);
    }),
    ("fstat", |code, find| add_permissions(code, find("fstat"), 2, 1)),
    ("file_seek", seek_as_if_not_appending),
    ("file_get_write_stream", move_to_end_when_appending),
    ("_Py_Dealloc", count_deallocation_depth),
];

/// Where `struct stat` has its mode, and an open file its flags.
const MODE: MemArg = MemArg { offset: 24, align: 0, memory_index: 0 };
const FLAGS: MemArg = MemArg { offset: 16, align: 0, memory_index: 0 };
const O_APPEND: i32 = 1;
const SEEK_END: i32 = 2;

/// Each has one spare local, after its parameters.
pub(super) fn wrapper(body: Body, find: &dyn Fn(&str) -> u32) -> Function {
    let mut function = Function::new([(1, ValType::I32)]);
    body(&mut function.instructions(), find);
    function.instructions().end();
    function
}

fn forward(code: &mut InstructionSink<'_>, function: u32, parameters: u32) {
    for parameter in 0..parameters {
        code.local_get(parameter);
    }
    code.call(function);
}

/// libc takes `""` for the working directory, so `rmtree("")` would empty it.
fn refuse_empty_path(code: &mut InstructionSink<'_>, find: &dyn Fn(&str) -> u32) {
    code.local_get(0).i32_load8_u(MemArg { offset: 0, ..FLAGS }).i32_eqz();
    code.if_(BlockType::Empty).i32_const(-1).return_().end();
    forward(code, find("__wasilibc_find_relpath_alloc"), 5);
}

/// WASI has no permissions. Without any, the files in an archive could not be read once extracted.
fn add_permissions(code: &mut InstructionSink<'_>, original: u32, parameters: u32, stat: u32) {
    const IS_DIRECTORY: i32 = 0o040_000;
    forward(code, original, parameters);
    code.local_get(stat).local_get(stat).i32_load(MODE).local_tee(parameters);
    code.i32_const(0o755).i32_const(0o644).local_get(parameters).i32_const(IS_DIRECTORY).i32_and();
    code.select().i32_or().i32_store(MODE);
}

/// libc says that a file opened for appending is always at its end, so `"a+"` would read nothing.
fn seek_as_if_not_appending(code: &mut InstructionSink<'_>, find: &dyn Fn(&str) -> u32) {
    let (file, flags) = (0, 3);
    code.local_get(file).local_get(file).i32_load8_u(FLAGS).local_tee(flags);
    code.i32_const(!O_APPEND).i32_and().i32_store8(FLAGS);
    forward(code, find("file_seek"), 3);
    code.local_get(file).local_get(flags).i32_store8(FLAGS);
}

/// It is a write that takes such a file to its end.
fn move_to_end_when_appending(code: &mut InstructionSink<'_>, find: &dyn Fn(&str) -> u32) {
    code.local_get(0).i32_load8_u(FLAGS).i32_const(O_APPEND).i32_and().if_(BlockType::Empty);
    code.local_get(0).i64_const(0).i32_const(SEEK_END).call(find("file_seek")).drop().end();
    forward(code, find("file_get_write_stream"), 2);
}

/// CPython frees a long chain in pieces once its stack is nearly full. It watches the stack in
/// linear memory, which freeing does not otherwise use.
fn count_deallocation_depth(code: &mut InstructionSink<'_>, find: &dyn Fn(&str) -> u32) {
    const FRAME: i32 = 64;
    code.global_get(0).local_tee(1).i32_const(FRAME).i32_sub().global_set(0);
    forward(code, find("_Py_Dealloc"), 1);
    code.local_get(1).global_set(0);
}
