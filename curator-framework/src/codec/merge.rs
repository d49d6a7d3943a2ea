//! Writes a changed value over stored JSON without losing the fields that its type lacks.
//!
//! Three documents are compared: the *stored* JSON, the value *before* the change as its type
//! encodes it, and the value *after* the change. A field that is only in *stored* is unknown to the
//! type, and is kept. A field that is in *before* but not in *after* was removed by the change, and
//! is dropped.
//!
//! A field that looks unknown may be a known field under another name, as with `#[serde(alias)]`.
//! Keeping it could undo the change. So we decode the merged JSON, and drop any field that makes it
//! differ from the intended value.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde_json::Result;
use serde_json::value::RawValue;

/// The depth at which serde_json stops decoding. Anything deeper is unknown, and is kept as text.
const DEEPEST: usize = 128;

/// A field's depth and name.
type Name<'a> = (usize, &'a str);

/// The JSON of `after`, with the unknown fields of `stored`. `as_known` decodes JSON as the value's
/// type and encodes it again.
pub(super) fn keep_unknown(
    stored: &str,
    after: &str,
    as_known: impl Fn(&str) -> Result<String>,
) -> Result<String> {
    let (before, stored) = (as_known(stored)?, Doc::parse(stored)?);
    let (before, changed) = (Doc::parse(&before)?, Doc::parse(after)?);
    let meaning = |json: &str| Some(Doc::parse(&as_known(json).ok()?).ok()?.fingerprint());
    let intended = meaning(after);

    let mut unknown = BTreeSet::new();
    let whole = merge(&stored, &before, &changed, 0, &mut |name| {
        unknown.insert(name);
        true
    });
    if meaning(&whole.text()) == intended {
        return Ok(whole.text());
    }
    // Some unknown field changes the decoded value. Find the harmless fields by bisection: keep a
    // group if the value stays as intended, and otherwise split it in two.
    let (unknown, mut kept) = (Vec::from_iter(unknown), BTreeSet::new());
    let (mut groups, mut best) = (vec![&unknown[..]], after.to_owned());
    while let Some(group) = groups.pop() {
        let mut keeps = |name| kept.contains(&name) || group.binary_search(&name).is_ok();
        let json = merge(&stored, &before, &changed, 0, &mut keeps).text();
        if meaning(&json) == intended {
            kept.extend(group.iter().copied());
            best = json;
        } else if group.len() > 1 {
            groups.extend(<[_; 2]>::from(group.split_at(group.len() / 2)));
        }
    }
    Ok(best)
}

