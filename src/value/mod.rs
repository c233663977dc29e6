//! Python values as Rust data.

mod brief;
mod decode;
mod encode;
mod json;
mod object;
mod opcode;
mod repr;
mod serde;

use bytes::Bytes;
use num_bigint::BigInt;

pub(crate) use self::encode::Encoder;
pub use self::object::Object;

/// How many containers may enclose a value.
pub const MAX_DEPTH: usize = 200;

/// A Python value, exactly: a tuple stays a tuple, and a dict keeps its keys and their order.
///
/// ```
/// use pinfold::Value;
///
/// let point = Value::from(serde_json::json!({"x": 1, "tags": ["a"]}));
/// assert_eq!(point.get("x"), Some(&Value::Int(1)));
/// assert_eq!(point.to_json(), r#"{"x":1,"tags":["a"]}"#);
/// ```
#[derive(Debug, Clone, PartialEq, Default)]
#[expect(missing_docs, reason = "the plain variants are named after their Python types")]
pub enum Value {
    #[default]
    None,
    Bool(bool),
    Int(i64),
    /// An `int` that does not fit in 64 bits.
    BigInt(Box<BigInt>),
    Float(f64),
    Str(String),
    /// A `str` with lone surrogates, as its UTF-8 under Python's `surrogatepass`.
    SurrogateStr(Vec<u8>),
    Bytes(Box<Bytes>),
    ByteArray(Box<Bytes>),
    List(Vec<Value>),
    Tuple(Vec<Value>),
    Set(Vec<Value>),
    FrozenSet(Vec<Value>),
    Dict(Vec<(Value, Value)>),
    /// Every other type: dates, decimals, dataclasses and more.
    Object(Box<Object>),
}

/// Why a value could not cross the sandbox's boundary, or be converted.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ValueError {
    /// It needs more than this many bytes once shared parts are written out.
    #[error("the value is larger than the limit of {} MiB", .0 >> 20)]
    TooLarge(usize),
    /// It is nested more than [`MAX_DEPTH`] levels deep.
    #[error("the value is nested more than {MAX_DEPTH} levels deep, or contains itself")]
    TooDeep,
    /// It does not have the expected form.
    #[error("{0}")]
    Invalid(String),
}

impl Value {
    /// The text of a `str`.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Str(text) => Some(text),
            _ => None,
        }
    }

    /// The number of an `int` that fits in 64 bits.
    pub fn as_i64(&self) -> Option<i64> {
        match self {
            Self::Int(number) => Some(*number),
            _ => None,
        }
    }

    /// The number of a `float`.
    pub fn as_f64(&self) -> Option<f64> {
        match self {
            Self::Float(number) => Some(*number),
            _ => None,
        }
    }

    /// The type of any value that has no variant of its own.
    pub fn as_object(&self) -> Option<&Object> {
        match self {
            Self::Object(object) => Some(object),
            _ => None,
        }
    }

    /// The item of a `dict` under a string key.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Self::Dict(items) = self else { return None };
        let (_, value) = items.iter().find(|(each, _)| each.as_str() == Some(key))?;
        Some(value)
    }

    /// A `dict` of these items.
    pub fn dict<K: Into<Self>, V: Into<Self>>(items: impl IntoIterator<Item = (K, V)>) -> Self {
        Self::Dict(items.into_iter().map(|(k, v)| (k.into(), v.into())).collect())
    }

    /// A `bytes`.
    pub fn bytes(data: impl Into<Bytes>) -> Self {
        Self::Bytes(Box::new(data.into()))
    }
}

/// Runs a recursive walk of a value on a stack that is deep enough, whatever the caller's is.
#[doc(hidden)]
pub fn with_stack_for_nesting<T>(walk: impl FnOnce() -> T) -> T {
    // Frames are this large only in unoptimised builds.
    const STACK: usize = MAX_DEPTH * (5 << 10);
    stacker::maybe_grow(STACK, STACK, walk)
}

macro_rules! value_from {
    ($($($source:ty),+ => |$name:pat_param| $value:expr;)+) => {$($(
        impl From<$source> for Value {
            fn from($name: $source) -> Self {
                $value
            }
        }
    )+)+};
}

value_from! {
    () => |()| Self::None;
    bool => |flag| Self::Bool(flag);
    i64 => |number| Self::Int(number);
    i32, u32 => |number| Self::Int(number.into());
    u64, usize, i128, u128 => |number| {
        i64::try_from(number).map_or_else(|_| BigInt::from(number).into(), Self::Int)
    };
    BigInt => |number| {
        i64::try_from(&number).map_or_else(|_| Self::BigInt(Box::new(number)), Self::Int)
    };
    f64 => |number| Self::Float(number);
    &str, &String => |text| Self::Str(text.to_owned());
    String => |text| Self::Str(text);
    Bytes => |data| Self::bytes(data);
    Object => |object| Self::Object(Box::new(object));
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::None, Into::into)
    }
}
