"""Extract code from the Markdown documentation."""

from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [str(page.relative_to(ROOT)) for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]


@cache
def _parse_tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def find_code_blocks(page, *languages):
    """Return the language and text of each code block in `page`. An indented block has an empty language."""
    code_blocks = [
        (token.info, token.content) for token in _parse_tokens(page) if token.type in ("fence", "code_block")
    ]
    return [(language, text) for language, text in code_blocks if not languages or language in languages]


def find_code_spans(page):
    """Return the text of each inline code span in `page`."""
    children = (child for token in _parse_tokens(page) for child in token.children or ())
    return [child.content for child in children if child.type == "code_inline"]