/// JSON that keeps the order of its fields and the spelling of its numbers.
#[derive(Clone)]
enum Doc<'a> {
    Object(Vec<(String, Doc<'a>)>),
    List(Vec<Doc<'a>>),
    Leaf(&'a str),
}

impl<'a> Doc<'a> {
    fn parse(json: &'a str) -> Result<Self> {
        Self::parse_at(json.trim(), 0)
    }

    fn parse_at(json: &'a str, depth: usize) -> Result<Self> {
        let inner = |raw: &'a RawValue| Self::parse_at(raw.get(), depth + 1);
        match json.bytes().next().filter(|_| depth < DEEPEST) {
            Some(b'{') => {
                let fields: BTreeMap<String, &RawValue> = serde_json::from_str(json)?;
                let mut fields = Vec::from_iter(fields);
                // Each value is a slice of `json`, so their addresses give the stored order.
                fields.sort_by_key(|(_, raw)| raw.get().as_ptr());
                let fields = fields.into_iter().map(|(name, raw)| Ok((name, inner(raw)?)));
                fields.collect::<Result<_>>().map(Self::Object)
            }
            Some(b'[') => {
                let items: Vec<&RawValue> = serde_json::from_str(json)?;
                items.into_iter().map(inner).collect::<Result<_>>().map(Self::List)
            }
            _ => Ok(Self::Leaf(json)),
        }
    }

    fn text(&self) -> String {
        self.write(|_| {})
    }

    /// A text for comparing documents. It ignores the order of fields and items, because a hash set
    /// or map is encoded in a different order each time.
    fn fingerprint(&self) -> String {
        self.write(<[String]>::sort_unstable)
    }

    fn write(&self, arrange: fn(&mut [String])) -> String {
        let join = |mut parts: Vec<String>| {
            arrange(&mut parts);
            parts.join(",")
        };
        let field = |(name, value): &(String, Self)| {
            format!("{}:{}", serde_json::Value::from(name.as_str()), value.write(arrange))
        };
        match self {
            Self::Object(fields) => format!("{{{}}}", join(fields.iter().map(field).collect())),
            Self::List(items) => {
                format!("[{}]", join(items.iter().map(|item| item.write(arrange)).collect()))
            }
            Self::Leaf(json) => (*json).into(),
        }
    }

    /// The fields that hold neither an object nor a list.
    fn plain_fields(&self) -> impl Iterator<Item = (&str, &str)> {
        let fields = if let Self::Object(fields) = self { &fields[..] } else { &[] };
        fields.iter().filter_map(|(name, value)| match value {
            Self::Leaf(json) => Some((name.as_str(), *json)),
            _ => None,
        })
    }
}

/// `after`, with each unknown field of `stored` that `keeps` accepts.
fn merge<'a>(
    stored: &'a Doc<'a>,
    before: &'a Doc<'a>,
    after: &'a Doc<'a>,
    depth: usize,
    keeps: &mut dyn FnMut(Name<'a>) -> bool,
) -> Doc<'a> {
    let by_name = |fields: &'a [(String, Doc<'a>)]| -> BTreeMap<_, _> {
        fields.iter().map(|(name, value)| (name, value)).collect()
    };
    match (stored, before, after) {
        (Doc::Object(stored), Doc::Object(before), Doc::Object(after)) => {
            let (before, mut unwritten) = (by_name(before), by_name(after));
            let mut fields = Vec::new();
            for (name, value) in stored {
                let value = match (before.get(name), unwritten.remove(name)) {
                    (Some(old), Some(new)) => merge(value, old, new, depth + 1, keeps),
                    (None, Some(new)) => new.clone(),
                    (None, None) if keeps((depth, name)) => value.clone(),
                    (_, None) => continue,
                };
                fields.push((name.clone(), value));
            }
            fields.extend(after.iter().filter(|(name, _)| unwritten.contains_key(name)).cloned());
            Doc::Object(fields)
        }
        (Doc::List(stored), Doc::List(before), Doc::List(after)) => {
            let sources = sources(stored, before);
            let item = |(new, old): (&'a Doc<'a>, Option<usize>)| match old
                .and_then(|old| Some((sources[old]?, old)))
            {
                Some((source, old)) => merge(&stored[source], &before[old], new, depth + 1, keeps),
                None => new.clone(),
            };
            Doc::List(after.iter().zip(origins(before, after)).map(item).collect())
        }
        // The value is unchanged, so keep the stored text. It may say more than the type can hold:
        // more digits, or a variant that the type decodes as a catch-all.
        (Doc::Leaf(_), Doc::Leaf(old), Doc::Leaf(new)) if old == new => stored.clone(),
        _ => after.clone(),
    }
}

/// For each item of `decoded`, the position of the stored item that it was decoded from. The two
/// positions are the same, unless the type is a set, which reorders its items.
fn sources(stored: &[Doc], decoded: &[Doc]) -> Vec<Option<usize>> {
    let agree = |(stored, decoded): (&Doc, &Doc)| match (stored, decoded) {
        (Doc::Leaf(stored), Doc::Leaf(decoded)) => stored == decoded,
        _ => {
            let known = BTreeMap::from_iter(decoded.plain_fields());
            stored.plain_fields().all(|(name, json)| known.get(name).is_none_or(|it| *it == json))
        }
    };
    match stored.len() == decoded.len() && stored.iter().zip(decoded).all(agree) {
        true => (0..stored.len()).map(Some).collect(),
        false => origins(stored, decoded),
    }
}

/// For each item of `new`, the position of the same item in `old`, where it may have had other
/// values. `None` for an item that was added.
fn origins(old: &[Doc], new: &[Doc]) -> Vec<Option<usize>> {
    let mut alike = BTreeMap::<_, VecDeque<_>>::new();
    for (index, item) in old.iter().enumerate() {
        alike.entry(item.fingerprint()).or_default().push_back(index);
    }
    let mut origins: Vec<_> =
        new.iter().map(|item| alike.get_mut(&item.fingerprint())?.pop_front()).collect();
    let mut unmatched: BTreeSet<_> = alike.into_values().flatten().collect();

    // An edited item is matched by a field whose value is unique in both lists, such as a name.
    let (in_old, in_new) = (sole_holders(old), sole_holders(new));
    for (item, origin) in new.iter().zip(&mut origins).filter(|(_, origin)| origin.is_none()) {
        let distinct = item.plain_fields().filter(|field| in_new[field].is_some());
        *origin = distinct.filter_map(|field| *in_old.get(&field)?).find(|it| unmatched.remove(it));
    }
    // The remaining items are matched by position, unless the list shrank and positions have
    // shifted.
    if new.len() >= old.len() {
        for (index, origin) in origins.iter_mut().enumerate() {
            *origin = origin.or_else(|| unmatched.take(&index));
        }
    }
    origins
}

