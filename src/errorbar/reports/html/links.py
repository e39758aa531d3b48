"""Query parameters, URL construction and pagination for the HTML pages."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

from msgspec import Struct
from msgspec.structs import asdict

from errorbar.records.listings import HistoryScope


class PageQuery(Struct, frozen=True, kw_only=True):
    """The parsed query string of a page. Field names are the URL parameter names."""

    show: str = ""
    tag: str = ""
    q: str = ""
    variant: str = ""
    base: str = ""
    id: str = ""
    full: str = ""
    page: int = 1

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> PageQuery:
        texts: dict[str, Any] = {
            name: parameters[name] for name in cls.__struct_fields__ if name in parameters
        }
        page = texts.pop("page", "")
        return cls(**texts, page=int(page) if page.isdecimal() and len(page) < 10 else 1)


class SiteLayout(Struct, frozen=True, kw_only=True):
    """A server's URL prefix, and the HTML that it adds to each page."""

    url_prefix: str = ""
    """The path prefix of every page URL."""
    supports_labeling: bool = False
    menu_html: str = ""
    """Rendered HTML for the header."""
    intro_html: str = ""
    """Rendered HTML that precedes the page content."""

    def build_run_url(self, key: str) -> str:
        return f"{self.url_prefix}/runs/{key}"

    def build_case_url(self, run: str, case_id: str) -> str:
        return f"{self.build_run_url(run)}/case{_encode_query({'id': case_id})}"

    def build_history_url(self, scope: HistoryScope | None = None) -> str:
        return f"{self.url_prefix}/history" + (f"?{urlencode(scope._asdict())}" if scope else "")


class RunLinks:
    """Builds the URLs of one run's pages under `root`. `is_stored` is whether the run is in the store."""

    is_served = True

    def __init__(
        self, root: str, query: PageQuery, is_stored: bool = False, layout: SiteLayout | None = None
    ) -> None:
        self.root, self.query, self.is_stored, self.layout = root, query, is_stored, layout or SiteLayout()

    def build_url(self, page: str, /, **values: Any) -> str:
        return f"{self.root}/{page}".removesuffix("/run") + _encode_query(values)

    def build_url_with(self, page: str, name: str, value: Any) -> str:
        """Return the URL of `page` with the current query, and the parameter `name` set to `value`."""
        return self.build_url(page, **asdict(self.query) | {"page": 1, name: value})

    def build_case_url(self, case_id: str) -> str | None:
        return self.build_url("case", id=case_id, base=self.query.base, variant=self.query.variant)


class FragmentLinks(RunLinks):
    """Builds URL fragments for a single-file report, in which only some cases have a page."""

    is_served = False

    def __init__(self, anchors: Mapping[str, str]) -> None:
        super().__init__("", PageQuery())
        self._anchors = anchors

    def build_url(self, page: str, /, **values: Any) -> str:
        return f"#{page}" + _encode_query(values)

    def build_case_url(self, case_id: str) -> str | None:
        return f"#{self._anchors[case_id]}" if case_id in self._anchors else None


def _encode_query(values: Mapping[str, Any]) -> str:
    parameters = {name: value for name, value in values.items() if value and (name, value) != ("page", 1)}
    return f"?{urlencode(parameters)}" if parameters else ""


class PaginatedList[T]:
    """One page of a list. A page number past the end selects the last page."""

    def __init__(self, rows: Sequence[T], page: int, page_size: int) -> None:
        self.total, self.page_count = len(rows), max(1, -(-len(rows) // page_size))
        self.page = min(max(page, 1), self.page_count)
        self.rows = list(rows[(self.page - 1) * page_size : self.page * page_size])
        self.hidden_count = self.total - len(self.rows)
