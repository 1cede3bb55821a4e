"""Checks that no crate has an import cycle, and that `actors` imports in one direction.

usage: check.py [CRATE_FOLDER...]

Sibling files and folders may form no cycle, at any level. Imports between a module and its own
descendants do not count. Imports in tests do. A re-exported item counts as an import of the file
that defines it. A method call is not an import, even if another file holds its `impl` block.
"""

import os
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from modules import Crate, Import, Names

# Each crate's folder, and the order of its top-level modules: one may import only those before it.
# A module that is not listed may import any other, as long as that makes no cycle.
CRATES: dict[str, Sequence[str]] = {
    "actors/src": (
        "formatter",
        "wire",
        "protocol",
        "ledger",
        "pool",
        "lanes",
        "store",
        "peers",
        "sessions",
        "engine",
    ),
    "integrations/python/src": (),
    "src": (),
    "src/bin/kvferry": (),
    "transports/src": (),
    "transports/ucx-sys/src": (),
}
LINES_SHOWN = 4

# For each module, the siblings that it imports, and the imports that make it so.
Graph = dict[Names, dict[Names, list[Import]]]


def sibling_graph(crate: Crate) -> Graph:
    graph: Graph = defaultdict(lambda: defaultdict(list))
    for each in crate.imports():
        for level, (ours, theirs) in enumerate(zip(each.importer, each.imported, strict=False), 1):
            if ours != theirs:
                graph[each.importer[:level]][each.imported[:level]].append(each)
                break
    return graph


def shortest_path(graph: Graph, start: Names, goal: Names) -> list[Names] | None:
    paths, seen = deque([[start]]), {start}
    while paths:
        path = paths.popleft()
        if path[-1] == goal:
            return path
        for sibling in sorted(graph.get(path[-1], {}).keys() - seen):
            seen.add(sibling)
            paths.append([*path, sibling])
    return None


def cycles(graph: Graph) -> Iterator[list[Names]]:
    """Yields the shortest cycles that share no edge. Longer ones often go when these are fixed."""
    found = [
        [module, *back]
        for module in sorted(graph)
        for sibling in sorted(graph[module])
        if (back := shortest_path(graph, sibling, module))
    ]
    shown: set[tuple[Names, Names]] = set()
    for cycle in sorted(found, key=len):
        if shown.isdisjoint(pairwise(cycle)):
            shown.update(pairwise(cycle))
            yield cycle


def quote(imports: list[Import]) -> str:
    """The importing lines, each with the deepest module that it reaches."""
    places: dict[tuple[Path, int], Names] = {}
    for each in imports:
        place = (each.file, each.line)
        places[place] = max(places.get(place, ()), each.imported, key=len)
    lines = []
    for (file, line), imported in sorted(places.items())[:LINES_SHOWN]:
        text = file.read_text(encoding="utf-8").split("\n")[line - 1].strip()
        lines.append(f"    {file}:{line}: {text}  [{'::'.join(imported)}]")
    if len(places) > LINES_SHOWN:
        lines.append(f"    and {len(places) - LINES_SHOWN} more")
    return "\n".join(lines)


def faults(folder: Path, order: Sequence[str]) -> Iterator[str]:
    graph = sibling_graph(Crate(folder))
    for cycle in cycles(graph):
        lines = [f"{folder}: import cycle: {' -> '.join('::'.join(each) for each in cycle)}"]
        for module, sibling in pairwise(cycle):
            lines += [f"  {module[-1]} imports {sibling[-1]}", quote(graph[module][sibling])]
        yield "\n".join(lines)
    for index, name in enumerate(order):
        for later in order[index + 1 :]:
            if imports := graph[(name,)].get((later,)):
                heading = f"{folder}: backward import: {name} imports {later}, which comes after it"
                yield f"{heading}\n{quote(imports)}"


def main() -> int:
    folders = [os.path.normpath(each) for each in sys.argv[1:]] or list(CRATES)
    if not set(folders) <= CRATES.keys():
        print(f"{__doc__}\nThe folders are: {' '.join(CRATES)}", file=sys.stderr)
        return 2
    os.chdir(Path(__file__).resolve().parents[2])
    found = [f"{folder}: no such folder" for folder in folders if not Path(folder).is_dir()]
    found += [fault for folder in folders for fault in faults(Path(folder), CRATES[folder])]
    for fault in found:
        print(fault, end="\n\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
