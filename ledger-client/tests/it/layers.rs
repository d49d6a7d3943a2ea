//! Each folder of the crate imports only from the folders below it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// The folders, lowest first. Only those of the lowest layer may import from each other, as errors
/// mention ids and parsing an id can fail.
const LAYERS: &[&[&str]] = &[
    &["model", "error"],
    &["metadata"],
    &["bookie"],
    &["replication"],
    &["ledger"],
    &["log"],
    &["admin"],
    // DistributedLog runs on the engine of our own log.
    &["dlog"],
];

fn layer(folder: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&folder))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The first name of each path that follows `prefix` in the code, with groups taken apart.
fn names_after(prefix: &str, source: &str) -> Vec<String> {
    let code: Vec<_> = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let mut names = Vec::new();
    for path in code.join("\n").split(prefix).skip(1) {
        let group = path.strip_prefix('{').and_then(|group| group.split(';').next());
        let paths = group.map_or(vec![path], |group| group.split(',').collect());
        names.extend(paths.into_iter().filter_map(|path| words(path).next()).map(str::to_owned));
    }
    names
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).expect("a folder").map(|entry| entry.expect("a file").path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

#[test]
fn imports_point_downwards() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    // `crate::LedgerClient` is an import from `ledger`, by way of a re-export.
    let root = fs::read_to_string(src.join("lib.rs")).unwrap();
    let mut homes = BTreeMap::new();
    for export in root.split("pub use self::").skip(1) {
        let path: Vec<_> = words(export.split(';').next().unwrap()).collect();
        let types = path.iter().filter(|name| name.starts_with(char::is_uppercase));
        homes.extend(types.map(|name| (*name, path[0])));
    }
    assert_eq!(homes["LedgerClient"], "ledger");

    let mut faults = Vec::new();
    for file in files_under(&src) {
        let path = file.strip_prefix(&src).unwrap();
        let folder = path.iter().next().unwrap().to_str().unwrap();
        if ["lib.rs", "fuzzing.rs"].contains(&folder) {
            continue;
        }
        let own = layer(folder).unwrap_or_else(|| panic!("{} is in no layer", path.display()));
        let source = fs::read_to_string(&file).unwrap();
        let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
        let mut names = names_after("crate::", &source);
        if depth > 1 {
            names.extend(names_after(&"super::".repeat(depth), &source));
        }
        for name in names {
            let home = homes.get(name.as_str()).copied().unwrap_or(&name);
            if home != folder && layer(home).is_some_and(|other| other >= own.max(1)) {
                faults.push(format!("{} imports {name} from {home}/", path.display()));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
