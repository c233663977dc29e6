//! Links the guest statically: from a component of a dozen shared libraries to one core module.
//!
//! Addresses become constants and calls between libraries direct, so the code runs faster. And the
//! host gets what the component model hides: the memory, which is all of the guest's state.

mod glue;
mod graph;
mod inline;
mod offsets;
mod patches;

use std::convert::Infallible;

use wasm_encoder::reencode::{self, Reencode};
use wasm_encoder::{
    CodeSection, ConstExpr, ElementSection, Elements, ExportKind, ExportSection, Function,
    FunctionSection, GlobalSection, GlobalType, Instruction, MemorySection, MemoryType, Module,
    RefType, TableSection, TableType, TypeSection, ValType,
};
use wasmparser::{DataKind, ElementItems, ElementKind, FunctionBody, Operator};
use wasmtime::error::Context;
use wasmtime::{Result, bail};

use self::graph::{Graph, Item, Unit};
use self::patches::PATCHES;
use super::host::WASM_PAGE;

pub(super) struct Linked {
    /// Has no data: the host maps the image into its memory.
    pub(super) module: Vec<u8>,
    pub(super) image: Vec<u8>,
}

pub(super) fn link(component: &[u8]) -> Result<Linked> {
    let graph = Graph::parse(component)?;
    let layout = Layout::new(&graph)?;
    let (mut types, mut functions, mut code) =
        (TypeSection::new(), FunctionSection::new(), CodeSection::new());

    let imports = glue::imports(&mut types);
    let export = |name| {
        graph
            .export(name)
            .map(|item| layout.function(item))
            .with_context(|| format!("the guest has no `{name}`"))
    };
    let (malloc, free) = (export("malloc")?, export("free")?);
    for import in &graph.host_imports {
        functions.function(types.len());
        types.ty().func_type(&import.ty.clone().try_into()?);
        code.function(&glue::host_call(import, [malloc, free]));
    }
    let mut signatures = Vec::new();
    for unit in &graph.units {
        let mut linker = UnitLinker { unit, layout: &layout, first_type: types.len() };
        for ty in &unit.types {
            types.ty().func_type(&ty.clone().try_into()?);
        }
        for (ty, body) in &unit.bodies {
            functions.function(linker.first_type + ty);
            signatures.push(linker.first_type + ty);
            code.function(&linker.body(body)?);
        }
    }

    let original =
        |name: &str| graph.names.get(name).map_or(u32::MAX, |&item| layout.unpatched(item));
    for (&(_, body), &patched) in PATCHES.iter().zip(&layout.patched) {
        functions.function(signatures[patched as usize]);
        code.function(&patches::wrapper(body, &original));
    }

    let mut exports = ExportSection::new();
    exports.export("memory", ExportKind::Memory, 0);
    exports.export("serve", ExportKind::Func, glue::IMPORTS + functions.len());
    functions.function(types.len());
    types.ty().function([ValType::I32], []);
    let Some(Item::Constant(stack_top)) = graph.export("__stack_high") else {
        bail!("the guest has no stack")
    };
    let send = (glue::IMPORTS..)
        .zip(&graph.host_imports)
        .find(|(_, import)| (import.interface, import.name) == ("$root", "send"));
    let (send, _) = send.context("the guest does not import `send`")?;
    code.function(&glue::serve(
        stack_top,
        [malloc, export("handle")?, send, export("cabi_post_handle")?],
    ));

    let mut tables = TableSection::new();
    let size = graph.table_size;
    tables.table(TableType {
        element_type: RefType::FUNCREF,
        table64: false,
        minimum: size,
        maximum: Some(size),
        shared: false,
    });
    let mut memories = MemorySection::new();
    memories.memory(MemoryType {
        minimum: graph.memory_pages,
        maximum: None,
        memory64: false,
        shared: false,
        page_size_log2: None,
    });
    let mut globals = GlobalSection::new();
    globals.global(
        GlobalType { val_type: ValType::I32, mutable: true, shared: false },
        &ConstExpr::i32_const(stack_top),
    );

    let mut module = Module::new();
    module
        .section(&types)
        .section(&imports)
        .section(&functions)
        .section(&tables)
        .section(&memories);
    module.section(&globals).section(&exports).section(&layout.elements()?).section(&code);
    Ok(Linked { module: inline::inline(&module.finish())?, image: image(&graph)? })
}

/// Where things are in the linked module: its imports, a stand-in for each host call, the
/// libraries' functions, and then the patches.
struct Layout {
    first_defined: u32,
    table: Vec<Option<Item>>,
    /// For each defined function, the one that it only forwards to, or else itself.
    targets: Vec<Item>,
    /// The defined function that each patch wraps.
    patched: Vec<u32>,
}

