import asyncio
import sys

import msgspec
import pytest

from errorbar.checks import CHECKS, Assertion, grade_answer
from errorbar.records.exchange import Answer, Response


class FakeJudge:
    """A judge stub that records each request, and returns or raises one fixed response."""

    def __init__(self, response):
        self.response = Response(response) if isinstance(response, str) else response
        self.requests = []

    async def __call__(self, request, read):
        self.requests.append(request)
        if isinstance(self.response, Exception):
            raise self.response
        return read(self.response)


@pytest.fixture
def make_judge():
    return FakeJudge


@pytest.fixture
def make_assertion(tmp_path, monkeypatch):
    """Return a factory that builds an assertion from a type and settings, with files in `tmp_path`."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def build_assertion(kind, **settings):
        check = msgspec.convert(settings, CHECKS.find(kind.removeprefix("not-")))
        check.setup(tmp_path)
        return Assertion(check.name or kind, check, kind.startswith("not-"))

    return build_assertion


@pytest.fixture
def grade_output():
    """Return a function that grades a string or an `Answer` with any number of assertions."""
    with asyncio.Runner() as runner:

        def run_assertions(answer, *assertions, threshold=None, ask=None):
            answer = Answer(text=answer) if isinstance(answer, str) else answer
            return runner.run(grade_answer(assertions, threshold, answer, ask))

        yield run_assertions
