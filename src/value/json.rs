//! Values as plain data: what JSON, and serde's data model, have room for.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use num_bigint::BigInt;
use serde::ser::Error;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::{Object, Value, with_stack_for_nesting};

/// Writing an integer in decimal takes more than linear time, so longer ones are written in hex.
const MAX_DECIMAL_BITS: u64 = 1 << 16;

impl Value {
    /// The value as JSON text. `docs/values.md` lists what becomes of the types that JSON lacks.
    pub fn to_json(&self) -> String {
        // Every key is written as a string, and nothing else can fail.
        with_stack_for_nesting(|| serde_json::to_string(&Plain { value: self, json_text: true }))
            .unwrap_or_default()
    }
}

impl From<serde_json::Value> for Value {
    fn from(json: serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match json {
            Json::Null => Self::None,
            Json::Bool(flag) => flag.into(),
            Json::Number(number) => {
                number.as_i128().map_or_else(|| number.as_f64().into(), Self::from)
            }
            Json::String(text) => text.into(),
            Json::Array(items) => items.into(),
            Json::Object(items) => Self::dict(items),
        }
    }
}

impl From<&Value> for serde_json::Value {
    fn from(value: &Value) -> Self {
        serde_json::to_value(value).unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Plain<'a> {
    value: &'a Value,
    /// Whether the serializer writes JSON text, which can hold an integer of any length.
    json_text: bool,
}

impl<'a> Plain<'a> {
    pub(super) fn any_format(value: &'a Value) -> Self {
        Self { value, json_text: false }
    }

    fn of(self, value: &Value) -> Plain<'_> {
        Plain { value, json_text: self.json_text }
    }

    fn seq<S: Serializer>(self, items: &[Value], out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(items.iter().map(|item| self.of(item)))
    }

    fn map<S: Serializer>(self, items: &[(Value, Value)], out: S) -> Result<S::Ok, S::Error> {
        if out.is_human_readable() {
            out.collect_map(items.iter().map(|(key, value)| (key_text(key), self.of(value))))
        } else {
            out.collect_map(items.iter().map(|(key, value)| (self.of(key), self.of(value))))
        }
    }

    fn big_int<S: Serializer>(self, number: &BigInt, out: S) -> Result<S::Ok, S::Error> {
        if self.json_text && number.bits() <= MAX_DECIMAL_BITS {
            RawValue::from_string(number.to_string()).map_err(S::Error::custom)?.serialize(out)
        } else if let Ok(number) = u64::try_from(number) {
            out.serialize_u64(number)
        } else if let (false, Ok(number)) = (out.is_human_readable(), i128::try_from(number)) {
            out.serialize_i128(number)
        } else {
            out.serialize_str(&int_text(number))
        }
    }

    fn object<S: Serializer>(self, object: &Object, out: S) -> Result<S::Ok, S::Error> {
        match object {
            Object::Date { iso: text }
            | Object::Decimal { text }
            | Object::Path { text, .. }
            | Object::Opaque { text, .. } => out.serialize_str(text),
            Object::Time { iso, offset_us, .. } | Object::DateTime { iso, offset_us, .. } => out
                .collect_str(&format_args!(
                    "{iso}{}",
                    offset_us.map(offset_text).unwrap_or_default()
                )),
            Object::Fraction { numerator, denominator } => {
                out.collect_str(&format_args!("{}/{}", int_text(numerator), int_text(denominator)))
            }
            Object::Uuid { bytes } => match uuid::Uuid::from_slice(bytes) {
                Ok(uuid) => out.collect_str(&uuid),
                Err(_) => out.serialize_none(),
            },
            Object::Deque { items, .. } | Object::ChainMap { maps: items } => self.seq(items, out),
            Object::OrderedDict { items }
            | Object::Counter { items }
            | Object::DefaultDict { items, .. } => self.map(items, out),
            Object::UserContainer { data } => self.of(data).serialize(out),
            Object::NamedTuple { fields, .. } | Object::Record { fields, .. } => {
                out.collect_map(fields.iter().map(|(name, value)| (name, self.of(value))))
            }
            other => {
                let (tag, fields) = other.clone().into_parts();
                out.collect_map([(tag, self.of(&Value::List(fields)))])
            }
        }
    }
}

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let text_format = out.is_human_readable();
        match self.value {
            Value::None => out.serialize_none(),
            Value::Bool(flag) => out.serialize_bool(*flag),
            Value::Int(number) => out.serialize_i64(*number),
            Value::BigInt(number) => self.big_int(number, out),
            // JSON would write `null`, which could not be told from `None`.
            Value::Float(number) if text_format && !number.is_finite() => out.collect_str(number),
            Value::Float(number) => out.serialize_f64(*number),
            Value::Str(text) => out.serialize_str(text),
            Value::SurrogateStr(text) => out.serialize_str(&String::from_utf8_lossy(text)),
            Value::Bytes(data) | Value::ByteArray(data) if text_format => {
                out.serialize_str(&BASE64_STANDARD.encode(&**data))
            }
            Value::Bytes(data) | Value::ByteArray(data) => out.serialize_bytes(data),
            Value::List(items)
            | Value::Tuple(items)
            | Value::Set(items)
            | Value::FrozenSet(items) => self.seq(items, out),
            Value::Dict(items) => self.map(items, out),
            Value::Object(object) => self.object(object, out),
        }
    }
}

fn key_text(key: &Value) -> Cow<'_, str> {
    if let Value::Str(text) = key {
        return text.into();
    }
    // Quotes are dropped, not escaped: keys within keys would double the escapes at each level.
    key.to_json().replace('"', "").replace("\\\\", "\\").into()
}

pub(super) fn int_text(number: &BigInt) -> String {
    if number.bits() <= MAX_DECIMAL_BITS { number.to_string() } else { format!("{number:#x}") }
}

fn offset_text(microseconds: i64) -> String {
    let sign = if microseconds < 0 { '-' } else { '+' };
    let seconds = microseconds.unsigned_abs() / 1_000_000;
    let (hours, minutes) = (seconds / 3600, seconds / 60 % 60);
    match seconds % 60 {
        0 => format!("{sign}{hours:02}:{minutes:02}"),
        seconds => format!("{sign}{hours:02}:{minutes:02}:{seconds:02}"),
    }
}
