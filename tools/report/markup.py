"""The pieces of a page that needs no network. Text is escaped unless it is marked as Html."""

from collections.abc import Iterable
from html import escape
from urllib.parse import quote

STYLE = """
:root { color-scheme: light dark; --ink: #1d2329; --faint: #66707a; --line: #dde1e6; --paper: #fff; --main: #1565c0;
        --other: #c25e00; --raw: #a9c7ea }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ec; --faint: #9aa4ae; --line: #333a42; --paper: #15191d;
        --main: #6db3ff; --other: #ffab5e; --raw: #33506f } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1240px;
       margin: 24px auto; padding: 0 20px; overflow-wrap: break-word }
h1 { margin: 0; font-size: 24px }
h2 { margin: 28px 0 6px; font-size: 18px }
.faint { color: var(--faint) }
.lines { white-space: pre-line }
.verdict { font-size: 18px; border-left: 4px solid var(--main); padding: 4px 14px; white-space: pre-line }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(340px, 100%), 1fr)); gap: 18px 26px }
figure { margin: 0 }
figcaption { font-weight: 600 }
figcaption span { display: inline-block; font-weight: 400; font-size: 13px; margin-left: 10px; color: var(--faint) }
figcaption span::before { content: ""; display: inline-block; width: 12px; margin: 0 4px 4px 0;
       border-top: 3px solid var(--colour) }
.main, .bars { --colour: var(--main) }
.other { --colour: var(--other) }
.raw, .band { --colour: var(--raw) }
polyline, .bars { fill: none; stroke: var(--colour); stroke-width: 2.2 }
polyline.raw { stroke-width: 1 }
circle, polygon { fill: var(--colour) }
polygon { opacity: 0.5 }
.grid { stroke: var(--line) }
text { fill: var(--faint); font-size: 14px; text-anchor: middle }
text.y { text-anchor: end }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { text-align: left; padding: 4px 22px 4px 0; border-bottom: 1px solid var(--line) }
audio { display: block; height: 34px }
"""


class Html(str):
    """Markup that is ready for the page."""


def joined(parts: Iterable[object]) -> Html:
    return Html("\n".join(part if isinstance(part, Html) else escape(str(part)) for part in parts))


def element(tag: str, content: object, css_class: str = "") -> Html:
    opening = f'{tag} class="{css_class}"' if css_class else tag
    return Html(f"<{opening}>{joined([content])}</{tag}>")


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Html:
    lines = [joined(element("th", heading) for heading in headings)]
    lines += [joined(element("td", cell) for cell in row) for row in rows]
    return element("table", joined(element("tr", line) for line in lines))


def player(relative_path: str) -> Html:
    return Html(f'<audio controls preload="none" src="{quote(relative_path)}"></audio>')


def document(title: str, parts: Iterable[Html]) -> str:
    page = (
        '<!DOCTYPE html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">\n'
        f'{element("title", title)}<link rel="icon" href="data:,"><style>{STYLE}</style>\n'
        f"{joined(parts)}\n</html>\n"
    )
    # On Linux a folder's name need not be valid Unicode.
    return page.encode("utf-8", "replace").decode()
