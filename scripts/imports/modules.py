"""Reads a Rust crate's modules, and resolves the paths in them to the files that they name."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# A path such as `crate::a::B`, or a module's position below the crate's root.
Names = tuple[str, ...]

ITEM_KEYWORDS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}
TOKEN = re.compile(
    r"""
    (?P<skip> \s+ | //[^\n]*
      | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes)
      | [bc]?"(?:\\.|[^"\\])*"
      | b?'(?:\\.[^']*|[^'\\])' )
    | (?P<comment> /\* )
    | (?:r\#)?\w+ | :: | \.\. | .
    """,
    re.DOTALL | re.VERBOSE,
)
COMMENT_MARK = re.compile(r"/\*|\*/")


@dataclass(frozen=True)
class Token:
    text: str
    line: int

    @property
    def is_name(self) -> bool:
        return self.text[:1].isalpha() or self.text[:1] == "_"


def tokenize(source: str) -> Iterator[Token]:
    """Yields the tokens of `source`, without its comments, strings and characters."""
    position, line = 0, 1
    while match := TOKEN.match(source, position):
        end = match.end()
        if match["comment"]:
            end = comment_end(source, position)
        elif not match["skip"]:
            yield Token(match[0].removeprefix("r#"), line)
        line += source.count("\n", position, end)
        position = end


def comment_end(source: str, start: int) -> int:
    depth = 0
    for mark in COMMENT_MARK.finditer(source, start):
        depth += 1 if mark[0] == "/*" else -1
        if depth == 0:
            return mark.end()
    return len(source)


@dataclass
class Module:
    """A file, or a `mod name { .. }` block in one."""

    file: Path
    # The module that the whole file is. For a block, that is an ancestor.
    owner: Names
    items: set[str] = field(default_factory=set)
    imports: dict[str, list[Names]] = field(default_factory=lambda: defaultdict(list))
    globs: list[Names] = field(default_factory=list)
    # Every path that the module mentions, with its line.
    paths: list[tuple[Names, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Import:
    """One file's mention of something that another file defines or re-exports."""

    importer: Names
    imported: Names
    file: Path
    line: int


@dataclass(frozen=True)
class Resolution:
    # The module that a path names, or None if it names any other item.
    module: Names | None
    # The modules that re-export it on the way, then the one that defines it.
    through: tuple[Names, ...]


class Crate:
    def __init__(self, folder: Path) -> None:
        self.modules: dict[Names, Module] = {}
        for file in sorted(folder.rglob("*.rs")):
            name = file.relative_to(folder).with_suffix("").parts
            if name[0] == "bin":
                continue
            if name[-1] == "mod" or name in {("lib",), ("main",)}:
                name = name[:-1]
            Parser(self.modules, file, name).parse_module(name)

    def imports(self) -> Iterator[Import]:
        for name, module in self.modules.items():
            for path, line in module.paths:
                for found in self.resolve(name, path, frozenset()):
                    for imported in (self.modules[each].owner for each in found.through):
                        if imported != module.owner:
                            yield Import(module.owner, imported, module.file, line)

    def resolve(self, scope: Names, path: Names, seen: frozenset[Names]) -> list[Resolution]:
        """What `path` names in `scope`. A module and a function can share a name."""
        found = [Resolution(scope, ())]
        for index, name in enumerate(path):
            if not any(each.module is not None for each in found):
                break  # The rest of the path is a variant or an associated item.
            step = []
            for each in found:
                if each.module is None:
                    continue
                members = self.look_up(each.module, name, seen)
                if not members and index > 0:
                    # A macro defines the item, or the module re-exports it from another crate.
                    members = [Resolution(None, (each.module,))]
                step += [Resolution(m.module, each.through + m.through) for m in members]
            found = step
        return found

    def look_up(self, scope: Names, name: str, seen: frozenset[Names]) -> list[Resolution]:
        if name in {"crate", "self", "super"}:
            return [Resolution({"crate": (), "self": scope, "super": scope[:-1]}[name], ())]
        module, member = self.modules.get(scope), (*scope, name)
        if module is None:
            return []
        found = []
        if member in self.modules:
            found.append(Resolution(member, (member,)))
        if name in module.items:
            found.append(Resolution(None, (scope,)))
        if member in seen:
            return found
        seen |= {member}
        for path in module.imports.get(name, []):
            found += self.resolve(scope, path, seen)
        if found or name in module.imports:
            return found
        for glob in module.globs:
            for each in self.resolve(scope, glob, seen):
                if each.module is not None:
                    found += self.look_up(each.module, name, seen)
        return found


class Parser:
    """Adds the modules of one file to a crate's."""

    def __init__(self, modules: dict[Names, Module], file: Path, owner: Names) -> None:
        self.modules, self.file, self.owner = modules, file, owner
        self.tokens = list(tokenize(file.read_text(encoding="utf-8")))
        self.position = 0

    def peek(self, ahead: int = 0) -> Token:
        index = self.position + ahead
        return self.tokens[index] if 0 <= index < len(self.tokens) else Token("", 0)

    def take(self) -> Token:
        self.position += 1
        return self.peek(-1)

    def accept(self, text: str) -> bool:
        matches = self.peek().text == text
        self.position += matches
        return matches

    def parse_module(self, name: Names) -> None:
        module = self.modules.setdefault(name, Module(self.file, self.owner))
        depth = 0
        while depth >= 0 and self.peek().text:
            before, token = self.peek(-1).text, self.take()
            if token.text in {"{", "}"}:
                depth += 1 if token.text == "{" else -1
            elif token.text == "mod" and self.peek(1).text == "{":
                child = self.take().text
                self.take()
                self.parse_module((*name, child))
            elif token.text == "use" and self.peek().text != "<":
                self.parse_use(module, ())
            elif token.text in ITEM_KEYWORDS and before not in {"'", "*"}:
                if depth == 0 and self.peek().is_name and self.peek().text not in ITEM_KEYWORDS:
                    module.items.add(self.take().text)
            elif token.is_name and before not in {".", "::"}:
                path = [token.text]
                while self.peek().text == "::" and self.peek(1).is_name:
                    self.take()
                    path.append(self.take().text)
                # A lone name can come from a glob, but one in lower case is usually a variable.
                is_item = token.text[0].isupper() or self.peek().text == "("
                if len(path) > 1 or (module.globs and is_item):
                    module.paths.append((tuple(path), token.line))

    def parse_use(self, module: Module, path: Names) -> None:
        while self.peek().is_name or self.peek().text == "::":
            token = self.take()
            if token.text == "as":
                module.imports[self.take().text].append(path)
                module.paths.append((path, token.line))
                return
            if token.text != "::" and not (token.text == "self" and path):
                path = (*path, token.text)
        if self.accept("{"):
            while self.peek().text and not self.accept("}"):
                start = self.position
                self.parse_use(module, path)
                if not self.accept(",") and self.position == start:
                    self.take()  # A macro's `$`, for example.
        elif self.accept("*"):
            module.globs.append(path)
            module.paths.append((path, self.peek(-1).line))
        elif path:
            module.imports[path[-1]].append(path)
            module.paths.append((path, self.peek(-1).line))
