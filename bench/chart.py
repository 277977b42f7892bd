"""Draws the speed-ups as SVG: bars from 1x on a logarithmic axis, in colours that suit light and dark pages."""

import math
from xml.sax.saxutils import escape

from bench import catalog, targets

RIVALS = {"gcc": ("gcc -O3 -march=native", "#2f81f7"), "numba": ("parallel Numba", "#db6d28")}
INK = "#737d88"
WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 760, 130, 720, 78, 28, 11


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def draw(figures: targets.Figures) -> str:
    kernels = figures["kernels"]
    series = {who: found for who in RIVALS if (found := targets.ratios(kernels, kernels, who, "offloom"))}
    powers = [math.log2(ratio) for found in series.values() for ratio in found.values()]
    low, high = math.floor(min(0, *powers) - 0.3), math.ceil(max(0.5, *powers))

    def x(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(ratio) - low) / (high - low)

    title = "How many times as fast offloom is, with bounds checks on and no fast-math"
    marks = [text(10, 22, title, 'font-size="15" font-weight="bold"')]
    for k, who in enumerate(series):
        label, colour = RIVALS[who]
        marks.append(f'<rect x="{LEFT + 250 * k}" y="38" width="{BAR}" height="{BAR}" fill="{colour}"/>')
        marks.append(text(LEFT + 250 * k + 18, 48, f"against {label}"))

    y = TOP
    for group, names in ("Baseline", catalog.BASELINE), ("Applied", catalog.APPLIED):
        if names := [name for name in names if all(name in found for found in series.values())]:
            marks.append(text(LEFT - 10, y + 10, group, 'text-anchor="end" font-weight="bold"'))
            y += 20
        for name in sorted(names, key=lambda name: -math.prod(found[name] for found in series.values())):
            marks.append(text(LEFT - 10, y + 16, name, 'text-anchor="end"'))
            for k, (who, found) in enumerate(series.items()):
                ratio, top = found[name], y + k * (BAR + 1)
                start, end = sorted([x(1), x(ratio)])
                size = f'width="{max(end - start, 1):.1f}" height="{BAR}"'
                marks.append(f'<rect x="{start:.1f}" y="{top}" {size} fill="{RIVALS[who][1]}"/>')
                marks.append(
                    text(end + 5, top + 9.5, f"{ratio:.{1 if ratio >= 2 else 2}f}", 'font-size="11"')
                )
            y += ROW

    grid = []
    for ratio in (2.0**power for power in range(low, high + 1)):
        stroke = f'stroke="{INK}" stroke-opacity="{1 if ratio == 1 else 0.25}"'
        grid.append(f'<line x1="{x(ratio):.1f}" x2="{x(ratio):.1f}" y1="{TOP}" y2="{y}" {stroke}/>')
        grid += [text(x(ratio), at, f"{ratio:g}x", 'text-anchor="middle"') for at in (TOP - 6, y + 16)]
    machine = figures["machine"]
    marks.append(text(10, y + 40, f"{machine['cpu']}, {machine['cores']} cores", 'font-size="11"'))
    frame = f'width="{WIDTH}" height="{y + 50}" viewBox="0 0 {WIDTH} {y + 50}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {frame} {font}>'
    return "\n".join([head, f"<title>{title}</title>", *grid, *marks, "</svg>", ""])
