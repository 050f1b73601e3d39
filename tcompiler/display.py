"""HTML for notebooks. All text is escaped, and the styles suit light and dark themes."""

from collections.abc import Iterable, Sequence
from html import escape


def line(title: str, facts: Iterable[str]) -> str:
    return f"<p><strong>{escape(title)}</strong> {escape(', '.join(facts))}</p>"


def preformatted(text: str) -> str:
    return f'<pre style="white-space: pre; overflow-x: auto">{escape(text)}</pre>'


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = "".join(_row("td", cells) for cells in rows)
    return f"<table><thead>{_row('th', heading)}</thead><tbody>{body}</tbody></table>"


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
