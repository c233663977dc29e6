//! Built-in Python values to [`Value`] and back. `pinfold._boundary` handles every other type.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use pinfold::{MAX_DEPTH, Object, Value, ValueError, with_stack_for_nesting};
use pyo3::IntoPyObjectExt;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyRecursionError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString,
    PyTuple,
};
use rustix::time::{ClockId, clock_gettime};

/// Converts a host object. `split` turns any other than the built-in types into `(tag, *fields)`.
///
/// A value that is nested too deeply, or contains itself, is a `RecursionError`.
pub(crate) fn to_value(
    object: &Bound<'_, PyAny>,
    split: &Bound<'_, PyAny>,
    limit: usize,
) -> PyResult<Value> {
    with_stack_for_nesting(|| Reader { split, limit, size: 0 }.value(object, 0))
}

struct Reader<'a, 'py> {
    split: &'a Bound<'py, PyAny>,
    limit: usize,
    size: usize,
}

impl<'py> Reader<'_, 'py> {
    fn value(&mut self, object: &Bound<'py, PyAny>, depth: usize) -> PyResult<Value> {
        if depth > MAX_DEPTH {
            return Err(PyRecursionError::new_err(ValueError::TooDeep.to_string()));
        }
        self.charge(size_of::<Value>())?;
        if let Ok(text) = object.cast_exact::<PyString>() {
            self.text(text)
        } else if let Ok(number) = object.cast_exact::<PyInt>() {
            number
                .extract()
                .map(Value::Int)
                .or_else(|_| Ok(Value::BigInt(Box::new(number.extract()?))))
        } else if let Ok(number) = object.cast_exact::<PyFloat>() {
            Ok(number.value().into())
        } else if object.is_none() {
            Ok(Value::None)
        } else if let Ok(flag) = object.cast_exact::<PyBool>() {
            Ok(flag.is_true().into())
        } else if let Ok(dict) = object.cast_exact::<PyDict>() {
            // A copy, because `split` runs Python code, during which the dict could change.
            let mut items = Vec::with_capacity(dict.len());
            for (key, value) in dict.iter().collect::<Vec<_>>() {
                items.push((self.value(&key, depth + 1)?, self.value(&value, depth + 1)?));
            }
            Ok(Value::Dict(items))
        } else if let Ok(list) = object.cast_exact::<PyList>() {
            self.items(list, depth).map(Value::List)
        } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
            self.items(tuple, depth).map(Value::Tuple)
        } else {
            self.uncommon(object, depth)
        }
    }

    fn uncommon(&mut self, object: &Bound<'py, PyAny>, depth: usize) -> PyResult<Value> {
        if let Ok(set) = object.cast_exact::<PySet>() {
            return self.items(set.iter().collect::<Vec<_>>(), depth).map(Value::Set);
        } else if let Ok(set) = object.cast_exact::<PyFrozenSet>() {
            return self.items(set, depth).map(Value::FrozenSet);
        } else if let Ok(data) = object.cast_exact::<PyBytes>() {
            self.charge(data.as_bytes().len())?;
            return Ok(Value::bytes(Bytes::from_owner(PyBackedBytes::from(data.clone()))));
        } else if object.is_exact_instance_of::<PyByteArray>()
            || object.get_type().name()? == "PickleBuffer"
        {
            let buffer = PyBuffer::<u8>::get(object)?;
            self.charge(buffer.len_bytes())?;
            return Ok(Value::ByteArray(Box::new(buffer.to_vec(object.py())?.into())));
        }
        let parts = self.split.call1((object,))?.cast_into::<PyTuple>()?;
        let tag: String = parts.get_item(0)?.extract()?;
        let mut fields = self.items(parts.iter().skip(1), depth)?;
        if tag == "plain" {
            return Ok(fields.pop().unwrap_or_default());
        }
        Object::from_parts(&tag, fields)
            .map(Value::from)
            .map_err(|error| PyValueError::new_err(error.to_string()))
    }

    fn items(
        &mut self,
        items: impl IntoIterator<Item = Bound<'py, PyAny>>,
        depth: usize,
    ) -> PyResult<Vec<Value>> {
        let items = items.into_iter();
        let mut values = Vec::with_capacity(items.size_hint().0);
        for item in items {
            values.push(self.value(&item, depth + 1)?);
        }
        Ok(values)
    }

    fn text(&mut self, text: &Bound<'py, PyString>) -> PyResult<Value> {
        if let Ok(text) = text.to_str() {
            self.charge(text.len())?;
            return Ok(text.into());
        }
        let raw: Vec<u8> = text.call_method1("encode", ("utf-8", "surrogatepass"))?.extract()?;
        self.charge(raw.len())?;
        Ok(Value::SurrogateStr(raw))
    }

    fn charge(&mut self, size: usize) -> PyResult<()> {
        self.size += size;
        if self.size > self.limit {
            Err(PyValueError::new_err(ValueError::TooLarge(self.limit).to_string()))
        } else {
            Ok(())
        }
    }
}

/// Converts a sandbox's value. `boundary.build(tag, *fields)` makes any but the built-in types.
pub(crate) fn to_python<'py>(
    value: Value,
    boundary: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    with_stack_for_nesting(|| {
        Writer { boundary, keys: HashMap::default(), effort: Effort::default() }.value(value)
    })
}

