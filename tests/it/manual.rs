//! Every Rust snippet in the README and the manual is a doctest, and every link works.

use std::fs;
use std::path::Path;

/// The words after an opening fence with which rustdoc still compiles the block.
const COMPILED: [&str; 4] = ["rust", "no_run", "should_panic", "test_harness"];

/// The other languages in the manual. A word that is in neither list may hide Rust from rustdoc, as
/// `ignore` and `rs` do.
const NOT_RUST: [&str; 7] = ["console", "json", "sh", "sql", "text", "toml", "yaml"];

/// What is wrong with the code blocks of a page, which is or is not part of `Manual`.
fn problems(page: &str, is_in_manual: bool) -> Vec<String> {
    let mut problems = Vec::new();
    let mut is_in_block = false;
    for (number, line) in (1..).zip(page.lines()) {
        let line = line.trim_start_matches([' ', '>']);
        if !line.starts_with("```") && !line.starts_with("~~~") {
            continue;
        }
        is_in_block = !is_in_block;
        let label = line.trim_start_matches(['`', '~']).trim();
        if !is_in_block || NOT_RUST.contains(&label) {
            continue;
        }
        if !label.split(',').all(|word| COMPILED.contains(&word.trim())) {
            problems.push(format!("{number}: a block marked {label:?} is neither compiled Rust nor one of {NOT_RUST:?}"));
        } else if !is_in_manual {
            problems
                .push(format!("{number}: the page has Rust, so add it to `Manual` in src/lib.rs"));
        }
    }
    problems.extend(is_in_block.then(|| "end: a block is not closed".into()));
    problems
}

#[test]
fn every_rust_block_is_compiled() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let library = fs::read_to_string(root.join("src/lib.rs")).unwrap();
    let files = fs::read_dir(root.join("docs")).unwrap().map(|file| file.unwrap().file_name());
    let pages = files.map(|name| format!("docs/{}", name.to_str().unwrap()));
    let pages: Vec<_> = pages.filter(|name| name.ends_with(".md")).collect();
    assert!(pages.contains(&"docs/guide.md".into()));

    let mut found = Vec::new();
    for name in pages.iter().map(String::as_str).chain(["README.md"]) {
        let attribute = format!("#[doc = include_str!(\"../{name}\")]");
        let is_in_manual = library.lines().any(|line| line == attribute);
        let page = fs::read_to_string(root.join(name)).unwrap();
        found.extend(problems(&page, is_in_manual).iter().map(|why| format!("{name}:{why}")));
    }
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn a_block_that_rustdoc_would_skip_is_found() {
    let block = |label: &str| format!("Text.\n\n```{label}\nlet x = 1;\n```\n");
    for label in ["rust,ignore", "ignore", "rust,ignore-linux", "rust,compile_fail", "rs", ""] {
        assert_eq!(problems(&block(label), true).len(), 1, "{label}");
    }
    assert_eq!(problems(&block("rust,no_run"), false).len(), 1);
    assert_eq!(problems(&block("rust,no_run"), true), [""; 0]);
    assert_eq!(problems(&block("sql"), false), [""; 0]);
    assert_eq!(problems("```sql\n", true).len(), 1);
}

#[test]
fn the_web_examples_stop_their_server_before_the_fleet() {
    for (path, stop) in [("web.rs", ".stop(true).await"), ("axum/main.rs", "server.await")] {
        let path = format!("{}/examples/{path}", env!("CARGO_MANIFEST_DIR"));
        let source = std::fs::read_to_string(&path).unwrap();
        assert!(source.find(stop).unwrap() < source.find("fleet.shutdown").unwrap(), "{path}");
    }
}

/// A heading's anchor, as GitHub makes it.
fn anchor(heading: &str) -> String {
    let kept = heading.chars().filter(|&c| c.is_alphanumeric() || " -_".contains(c));
    kept.collect::<String>().trim().to_lowercase().replace(' ', "-")
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|file| file.unwrap().path());
    let pages = pages.chain(["README.md", "CHANGELOG.md"].map(|name| root.join(name)));
    let mut broken = Vec::new();
    for page in pages.filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if file.is_empty() { page.clone() } else { page.with_file_name("").join(file) };
            let has_heading = |text: String| {
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            if !(target.exists()
                && (heading.is_empty() || fs::read_to_string(&target).is_ok_and(has_heading)))
            {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
