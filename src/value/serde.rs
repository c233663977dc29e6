//! Conversions between [`Value`] and Rust's own types.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::json::Plain;
use super::{Value, ValueError, with_stack_for_nesting};

// CBOR's data model is the bridge. Unlike JSON's, it has bytes, NaN and keys of any type.
use ciborium::Value as Cbor;

impl Value {
    /// Converts any serializable Rust value. Structs and maps become dicts, sequences lists.
    pub fn from_serde(value: &impl Serialize) -> Result<Self, ValueError> {
        Cbor::serialized(value).map(Self::from_cbor).map_err(invalid)
    }

    /// Converts to any deserializable Rust type. Dates and the like are read from their text.
    pub fn to_serde<T: DeserializeOwned>(&self) -> Result<T, ValueError> {
        with_stack_for_nesting(|| Cbor::serialized(self)?.deserialized()).map_err(invalid)
    }

    fn from_cbor(cbor: Cbor) -> Self {
        use num_bigint::{BigInt, Sign};
        const UNSIGNED_BIGNUM: u64 = 2;
        const NEGATIVE_BIGNUM: u64 = 3;
        match cbor {
            Cbor::Bool(flag) => flag.into(),
            Cbor::Integer(number) => i128::from(number).into(),
            Cbor::Float(number) => number.into(),
            Cbor::Text(text) => text.into(),
            Cbor::Bytes(data) => Self::bytes(data),
            Cbor::Array(items) => Self::List(items.into_iter().map(Self::from_cbor).collect()),
            Cbor::Map(items) => {
                Self::dict(items.into_iter().map(|(k, v)| (Self::from_cbor(k), Self::from_cbor(v))))
            }
            Cbor::Tag(tag, inner) => match (tag, *inner) {
                (UNSIGNED_BIGNUM, Cbor::Bytes(n)) => BigInt::from_bytes_be(Sign::Plus, &n).into(),
                (NEGATIVE_BIGNUM, Cbor::Bytes(n)) => {
                    (!BigInt::from_bytes_be(Sign::Plus, &n)).into()
                }
                (_, inner) => Self::from_cbor(inner),
            },
            _ => Self::None,
        }
    }
}

fn invalid(ciborium::value::Error::Custom(message): ciborium::value::Error) -> ValueError {
    ValueError::Invalid(message)
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        with_stack_for_nesting(|| Plain::any_format(self).serialize(serializer))
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Cbor::deserialize(deserializer).map(Self::from_cbor)
    }
}
