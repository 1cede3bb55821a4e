//! Typed and bounded access to a config's fields, with errors that name them.

use serde_json::{Map, Value};

use super::super::ModelError;
use super::families::MINIMAX_M3;

pub(super) type Object = Map<String, Value>;

/// Bounds head counts and widths, so that the product of two fits a `u32`.
const MAX_SIZE: u32 = u16::MAX as u32;

/// One object of a config: the outer one, or one inside it. Null means absent.
#[derive(Clone)]
pub(super) struct Fields<'a> {
    pub(super) object: &'a Object,
    pub(super) model_type: &'a str,
    prefix: String,
    /// The layer whose entry is read from a list of sizes, and the number of layers.
    layer: Option<(u32, u32)>,
}

impl<'a> Fields<'a> {
    pub(super) fn outer(object: &'a Object) -> Result<Self, ModelError> {
        Self { object, model_type: "", prefix: String::new(), layer: None }.with_own_type()
    }

    /// The object that describes the decoder, which multimodal models nest.
    pub(super) fn language_model(&self) -> Result<Self, ModelError> {
        let mut text = self.clone();
        for name in ["text_config", "llm_config", "language_config"] {
            if let Some(inner) = self.child(name)? {
                // MiniMax-M3 may nest its decoder under its predecessor's type.
                text = if self.is(MINIMAX_M3) { inner } else { inner.with_own_type()? };
                break;
            }
        }
        if text.model_type.is_empty() {
            return Err(self.missing("model_type"));
        }
        Ok(text)
    }

    pub(super) fn child(&self, name: &str) -> Result<Option<Self>, ModelError> {
        self.get(name).map(|value| self.nested(name, value)).transpose()
    }

    /// A layer's entry in `block_configs`.
    pub(super) fn block(&self, layer: u32) -> Result<Self, ModelError> {
        let name = format!("block_configs.{layer}");
        let block = self.get("block_configs").and_then(|blocks| blocks.get(layer as usize));
        self.nested(&name, block.ok_or_else(|| self.missing(&name))?)
    }

    pub(super) fn attention_block(&self, layer: u32) -> Result<Self, ModelError> {
        let block = self.block(layer)?;
        block.child("attention")?.ok_or_else(|| block.missing("attention"))
    }

    /// The same object, in which a list of sizes gives that of one of `count` layers.
    pub(super) fn at(&self, layer: u32, count: u32) -> Self {
        Self { layer: Some((layer, count)), ..self.clone() }
    }

    fn nested(&self, name: &str, value: &'a Value) -> Result<Self, ModelError> {
        let object = value.as_object().ok_or_else(|| self.invalid(name, "an object"))?;
        let prefix = format!("{}.", self.path(name));
        Ok(Self { object, model_type: self.model_type, prefix, layer: None })
    }

    fn with_own_type(self) -> Result<Self, ModelError> {
        Ok(Self { model_type: self.string("model_type")?.unwrap_or(self.model_type), ..self })
    }

    /// Whether the model type is one of `types`. A final `*` stands for any ending.
    pub(super) fn is(&self, types: &[&str]) -> bool {
        types.iter().any(|pattern| matches(pattern, self.model_type))
    }

