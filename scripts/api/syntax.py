"""Writes rustdoc's JSON for types and signatures as Rust.

Syntax that it does not know is an error, so that a change of format cannot hide part of the API.
"""

from collections.abc import Callable, Iterable
from typing import Any

Json = Any


def enclosed(before: str, parts: Iterable[str], after: str = "") -> str:
    """The parts as a list, or nothing if there are none."""
    listed = ", ".join(parts)
    return before + listed + after if listed else ""


def unknown(node: Json) -> ValueError:
    return ValueError(f"rustdoc wrote {node}; teach it to scripts/api")


class Syntax:
    def __init__(self, name_of: Callable[[int], str]) -> None:
        self.name_of = name_of

    def type(self, node: Json) -> str:
        match node:
            case {"primitive": "never"}:
                return "!"
            case {"primitive": str(name)} | {"generic": str(name)}:
                return name
            case {"resolved_path": path}:
                return self.path(path)
            case {"tuple": [only]}:
                return f"({self.type(only)},)"
            case {"tuple": members}:
                return f"({', '.join(map(self.type, members))})"
            case {"slice": element}:
                return f"[{self.type(element)}]"
            case {"array": {"type": element, "len": length}}:
                return f"[{self.type(element)}; {length}]"
            case {"borrowed_ref": {"lifetime": lifetime, "is_mutable": mutable, "type": target}}:
                lifetime = f"{lifetime} " if lifetime else ""
                return f"&{lifetime}{'mut ' if mutable else ''}{self.type(target)}"
            case {"raw_pointer": {"is_mutable": mutable, "type": target}}:
                return f"*{'mut' if mutable else 'const'} {self.type(target)}"
            case {"impl_trait": bounds}:
                return f"impl {self.bounds(bounds)}"
            case {"dyn_trait": {"traits": traits, "lifetime": lifetime}}:
                names = [self.path(each["trait"]) for each in traits]
                return f"dyn {' + '.join(names + [lifetime] if lifetime else names)}"
            case {"qualified_path": {"self_type": owner, "name": name}}:
                return f"{self.type(owner)}::{name}"
        raise unknown(node)

    def path(self, node: Json) -> str:
        name = self.name_of(node["id"])
        match node["args"]:
            case None:
                return name
            case {"angle_bracketed": {"args": arguments, "constraints": constraints}}:
                parts = [*map(self.argument, arguments), *map(self.constraint, constraints)]
                return name + enclosed("<", parts, ">")
            case {"parenthesized": {"inputs": inputs, "output": output}}:
                return name + self.call(inputs, output)
        raise unknown(node)

    def argument(self, node: Json) -> str:
        match node:
            case {"type": argument}:
                return self.type(argument)
            case {"lifetime": str(text)} | {"const": {"expr": str(text)}}:
                return text
        raise unknown(node)

    def constraint(self, node: Json) -> str:
        match node["binding"]:
            case {"equality": value}:
                return f"{node['name']} = {self.argument(value)}"
            case {"constraint": bounds}:
                return f"{node['name']}: {self.bounds(bounds)}"
        raise unknown(node)

    def bounds(self, nodes: Json) -> str:
        return " + ".join(map(self.bound, nodes))

    def bound(self, node: Json) -> str:
        match node:
            case {"trait_bound": {"trait": trait, "modifier": modifier}}:
                return ("?" if modifier == "maybe" else "") + self.path(trait)
            case {"outlives": str(lifetime)}:
                return lifetime
            case {"use": captured}:
                return f"use<{', '.join(name for each in captured for name in each.values())}>"
        raise unknown(node)

    def parameters(self, generics: Json) -> str:
        return enclosed("<", filter(None, map(self.parameter, generics["params"])), ">")

    def parameter(self, node: Json) -> str | None:
        name: str = node["name"]
        match node["kind"]:
            case {"type": {"is_synthetic": True}}:
                # An `impl Trait` argument, which is written where it stands.
                return None
            case {"type": {"bounds": bounds, "default": default}}:
                bounded = f"{name}: {self.bounds(bounds)}" if bounds else name
                return f"{bounded} = {self.type(default)}" if default else bounded
            case {"lifetime": {"outlives": longer}}:
                return f"{name}: {' + '.join(longer)}" if longer else name
            case {"const": {"type": kind}}:
                return f"const {name}: {self.type(kind)}"
        raise unknown(node)

    def conditions(self, generics: Json) -> str:
        return enclosed(" where ", map(self.condition, generics["where_predicates"]))

    def condition(self, node: Json) -> str:
        match node:
            case {"bound_predicate": {"type": subject, "bounds": bounds}}:
                return f"{self.type(subject)}: {self.bounds(bounds)}"
        raise unknown(node)

    def call(self, inputs: Json, output: Json) -> str:
        result = f" -> {self.type(output)}" if output else ""
        return f"({', '.join(map(self.type, inputs))}){result}"

    def function(self, name: str, node: Json) -> str:
        """Without the names of its arguments, on which no caller can depend."""
        words = [word for word in ("const", "async", "unsafe") if node["header"][f"is_{word}"]]
        inputs, generics = node["sig"]["inputs"], node["generics"]
        call = self.call([kind for _, kind in inputs], node["sig"]["output"])
        if inputs and inputs[0][0] == "self":
            call = f"(self: {call[1:]}"
        head = " ".join([*words, "fn", name])
        return head + self.parameters(generics) + call + self.conditions(generics)
