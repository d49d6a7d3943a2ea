//! An instance's payload, and how Java's JSON library, Jackson, records the payload's class.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const CLASS_FIELD: &str = "@class";

/// Any JSON value, and the Java class that Java programs read it as.
///
/// A Java program refuses an instance whose payload does not name the class that it expects. So
/// name that class if any Java program reads the instance. Rust programs need no class, and ignore
/// it.
///
/// ```
/// # use curator_recipes::discovery::Payload;
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Details {
///     zone: String,
/// }
///
/// let payload = Payload::new(&Details { zone: "b".into() })?.with_class("com.example.Details");
/// assert_eq!(payload.parse::<Details>()?.zone, "b");
/// # serde_json::Result::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Value", into = "Value")]
pub struct Payload {
    /// The class's full name.
    pub class: Option<String>,
    /// The value, without the class.
    pub value: Value,
}

impl Payload {
    /// A payload that names no class. Java reads an object as a `Map`, and an array as an `ArrayList`.
    ///
    /// # Errors
    /// If `value` has no form in JSON.
    pub fn new(value: &impl Serialize) -> serde_json::Result<Self> {
        Ok(Self { class: None, value: serde_json::to_value(value)? })
    }

    /// Names the Java class.
    #[must_use]
    pub fn with_class(self, class: impl Into<String>) -> Self {
        Self { class: Some(class.into()), ..self }
    }

    /// The value as a `T`.
    ///
    /// # Errors
    /// If the value does not have the shape of a `T`.
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        T::deserialize(&self.value)
    }
}

/// Jackson stores an object's class in the field `@class`. It stores any other value that has a
/// class as the pair `[class, value]`.
impl From<Value> for Payload {
    fn from(mut value: Value) -> Self {
        let class = match &mut value {
            Value::Object(fields) if fields.get(CLASS_FIELD).is_some_and(Value::is_string) => {
                fields.remove(CLASS_FIELD)
            }
            Value::Array(pair) if matches!(pair[..], [Value::String(_), _]) => {
                let class = pair[0].take();
                value = pair[1].take();
                Some(class)
            }
            _ => None,
        };
        Self { class: class.and_then(|class| class.as_str().map(str::to_owned)), value }
    }
}

impl From<Payload> for Value {
    fn from(Payload { class, value }: Payload) -> Self {
        match (class, value) {
            (Some(class), Self::Object(mut fields)) => {
                fields.insert(CLASS_FIELD.into(), class.into());
                fields.into()
            }
            (Some(class), value) => json!([class, value]),
            // Jackson would take the first element of a bare array for a class.
            (None, list @ Self::Array(_)) => json!(["java.util.ArrayList", list]),
            (None, value) => value,
        }
    }
}
