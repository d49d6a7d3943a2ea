//! Schemas in the JSON format of Java Curator's `SchemaSetLoader`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Allowance, Schema, SchemaSet, Validator, invalid};
use crate::Result;
use crate::codec::without_bom;

/// One schema as it is written in JSON. Java accepts any scalar for a text, and `"true"` for true.
/// To accept the same files, those fields are read as `Value` and converted later.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a schema")]
struct Entry {
    name: Value,
    path: Option<String>,
    is_regex: Value,
    documentation: Value,
    schema_validator: Option<String>,
    metadata: Option<BTreeMap<String, Value>>,
    ephemeral: Value,
    sequential: Value,
    watched: Value,
    can_be_deleted: Value,
    #[serde(flatten)]
    unknown: BTreeMap<String, Value>,
}

impl SchemaSet {
    /// Reads an array of schemas, in UTF-8, as Java Curator does.
    ///
    /// ```
    /// # use curator_framework::schema::SchemaSet;
    /// let json = r#"[{"name": "locks", "path": "/locks/.*", "isRegex": true, "ephemeral": "must"}]"#;
    /// assert_eq!(SchemaSet::from_json(json)?.for_path("/locks/a").unwrap().name, "locks");
    /// # curator_framework::Result::<()>::Ok(())
    /// ```
    ///
    /// `name` and `path` are required. The others are `isRegex`, `documentation`, `metadata`,
    /// `schemaValidator`, `canBeDeleted` (**false** if missing, as in Java), and `ephemeral`,
    /// `sequential` and `watched` (`can`, `must` or `cannot`). Java ignores any other field; here
    /// it is an error, since a misspelt rule would not be enforced.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`](crate::ErrorKind::InvalidArgument), naming the place.
    #[doc(alias = "SchemaSetLoader")]
    pub fn from_json(json: impl AsRef<[u8]>) -> Result<Self> {
        Self::from_json_with(json, |_| None)
    }

    /// As [`from_json`](Self::from_json), for schemas whose `schemaValidator` is one of `validators`.
    pub fn from_json_with(
        json: impl AsRef<[u8]>,
        validators: impl Fn(&str) -> Option<Validator>,
    ) -> Result<Self> {
        let entries: Vec<Entry> =
            serde_json::from_slice(without_bom(json.as_ref())).map_err(|cause| {
                invalid(format!("the schemas are not a JSON array of objects in UTF-8: {cause}"))
            })?;
        let schemas = entries.into_iter().zip(1..).map(|(entry, number)| {
            entry
                .into_schema(&validators)
                .map_err(|error| error.with_detail(format!("in schema {number} of the array")))
        });
        Self::new(schemas.collect::<Result<Vec<_>>>()?)
    }
}

impl Entry {
    fn into_schema(self, validators: impl Fn(&str) -> Option<Validator>) -> Result<Schema> {
        if let Some(field) = self.unknown.keys().next() {
            return Err(invalid(format!(
                "{field:?} is no field of a schema; put it in `metadata`"
            )));
        }
        let name = text(&self.name);
        let Some(path) = self.path.filter(|path| !path.trim().is_empty() && !name.is_empty())
        else {
            return Err(invalid("`name` and `path` are required".to_owned()));
        };
        let schema = match flag("isRegex", &self.is_regex)? {
            true => Schema::regex(&name, &path)?,
            false => Schema::exact(&name, &path)?,
        };
        let validator = self.schema_validator.map(|name| {
            validators(&name)
                .ok_or_else(|| invalid(format!("there is no validator called {name:?}")))
        });
        let metadata = self.metadata.into_iter().flatten();
        Ok(Schema {
            documentation: text(&self.documentation),
            metadata: metadata.map(|(key, value)| (key, text(&value))).collect(),
            ephemeral: allowance("ephemeral", &self.ephemeral)?,
            sequential: allowance("sequential", &self.sequential)?,
            watched: allowance("watched", &self.watched)?,
            can_be_deleted: flag("canBeDeleted", &self.can_be_deleted)?,
            validator: validator.transpose()?,
            ..schema
        })
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn flag(field: &str, value: &Value) -> Result<bool> {
    match text(value).trim().to_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" | "" => Ok(false),
        _ => Err(invalid(format!("`{field}` is {value}, not true or false"))),
    }
}

fn allowance(field: &str, value: &Value) -> Result<Allowance> {
    match text(value).trim().to_lowercase().as_str() {
        "can" | "" => Ok(Allowance::Can),
        "must" => Ok(Allowance::Must),
        "cannot" => Ok(Allowance::Cannot),
        _ => Err(invalid(format!("`{field}` is {value}, not \"can\", \"must\" or \"cannot\""))),
    }
}