impl Layout {
    fn new(graph: &Graph<'_>) -> Result<Self> {
        let mut table = vec![None; graph.table_size.try_into()?];
        for unit in &graph.units {
            for element in &unit.elements {
                let (ElementKind::Active { offset_expr, .. }, ElementItems::Functions(items)) =
                    (&element.kind, &element.items)
                else {
                    bail!("the guest's table is not static");
                };
                for (slot, index) in
                    (usize::try_from(unit.evaluate(offset_expr)?)?..).zip(items.clone())
                {
                    table[slot] = Some(unit.functions[index? as usize]);
                }
            }
        }
        let mut targets = Vec::new();
        for unit in &graph.units {
            for (ty, body) in &unit.bodies {
                let slot = forwarded_slot(body, unit.types[*ty as usize].params().len());
                let itself = Item::Function(targets.len().try_into()?);
                targets.push(slot.and_then(|slot| *table.get(slot)?).unwrap_or(itself));
            }
        }
        let patched = PATCHES.iter().map(|(name, _)| match graph.names.get(name) {
            Some(&Item::Function(index)) => Ok(index),
            _ => bail!("the guest has no `{name}` to patch"),
        });
        Ok(Self {
            patched: patched.collect::<Result<_>>()?,
            first_defined: glue::IMPORTS + u32::try_from(graph.host_imports.len())?,
            table,
            targets,
        })
    }

    fn function(&self, item: Item) -> u32 {
        let target =
            if let Item::Function(index) = item { self.targets[index as usize] } else { item };
        let patch = self.patched.iter().position(|&index| target == Item::Function(index));
        let wrapper = patch.and_then(|patch| (self.targets.len() + patch).try_into().ok());
        self.unpatched(wrapper.map_or(target, Item::Function))
    }

    fn unpatched(&self, item: Item) -> u32 {
        match item {
            Item::Function(index) => self.first_defined + index,
            Item::Host(index) => glue::IMPORTS + index,
            // Not a function, so the module will fail validation.
            _ => u32::MAX,
        }
    }

    fn elements(&self) -> Result<ElementSection> {
        let mut section = ElementSection::new();
        let mut start = 0;
        for run in self.table.split(Option::is_none) {
            let functions: Vec<_> = run.iter().flatten().map(|&item| self.function(item)).collect();
            if !run.is_empty() {
                section.active(
                    None,
                    &ConstExpr::i32_const(start),
                    Elements::Functions(functions.into()),
                );
            }
            start += i32::try_from(run.len())? + 1;
        }
        Ok(section)
    }
}

/// The table slot that a function passes its arguments on to, if that is all it does. Libraries
/// that depend on each other call through such trampolines.
fn forwarded_slot(body: &FunctionBody<'_>, parameters: usize) -> Option<usize> {
    let mut operators = body.get_operators_reader().ok()?;
    for local_index in 0..u32::try_from(parameters).ok()? {
        (operators.read().ok()? == Operator::LocalGet { local_index }).then_some(())?;
    }
    match (operators.read().ok()?, operators.read().ok()?, operators.read().ok()?) {
        (Operator::I32Const { value }, Operator::CallIndirect { .. }, Operator::End) => {
            value.try_into().ok()
        }
        _ => None,
    }
}

struct UnitLinker<'a> {
    unit: &'a Unit<'a>,
    layout: &'a Layout,
    first_type: u32,
}

impl UnitLinker<'_> {
    fn body(&mut self, body: &FunctionBody<'_>) -> Result<Function> {
        let mut function = self.new_function_with_parsed_locals(body)?;
        for operator in body.get_operators_reader()? {
            let global = |index: u32| self.unit.globals[index as usize];
            let instruction = match operator? {
                Operator::GlobalGet { global_index } => match global(global_index) {
                    Item::Constant(value) => Instruction::I32Const(value),
                    _ => Instruction::GlobalGet(0),
                },
                Operator::GlobalSet { global_index } => match global(global_index) {
                    Item::StackPointer => Instruction::GlobalSet(0),
                    // Start-up code, which has already run.
                    _ => Instruction::Unreachable,
                },
                // The host says how large the memory is, so that it can take a used one back.
                Operator::MemoryGrow { .. } => Instruction::Call(glue::GROW),
                Operator::MemorySize { .. } => {
                    function.instruction(&Instruction::I32Const(0));
                    Instruction::Call(glue::GROW)
                }
                // State outside the memory would survive a rollback, and pass between sandboxes.
                Operator::TableSet { .. }
                | Operator::TableGrow { .. }
                | Operator::TableFill { .. }
                | Operator::TableCopy { .. }
                | Operator::TableInit { .. } => bail!("the guest changes its table"),
                operator => self.instruction(operator)?,
            };
            function.instruction(&instruction);
        }
        Ok(function)
    }
}

impl Reencode for UnitLinker<'_> {
    type Error = Infallible;

    fn function_index(&mut self, index: u32) -> Result<u32, reencode::Error> {
        Ok(self.layout.function(self.unit.functions[index as usize]))
    }

    fn type_index(&mut self, index: u32) -> Result<u32, reencode::Error> {
        Ok(self.first_type + index)
    }
}

fn image(graph: &Graph<'_>) -> Result<Vec<u8>> {
    let mut image = vec![0; usize::try_from(graph.memory_pages)? * WASM_PAGE];
    for unit in &graph.units {
        for segment in &unit.data {
            let DataKind::Active { offset_expr, .. } = &segment.kind else {
                bail!("the guest has passive data")
            };
            let start = usize::try_from(unit.evaluate(offset_expr)?)?;
            image[start..][..segment.data.len()].copy_from_slice(segment.data);
        }
    }
    Ok(image)
}