struct Writer<'a, 'py> {
    boundary: &'a Bound<'py, PyAny>,
    /// Rows share their keys' objects, which saves building and hashing them.
    keys: HashMap<String, Bound<'py, PyAny>, foldhash::fast::RandomState>,
    effort: Effort,
}

impl<'py> Writer<'_, 'py> {
    const MAX_SHARED_KEYS: usize = 256;

    fn value(&mut self, value: Value) -> PyResult<Bound<'py, PyAny>> {
        let py = self.boundary.py();
        self.effort.allow(1)?;
        match value {
            Value::None => Ok(py.None().into_bound(py)),
            Value::Bool(flag) => flag.into_bound_py_any(py),
            Value::Int(number) => number.into_bound_py_any(py),
            Value::BigInt(number) => number.as_ref().into_bound_py_any(py),
            Value::Float(number) => number.into_bound_py_any(py),
            Value::Str(text) => {
                self.effort.allow(text.len() / Effort::BYTES_PER_UNIT)?;
                text.into_bound_py_any(py)
            }
            Value::SurrogateStr(raw) => {
                PyBytes::new(py, &raw).call_method1("decode", ("utf-8", "surrogatepass"))
            }
            Value::Bytes(data) => self
                .effort
                .allow(data.len() / Effort::BYTES_PER_UNIT)
                .map(|()| PyBytes::new(py, &data).into_any()),
            Value::ByteArray(data) => self
                .effort
                .allow(data.len() / Effort::BYTES_PER_UNIT)
                .map(|()| PyByteArray::new(py, &data).into_any()),
            Value::List(items) => Ok(PyList::new(py, self.items(items)?)?.into_any()),
            Value::Tuple(items) => Ok(PyTuple::new(py, self.items(items)?)?.into_any()),
            Value::Set(items) => self.set(items),
            Value::FrozenSet(items) => py.get_type::<PyFrozenSet>().call1((self.set(items)?,)),
            Value::Dict(items) => {
                let (dict, size) = (PyDict::new(py), items.len());
                for (key, value) in items {
                    dict.set_item(self.key(key)?, self.value(value)?)?;
                }
                all_distinct(dict.into_any(), size)
            }
            Value::Object(object) => {
                let (tag, mut fields) = object.into_parts();
                fields.insert(0, tag.into());
                let parts = PyTuple::new(py, self.items(fields)?)?;
                self.effort.allow(Effort::UNITS_PER_OBJECT)?;
                self.boundary.call_method1(intern!(py, "build"), parts)
            }
        }
    }

    fn items(&mut self, items: Vec<Value>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut objects = Vec::with_capacity(items.len());
        for item in items {
            objects.push(self.value(item)?);
        }
        Ok(objects)
    }

    fn set(&mut self, items: Vec<Value>) -> PyResult<Bound<'py, PyAny>> {
        let (set, size) = (PySet::empty(self.boundary.py())?, items.len());
        for item in items {
            set.add(self.value(item)?)?;
        }
        all_distinct(set.into_any(), size)
    }

    fn key(&mut self, key: Value) -> PyResult<Bound<'py, PyAny>> {
        let Value::Str(name) = key else { return self.value(key) };
        if let Some(shared) = self.keys.get(&name) {
            return Ok(shared.clone());
        }
        let object = PyString::new(self.boundary.py(), &name).into_any();
        if self.keys.len() < Self::MAX_SHARED_KEYS {
            self.keys.insert(name, object.clone());
        }
        Ok(object)
    }
}

/// Keys that only their identity told apart are equal as copies, and would merge in silence.
fn all_distinct(container: Bound<'_, PyAny>, size: usize) -> PyResult<Bound<'_, PyAny>> {
    if container.len()? == size {
        Ok(container)
    } else {
        Err(PyValueError::new_err("some of its keys are equal once copied; use a list"))
    }
}

/// Keeps CPU time in proportion to a value's size.
///
/// Python's hashes of numbers and tuples are predictable, so a sandbox can choose keys that make a
/// dict take quadratic time. There are many ways to, and measuring catches them all.
#[derive(Default)]
struct Effort {
    units: usize,
    next_check: usize,
    started: Option<Duration>,
}

impl Effort {
    /// A unit is a plain value, and is allowed about a hundred times what one takes.
    const TIME_PER_UNIT: Duration = Duration::from_micros(5);
    const BYTES_PER_UNIT: usize = 256;
    const UNITS_PER_OBJECT: usize = 50;
    /// Enough to import pandas, or to collect a large heap's garbage.
    const GRACE: Duration = Duration::from_secs(5);
    const UNITS_PER_CHECK: usize = 256;

    fn allow(&mut self, units: usize) -> PyResult<()> {
        self.units += units;
        if self.units < self.next_check + Self::UNITS_PER_CHECK {
            return Ok(());
        }
        self.next_check = self.units;
        let now = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let allowed = Self::GRACE + Self::TIME_PER_UNIT * self.units.try_into().unwrap_or(u32::MAX);
        if now.saturating_sub(*self.started.get_or_insert(now)) > allowed {
            return Err(PyValueError::new_err(
                "the value takes too long to build; its keys may have colliding hashes",
            ));
        }
        Ok(())
    }
}
