//! Reads the wire format. The bytes are hostile, so time and memory are bounded by one limit.
//!
//! The format lets a value appear in many places, or inside itself. So it is first parsed to a
//! graph, which is no larger than the input, and then written out as a tree within the limit.

use bytes::Bytes;
use num_bigint::BigInt;

use super::{MAX_DEPTH, Object, Value, ValueError, opcode as op, with_stack_for_nesting};

/// What each value counts toward the limit, besides its text or bytes.
const VALUE_OVERHEAD: usize = size_of::<Value>();

type Result<T> = std::result::Result<T, ValueError>;

impl Value {
    /// Reads a value in the wire format, refused if it would take more than `limit` bytes.
    pub fn decode(body: &Bytes, limit: usize) -> Result<Self> {
        Self::decode_within(body, limit, 0)
    }

    /// As [`decode`](Self::decode), for a message that wraps its values in `wrappers` containers.
    pub(crate) fn decode_within(body: &Bytes, limit: usize, wrappers: usize) -> Result<Self> {
        let mut parser = Parser::new(body, limit);
        let root = parser.parse()?;
        let mut tree = Tree { body, nodes: &parser.nodes, limit, size: 0 };
        with_stack_for_nesting(|| tree.expand(root, MAX_DEPTH + wrappers))
    }
}

type NodeId = u32;

