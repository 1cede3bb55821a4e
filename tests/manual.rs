//! The manual agrees with the tree.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

/// Relative to the root.
fn pages() -> Vec<PathBuf> {
    let names =
        fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|it| it.unwrap().file_name());
    let docs = names.map(|name| Path::new("docs").join(name));
    let docs = docs.filter(|path| path.extension().is_some_and(|it| it == "md"));
    docs.chain(["README.md", "CONTRIBUTING.md"].map(PathBuf::from)).collect()
}

fn anchor(heading: &str) -> String {
    let kept = heading.trim().chars().filter(|&c| c.is_alphanumeric() || c == ' ' || c == '-');
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

#[test]
fn the_readme_shows_the_whole_embedding_example_in_forty_lines() {
    let example = read("examples/embed.rs");
    assert!(read("README.md").contains(&format!("```rust\n{example}```\n")));
    assert!(example.lines().count() <= 40);
}

#[test]
fn every_page_with_rust_is_a_doctest() {
    let compiled = read("src/manual.rs");
    for page in pages() {
        let text = read(&page);
        assert!(!text.contains("```rust,ignore"), "{page:?}");
        assert_eq!(text.contains("```rust"), compiled.contains(page.to_str().unwrap()), "{page:?}");
    }
}

#[test]
fn every_page_is_listed_and_every_link_leads_somewhere() {
    let readme = read("README.md");
    for page in pages() {
        let name = page.to_str().unwrap();
        assert!(name == "README.md" || readme.contains(&format!("]({name})")), "{name}");
        let text = read(&page);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(Path::new(ROOT).join(&target).exists(), "{name}: {link}");
            let has_section = || {
                let text = read(&target);
                let mut headings = text.lines().filter(|line| line.starts_with('#'));
                headings.any(|line| anchor(line.trim_start_matches('#')) == section)
            };
            assert!(section.is_empty() || has_section(), "{name}: {link}");
        }
    }
}
