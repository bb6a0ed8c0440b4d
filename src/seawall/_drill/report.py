"""A self-contained HTML page: no script, and nothing to fetch.

Every function escapes the text it is given. Only `Html` passes as markup.
"""

from collections.abc import Iterable, Sequence
from html import escape

from seawall._content.quoting import printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
:root { color-scheme: light dark; --ink: #1b2430; --soft: #586474; --rule: #d9dee5;
  --paper: #fff; --band: #d9480f1c; --good: #1a7f37; --bad: #c62828;
  --c0: #0072b2; --c1: #d55e00; --c2: #009e73; --c3: #b5569a; --c4: #b88400; --c5: #3fa3dc;
  --c6: #6f4bd8; --c7: #6b7280 }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e9f0; --soft: #9aa6b5; --rule: #333c48;
  --paper: #12161c; --band: #ff8a5c26; --good: #56d364; --bad: #ff7b72;
  --c0: #4dabf7; --c1: #ff8a4c; --c2: #38d9a9; --c3: #e599d0; --c4: #f0c24b; --c5: #a5d8ff;
  --c6: #b197fc; --c7: #9ca3af } }
body { margin: 0 auto; padding: 24px 16px 48px; max-width: 1120px; background: var(--paper);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 19px; margin: 36px 0 8px }
p { margin: 6px 0 } .soft { color: var(--soft) }
.good { color: var(--good); font-weight: 600 } .bad { color: var(--bad); font-weight: 600 }
.scroll { overflow-x: auto; margin: 12px 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums;
  overflow-wrap: normal }
th, td { padding: 5px 10px; border-bottom: 1px solid var(--rule); text-align: left }
th { color: var(--soft); font-weight: 600 } .number { text-align: right; white-space: nowrap }
.grid { display: grid; gap: 20px 28px; margin: 16px 0;
  grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600 }
svg { width: 100%; height: auto; display: block } svg text { fill: var(--soft); font-size: 12px }
.axis { stroke: var(--rule) } .band { fill: var(--band) }
.line { fill: none; stroke-width: 1.8; stroke-linejoin: round; stroke-linecap: round }
.legend { display: flex; flex-wrap: wrap; gap: 0 14px; font-size: 13px; color: var(--soft) }
.legend i { display: inline-block; width: 12px; height: 4px; margin: 0 5px 3px 0 }
"""


class Html(str):
    """Markup that is safe as it stands."""

    __slots__ = ()


def text(value: object) -> Html:
    return value if isinstance(value, Html) else Html(escape(printable(str(value))))


def heading(title: str) -> Html:
    return Html(f"<h2>{text(title)}</h2>")


def paragraph(words: str, *, soft: bool = False) -> Html:
    return Html(f'<p class="soft">{text(words)}</p>' if soft else f"<p>{text(words)}</p>")


def verdict(words: str, *, good: bool) -> Html:
    """Green or red words, for a cell or a paragraph."""
    return Html(f'<span class="{"good" if good else "bad"}">{text(words)}</span>')


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, numbers: Iterable[int] = ()
) -> Html:
    """`numbers` are the indexes of the columns to align right."""
    right = set(numbers)

    def row(tag: str, cells: Sequence[object]) -> str:
        opening = (f"<{tag}>", f'<{tag} class="number">')
        inner = (f"{opening[i in right]}{text(cell)}</{tag}>" for i, cell in enumerate(cells))
        return f"<tr>{''.join(inner)}</tr>"

    body = "\n".join(row("td", cells) for cells in rows)
    return Html(
        f'<div class="scroll" tabindex="0"><table><thead>{row("th", header)}</thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def grid(figures: Iterable[Html]) -> Html:
    """Side by side, where the window is wide enough."""
    return Html(f'<div class="grid">{"".join(map(text, figures))}</div>')


def page(title: str, subtitle: str, parts: Iterable[Html]) -> str:
    """The whole document. Write it as UTF-8."""
    body = "\n".join(map(text, parts))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{text(title)}</title><style>{_STYLE}</style></head>'
        f"<body><main><h1>{text(title)}</h1>{paragraph(subtitle, soft=True)}\n{body}\n"
        "</main></body></html>\n"
    )
