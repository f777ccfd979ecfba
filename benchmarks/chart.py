"""Draws a run as one SVG: a line for each title and peer, and on it a dot for each row."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape

from measure import Row

_LEFT, _WIDTH, _LINE, _TOP = 490, 480, 22, 50
_LEGEND = "Speed as a multiple of the peer's. A bar is the target, and a red dot misses it."
_LOWEST, _HIGHEST = 0.5, 32


def _x(speed: float) -> str:
    share = math.log(min(max(speed, _LOWEST), _HIGHEST) / _LOWEST, _HIGHEST / _LOWEST)
    return f"{_LEFT + _WIDTH * share:.1f}"


def _line(y: int, label: str, rows: Sequence[Row]) -> Iterator[str]:
    power = 1 if rows[0].kind == "speed" else -1
    yield f'<text x="{_LEFT - 12}" y="{y + 4}" text-anchor="end">{escape(label)}</text>'
    if rows[0].target:
        bar = f"M{_x(rows[0].target ** power)} {y - 8}v16"
        yield f'<path d="{bar}" stroke="#000" stroke-width="2"/>'
    for row in rows:
        colour = "#1a6fb0" if row.holds else "#d1342f"
        yield f'<circle cx="{_x(row.ratio**power)}" cy="{y}" r="4" fill="{colour}" opacity=".55"/>'


def chart(rows: Sequence[Row]) -> str:
    lines = defaultdict(list)
    for row in rows:
        if row.unit == "s":
            lines[f"{row.title}, to {row.peer_name}"].append(row)
    height = _TOP + _LINE * len(lines)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _WIDTH + 30}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="16">{_LEGEND}</text>',
    ]
    for tick in (0.5, 1, 2, 4, 8, 16, 32):
        parts.append(f'<path d="M{_x(tick)} {_TOP - 10}V{height}" stroke="#ddd"/>')
        parts.append(f'<text x="{_x(tick)}" y="{_TOP - 14}" text-anchor="middle">{tick}x</text>')
    for number, (label, own) in enumerate(lines.items()):
        parts += _line(_TOP + number * _LINE + 4, label, own)
    return "\n".join([*parts, "</svg>", ""])
