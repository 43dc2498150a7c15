"""Prints every public Rust item with its signature, from the pages that `cargo doc` wrote to a folder."""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The pages list these traits too, but they are unstable or follow from private details.
UNPROMISED = re.compile(
    r"\b(Drop|Freeze|RefUnwindSafe|StructuralPartialEq|Unpin|UnsafeUnpin|UnwindSafe) for "
)


def text(markup: str) -> str:
    """The code in `markup`, on one line and without comments."""
    markup = re.sub(r"<summary.*?</summary>|</?span[^>]*>", "", markup).replace("</div>", " ")
    code = html.unescape(re.sub("<[^>]*>", "", re.sub('<div class="where">', " ", markup)))
    code = " ".join(re.sub(r"//.*|/\*.*?\*/", "", code).split())
    return code.replace("( ", "(").replace(", )", ")").replace(", }", " }").removesuffix(",")


def signatures(page: str, is_trait: bool) -> Iterator[str]:
    page = page.split('id="blanket-implementations"')[0]
    declaration = text(re.findall(r'<pre class="rust item-decl">(.*?)</pre>', page, re.DOTALL)[0])
    if is_trait:
        head, members = declaration.removesuffix("}").split("{", 1)
        yield head.strip()
        yield from sorted(member.strip() for member in re.findall(r".*?(?:;|\{ \.\.\. \})", members))
    else:
        yield re.sub(r" \{ \}$|\(\);$", "", declaration)
    sections = r'<section id="[^"]*" class="([^"]*)">.*?class="code-header">(.*?)</h[34]>'
    found = {
        text(header)
        for kind, header in re.findall(sections, page, re.DOTALL)
        if (
            " for " in text(header)
            if kind == "impl"
            else kind in ("method", "associatedconstant") and not is_trait
        )
    }
    yield from sorted(line for line in found if not UNPROMISED.search(line) and "!S" not in line)


def main(folder: Path) -> None:
    for export in re.findall(r'<dt id="reexport.*?</dt>', (folder / "index.html").read_text()):
        print(text(export))
    items = re.findall(r'<li><a href="([^"#]*\.html)">([^<]*)</a>', (folder / "all.html").read_text())
    for file, name in sorted(items, key=lambda item: item[1]):
        print(f"\n{name}")
        for line in signatures((folder / file).read_text(), is_trait="trait." in file):
            print(f"    {line}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