enum Node<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    BigInt(&'a [u8]),
    Str(&'a [u8]),
    Bytes(&'a [u8]),
    ByteArray(&'a [u8]),
    Container(Container, Vec<NodeId>),
    /// The marker before an object's parts.
    Build,
    /// An object, as the tuple of its parts.
    Object(NodeId),
}

#[derive(Clone, Copy, PartialEq)]
enum Container {
    List,
    Tuple,
    Set,
    FrozenSet,
    /// Keys and values alternate.
    Dict,
}

struct Parser<'a> {
    input: &'a [u8],
    limit: usize,
    /// Bounds all four vectors below together.
    entries_left: usize,
    nodes: Vec<Node<'a>>,
    stack: Vec<NodeId>,
    marks: Vec<usize>,
    memo: Vec<NodeId>,
}

impl<'a> Parser<'a> {
    fn new(input: &'a [u8], limit: usize) -> Self {
        Self {
            input,
            limit,
            entries_left: (limit / VALUE_OVERHEAD).min(NodeId::MAX as usize),
            nodes: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: Vec::new(),
        }
    }

    fn parse(&mut self) -> Result<NodeId> {
        loop {
            let [opcode] = self.array()?;
            let node = match opcode {
                op::STOP => return self.pop(),
                op::NONE => Node::None,
                op::NEWTRUE => Node::Bool(true),
                op::NEWFALSE => Node::Bool(false),
                op::BININT1 => Node::Int(u8::from_le_bytes(self.array()?).into()),
                op::BININT2 => Node::Int(u16::from_le_bytes(self.array()?).into()),
                op::BININT => Node::Int(i32::from_le_bytes(self.array()?).into()),
                op::BINFLOAT => Node::Float(f64::from_be_bytes(self.array()?)),
                op::LONG1 => Node::BigInt(self.sized::<1>()?),
                op::LONG4 => Node::BigInt(self.sized::<4>()?),
                op::SHORT_BINUNICODE => Node::Str(self.sized::<1>()?),
                op::BINUNICODE => Node::Str(self.sized::<4>()?),
                op::SHORT_BINBYTES => Node::Bytes(self.sized::<1>()?),
                op::BINBYTES => Node::Bytes(self.sized::<4>()?),
                op::BYTEARRAY8 => Node::ByteArray(self.sized::<8>()?),
                op::EMPTY_LIST => Node::Container(Container::List, Vec::new()),
                op::EMPTY_TUPLE => Node::Container(Container::Tuple, Vec::new()),
                op::EMPTY_SET => Node::Container(Container::Set, Vec::new()),
                op::EMPTY_DICT => Node::Container(Container::Dict, Vec::new()),
                op::TUPLE1..=op::TUPLE3 => {
                    let start = self.last(usize::from(opcode - op::TUPLE1) + 1)?;
                    Node::Container(Container::Tuple, self.stack.split_off(start))
                }
                op::TUPLE => self.marked(Container::Tuple)?,
                op::FROZENSET => self.marked(Container::FrozenSet)?,
                op::EXT1 if self.array()? == [op::BUILD] => Node::Build,
                op::REDUCE => {
                    let (parts, marker) = (self.pop()?, self.pop()?);
                    if !matches!(self.nodes[marker as usize], Node::Build) {
                        return Err(malformed());
                    }
                    Node::Object(parts)
                }
                _ => {
                    self.rearrange(opcode)?;
                    continue;
                }
            };
            let id = NodeId::try_from(self.nodes.len()).map_err(|_| malformed())?;
            self.push(id)?;
            self.nodes.push(node);
        }
    }

    /// The opcodes that make no new node.
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            op::PROTO => self.array::<1>().map(drop),
            op::FRAME => self.array::<8>().map(drop),
            op::MARK if self.marks.len() <= self.stack.len() + 2 * MAX_DEPTH => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            op::MARK | op::POP | op::POP_MARK => Err(ValueError::TooDeep),
            op::MEMOIZE if self.memo.len() < self.nodes.len() => {
                self.memo.push(*self.stack.last().ok_or_else(malformed)?);
                Ok(())
            }
            op::BINGET => self.number::<1>().and_then(|index| self.recall(index)),
            op::LONG_BINGET => self.number::<4>().and_then(|index| self.recall(index)),
            op::APPEND => self.last(1).and_then(|start| self.extend(Container::List, start)),
            op::SETITEM => self.last(2).and_then(|start| self.extend(Container::Dict, start)),
            op::APPENDS => self.mark().and_then(|start| self.extend(Container::List, start)),
            op::ADDITEMS => self.mark().and_then(|start| self.extend(Container::Set, start)),
            op::SETITEMS => self.mark().and_then(|start| self.extend(Container::Dict, start)),
            _ => Err(malformed()),
        }
    }

    /// Moves the stack's items from `start` on into the container just below them.
    fn extend(&mut self, expected: Container, start: usize) -> Result<()> {
        let target = self.stack[start.checked_sub(1).ok_or_else(malformed)?];
        match &mut self.nodes[target as usize] {
            Node::Container(kind, items) if *kind == expected => {
                items.extend(self.stack.drain(start..));
                Ok(())
            }
            _ => Err(malformed()),
        }
    }

    fn marked(&mut self, kind: Container) -> Result<Node<'a>> {
        let start = self.mark()?;
        Ok(Node::Container(kind, self.stack.split_off(start)))
    }

    fn mark(&mut self) -> Result<usize> {
        self.marks.pop().filter(|&start| start <= self.stack.len()).ok_or_else(malformed)
    }

    fn last(&self, count: usize) -> Result<usize> {
        self.stack.len().checked_sub(count).ok_or_else(malformed)
    }

    fn recall(&mut self, index: usize) -> Result<()> {
        self.push(*self.memo.get(index).ok_or_else(malformed)?)
    }

    fn push(&mut self, id: NodeId) -> Result<()> {
        let left = self.entries_left.checked_sub(1);
        self.entries_left = left.ok_or(ValueError::TooLarge(self.limit))?;
        self.stack.push(id);
        Ok(())
    }

    fn pop(&mut self) -> Result<NodeId> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn sized<const N: usize>(&mut self) -> Result<&'a [u8]> {
        let size = self.number::<N>()?;
        self.input.split_off(..size).ok_or_else(malformed)
    }

    fn number<const N: usize>(&mut self) -> Result<usize> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(&self.array::<N>()?);
        usize::try_from(u64::from_le_bytes(bytes)).map_err(|_| malformed())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.input.split_first_chunk().ok_or_else(malformed)?;
        self.input = rest;
        Ok(*bytes)
    }
}

