//! Writes values in the wire format.

use std::collections::HashMap;

use bytes::Bytes;

use super::{MAX_DEPTH, Value, ValueError, opcode as op, with_stack_for_nesting};

impl Value {
    /// The value in the wire format, refused if that takes more than `limit` bytes.
    pub fn encode(&self, limit: usize) -> Result<Bytes, ValueError> {
        let mut encoder = Encoder::new(limit);
        with_stack_for_nesting(|| encoder.value(self, 0))?;
        Ok(encoder.finish())
    }
}

pub(crate) struct Encoder {
    out: Vec<u8>,
    limit: usize,
    /// Dict keys repeat from row to row. Sharing them saves the guest an object for each.
    shared_keys: HashMap<String, u8, foldhash::fast::RandomState>,
}

impl Encoder {
    fn new(limit: usize) -> Self {
        let mut out = Vec::with_capacity(128);
        out.extend([op::PROTO, 5]);
        Self { out, limit, shared_keys: HashMap::default() }
    }

    /// Encodes a tuple without owning its items, or counting it as a level of nesting.
    pub(crate) fn tuple(items: &[&Value], limit: usize) -> Result<Bytes, ValueError> {
        let mut encoder = Self::new(limit);
        encoder.out.push(op::MARK);
        with_stack_for_nesting(|| items.iter().try_for_each(|item| encoder.value(item, 0)))?;
        encoder.out.push(op::TUPLE);
        Ok(encoder.finish())
    }

    fn finish(mut self) -> Bytes {
        self.out.push(op::STOP);
        self.out.into()
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), ValueError> {
        if depth > MAX_DEPTH {
            return Err(ValueError::TooDeep);
        }
        self.make_room(0)?;
        match value {
            Value::None => self.out.push(op::NONE),
            Value::Bool(true) => self.out.push(op::NEWTRUE),
            Value::Bool(false) => self.out.push(op::NEWFALSE),
            Value::Int(number) => self.int(*number),
            Value::BigInt(number) => self.sized(op::LONG4, &number.to_signed_bytes_le())?,
            Value::Float(number) => self.put(op::BINFLOAT, &number.to_be_bytes()),
            Value::Str(text) => self.sized(op::BINUNICODE, text.as_bytes())?,
            Value::SurrogateStr(text) => self.sized(op::BINUNICODE, text)?,
            Value::Bytes(data) => self.sized(op::BINBYTES, data)?,
            Value::ByteArray(data) => {
                self.make_room(data.len())?;
                self.put(op::BYTEARRAY8, &(data.len() as u64).to_le_bytes());
                self.out.extend_from_slice(data);
            }
            Value::List(items) => self.items(&[op::EMPTY_LIST], items, op::APPENDS, depth)?,
            Value::Tuple(items) => self.items(&[], items, op::TUPLE, depth)?,
            Value::Set(items) => self.items(&[op::EMPTY_SET], items, op::ADDITEMS, depth)?,
            Value::FrozenSet(items) => self.items(&[], items, op::FROZENSET, depth)?,
            Value::Dict(items) => {
                self.put(op::EMPTY_DICT, &[op::MARK]);
                for (key, value) in items {
                    self.key(key, depth + 1)?;
                    self.value(value, depth + 1)?;
                }
                self.out.push(op::SETITEMS);
            }
            Value::Object(object) => {
                let (tag, mut fields) = object.clone().into_parts();
                fields.insert(0, tag.into());
                self.items(&[op::EXT1, op::BUILD], &fields, op::TUPLE, depth)?;
                self.out.push(op::REDUCE);
            }
        }
        Ok(())
    }

    fn items(
        &mut self,
        open: &[u8],
        items: &[Value],
        close: u8,
        depth: usize,
    ) -> Result<(), ValueError> {
        self.out.extend_from_slice(open);
        self.out.push(op::MARK);
        for item in items {
            self.value(item, depth + 1)?;
        }
        self.out.push(close);
        Ok(())
    }

    fn key(&mut self, key: &Value, depth: usize) -> Result<(), ValueError> {
        let Value::Str(name) = key else { return self.value(key, depth) };
        if let Some(&index) = self.shared_keys.get(name) {
            self.put(op::BINGET, &[index]);
            return Ok(());
        }
        self.value(key, depth)?;
        if let Ok(index) = u8::try_from(self.shared_keys.len()) {
            self.shared_keys.insert(name.clone(), index);
            self.out.push(op::MEMOIZE);
        }
        Ok(())
    }

    fn int(&mut self, number: i64) {
        if let Ok(small) = i32::try_from(number) {
            self.put(op::BININT, &small.to_le_bytes());
        } else {
            self.put(op::LONG1, &[8]);
            self.out.extend(number.to_le_bytes());
        }
    }

    fn sized(&mut self, opcode: u8, data: &[u8]) -> Result<(), ValueError> {
        let size = u32::try_from(data.len()).map_err(|_| ValueError::TooLarge(self.limit))?;
        self.make_room(data.len())?;
        self.put(opcode, &size.to_le_bytes());
        self.out.extend_from_slice(data);
        Ok(())
    }

    fn put(&mut self, opcode: u8, operand: &[u8]) {
        self.out.push(opcode);
        self.out.extend_from_slice(operand);
    }

    fn make_room(&mut self, size: usize) -> Result<(), ValueError> {
        if self.out.len() + size > self.limit {
            return Err(ValueError::TooLarge(self.limit));
        }
        // With some to spare, so that the opcodes after a large payload do not double the buffer.
        self.out.reserve(size + 32);
        Ok(())
    }
}
