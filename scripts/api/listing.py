"""Lists what `kvferry` exports, one promise a line, from rustdoc's JSON.

usage: listing.py JSON_FOLDER OUTPUT

It fails if a signature names a type that callers should not see, or if a type could not grow.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from syntax import Json, Syntax, enclosed, unknown

STANDARD_CRATES = {"alloc", "core", "std"}
# A major release of one of these is a major release of kvferry.
PUBLIC_DEPENDENCIES = {"opentelemetry": "opentelemetry", "serde": "serde", "serde_core": "serde"}
# No caller can depend on these, and some come and go with the compiler.
IGNORED_TRAITS = {"Drop", "StructuralPartialEq", "TrivialClone"}
# The others vary with the insides of the standard library.
AUTO_TRAITS = {"Send", "Sync", "Unpin"}

Definition = tuple[str, ...]


@dataclass
class Crate:
    index: dict[str, Json]
    paths: dict[str, Json]
    root: Json

    def item(self, identifier: int) -> Json:
        return self.index[str(identifier)]

    def definition(self, identifier: int) -> Definition:
        return tuple(self.paths[str(identifier)]["path"])

    def find(self, definition: Definition) -> Json:
        (found,) = (key for key, each in self.paths.items() if tuple(each["path"]) == definition)
        return self.index[found]


class Listing:
    def __init__(self, folder: Path) -> None:
        self.crates: dict[str, Crate] = {}
        for file in folder.glob("kvferry*.json"):
            data = json.loads(file.read_text(encoding="utf-8"))
            root = data["index"][str(data["root"])]
            self.crates[file.stem] = Crate(data["index"], data["paths"], root)
        self.exports = dict(self.exported(self.crates["kvferry"].root, ""))
        self.faults: set[str] = set()
        self.unexported: list[Definition] = []

    def exported(self, module: Json, prefix: str) -> Iterator[tuple[Definition, str]]:
        crate = self.crates["kvferry"]
        for item in map(crate.item, module["inner"]["module"]["items"]):
            match item["inner"]:
                case {"use": {"id": target, "name": name, "is_glob": False}}:
                    yield crate.definition(target), prefix + name
                case {"use": glob}:
                    raise unknown(glob)
                case {"module": _}:
                    yield from self.exported(item, f"{prefix}{item['name']}::")
                case _:
                    yield crate.definition(item["id"]), prefix + item["name"]

    def name_of(self, definition: Definition) -> str:
        crate, name = definition[0], definition[-1]
        if definition in self.exports:
            return self.exports[definition]
        if crate in STANDARD_CRATES:
            # Definitions move between releases, so a module is named only where names clash.
            return f"{definition[1]}::{name}" if definition[1] in ("error", "fmt", "io") else name
        if crate in PUBLIC_DEPENDENCIES:
            return f"{PUBLIC_DEPENDENCIES[crate]}::{name}"
        self.unexported.append(definition)
        return "::".join(definition)

    def syntax(self, crate: Crate) -> Syntax:
        return Syntax(lambda identifier: self.name_of(crate.definition(identifier)))

    def lines(self) -> Iterator[str]:
        for definition, name in sorted(self.exports.items(), key=lambda export: export[1]):
            crate = self.crates[definition[0]]
            lines = []
            for line in self.item(crate, crate.find(definition), name):
                lines.append(line)
                while self.unexported:
                    leaked = "::".join(self.unexported.pop())
                    self.faults.add(f"kvferry does not export {leaked}, which shows in: {line}")
            yield from [lines[0], *sorted(set(lines[1:])), ""]

    def item(self, crate: Crate, item: Json, name: str) -> Iterator[str]:
        syntax = self.syntax(crate)
        match item["inner"]:
            case {"struct": node}:
                fields = self.fields(crate, node["kind"])
                yield self.declaration(crate, item, f"struct {name}", must_grow=bool(fields))
                for field in fields:
                    yield f"{name}.{field['name']}: {syntax.type(field['inner']['struct_field'])}"
                yield from self.implementations(crate, item)
            case {"enum": node}:
                yield self.declaration(crate, item, f"enum {name}", must_grow=True)
                for variant in map(crate.item, node["variants"]):
                    yield from self.variant(crate, variant, f"{name}::{variant['name']}")
                yield from self.implementations(crate, item)
            case {"function": node}:
                yield syntax.function(name, node)
            case {"constant": {"type": kind}} | {"assoc_const": {"type": kind}}:
                yield f"const {name}: {syntax.type(kind)}"
            case {"type_alias": {"type": kind}} | {"assoc_type": {"type": kind}}:
                yield f"type {name} = {syntax.type(kind)}"
            case other:
                raise unknown(other)

    def declaration(self, crate: Crate, item: Json, head: str, must_grow: bool) -> str:
        (node,) = item["inner"].values()
        if must_grow and not is_open(item):
            self.faults.add(f"{head} needs #[non_exhaustive], or nothing can be added to it")
        syntax, generics = self.syntax(crate), node["generics"]
        return marked(item, head + syntax.parameters(generics) + syntax.conditions(generics))

    def fields(self, crate: Crate, kind: Json) -> list[Json]:
        match kind:
            case "unit" | "plain":
                return []
            case {"tuple": listed} | {"plain": {"fields": listed}} | {"struct": {"fields": listed}}:
                return [crate.item(field) for field in listed if field is not None]
        raise unknown(kind)

    def variant(self, crate: Crate, item: Json, name: str) -> Iterator[str]:
        syntax, kind = self.syntax(crate), item["inner"]["variant"]["kind"]
        fields = self.fields(crate, kind)
        # A field may be added only to an open variant, so only there is it a line of its own.
        if is_open(item):
            yield marked(item, name)
        listed = (f"{it['name']}: {syntax.type(it['inner']['struct_field'])}" for it in fields)
        if is_open(item):
            yield from (f"{name}.{field}" for field in listed)
        else:
            yield name + enclosed(" { ", listed, " }")

    def implementations(self, home: Crate, item: Json) -> Iterator[str]:
        """Any of our crates may implement a trait for the type, or with it as an argument."""
        definition = home.definition(item["id"])
        for crate in self.crates.values():
            for block in crate.index.values():
                node = block["inner"].get("impl")
                if node and block["crate_id"] == 0 and self.concerns(crate, node, definition):
                    yield from self.implementation(crate, node)

    def concerns(self, crate: Crate, node: Json, definition: Definition) -> bool:
        if node["blanket_impl"]:
            return False
        subjects = mentions(crate, node["for"])
        visible = all(each in self.exports or each[0] not in self.crates for each in subjects)
        if any(each in self.exports for each in subjects):
            return definition in subjects
        return visible and definition in mentions(crate, node["trait"])

    def implementation(self, crate: Crate, node: Json) -> Iterator[str]:
        syntax, trait, generics = self.syntax(crate), node["trait"], node["generics"]
        members = [crate.item(member) for member in node["items"]]
        if trait:
            trait_name = crate.definition(trait["id"])[-1]
            automatic = node["is_synthetic"] and trait_name not in AUTO_TRAITS
            if automatic or trait_name in IGNORED_TRAITS or node["is_negative"]:
                return
            members = [member for member in members if "assoc_type" in member["inner"]]
        subject = syntax.type(node["for"])
        head = f"{syntax.path(trait)} for {subject}" if trait else subject
        parameters, conditions = syntax.parameters(generics), syntax.conditions(generics)
        block = f"impl{parameters} {head}{conditions}"
        if trait:
            yield block
        for member in members:
            for line in self.item(crate, member, member["name"]):
                yield f"{block} {{ {line} }}"


def mentions(crate: Crate, node: Json) -> list[Definition]:
    found: list[Definition] = []

    def note(identifier: int) -> str:
        found.append(crate.definition(identifier))
        return ""

    if node:
        (Syntax(note).path if "id" in node else Syntax(note).type)(node)
    return found


def is_open(item: Json) -> bool:
    return "non_exhaustive" in item["attrs"]


def marked(item: Json, text: str) -> str:
    return f"#[non_exhaustive] {text}" if is_open(item) else text


def main() -> None:
    folder, output = map(Path, sys.argv[1:])
    listing = Listing(folder)
    output.write_text("\n".join(listing.lines()), encoding="utf-8")
    if listing.faults:
        sys.exit("\n".join(sorted(listing.faults)))


if __name__ == "__main__":
    main()
