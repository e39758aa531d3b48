"""Render each rule's cost and power as an SVG bar chart."""

import numpy as np

# title, the value of a full bar, how a value is written
PANELS = (
    ("Calls a case", 10, "{:.1f}"),
    ("False alarms", 1, "{:.0%}"),
    ("Catches drift", 1, "{:.0%}"),
    ("Catches one broken", 1, "{:.1%}"),
)
LEFT, TOP, PANEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 200, 72, 165, 105, 28


def render_chart(rules: dict[str, np.ndarray]) -> str:
    """`rules` holds a row per profile and a column per panel. The last rule is highlighted."""
    width, height = LEFT + PANEL_WIDTH * len(PANELS), TOP + ROW_HEIGHT * len(rules) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" font-size="13">',
        "<title>The adaptive gate beside fixed rules</title>",
        f'<rect width="{width}" height="{height}" fill="#ffffff"/>',
        _render_text(12, 24, "Means over five real profiles, against a baseline of 10 trials a case"),
    ]
    parts += [
        _render_text(LEFT + PANEL_WIDTH * i, TOP - 14, panel[0], bold=True) for i, panel in enumerate(PANELS)
    ]
    for row, (name, measurements) in enumerate(rules.items()):
        y, is_highlighted = TOP + ROW_HEIGHT * row, row == len(rules) - 1
        parts.append(_render_text(12, y + 13, name, bold=is_highlighted))
        for column, (_, full, number_format) in enumerate(PANELS):
            x, value = LEFT + PANEL_WIDTH * column, measurements[:, column].mean()
            parts.append(_render_bar(x, y, BAR_WIDTH, "#eef0f3"))
            parts.append(
                _render_bar(x, y, BAR_WIDTH * value / full, "#0b62d6" if is_highlighted else "#8c96a3")
            )
            parts.append(
                _render_text(x + BAR_WIDTH + 6, y + 13, number_format.format(value), bold=is_highlighted)
            )
    return "\n".join([*parts, "</svg>\n"])


def _render_bar(x: int, y: int, width: float, color: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="17" fill="{color}"/>'


def _render_text(x: int, y: int, text: str, bold: bool = False) -> str:
    return f'<text x="{x}" y="{y}" fill="#1f2328" font-weight="{"bold" if bold else "normal"}">{text}</text>'
