"""The pieces of a page that needs no network. Text is escaped unless it is marked as Html."""

from collections.abc import Iterable
from html import escape
from urllib.parse import quote

STYLE = """
:root { color-scheme: light dark; --ink: #1d2329; --faint: #66707a; --line: #dde1e6; --paper: #fff; --main: #1565c0;
        --other: #c25e00; --good: #1b7a3d; --harm: #b3261e }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ec; --faint: #9aa4ae; --line: #333a42; --paper: #15191d;
        --main: #6db3ff; --other: #ffab5e; --good: #6fd391; --harm: #ff8a80 } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1240px;
       margin: 24px auto; padding: 0 20px; overflow-wrap: break-word }
h1 { margin: 0; font-size: 24px }
h2 { margin: 28px 0 6px; font-size: 18px }
h3 { margin: 16px 0 4px; font-size: 15px }
.faint { color: var(--faint) }
.lines { white-space: pre-line }
.lead { font-size: 18px }
.settings { columns: 340px; overflow-wrap: anywhere }
.settings div { break-inside: avoid; padding: 3px 0; border-bottom: 1px solid var(--line) }

.verdict { font-size: 17px; margin: 16px 0; padding: 2px 14px; border-left: 4px solid var(--tone, var(--faint)) }
.verdict h2 { margin: 0; font-size: 20px; color: var(--tone, var(--ink)) }
.verdict p { margin: 4px 0 }
.good { --tone: var(--good) }
.mixed { --tone: var(--other); border: 2px dashed var(--tone); padding: 8px 14px }
.harmful { --tone: var(--harm); border: 4px solid var(--tone); padding: 0 14px 6px }
.harmful h2 { margin: 0 -14px 8px; padding: 6px 14px 10px; color: var(--paper); background: var(--tone) }

.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: 18px 26px }
figure { margin: 0; display: flex; flex-direction: column }
svg { margin-top: auto }
figcaption { font-weight: 600 }
figcaption span { display: inline-block; font-weight: 400; font-size: 13px; margin-left: 10px; color: var(--faint) }
figcaption span::before { content: ""; display: inline-block; width: 18px; margin: 0 4px 4px 0;
       border-top: 3px solid var(--colour) }
figcaption .other::before { border-top-style: dashed }
.main, .bars { --colour: var(--main) }
.other { --colour: var(--other) }
polyline, .bars { fill: none; stroke: var(--colour); stroke-width: 2.2 }
polyline.other { stroke-dasharray: 7 4 }
circle, polygon { fill: var(--colour) }
polygon { opacity: 0.2; stroke: var(--colour); stroke-width: 2 }
.grid { stroke: var(--line) }
.zero { stroke: var(--ink) }
.mark { stroke: var(--ink); stroke-dasharray: 2 4 }
.harm { fill: var(--harm); opacity: 0.1 }
text { fill: var(--faint); font-size: 16px; text-anchor: middle }
text.y { text-anchor: end }
text.note { fill: var(--ink); text-anchor: start; paint-order: stroke; stroke: var(--paper); stroke-width: 5 }
text.note.y { text-anchor: end }

table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { text-align: left; padding: 4px 22px 4px 0; border-bottom: 1px solid var(--line) }
audio { display: block; height: 34px }
.players { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(270px, 100%), 1fr)); gap: 8px 16px }
.players audio { width: 100% }
/* In a narrow window each row becomes a card, with the headings beside the values. */
@media (max-width: 860px) {
  tbody, td { display: block }
  tr { display: flex; flex-wrap: wrap; gap: 2px 14px; padding: 6px 0; border-bottom: 1px solid var(--line) }
  tr:first-child, td:empty { display: none }
  td { padding: 0; border: 0; overflow-wrap: anywhere }
  td:first-child { font-weight: 600 }
  td + td[data-heading]::before { content: attr(data-heading) " "; color: var(--faint) }
  td:has(audio), audio { width: 100% }
}
"""


class Html(str):
    """Markup that is ready for the page."""


# One player at a time. Differences are easiest to hear when the same piece goes on from the same moment.
SWITCHING = """<script>
const moments = new Map();
let current;
document.addEventListener("play", async ({ target }) => {
  if (target === current) return;
  if (current?.readyState) moments.set(current.dataset.piece, current.ended ? 0 : current.currentTime);
  current?.pause();
  current = target;
  // A plain web server cannot seek, but a file that was fetched whole can.
  if (target.src.startsWith("http")) {
    target.pause();
    target.src = URL.createObjectURL(await (await fetch(target.src)).blob());
    if (target !== current) return;
  }
  target.currentTime = moments.get(target.dataset.piece) ?? target.currentTime;
  target.play();
}, true);
</script>"""
# For a page that is still being rewritten. It waits while someone listens.
RELOADING = Html("""<script>
let timer;
function reloadLater() {
  clearTimeout(timer);
  timer = setTimeout(() => location.reload(), 30000);
}
document.addEventListener("timeupdate", reloadLater, true);
reloadLater();
</script>""")


def joined(parts: Iterable[object]) -> Html:
    return Html("\n".join(part if isinstance(part, Html) else escape(str(part)) for part in parts))


def element(tag: str, content: object, css_class: str = "") -> Html:
    opening = f'{tag} class="{css_class}"' if css_class else tag
    return Html(f"<{opening}>{joined([content])}</{tag}>")


def cell(heading: str, content: object) -> Html:
    return Html(f'<td data-heading="{escape(heading)}">{joined([content])}</td>')


def table(headings: list[str], rows: Iterable[Iterable[object]]) -> Html:
    lines = [joined(element("th", heading) for heading in headings)]
    lines += [joined(cell(heading, content) for heading, content in zip(headings, row, strict=True)) for row in rows]
    return element("table", joined(element("tr", line) for line in lines))


def player(relative_path: str, name: str, piece: str = "") -> Html:
    """name: what a screen reader calls it. piece: the same for all versions of one piece of music."""
    attributes = f'aria-label="{escape(name)}" data-piece="{escape(piece)}" src="{quote(relative_path)}"'
    return Html(f'<audio controls preload="none" {attributes}></audio>')


def document(title: str, parts: Iterable[Html]) -> str:
    body = joined(parts)
    script = SWITCHING if "<audio" in body else ""
    page = (
        '<!DOCTYPE html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">\n'
        f'{element("title", title)}<link rel="icon" href="data:,"><style>{STYLE}</style>\n'
        f"{body}\n{script}</html>\n"
    )
    # On Linux a folder's name need not be valid Unicode.
    return page.encode("utf-8", "replace").decode()
