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
.progress { font-size: 22px; font-weight: 600; margin: 12px 0 4px }
progress { width: 100%; height: 18px; accent-color: var(--main) }
progress + p { margin-top: 2px }
code { display: block; padding: 5px 10px; font-size: 13px; white-space: pre-wrap; overflow-wrap: anywhere;
       background: color-mix(in srgb, var(--line) 45%, var(--paper)); border-radius: 4px; user-select: all }
.settings { columns: 340px; overflow-wrap: anywhere }
.settings div { break-inside: avoid; padding: 3px 0; border-bottom: 1px solid var(--line) }

.verdict { font-size: 17px; margin: 16px 0; padding: 2px 14px; border-left: 4px solid var(--tone, var(--faint)) }
.verdict h2 { margin: 0; font-size: 20px; color: var(--tone, var(--ink)) }
.verdict p { margin: 4px 0 }
.verdict .advice { font-size: 15px; margin: 2px 0 }
.verdict .next { margin-top: 10px }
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
figcaption .harm::before { border-top: 12px solid var(--harm); opacity: 0.2; margin-bottom: -1px }
.main, .bars { --colour: var(--main) }
.other { --colour: var(--other) }
polyline, .bars { fill: none; stroke: var(--colour); stroke-width: 2.2 }
polyline.other { stroke-dasharray: 7 4 }
circle, polygon { fill: var(--colour) }
polygon { opacity: 0.2; stroke: var(--colour); stroke-width: 2 }
.grid { stroke: var(--line) }
.zero { stroke: var(--ink) }
.mark { stroke: var(--ink); stroke-dasharray: 2 4 }
path.harm { fill: var(--harm); opacity: 0.1 }
text { fill: var(--faint); font-size: 16px; text-anchor: middle }
text.y { text-anchor: end }
text.note { fill: var(--ink) }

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
const moments = new Map(Object.entries(JSON.parse(sessionStorage.moments ?? "{}")));
const sought = new Set();
let current;
function noteMoment() {
  if (current?.readyState) moments.set(current.dataset.piece, current.ended ? 0 : current.currentTime);
}
// Whoever moves an idle player wants to hear that place, and not the other player's.
document.addEventListener("seeking", ({ target }) => {
  if (target !== current && target.dataset.restored != target.currentTime) sought.add(target);
}, true);
document.addEventListener("play", async ({ target }) => {
  if (target === current) return;
  noteMoment();
  current?.pause();
  current = target;
  const moment = sought.delete(target) ? target.currentTime : moments.get(target.dataset.piece) ?? target.currentTime;
  // A plain web server cannot seek, but a file that was fetched whole can.
  if (target.src.startsWith("http")) {
    target.pause();
    target.src = URL.createObjectURL(await (await fetch(target.src)).blob());
    if (target !== current) return;
    target.play();
  }
  target.currentTime = moment;
}, true);
addEventListener("pagehide", () => {
  noteMoment();
  sessionStorage.moments = JSON.stringify(Object.fromEntries(moments));
});
</script>"""
# Any run may be resumed or replaced, so a report always reloads. It waits while someone listens or selects a command,
# and keeps the open sections and the players' positions.
RELOADING = Html("""<script>
const players = [...document.querySelectorAll("audio")];
const sections = [...document.querySelectorAll("details")];
const files = new Map(players.map(player => [player, player.getAttribute("src")]));
const nameOf = section => section.querySelector("audio").dataset.piece;
const kept = JSON.parse(sessionStorage.kept ?? '{"open": [], "positions": {}}');
for (const section of sections) section.open = kept.open.includes(nameOf(section));
for (const player of players) {
  const position = kept.positions[files.get(player)];
  if (position) {
    player.preload = "metadata";
    player.currentTime = player.dataset.restored = position;
  }
}
addEventListener("pagehide", () => {
  const positions = Object.fromEntries(players.map(player => [files.get(player), player.currentTime]));
  sessionStorage.kept = JSON.stringify({ open: sections.filter(section => section.open).map(nameOf), positions });
});
// A preview that is gone has been replaced by that of a better save.
document.addEventListener("error", ({ target }) => target.preload === "none" && location.reload(), true);
setInterval(() => {
  if (players.every(player => player.paused) && getSelection().isCollapsed) location.reload();
}, 30000);
</script>""")


def joined(parts: Iterable[object]) -> Html:
    return Html("\n".join(part if isinstance(part, Html) else escape(str(part)) for part in parts))


def element(tag: str, content: object, css_class: str = "") -> Html:
    opening = f'{tag} class="{css_class}"' if css_class else tag
    return Html(f"<{opening}>{joined([content])}</{tag}>")


def command(line: str) -> Html:
    """Return a command that one click selects. The name of its shell, on a line before it, stays outside."""
    shell, _, words = line.partition("\n") if line.startswith("In PowerShell:") else ("", "", line)
    return joined([shell, element("code", words)])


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