struct Tree<'a> {
    body: &'a Bytes,
    nodes: &'a [Node<'a>],
    limit: usize,
    size: usize,
}

impl Tree<'_> {
    fn expand(&mut self, id: NodeId, levels: usize) -> Result<Value> {
        match &self.nodes[id as usize] {
            Node::Container(kind, ids) => self.container(*kind, ids, levels),
            Node::Object(parts) => match &self.nodes[*parts as usize] {
                Node::Container(Container::Tuple, ids) => object(self.items(ids, levels)?),
                _ => Err(malformed()),
            },
            leaf => self.leaf(leaf),
        }
    }

    fn container(&mut self, kind: Container, ids: &[NodeId], levels: usize) -> Result<Value> {
        let wrap = match kind {
            Container::List => Value::List,
            Container::Tuple => Value::Tuple,
            Container::Set => Value::Set,
            Container::FrozenSet => Value::FrozenSet,
            Container::Dict => return self.dict(ids, levels),
        };
        self.items(ids, levels).map(wrap)
    }

    fn items(&mut self, ids: &[NodeId], levels: usize) -> Result<Vec<Value>> {
        let levels = self.enter(ids, levels)?;
        let mut items = Vec::with_capacity(ids.len());
        for &id in ids {
            items.push(self.expand(id, levels)?);
        }
        Ok(items)
    }

    fn dict(&mut self, ids: &[NodeId], levels: usize) -> Result<Value> {
        let levels = self.enter(ids, levels)?;
        let (pairs, []) = ids.as_chunks() else { return Err(malformed()) };
        let mut items = Vec::with_capacity(pairs.len());
        for &[key, value] in pairs {
            items.push((self.expand(key, levels)?, self.expand(value, levels)?));
        }
        Ok(Value::Dict(items))
    }

    /// Pays for a container's items before they are allocated.
    fn enter(&mut self, ids: &[NodeId], levels: usize) -> Result<usize> {
        if levels == 0 && !ids.is_empty() {
            return Err(ValueError::TooDeep);
        }
        self.charge(ids.len() * VALUE_OVERHEAD)?;
        Ok(levels.saturating_sub(1))
    }

    fn leaf(&mut self, node: &Node<'_>) -> Result<Value> {
        if let Node::BigInt(data) | Node::Str(data) | Node::Bytes(data) | Node::ByteArray(data) =
            node
        {
            self.charge(data.len())?;
        }
        Ok(match *node {
            Node::None => Value::None,
            Node::Bool(flag) => Value::Bool(flag),
            Node::Int(number) => Value::Int(number),
            Node::Float(number) => Value::Float(number),
            Node::BigInt(digits) => BigInt::from_signed_bytes_le(digits).into(),
            Node::Str(text) => String::from_utf8(text.to_vec())
                .map_or_else(|error| Value::SurrogateStr(error.into_bytes()), Value::Str),
            Node::Bytes(data) => Value::Bytes(Box::new(self.body.slice_ref(data))),
            Node::ByteArray(data) => Value::ByteArray(Box::new(self.body.slice_ref(data))),
            Node::Container(..) | Node::Build | Node::Object(_) => return Err(malformed()),
        })
    }

    fn charge(&mut self, size: usize) -> Result<()> {
        self.size += size;
        if self.size > self.limit { Err(ValueError::TooLarge(self.limit)) } else { Ok(()) }
    }
}

fn object(parts: Vec<Value>) -> Result<Value> {
    let mut parts = parts.into_iter();
    match parts.next() {
        // An instance of a subclass, already converted to its built-in base.
        Some(Value::Str(tag)) if tag == "plain" => parts.next().ok_or_else(malformed),
        Some(Value::Str(tag)) => Object::from_parts(&tag, parts.collect()).map(Value::from),
        _ => Err(malformed()),
    }
}

fn malformed() -> ValueError {
    ValueError::Invalid("the value is not in Pinfold's wire format".into())
}