    pub(super) fn get(&self, name: &str) -> Option<&'a Value> {
        self.object.get(name).filter(|value| !value.is_null())
    }

    /// Whether the field switches something on.
    pub(super) fn is_set(&self, name: &str) -> bool {
        self.get(name).is_some_and(is_set)
    }

    pub(super) fn string(&self, name: &str) -> Result<Option<&'a str>, ModelError> {
        let read = |value: &'a Value| value.as_str().ok_or_else(|| self.invalid(name, "a string"));
        self.get(name).map(read).transpose()
    }

    pub(super) fn flag(&self, name: &str) -> Result<Option<bool>, ModelError> {
        let read = |v: &Value| v.as_bool().ok_or_else(|| self.invalid(name, "true or false"));
        self.get(name).map(read).transpose()
    }

    /// A whole number in `min..=max`, which may be written as `28.0`.
    pub(super) fn number(&self, name: &str, min: u32, max: u32) -> Result<Option<u32>, ModelError> {
        self.get(name).map(|value| self.whole(name, value, min, max)).transpose()
    }

    /// A head count or a width, under any of its `names`. A list has one for each layer.
    pub(super) fn size(&self, names: &[&str]) -> Result<Option<u32>, ModelError> {
        self.agreed(names, |name| match self.get(name) {
            Some(Value::Array(list)) if !list.is_empty() => {
                if let Some((layer, _)) = self.layer.filter(|it| it.1 as usize == list.len()) {
                    return self.whole(name, &list[layer as usize], 1, MAX_SIZE).map(Some);
                }
                if list.iter().any(|value| value.as_f64() != list[0].as_f64()) {
                    return Err(self.unsupported(name, "it differs between layers"));
                }
                self.whole(name, &list[0], 1, MAX_SIZE).map(Some)
            }
            _ => self.number(name, 1, MAX_SIZE),
        })
    }

    pub(super) fn required_size(&self, names: &[&str]) -> Result<u32, ModelError> {
        self.size(names)?.ok_or_else(|| self.missing(names[0]))
    }

    /// The first `count` entries of a list, or the letters of a string. The stacks index such a field
    /// by layer, so more entries do no harm: they are often those of draft layers.
    pub(super) fn by_layer<T>(
        &self,
        name: &str,
        count: u32,
        expected: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>, ModelError> {
        let entries: Option<Vec<_>> = match self.get(name).filter(|value| is_set(value)) {
            None => return Ok(None),
            Some(Value::String(text)) => {
                text.chars().take(count as usize).map(|it| read(&it.to_string().into())).collect()
            }
            Some(Value::Array(list)) => list.iter().take(count as usize).map(read).collect(),
            Some(_) => None,
        };
        let wrong =
            || self.invalid(name, format!("a list with {expected} for each of the {count} layers"));
        entries.filter(|entries| entries.len() == count as usize).ok_or_else(wrong).map(Some)
    }

    /// Refuses any field that is set, apart from those that are `known`.
    pub(super) fn refuse_others(&self, known: &[&str]) -> Result<(), ModelError> {
        let other =
            self.object.keys().find(|name| self.is_set(name) && !known.contains(&name.as_str()));
        let reason = "kvferry does not know what it changes in a layer's cache";
        other.map_or(Ok(()), |name| Err(self.unsupported(name, reason)))
    }

    /// Reads a field that has several names, and insists that those present agree.
    pub(super) fn agreed<T: PartialEq>(
        &self,
        names: &[&str],
        read: impl Fn(&str) -> Result<Option<T>, ModelError>,
    ) -> Result<Option<T>, ModelError> {
        let mut found = None;
        for name in names {
            match (read(name)?, &found) {
                (Some(value), None) => found = Some((name, value)),
                (Some(value), Some((other, first))) if value != *first => {
                    return Err(self.invalid(name, format!("equal to `{other}`, or absent")));
                }
                _ => {}
            }
        }
        Ok(found.map(|(_, value)| value))
    }

    pub(super) fn missing(&self, name: &str) -> ModelError {
        ModelError::MissingField { field: self.path(name) }
    }

    pub(super) fn invalid(&self, name: &str, expected: impl Into<String>) -> ModelError {
        ModelError::Invalid { field: self.path(name), expected: expected.into() }
    }

    pub(super) fn unsupported(&self, name: &str, reason: impl Into<String>) -> ModelError {
        ModelError::Unsupported { field: self.path(name), reason: reason.into() }
    }

    pub(super) fn path(&self, name: &str) -> String {
        format!("{}{}", self.prefix, shown(name))
    }

    fn whole(&self, name: &str, value: &Value, min: u32, max: u32) -> Result<u32, ModelError> {
        let fits = |n: &f64| n.fract() == 0.0 && (f64::from(min)..=f64::from(max)).contains(n);
        value.as_f64().filter(fits).map(|number| number as u32).ok_or_else(|| {
            let value = shown(&value.to_string());
            self.invalid(name, format!("a whole number from {min} to {max}, not {value}"))
        })
    }
}

/// Python's truth, by which configs switch features off: null, false, 0 and empty are unset.
pub(super) fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(list) => !list.is_empty(),
        Value::Object(object) => !object.is_empty(),
    }
}

/// Compares with a pattern in which a final `*` stands for any ending.
pub(super) fn matches(pattern: &str, text: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == text, |start| text.starts_with(start))
}

/// Text from the file, made short and printable for an error message.
pub(super) fn shown(text: &str) -> String {
    text.chars().take(64).map(|c| if c.is_control() { '?' } else { c }).collect()
}
