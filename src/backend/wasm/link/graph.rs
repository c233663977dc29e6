//! Works out what each import of each core module in a component is bound to.

use std::collections::HashMap;

use wasmparser::{
    CanonicalFunction, ComponentAlias, ConstExpr, CustomSectionReader, Data, Element, ExternalKind,
    FuncType, FunctionBody, Instance, KnownCustom, Name, Operator, Parser, Payload, TypeRef,
};
use wasmtime::error::Context;
use wasmtime::{Result, bail};

/// What an import or an export refers to.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Item {
    /// The function with this index among all that the modules define.
    Function(u32),
    /// The function with this index among all that the host provides.
    Host(u32),
    /// A global. After start-up, none changes but the stack pointer.
    Constant(i32),
    StackPointer,
    /// The one memory, the one table, or the component's own glue.
    Other,
}

type Exports<'a> = HashMap<&'a str, Item>;

/// A core module, with its index spaces resolved.
#[derive(Default)]
pub(super) struct Unit<'a> {
    pub(super) types: Vec<FuncType>,
    pub(super) functions: Vec<Item>,
    pub(super) globals: Vec<Item>,
    /// The type and the code of each function that it defines.
    pub(super) bodies: Vec<(u32, FunctionBody<'a>)>,
    pub(super) elements: Vec<Element<'a>>,
    pub(super) data: Vec<Data<'a>>,
}

pub(super) struct HostImport<'a> {
    pub(super) interface: &'a str,
    pub(super) name: &'a str,
    pub(super) ty: FuncType,
}

#[derive(Default)]
pub(super) struct Graph<'a> {
    pub(super) units: Vec<Unit<'a>>,
    pub(super) host_imports: Vec<HostImport<'a>>,
    pub(super) table_size: u64,
    pub(super) memory_pages: u64,
    /// The functions that the modules define, by their names in the source.
    pub(super) names: HashMap<&'a str, Item>,
    instances: Vec<Exports<'a>>,
    defined: u32,
}

impl<'a> Graph<'a> {
    pub(super) fn parse(component: &'a [u8]) -> Result<Self> {
        let mut graph = Self::default();
        let mut modules = Vec::new();
        // The component's core index spaces, by kind.
        let mut spaces: HashMap<u8, Vec<Item>> = HashMap::new();
        let mut depth = 0;
        for payload in Parser::new(0).parse_all(component) {
            match payload? {
                Payload::Version { .. } => depth += 1,
                Payload::End(_) => depth -= 1,
                _ if depth > 1 => {}
                Payload::ModuleSection { unchecked_range, .. } => {
                    modules.push(&component[unchecked_range]);
                }
                Payload::ComponentCanonicalSection(functions) => {
                    for function in functions {
                        if !matches!(function?, CanonicalFunction::Lift { .. }) {
                            spaces.entry(ExternalKind::Func as u8).or_default().push(Item::Other);
                        }
                    }
                }
                Payload::ComponentAliasSection(aliases) => {
                    for alias in aliases {
                        if let ComponentAlias::CoreInstanceExport { kind, instance_index, name } =
                            alias?
                        {
                            let item = graph.instances[instance_index as usize].get(name);
                            spaces
                                .entry(kind as u8)
                                .or_default()
                                .push(*item.unwrap_or(&Item::Other));
                        }
                    }
                }
                Payload::InstanceSection(instances) => {
                    for instance in instances {
                        let exports = match instance? {
                            Instance::Instantiate { module_index, args } => {
                                let args = args.iter().map(|arg| (arg.name, arg.index as usize));
                                graph
                                    .instantiate(modules[module_index as usize], &args.collect())?
                            }
                            Instance::FromExports(exports) => exports
                                .iter()
                                .map(|each| {
                                    (each.name, spaces[&(each.kind as u8)][each.index as usize])
                                })
                                .collect(),
                        };
                        graph.instances.push(exports);
                    }
                }
                _ => {}
            }
        }
        Ok(graph)
    }

    /// The function that some module exports under this name.
    pub(super) fn export(&self, name: &str) -> Option<Item> {
        self.instances.iter().rev().find_map(|exports| exports.get(name).copied())
    }

