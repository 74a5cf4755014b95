"""Draws the manual's chart from its tables, so that the two cannot differ.

python scripts/draw_performance.py docs/performance.md > docs/performance.svg
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

SECTIONS = ("PyTorch files", "Sharded safetensors", "TensorFlow")
WIDTH, ROW, BAR = 760, 20, 220
SECONDS_X, MEMORY_X = 160, 460


@dataclass(frozen=True)
class Row:
    name: str
    seconds: float
    mebibytes: float

    @property
    def colour(self) -> str:
        return {"limit": "#333", "ckavg --no-fsync": "#1f66a8"}.get(self.name, "#a8adb3")


def read_rows(manual: str, section: str) -> list[Row]:
    """Those of the section's first table that do not wait for the disk."""
    table = manual.split(f"## {section}\n")[1].split("| From the page cache")[1].split("\n\n")[0]
    lines = [[cell.strip() for cell in line.split("|")] for line in table.splitlines()[2:]]
    return [Row(c[1], float(c[2]), float(c[5])) for c in lines if "flushed" not in c[1]]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="#333" {style}>{escape(words)}</text>'


def bar(x: float, y: float, share: float, colour: str, label: str) -> str:
    width = max(share * BAR, 1)
    shape = f'<rect x="{x}" y="{y - 11}" width="{width:.1f}" height="13" fill="{colour}"/>'
    return shape + text(x + width + 6, y, label)


def draw(manual: str) -> str:
    groups = {section: read_rows(manual, section) for section in SECTIONS}
    longest = max(row.seconds for rows in groups.values() for row in rows)
    largest = max(row.mebibytes for rows in groups.values() for row in rows)
    bold = 'font-weight="bold"'
    y = 26
    shapes = [
        text(SECONDS_X, y, "Time from the page cache", bold),
        text(MEMORY_X, y, "Peak memory", bold),
    ]
    for section, rows in groups.items():
        y += ROW + 8
        shapes.append(text(12, y, section, bold))
        for row in rows:
            y += ROW
            shapes += [
                text(SECONDS_X - 8, y, row.name, 'text-anchor="end"'),
                bar(SECONDS_X, y, row.seconds / longest, row.colour, f"{row.seconds:.2f} s"),
                bar(MEMORY_X, y, row.mebibytes / largest, row.colour, f"{row.mebibytes:,.0f} MiB"),
            ]
    size = f'width="{WIDTH}" height="{y + ROW}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([start, f'<rect {size} fill="#fff"/>', *shapes, "</svg>"])


if __name__ == "__main__":
    print(draw(Path(sys.argv[1]).read_text()))
