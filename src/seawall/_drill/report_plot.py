"""Line plots over time, as inline SVG for `report.page`."""

import math
from collections.abc import Iterable, Mapping, Sequence

from seawall._drill.report import Html, text

#: Seconds and a value. None leaves a gap in the line.
Points = Sequence[tuple[float, float | None]]
#: A shaded stretch of time: from, until, and what happened in it.
Band = tuple[float, float, str]

COLOURS = 8
_WIDTH, _HEIGHT = 540, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 520, 10, 186
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 43200)


def plot(
    title: str, lines: Mapping[str, Points], *, bands: Iterable[Band] = (), until: float = 0.0
) -> Html:
    """One figure. Both axes start at zero; put the unit in the title."""
    bands = list(bands)
    points = [point for line in lines.values() for point in line]
    end = max([at for at, _ in points] + [band[1] for band in bands] + [until]) or 1.0
    highest = max((value for _, value in points if value is not None), default=0) or 1.0
    step = _round_step(highest / 4)
    top = step * math.ceil(highest / step - 1e-9)

    def x(at: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * at / end, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / top, 1)

    shapes = [
        f'<rect class="band" x="{x(start)}" y="{_TOP}" width="{max(1, x(stop) - x(start)):.1f}" '
        f'height="{_BOTTOM - _TOP}"><title>{text(label)}</title></rect>'
        for start, stop, label in bands
    ]
    for value in (step * n for n in range(round(top / step) + 1)):
        shapes.append(
            f'<path class="axis" d="M{_LEFT} {y(value)}H{_RIGHT}"/>'
            f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:g}</text>'
        )
    shapes += [
        f'<text x="{x(at)}" y="{_HEIGHT - 6}" text-anchor="middle">{label}</text>'
        for at, label in _time_ticks(end)
    ]
    legend = []
    for index, (name, line) in enumerate(lines.items()):
        colour, path, joined = f"var(--c{index % COLOURS})", "", False
        for at, height in line:
            if height is not None:
                # "h0" draws a dot, for a point with a gap on both sides.
                path += f"L{x(at)} {y(height)}" if joined else f"M{x(at)} {y(height)}h0"
            joined = height is not None
        shapes.append(
            f'<path class="line" style="stroke:{colour}" d="{path}">'
            f"<title>{text(name)}</title></path>"
        )
        legend.append(f'<span><i style="background:{colour}"></i>{text(name)}</span>')
    return Html(
        f"<figure><figcaption>{text(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{text(title)}">'
        f'{"".join(shapes)}</svg><div class="legend">{"".join(legend)}</div></figure>'
    )


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * n for n in (1, 2, 5, 10) if power * n >= least * (1 - 1e-9))


def _time_ticks(end: float) -> list[tuple[float, str]]:
    least = end / 7
    fitting = (step for step in _TIME_STEPS if step >= least >= 1)
    step = next(fitting, _round_step(least))
    size, unit = (3600, "h") if step >= 3600 else (60, "min") if step >= 60 else (1, "s")
    return [(step * n, f"{step * n / size:.4g} {unit}") for n in range(int(end / step + 1e-9) + 1)]
