//! A value as a record keeps it: plain data, and short.

use serde_json::Value as Json;

use super::{Object, Value};

const MAX_BYTES: usize = 4096;
const MAX_LEVELS: usize = 16;
const QUOTED_CHARS: usize = 1000;

impl Value {
    /// Its JSON form, or a description if that would be long. It takes bounded time.
    pub(crate) fn brief(&self) -> Json {
        match self {
            Self::None => Json::Null,
            Self::Int(number) => (*number).into(),
            _ if self.room_left(MAX_BYTES, MAX_LEVELS).is_some() => self.into(),
            Self::Str(text) => format!("{text:.QUOTED_CHARS$}... ({} bytes)", text.len()).into(),
            Self::Dict(items) => format!("<a dict of {} items>", items.len()).into(),
            Self::List(items) | Self::Tuple(items) | Self::Set(items) | Self::FrozenSet(items) => {
                format!("<a collection of {} items>", items.len()).into()
            }
            Self::Bytes(data) | Self::ByteArray(data) => format!("<{} bytes>", data.len()).into(),
            _ => match self.as_object() {
                Some(Object::Opaque { text, .. }) => Self::from(text).brief(),
                _ => "<a large value>".into(),
            },
        }
    }

    fn room_left(&self, room: usize, levels: usize) -> Option<usize> {
        let (room, levels) = (room.checked_sub(size_of::<Json>())?, levels.checked_sub(1)?);
        let take = |room, item: &Self| item.room_left(room, levels);
        match self {
            Self::None | Self::Bool(_) | Self::Int(_) | Self::Float(_) => Some(room),
            Self::Str(text) => room.checked_sub(text.len()),
            Self::List(items) | Self::Tuple(items) | Self::Set(items) | Self::FrozenSet(items) => {
                items.iter().try_fold(room, take)
            }
            Self::Dict(items) => {
                items.iter().try_fold(room, |room, (k, v)| take(take(room, k)?, v))
            }
            other => {
                other.encode(room).ok()?;
                let Self::Object(object) = other else {
                    return room.checked_sub(other.to_json().len());
                };
                (**object).clone().into_parts().1.iter().try_fold(room, take)
            }
        }
    }
}
