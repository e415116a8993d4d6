"""The benchmark's result as an SVG bar chart."""

from collections.abc import Sequence
from html import escape

_LEFT, _WIDTH, _ROW = 240, 330, 46


def bars(rows: Sequence[tuple[str, float, str, float]]) -> str:
    """Each row is a path, our microseconds, the fastest peer, and its microseconds."""
    scale = _WIDTH / max(max(row[1], row[3]) for row in rows)
    height = 44 + _ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 {height}" font-size="13"'
        ' font-family="system-ui, sans-serif" fill="#222">',
        f'<rect width="860" height="{height}" fill="#fff"/>',
        '<text x="12" y="22" font-weight="bold">Microseconds a request: less is better</text>',
    ]
    for number, (path, ours, peer, theirs) in enumerate(rows):
        top = 38 + number * _ROW
        parts.append(f'<text x="12" y="{top + 22}">{escape(path)}</text>')
        for y, value, name, colour in (
            (top, ours, "ours", "#0c6b58"),
            (top + 18, theirs, peer, "#b5bcc2"),
        ):
            width = value * scale
            parts.append(
                f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="16" fill="{colour}"/>'
            )
            parts.append(
                f'<text x="{_LEFT + width + 6:.1f}" y="{y + 13}">{value:.0f} {escape(name)}</text>'
            )
    return "\n".join([*parts, "</svg>\n"])
