"""Runs the import checker on small crates."""

import tempfile
import unittest
from pathlib import Path

from check import faults


def check(files, order=()):
    with tempfile.TemporaryDirectory() as folder:
        for name, source in files.items():
            file = Path(folder, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source)
        found = faults(Path(folder), order)
        return [each.replace(f"{folder}: ", "").replace(f"{folder}/", "") for each in found]


def headings(files, order=()):
    return [fault.splitlines()[0] for fault in check(files, order)]


class ImportChecker(unittest.TestCase):
    def test_finds_a_cycle_behind_a_re_export(self):
        files = {
            "lib.rs": "mod a; mod b; pub use a::A as Renamed; pub use b::{B};",
            "a.rs": "use crate::B;\npub struct A;",
            "b.rs": "pub struct B;\nuse super::{\n    Renamed,\n};",
        }
        expected = """import cycle: a -> b -> a
  a imports b
    a.rs:1: use crate::B;  [b]
  b imports a
    b.rs:3: Renamed,  [a]"""
        self.assertEqual(check(files), [expected])

    def test_finds_a_cycle_of_inline_paths_in_a_folder(self):
        files = {
            "lib.rs": "mod x;",
            "x/mod.rs": "mod a; mod b; mod c; pub use b::*; pub use c::c;",
            "x/a.rs": "pub fn a() { super::b_function() }",
            "x/b.rs": "use crate::x::{self}; pub fn b_function() { x::c() }",
            "x/c.rs": "pub fn c() {} mod tests { fn t() { S { ..super::super::a::a() } } }",
        }
        self.assertEqual(headings(files), ["import cycle: x::a -> x::b -> x::c -> x::a"])

    def test_finds_a_cycle_between_folders_whose_files_have_none(self):
        files = {
            "lib.rs": "mod x; mod y;",
            "x/mod.rs": "pub mod a; pub mod b;",
            "x/a.rs": "use crate::y::Y;",
            "x/b.rs": "pub struct B;",
            "y.rs": "use crate::x::b::B; pub struct Y;",
        }
        self.assertEqual(headings(files), ["import cycle: x -> y -> x"])

    def test_finds_a_backward_import(self):
        files = {
            "lib.rs": "mod error; mod wire; mod engine; pub use engine::Engine;",
            "error.rs": "pub struct Error;",
            "wire.rs": "use crate::{Engine, error::Error};",
            "engine/mod.rs": "mod handle; pub use handle::Engine;",
            "engine/handle.rs": "pub struct Engine;",
        }
        expected = """backward import: wire imports engine, which comes after it
    wire.rs:1: use crate::{Engine, error::Error};  [engine::handle]"""
        self.assertEqual(check(files, ("wire", "engine")), [expected])
        self.assertEqual(check(files, ("engine", "wire")), [])

    def test_ignores_comments_strings_other_crates_and_descendants(self):
        files = {
            "lib.rs": "mod a; mod b; pub use other::Foreign;",
            "a.rs": "mod child; use child::Child; use crate::b::B; pub struct A;",
            "a/child.rs": "use super::A; pub struct Child;",
            "b.rs": """//! [`crate::a::A`]
                /* /* nested */ crate::a::A */
                use crate::Foreign;
                pub struct B<'a>(&'a str);
                const TEXT: (char, &str, &str) = ('"', "\\" crate::a::A", r#"" crate::a::A"#);
                fn f(a: u8) { other::a::A(a) }""",
        }
        self.assertEqual(check(files), [])


if __name__ == "__main__":
    unittest.main()
