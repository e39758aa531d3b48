"""Render templates into a document that loads no resource and runs only its own script."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import minijinja

from errorbar.analysis.formatting import format_count, format_percent
from errorbar.escaping import escape_controls
from errorbar.reports.document import LabeledValue, format_single_line
from errorbar.reports.html.links import SiteLayout
from errorbar.templates import format_as_text
from errorbar.truncation import truncate_text


def _read_template(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _build_csp_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_STYLE = "".join(map(_read_template, ("style.css", "history.css", "label.css", "team/team.css")))
_SCRIPT = "".join(map(_read_template, ("script.js", "label.js")))

CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src {_build_csp_hash(_STYLE)}; script-src {_build_csp_hash(_SCRIPT)}; "
    "img-src data:; base-uri 'none'; form-action 'self'"
)


def truncate_value(value: Any, max_length: int | None) -> str:
    text = format_as_text(value)
    if max_length is None:
        return text
    return truncate_text(
        text, max_length, f"… [{format_count(len(text) - max_length, 'more character')} left out]"
    )


_FILTERS: dict[str, Any] = {
    "truncate_value": truncate_value,
    "single_line": format_single_line,
    "format_count": format_count,
    "format_percent": format_percent,
    "format_number": "{:,}".format,
}
_ENVIRONMENT = minijinja.Environment(
    loader=_read_template,
    filters=_FILTERS,
    tests={"labeled_value": lambda part: isinstance(part, LabeledValue)},
    undefined_behavior="strict",
    auto_escape_callback=lambda name: "html",
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_html_template(template: str, /, **context: Any) -> str:
    return _ENVIRONMENT.render_template(f"{template}.html", **context)


def render_html_document(
    title: str,
    pages: Mapping[str, str],
    tabs: Sequence[tuple[str, str]] = (),
    *,
    current: str = "",
    layout: SiteLayout | None = None,
) -> str:
    """Render a complete HTML document.

    `pages` maps anchors to rendered HTML, and `tabs` holds labels and URLs. If `layout` is `None`, the
    document is a standalone file.
    """
    html = render_html_template(
        "document",
        title=title,
        pages=list(pages.items()),
        tabs=tabs,
        current=current,
        layout=layout,
        policy=CONTENT_SECURITY_POLICY,
        style=_STYLE,
        script=_SCRIPT,
    )
    return escape_controls(html) + "\n"
