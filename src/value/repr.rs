//! Values as Python would print them.

use std::fmt::{self, Display, Formatter, Write};

use super::json::int_text;
use super::{Object, Value, with_stack_for_nesting};

impl Value {
    /// Python's `repr` for the built-in types. Other types are shown as their `str`, or as JSON.
    pub fn repr(&self) -> String {
        with_stack_for_nesting(|| Repr(self).to_string())
    }

    /// Whether it is, or holds, a value of one of these: `numpy`, `pandas` and `PIL`.
    pub(crate) fn needs(&self, libraries: &[impl AsRef<str>]) -> bool {
        let needs = |item: &Self| item.needs(libraries);
        let library = match (self, self.as_object()) {
            (Self::List(items) | Self::Tuple(items), _) => return items.iter().any(needs),
            (Self::Dict(items), _) => return items.iter().any(|(k, v)| needs(k) || needs(v)),
            (
                _,
                Some(Object::Array { .. } | Object::Scalar { .. } | Object::MaskedArray { .. }),
            ) => "numpy",
            (_, Some(Object::DataFrame { .. } | Object::Series { .. } | Object::Pandas { .. })) => {
                "pandas"
            }
            (_, Some(Object::Image { .. })) => "PIL",
            _ => return false,
        };
        libraries.iter().any(|each| each.as_ref() == library)
    }
}

/// Like [`repr`](Value::repr), but a string is shown bare.
impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Str(text) => f.write_str(text),
            other => with_stack_for_nesting(|| Repr(other).fmt(f)),
        }
    }
}

struct Repr<'a>(&'a Value);

impl Display for Repr<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            Value::None => f.write_str("None"),
            Value::Bool(flag) => f.write_str(if *flag { "True" } else { "False" }),
            Value::Int(number) => number.fmt(f),
            Value::BigInt(number) => f.write_str(&int_text(number)),
            Value::Float(number) => float(f, *number),
            Value::Str(text) => quoted(f, text),
            Value::SurrogateStr(text) => quoted(f, &String::from_utf8_lossy(text)),
            Value::Bytes(data) => write!(f, "b'{}'", data.escape_ascii()),
            Value::ByteArray(data) => write!(f, "bytearray(b'{}')", data.escape_ascii()),
            Value::List(items) => joined(f, "[", items.iter().map(Repr), "]"),
            Value::Tuple(items) => {
                joined(f, "(", items.iter().map(Repr), if items.len() == 1 { ",)" } else { ")" })
            }
            Value::Set(items) if items.is_empty() => f.write_str("set()"),
            Value::Set(items) => joined(f, "{", items.iter().map(Repr), "}"),
            Value::FrozenSet(items) if items.is_empty() => f.write_str("frozenset()"),
            Value::FrozenSet(items) => joined(f, "frozenset({", items.iter().map(Repr), "})"),
            Value::Dict(items) => dict(f, items),
            Value::Object(object) => match &**object {
                Object::Complex { real, imag } => write!(f, "({real}{imag:+}j)"),
                Object::Range { start, stop, step } => {
                    write!(f, "range({}, {}, {})", int_text(start), int_text(stop), int_text(step))
                }
                Object::Array { dtype, shape, .. } => {
                    joined(f, &format!("<array of {dtype}, shape ("), shape.iter(), ")>")
                }
                Object::Image { mode, width, height, .. } => {
                    write!(f, "<{mode} image, {width} by {height}>")
                }
                Object::Deque { items, .. } => joined(f, "deque([", items.iter().map(Repr), "])"),
                Object::OrderedDict { items }
                | Object::Counter { items }
                | Object::DefaultDict { items, .. } => dict(f, items),
                Object::NamedTuple { name, fields } | Object::Record { name, fields } => {
                    let fields = fields.iter().map(|(name, value)| {
                        fmt::from_fn(move |f| write!(f, "{name}={}", Repr(value)))
                    });
                    joined(f, &format!("{name}("), fields, ")")
                }
                _ => match serde_json::Value::from(self.0) {
                    serde_json::Value::String(text) => f.write_str(&text),
                    json => json.fmt(f),
                },
            },
        }
    }
}

fn dict(f: &mut Formatter<'_>, items: &[(Value, Value)]) -> fmt::Result {
    let items = items
        .iter()
        .map(|(key, value)| fmt::from_fn(move |f| write!(f, "{}: {}", Repr(key), Repr(value))));
    joined(f, "{", items, "}")
}

fn joined(
    f: &mut Formatter<'_>,
    open: &str,
    items: impl Iterator<Item = impl Display>,
    close: &str,
) -> fmt::Result {
    f.write_str(open)?;
    for (index, item) in items.enumerate() {
        write!(f, "{}{item}", if index == 0 { "" } else { ", " })?;
    }
    f.write_str(close)
}

/// Rust's shortest form switches to an exponent where Python's does, but writes it differently.
fn float(f: &mut Formatter<'_>, number: f64) -> fmt::Result {
    let text = format!("{number:?}").to_lowercase();
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => write!(f, "{digits}e{exponent:+03}"),
        None => f.write_str(&text),
    }
}

fn quoted(f: &mut Formatter<'_>, text: &str) -> fmt::Result {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    f.write_char(quote)?;
    for c in text.chars() {
        match c {
            '\\' | '\n' | '\r' | '\t' => write!(f, "{}", c.escape_default())?,
            _ if c == quote => write!(f, "\\{c}")?,
            _ if c.is_control() => write!(f, "\\x{:02x}", u32::from(c))?,
            _ => f.write_char(c)?,
        }
    }
    f.write_char(quote)
}
