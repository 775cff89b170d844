"""The API of Rust crates, from rustdoc's pages."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

VERSION = "1.95"
REEXPORTED = re.compile(r"prometheus_client|\.b?f16\.")
# The other auto traits follow from private fields, and are not promised.
UNPROMISED = re.compile(r"!| (Freeze|RefUnwindSafe|UnwindSafe|Unpin|UnsafeUnpin|Structural\w+) ")


def texts(pattern: str, page: str) -> Iterator[str]:
    for markup in re.findall(pattern, page, re.S):
        markup = re.sub(r"<summary.*?</summary>|ⓘ", "", markup).replace("<div", " <div")
        text = " ".join(html.unescape(re.sub("<.*?>", "", markup)).split())
        yield text.replace("( ", "(").replace(", )", ")")


def trait_lines(declaration: str, page: str) -> Iterator[str]:
    """Each member has a line of its own, so that the trait can gain provided ones."""
    head = declaration.partition(" {")[0]
    yield head
    if 'id="dyn-compatibility"' not in page:
        yield "dyn compatible"
    for section in re.split(r"(?=<h2 )", page):
        if kind := re.match(r'<h2 id="(required|provided)-', section):
            for member in texts(r'<h4 class="code-header">(.*?)</h4>', section):
                yield member
                # No program implements a sealed trait.
                if kind[1] == "required" and "Sealed" not in head:
                    yield "requires " + re.findall(r"(?:fn|type|const) (\w+)", member)[0]


def lines(page: str) -> Iterator[str]:
    page = page.partition('id="blanket-implementations"')[0]
    own, _, traits = re.sub('id="(trait|synthetic)-implementations"', "\0", page).partition("\0")
    # An alias's page also declares what it stands for.
    for declaration in list(texts(r'<pre class="rust item-decl">(.*?)</pre>', own))[:1]:
        if declaration.startswith("pub const MAX_"):
            yield declaration.partition(" =")[0]
        elif re.match(r"pub (unsafe )?trait ", declaration):
            yield from trait_lines(declaration, own)
        elif "non_exhaustive]" in declaration.partition("{")[0]:
            # Its members have lines of their own, so that it can grow.
            yield declaration.partition(" {")[0]
            yield from texts(r'<span id="structfield\..*?(<code>.*?</code>)', own)
            for variant, field in re.findall(r'id="variant\.(\w+)\.field\.(\w+)"', own):
                code = texts(rf'id="variant\.{variant}\.field\.{field}".*?<code>(.*?)</code>', own)
                yield f"{variant} {{ {next(code)} }}"
            yield from texts(r'<section id="variant\..*?<h3 class="code-header">(.*?)</h3>', own)
        else:
            yield declaration
    yield from (it for it in texts(r'<h4 class="code-header">(.*?)</h4>', own) if it[:4] == "pub ")
    implemented = texts(r'<h3 class="code-header">(.*?)</h3>', traits)
    yield from (it for it in implemented if not UNPROMISED.search(it))


def is_readable(docs: Path) -> bool:
    """Whether no crate's page is from another version of rustdoc, which prints items otherwise."""
    pages = docs.glob("*/index.html")
    versions = (
        re.findall(r'data-rustdoc-version="(\d+\.\d+)', it.read_text("utf-8")) for it in pages
    )
    return all(found in ([], [VERSION]) for found in versions)


def reexports(crate: str, docs: Path) -> Iterator[str]:
    """Those that have no page here, such as a whole crate."""
    for path in (docs / crate).rglob("index.html"):
        module = "::".join(path.relative_to(docs).parent.parts)
        if not REEXPORTED.search(module):
            for name in re.findall(r'id="reexport\.(\w+)"', path.read_text(encoding="utf-8")):
                yield f"{module}::{name}: re-exported"


def surface(crates: list[str], docs: Path) -> set[str]:
    return {line for crate in crates for line in reexports(crate, docs)} | {
        f"{'::'.join(path.relative_to(docs).parent.parts)}::{path.name.split('.')[1]}: {line}"
        for crate in crates
        for path in (docs / crate).rglob("*.*.html")
        if not REEXPORTED.search(path.relative_to(docs).as_posix())
        for line in lines(path.read_text(encoding="utf-8"))
    }
