#!/usr/bin/env python3
"""Holds the Rust API in rustdoc's pages to api.txt, in which no line may go or change.

Usage: api.py DOC_DIRECTORY [--update]
"""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

LISTING = Path(__file__).with_name("api.txt")
CRATES = ["moeity", "moeity_formats"]
REEXPORTED = re.compile(r"prometheus_client|\.b?f16\.")
# The other auto traits follow from private fields, and are not promised.
UNPROMISED = re.compile(r"!| (Freeze|RefUnwindSafe|UnwindSafe|Unpin|UnsafeUnpin|Structural\w+) ")


def texts(pattern: str, page: str) -> Iterator[str]:
    for markup in re.findall(pattern, page, re.S):
        markup = re.sub(r"<summary.*?</summary>|ⓘ", "", markup).replace("<div", " <div")
        text = " ".join(html.unescape(re.sub("<.*?>", "", markup)).split())
        yield text.replace("( ", "(").replace(", )", ")")


def lines(page: str) -> Iterator[str]:
    page = page.partition('id="blanket-implementations"')[0]
    own, _, traits = re.sub('id="(trait|synthetic)-implementations"', "\0", page).partition("\0")
    # An alias's page also declares what it stands for.
    for declaration in list(texts(r'<pre class="rust item-decl">(.*?)</pre>', own))[:1]:
        if declaration.startswith("pub const MAX_"):
            yield declaration.partition(" =")[0]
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


def surface(docs: Path) -> set[str]:
    return {
        f"{'::'.join(path.relative_to(docs).parent.parts)}::{path.name.split('.')[1]}: {line}"
        for crate in CRATES
        for path in (docs / crate).rglob("*.*.html")
        if not REEXPORTED.search(path.relative_to(docs).as_posix())
        for line in lines(path.read_text(encoding="utf-8"))
    }


def main() -> int:
    found = surface(Path(sys.argv[1]))
    if sys.argv[2:] == ["--update"]:
        LISTING.write_text("".join(f"{line}\n" for line in sorted(found)), encoding="utf-8")
    promised = set(LISTING.read_text(encoding="utf-8").splitlines())
    for line in sorted(found - promised):
        print(f"new, for --update to list: {line}")
    for line in sorted(promised - found):
        print(f"gone or changed, which breaks programs: {line}")
    return int(not promised <= found)


if __name__ == "__main__":
    sys.exit(main())