    fn instantiate(
        &mut self,
        module: &'a [u8],
        args: &HashMap<&str, usize>,
    ) -> Result<Exports<'a>> {
        // The table through which the component model reaches the host. We call it directly.
        const GLUE_TABLE: &str = "$imports";
        let (mut unit, mut exports) = (Unit::default(), Exports::new());
        let (mut signatures, mut table_size) = (Vec::new().into_iter(), None);
        for payload in Parser::new(0).parse_all(module) {
            match payload? {
                Payload::TypeSection(types) => {
                    unit.types = types.into_iter_err_on_gc_types().collect::<Result<_, _>>()?;
                }
                Payload::ImportSection(imports) => {
                    for import in imports.into_imports() {
                        let import = import?;
                        let bound =
                            || self.instances[args[import.module]].get(import.name).copied();
                        match (import.ty, bound()) {
                            _ if import.module.is_empty() => return Ok(Exports::new()),
                            (TypeRef::Func(ty), _) if is_host(import.module) => {
                                unit.functions
                                    .push(Item::Host(self.host_imports.len().try_into()?));
                                let ty = unit.types[ty as usize].clone();
                                self.host_imports.push(HostImport {
                                    interface: import.module,
                                    name: import.name,
                                    ty,
                                });
                            }
                            (TypeRef::Func(_), Some(item)) => unit.functions.push(item),
                            (TypeRef::Global(_), Some(item)) => unit.globals.push(item),
                            (_, Some(_)) => {}
                            (_, None) => bail!("`{}` is not bound", import.name),
                        }
                    }
                }
                Payload::FunctionSection(types) => {
                    unit.functions
                        .extend((self.defined..).take(types.count() as usize).map(Item::Function));
                    signatures = types.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter();
                }
                Payload::TableSection(tables) => {
                    table_size =
                        tables.into_iter().next().transpose()?.map(|table| table.ty.initial);
                }
                Payload::MemorySection(memories) => {
                    self.memory_pages = memories.into_iter().next().context("no memory")??.initial;
                }
                Payload::GlobalSection(globals) => {
                    for global in globals {
                        let value = unit.evaluate(&global?.init_expr)?;
                        unit.globals.push(Item::Constant(value));
                    }
                }
                Payload::ExportSection(section) => {
                    for export in section {
                        let export = export?;
                        let index = export.index as usize;
                        let item = match export.kind {
                            _ if export.name == GLUE_TABLE => return Ok(Exports::new()),
                            ExternalKind::Func => unit.functions[index],
                            ExternalKind::Global if export.name == "__stack_pointer" => {
                                unit.globals[index] = Item::StackPointer;
                                Item::StackPointer
                            }
                            ExternalKind::Global => unit.globals[index],
                            _ => Item::Other,
                        };
                        exports.insert(export.name, item);
                    }
                }
                Payload::StartSection { .. } => bail!("the component is not pre-initialised"),
                Payload::ElementSection(all) => {
                    unit.elements = all.into_iter().collect::<Result<_, _>>()?;
                }
                Payload::DataSection(all) => {
                    unit.data = all.into_iter().collect::<Result<_, _>>()?;
                }
                Payload::CustomSection(section) => self.read_names(&section, &unit)?,
                Payload::CodeSectionEntry(body) => {
                    unit.bodies.push((signatures.next().context("a function has no type")?, body));
                }
                _ => {}
            }
        }
        self.table_size = table_size.unwrap_or(self.table_size);
        self.defined += u32::try_from(unit.bodies.len())?;
        self.units.push(unit);
        Ok(exports)
    }

    fn read_names(&mut self, section: &CustomSectionReader<'a>, unit: &Unit<'a>) -> Result<()> {
        let KnownCustom::Name(subsections) = section.as_known() else { return Ok(()) };
        for subsection in subsections {
            let Name::Function(functions) = subsection? else { continue };
            for function in functions {
                let function = function?;
                if let Some(&item @ Item::Function(index)) =
                    unit.functions.get(function.index as usize)
                    && index >= self.defined
                {
                    self.names.insert(function.name, item);
                }
            }
        }
        Ok(())
    }
}

impl Unit<'_> {
    pub(super) fn evaluate(&self, expression: &ConstExpr<'_>) -> Result<i32> {
        // An address: a library's base, an offset, or their sum.
        let mut sum: i32 = 0;
        for operator in expression.get_operators_reader() {
            sum = sum.wrapping_add(match operator? {
                Operator::I32Const { value } => value,
                Operator::GlobalGet { global_index } => match self.globals[global_index as usize] {
                    Item::Constant(value) => value,
                    other => bail!("{other:?} is not a constant"),
                },
                Operator::I32Add | Operator::End => 0,
                other => bail!("{other:?} is not part of an address"),
            });
        }
        Ok(sum)
    }
}

fn is_host(module: &str) -> bool {
    module.starts_with("wasi") || module == "$root"
}
