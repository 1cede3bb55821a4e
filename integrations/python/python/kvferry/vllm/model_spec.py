"""A kvferry model as plain data, which a worker can send to the scheduler."""

from dataclasses import dataclass

from .._native import Component, Model, Part
from .pages import PartShape


@dataclass(frozen=True)
class ComponentSpec:
    name: str
    layers: list[int]
    parts: tuple[PartShape, ...]
    window: int | None
    state_rows: int | None

    def build(self) -> Component:
        parts = [Part(it.name, it.heads, it.head_dim, it.dtype) for it in self.parts]
        return Component(
            self.name, self.layers, parts, window=self.window, state_rows=self.state_rows
        )


@dataclass(frozen=True)
class ModelSpec:
    name: str
    layers: int
    components: list[ComponentSpec]
    revision: str

    def build(self) -> Model:
        components = [it.build() for it in self.components]
        return Model(self.name, self.layers, components, revision=self.revision)
