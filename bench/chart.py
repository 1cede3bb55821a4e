#!/usr/bin/env python3
"""Draw the output of `compare.py --json` as an SVG chart of speed relative to NIXL.

compare.py --kvferry target/release/kvferry --json | chart.py > docs/speed.svg
"""

import json
import sys

SERIES = [
    ("kvferry", "kvferry, engine's pool", "#1d6fb8"),
    ("kvferry_caller", "kvferry, caller's memory", "#6db3e8"),
    ("mooncake", "Mooncake", "#b0b0b0"),
]
PATHS = {"local": "one host", "tcp": "TCP"}
WIDTH, LEFT, TOP, BAR, GAP = 720, 140, 60, 14, 12


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def rectangle(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def main() -> None:
    groups = []
    for row in json.load(sys.stdin):
        speeds = row["speed"]
        bars = [(speeds[name], colour) for name, _, colour in SERIES if name in speeds]
        groups.append((f"{PATHS[row['path']]}, {row['workload']}", bars))
    scale = (WIDTH - LEFT - 60) / max([1.0, *(speed for _, bars in groups for speed, _ in bars)])
    shapes, labels, y = [], [], TOP
    for index, (_, label, colour) in enumerate(SERIES):
        shapes.append(rectangle(LEFT + 190 * index, 12, BAR, colour))
        labels.append(text(LEFT + 190 * index + BAR + 6, 22, label))
    for label, bars in groups:
        labels.append(text(LEFT - 8, y + BAR * len(bars) / 2 + 3, label, "end"))
        for speed, colour in bars:
            shapes.append(rectangle(LEFT, y, speed * scale, colour))
            labels.append(text(LEFT + speed * scale + 5, y + 10, f"{speed:.2f}&#215;"))
            y += BAR
        y += GAP
    nixl = LEFT + scale
    shapes.append(f'<path d="M{nixl:.0f} {TOP - 8}V{y}" stroke="#c0392b" stroke-dasharray="4 3"/>')
    labels.append(text(nixl, TOP - 13, "NIXL at its best", "middle"))
    style = 'font-family="sans-serif" font-size="12" fill="#222"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 4}" {style}>')
    print('<rect width="100%" height="100%" fill="white"/>', *shapes, *labels, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