/// For each field and value in `items`, the position of the item that has it; `None` if several do.
fn sole_holders<'a>(items: &'a [Doc]) -> BTreeMap<(&'a str, &'a str), Option<usize>> {
    let mut holders = BTreeMap::new();
    for (index, item) in items.iter().enumerate() {
        for field in item.plain_fields() {
            holders.entry(field).and_modify(|holder| *holder = None).or_insert(Some(index));
        }
    }
    holders
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet, HashSet};

    use serde::de::DeserializeOwned;
    use serde::{Deserialize, Serialize};

    use crate::{Codec, Json};

    #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    struct Host {
        #[serde(alias = "host")]
        name: String,
        #[serde(default, skip_serializing_if = "Option::is_none", alias = "p")]
        port: Option<u16>,
    }

    fn host(name: &str) -> Host {
        Host { name: name.into(), port: None }
    }

    /// Single quotes stand for double ones.
    fn update<T: Serialize + DeserializeOwned>(stored: &str, change: fn(&mut T)) -> String {
        let stored = stored.replace('\'', "\"");
        let mut value = Json.decode(stored.as_bytes()).unwrap();
        change(&mut value);
        let json = Json.encode_update(&value, stored.as_bytes()).unwrap();
        String::from_utf8(json.into()).unwrap().replace('"', "'")
    }

    #[track_caller]
    fn check<T: Serialize + DeserializeOwned>(stored: &str, change: fn(&mut T), expected: &str) {
        assert_eq!(update(stored, change), expected);
    }

    #[test]
    fn unknown_fields_keep_their_place_and_their_digits() {
        check::<Host>(
            "\u{feff} { 'z': 123456789012345678901234567890.10, 'name': 'a', 'b': [ null ] }\r\n",
            |it| it.port = Some(1),
            "{'z':123456789012345678901234567890.10,'name':'a','b':[null],'port':1}",
        );
        let deep = format!("{{'name':'a','x':{}{}}}", "[".repeat(20_000), "]".repeat(20_000));
        check::<Host>(&deep, |_| {}, &deep);
    }

    #[test]
    fn what_the_change_removes_stays_removed() {
        check::<Host>("{'name':'a','port':1,'x':2}", |it| it.port = None, "{'name':'a','x':2}");
        check::<BTreeMap<String, Host>>(
            "{'a':{'name':'a','x':1},'b':{'name':'b','x':2}}",
            |hosts| _ = hosts.remove("a"),
            "{'b':{'name':'b','x':2}}",
        );
        check::<Option<Host>>("{'name':'a','x':1}", |it| *it = None, "null");
    }

    #[test]
    fn a_known_field_under_another_name_is_not_kept() {
        check::<Host>("{'host':'a','x':1}", |it| it.name = "b".into(), "{'x':1,'name':'b'}");
        check::<Host>("{'name':'a','p':1,'x':1}", |it| it.port = None, "{'name':'a','x':1}");
    }

    #[test]
    fn unknown_fields_follow_their_item_through_a_list() {
        let check = |change: fn(&mut Vec<Host>), expected: &str| {
            assert_eq!(update("[{'name':'b','x':1},{'name':'a','x':2}]", change), expected);
        };
        check(|it| it.reverse(), "[{'name':'a','x':2},{'name':'b','x':1}]");
        check(|it| it[0].name = "c".into(), "[{'name':'c','x':1},{'name':'a','x':2}]");
        check(|it| *it = vec![host("a"), host("c")], "[{'name':'a','x':2},{'name':'c'}]");
        check(
            |it| *it = vec![Host { port: Some(7), ..host("a") }],
            "[{'name':'a','x':2,'port':7}]",
        );
        let twins = "[{'name':'a','x':1},{'name':'a'}]";
        assert_eq!(update::<Vec<Host>>(twins, |_| {}), twins);
    }

    #[test]
    fn sets_may_change_the_order() {
        check::<BTreeSet<Host>>(
            "[{'name':'b','x':1},{'name':'a','x':2}]",
            |_| {},
            "[{'name':'a','x':2},{'name':'b','x':1}]",
        );
        #[derive(Serialize, Deserialize)]
        struct Zones {
            ids: HashSet<u8>,
        }
        let json = update::<Zones>("{'ids':[1,2,3,4,5,6,7,8],'x':1}", |it| _ = it.ids.remove(&4));
        assert!(json.ends_with("],'x':1}") && !json.contains('4'), "{json}");
    }

    #[test]
    fn a_variant_that_the_type_lacks_is_kept_until_it_is_changed() {
        #[derive(Serialize, Deserialize)]
        enum Mode {
            Fast,
            #[serde(other)]
            Other,
        }
        check::<(Mode, u8)>("['Careful',1]", |it| it.1 = 2, "['Careful',2]");
        check::<(Mode, u8)>("['Careful',1]", |it| it.0 = Mode::Fast, "['Fast',1]");
    }
}
