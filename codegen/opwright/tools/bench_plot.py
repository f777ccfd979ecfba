"""Draws a report of `opwright bench` as an SVG: for each pass, the bandwidth at each size."""

from collections.abc import Iterator, Sequence
from html import escape

from opwright.tools.bench_report import Measured, Report

_WIDTH, _HEIGHT, _LEFT, _TOP, _BELOW = 360, 220, 70, 70, 110
_COLOURS = {"opwright": "#1a6fb0", "eager": "#d1342f", "inductor": "#2b8a3e", "copy": "#888"}
_TICKS = 4


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {more}>{escape(text)}</text>'


def _labels(cases: Sequence[Measured]) -> list[str]:
    """Name each case by the first argument in which the cases differ."""
    names = list(cases[0].arguments)
    differs = (n for n in names if len({each.arguments.get(n) for each in cases}) > 1)
    name = next(differs, names[0] if names else "")
    return [f"{name}={each.arguments.get(name)}" for each in cases]


def _panel(title: str, cases: Sequence[Measured]) -> Iterator[str]:
    lines: dict[str, list[tuple[float, float]]] = {name: [] for name in _COLOURS}
    places = [_WIDTH * (at + 0.5) / len(cases) for at in range(len(cases))]
    for x, case, label in zip(places, cases, _labels(cases), strict=True):
        turn = f'text-anchor="end" transform="rotate(-30 {x:.1f} {_HEIGHT + 16})"'
        yield _text(x, _HEIGHT + 16, label, turn)
        lines["copy"].append((x, case.passes[title].copy_bytes_per_second))
        for name, timing in case.passes[title].timings.items():
            lines[name].append((x, timing.bytes_per_second))
    top = max(speed for line in lines.values() for _, speed in line) or 1
    yield _text(0, -14, f"{title}, GB/s", 'font-weight="bold"')
    for tick in range(_TICKS + 1):
        y = _HEIGHT * (1 - tick / _TICKS)
        yield f'<path d="M0 {y:.1f}H{_WIDTH}" stroke="#ddd"/>'
        yield _text(-8, y + 4, f"{top * tick / _TICKS / 1e9:.3g}", 'text-anchor="end"')
    for name, line in lines.items():
        points = [(f"{x:.1f}", f"{_HEIGHT * (1 - speed / top):.1f}") for x, speed in line]
        colour, path = _COLOURS[name], " ".join(map(",".join, points))
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>' for x, y in points)


def plot(report: Report) -> str:
    titles = list(dict.fromkeys(title for case in report.cases for title in case.passes))
    size = f'width="{(_WIDTH + _LEFT) * len(titles) + 20}" height="{_TOP + _HEIGHT + _BELOW}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(_LEFT, 18, f"{report.op} on {report.device}, {report.machine}. Higher is faster."),
    ]
    for at, (name, colour) in enumerate(_COLOURS.items()):
        parts.append(_text(_LEFT + 80 * at, 36, name, f'fill="{colour}" font-weight="bold"'))
    for at, title in enumerate(titles):
        panel = _panel(title, [case for case in report.cases if title in case.passes])
        parts += [
            f'<g transform="translate({_LEFT + at * (_WIDTH + _LEFT)} {_TOP})">',
            *panel,
            "</g>",
        ]
    return "\n".join([*parts, "</svg>", ""])
