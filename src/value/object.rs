//! The types that cross as a tag and a list of fields.
//!
//! `kernels/pinfold_kernel/objects.py` splits and builds the Python objects.

use bytes::Bytes;
use num_bigint::BigInt;

use super::{Value, ValueError};

/// A field's Rust type, which is also the check on what a sandbox may put there.
trait Field: Sized + Clone {
    fn from_value(value: Value) -> Option<Self>;
    fn into_value(self) -> Value;
}

macro_rules! fields {
    ($($rust:ty { $($pattern:pat => $read:expr),+; |$name:ident| $write:expr })+) => {$(
        impl Field for $rust {
            fn from_value(value: Value) -> Option<Self> {
                match value {
                    $($pattern => Some($read),)+
                    _ => None,
                }
            }

            fn into_value(self) -> Value {
                let $name = self;
                $write
            }
        }
    )+};
}

type Items = Vec<(Value, Value)>;
type Fields = Vec<(String, Value)>;

fields! {
    bool { Value::Bool(flag) => flag; |flag| flag.into() }
    i64 { Value::Int(number) => number; |number| number.into() }
    f64 { Value::Float(number) => number; |number| number.into() }
    BigInt { Value::Int(n) => n.into(), Value::BigInt(n) => *n; |number| number.into() }
    String { Value::Str(text) => text; |text| text.into() }
    Bytes { Value::Bytes(data) | Value::ByteArray(data) => *data; |data| data.into() }
    Vec<Value> { Value::List(items) => items; |items| Value::List(items) }
    Items { Value::Dict(items) => items; |items| Value::Dict(items) }
    Fields {
        Value::Dict(items) => items
            .into_iter()
            .map(|(name, value)| Some((String::from_value(name)?, value)))
            .collect::<Option<_>>()?;
        |fields| Value::dict(fields)
    }
}

impl Field for Value {
    fn from_value(value: Value) -> Option<Self> {
        Some(value)
    }

    fn into_value(self) -> Value {
        self
    }
}

impl<T: Field> Field for Option<T> {
    fn from_value(value: Value) -> Option<Self> {
        match value {
            Value::None => Some(None),
            value => T::from_value(value).map(Some),
        }
    }

    fn into_value(self) -> Value {
        self.map_or(Value::None, T::into_value)
    }
}

macro_rules! objects {
    ($($(#[$doc:meta])+ $tag:literal => $variant:ident { $($field:ident: $type:ty),+ $(,)? })+) => {
        /// A Python value of a type that has no [`Value`] variant of its own.
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        #[expect(missing_docs, reason = "each variant's text covers its fields")]
        pub enum Object {
            $($(#[$doc])+ $variant { $($field: $type),+ },)+
        }

        impl Object {
            /// The name of the object's type in the wire format, and its fields in order.
            pub fn into_parts(self) -> (&'static str, Vec<Value>) {
                match self {
                    $(Self::$variant { $($field),+ } => ($tag, vec![$($field.into_value()),+]),)+
                }
            }

            /// The inverse of [`into_parts`](Self::into_parts).
            pub fn from_parts(tag: &str, fields: Vec<Value>) -> Result<Self, ValueError> {
                let mut fields = fields.into_iter();
                let mut read = || match tag {
                    $($tag => Some(Self::$variant {
                        $($field: Field::from_value(fields.next()?)?),+
                    }),)+
                    _ => None,
                };
                read().filter(|_| fields.len() == 0).ok_or_else(|| {
                    ValueError::Invalid(format!("a value of type `{tag:.40}` is malformed"))
                })
            }
        }
    };
}

objects! {
    /// `complex`.
    "complex" => Complex { real: f64, imag: f64 }
    /// `range`.
    "range" => Range { start: BigInt, stop: BigInt, step: BigInt }
    /// `datetime.date`, in ISO 8601.
    "date" => Date { iso: String }
    /// `datetime.time`, with the fields of [`DateTime`](Self::DateTime).
    "time" => Time {
        iso: String, fold: bool, offset_us: Option<i64>, name: Option<String>, zone: Option<String>,
    }
    /// `datetime.datetime`: the wall clock in ISO 8601. An aware one adds its offset from UTC in
    /// microseconds, and may add an abbreviation (`CET`) and an IANA zone (`Europe/Oslo`).
    "datetime" => DateTime {
        iso: String, fold: bool, offset_us: Option<i64>, name: Option<String>, zone: Option<String>,
    }
    /// `datetime.timedelta`.
    "timedelta" => TimeDelta { days: i64, seconds: i64, microseconds: i64 }
    /// `decimal.Decimal`.
    "decimal" => Decimal { text: String }
    /// `fractions.Fraction`.
    "fraction" => Fraction { numerator: BigInt, denominator: BigInt }
    /// `uuid.UUID`, as its 16 bytes.
    "uuid" => Uuid { bytes: Bytes }
    /// A `pathlib` path. Its flavor is `native`, or `posix` or `windows` for a pure path.
    "path" => Path { text: String, flavor: String }
    /// `collections.deque`.
    "deque" => Deque { items: Vec<Value>, maxlen: Option<i64> }
    /// `collections.OrderedDict`.
    "ordered_dict" => OrderedDict { items: Items }
    /// `collections.Counter`.
    "counter" => Counter { items: Items }
    /// `collections.defaultdict`. Its factory crosses, by name, if it is a built-in data type.
    "default_dict" => DefaultDict { items: Items, factory: Option<String> }
    /// `collections.ChainMap`.
    "chain_map" => ChainMap { maps: Vec<Value> }
    /// `collections.UserDict`, `UserList` or `UserString`.
    "user_container" => UserContainer { data: Value }
    /// A named tuple.
    "named_tuple" => NamedTuple { name: String, fields: Fields }
    /// A dataclass or a Pydantic model. Code reads its fields as attributes.
    "record" => Record { name: String, fields: Fields }
    /// A numpy array. `dtype` is described as in the `.npy` format, such as `<f8`. `data` holds
    /// its bytes in C order, or for the dtypes `O` and `T` a list of its items.
    "array" => Array { dtype: Value, shape: Vec<Value>, data: Value }
    /// A numpy scalar, as an array with no dimensions.
    "scalar" => Scalar { array: Value }
    /// A numpy masked array.
    "masked_array" => MaskedArray { data: Value, mask: Value }
    /// A PIL image or a matplotlib figure, as raw pixels in a PIL mode such as `RGBA`.
    "image" => Image {
        mode: String, width: i64, height: i64, pixels: Bytes, palette: Value, transparency: Value,
    }
    /// A pandas `DataFrame`: the index of its columns' names, that of its rows, and its columns.
    "data_frame" => DataFrame { names: Value, index: Value, columns: Vec<Value> }
    /// A pandas `Series`.
    "series" => Series { name: Value, index: Value, values: Value }
    /// One of pandas' indexes, arrays or scalars, as `kernels/pinfold_kernel/frames.py` splits it.
    "pandas" => Pandas { kind: String, fields: Vec<Value> }
    /// A token for an object that stays on the host. Code can hand it back, and call the
    /// `methods` named, each through the tool `_pinfold_call_method(handle, name, ...)`.
    "handle" => Handle { id: i64, type_name: String, methods: Vec<Value> }
    /// A pickle. The sandbox loads it, or failing that takes `fallback`. The Rust API never does.
    "pickled" => Pickled { data: Bytes, fallback: Value }
    /// A step's output that was not copied out: its type's name and a short `str`.
    "opaque" => Opaque { type_name: String, text: String }
}
