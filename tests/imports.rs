//! The imports between a crate's top modules go one way, so that each can be read without those
//! that are built on it. Test code is left out.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// For each top module, the others that it imports, each with one place where it does.
type Imports = BTreeMap<String, BTreeMap<String, String>>;

#[test]
fn the_actors_modules_import_each_other_one_way() {
    assert_no_cycle("actors/src");
}

#[test]
fn the_librarys_modules_import_each_other_one_way() {
    assert_no_cycle("src");
}

fn assert_no_cycle(src: &str) {
    let imports = read_imports(&Path::new(env!("CARGO_MANIFEST_DIR")).join(src));
    assert!(imports.len() > 1, "no imports were found in {src}");
    let cycles = imports.keys().filter_map(|module| shortest_cycle(&imports, module));
    if let Some(cycle) = cycles.min_by_key(Vec::len) {
        panic!("these imports in {src} form a cycle:\n{}", cycle.join("\n"));
    }
}

/// The places of the fewest imports that lead from `start` back to it.
fn shortest_cycle<'a>(imports: &'a Imports, start: &'a str) -> Option<Vec<&'a str>> {
    let mut reached = vec![(start, Vec::new())];
    for next in 0.. {
        let (module, way) = reached.get(next)?.clone();
        for (imported, place) in imports.get(module).into_iter().flatten() {
            let way = [&way[..], &[place.as_str()]].concat();
            if imported == start {
                return Some(way);
            }
            if reached.iter().all(|(known, _)| known != imported) {
                reached.push((imported, way));
            }
        }
    }
    None
}

fn read_imports(src: &Path) -> Imports {
    let is_module = |name: &str| src.join(name).is_dir() || src.join(format!("{name}.rs")).exists();
    // A name that the root re-exports counts as the module that it comes from.
    let root = product_code(&src.join("lib.rs"));
    let mut exported_by = BTreeMap::new();
    for statement in root.split("use ").skip(1).filter_map(|rest| rest.split(';').next()) {
        let mut names = words(statement).skip_while(|word| ["crate", "self"].contains(word));
        if let Some(module) = names.next().filter(|name| is_module(name)) {
            exported_by.extend(names.map(|name| (name, module)));
        }
    }

    let (mut imports, mut unread) = (Imports::new(), vec![src.to_owned()]);
    while let Some(path) = unread.pop() {
        let file = path.strip_prefix(src).unwrap().to_str().unwrap();
        if is_only_for_tests(&path) {
            continue;
        }
        if path.is_dir() && file != "bin" {
            unread.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if file.ends_with(".rs") && file != "lib.rs" {
            let (importer, code) = (words(file).next().unwrap(), product_code(&path));
            let depth = Path::new(file).iter().filter(|part| *part != "mod.rs").count();
            let code = code.replace(&"super::".repeat(depth), "crate::");
            for name in code.split("crate::").skip(1).flat_map(first_names) {
                let module = if is_module(name) { Some(&name) } else { exported_by.get(name) };
                if let Some(module) = module.filter(|module| **module != importer) {
                    let place = format!("{file} imports crate::{name}, of the module {module}");
                    imports.entry(importer.into()).or_default().insert(module.to_string(), place);
                }
            }
        }
    }
    imports
}

/// Whether the parent of a file or a folder declares it under `#[cfg(test)]`.
fn is_only_for_tests(file: &Path) -> bool {
    let name = file.file_stem().unwrap().display();
    let parent = fs::read_to_string(file.with_file_name("mod.rs")).unwrap_or_default();
    let declares = |condition| parent.contains(&format!("#[cfg({condition})]\nmod {name};"));
    ["test", "all(test, unix)"].into_iter().any(declares)
}

/// A file's text without its comment lines and its inline test modules.
fn product_code(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let mut lines = text.lines().filter(|line| !line.trim_start().starts_with("//")).peekable();
    let mut code = String::new();
    while let Some(line) = lines.next() {
        if line == "#[cfg(test)]" && lines.peek().is_some_and(|next| next.ends_with('{')) {
            lines.find(|line| *line == "}");
        }
        code.extend([line, "\n"]);
    }
    code
}

/// The first name of the path that begins `code`, or of each path in a group such as `{a::B, C}`.
fn first_names(code: &str) -> Vec<&str> {
    let Some(group) = code.strip_prefix('{') else { return words(code).take(1).collect() };
    let (mut names, mut depth) = (Vec::from_iter(words(group).next()), 0);
    for (at, character) in group.char_indices() {
        match character {
            '{' => depth += 1,
            '}' if depth == 0 => break,
            '}' => depth -= 1,
            ',' if depth == 0 && !group[at + 1..].trim_start().starts_with('}') => {
                names.extend(words(&group[at..]).next());
            }
            _ => {}
        }
    }
    names
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}
