import os
import subprocess
import sys

import pytest

from errorbar.user_code.closure_fingerprint import digest_callable

SOURCE = """
import functools, re, threading, decimal
import numpy as np
LIMIT, WORDS, SEEN, CACHE, LOCK = 5, {"a", "b", "c"}, [], {}, threading.Lock()
PATTERN, PRICE, TABLE = re.compile("x+"), decimal.Decimal("1.5"), np.arange(2000)

@functools.cache
def helper(text):
    return text.lower()

class Near:
    def __init__(self, width):
        self.width, self.calls = width, 0
    def __call__(self, text):
        self.calls += 1
        return len(text) < self.width

def make(floor, near):
    def check(text, extra=2):
        SEEN.append(text)
        CACHE[text] = 1
        print(LOCK, PATTERN, PRICE, TABLE)
        return near(text), floor < LIMIT, helper(text) in WORDS, text in {"p", "q"}
    return check

check = functools.partial(make(1, Near(9)), extra=3)
"""


def define_check(source):
    """Execute `source` as a REPL would, with no source file, and return its `check` function."""
    namespace = {"__name__": "repl"}
    exec(source, namespace)
    return namespace["check"]


@pytest.mark.parametrize(
    "edit",
    [
        ("= 5,", "= 6,"),
        ('"c"', '"d"'),
        ("x+", "x*"),
        ("1.5", "1.6"),
        ("np.arange(2000)", "np.where(np.arange(2000) == 999, 0, np.arange(2000))"),
        ("lower", "upper"),
        ("< self.width", "<= self.width"),
        ("make(1,", "make(0,"),
        ("Near(9)", "Near(8)"),
        ("extra=3", "extra=4"),
        ("floor < LIMIT", "floor > LIMIT"),
        ('"q"', '"r"'),
    ],
)
def test_digest_changes_with_code_or_captured_value(edit):
    assert digest_callable(define_check(SOURCE)) != digest_callable(define_check(SOURCE.replace(*edit)))


def test_digest_ignores_calls_and_line_numbers():
    check = define_check("\n\n# moved\n" + SOURCE)
    check("text")
    assert digest_callable(check) == digest_callable(define_check(SOURCE))


def test_digest_is_independent_of_hash_seed():
    code = f"{SOURCE}\nfrom errorbar.user_code.closure_fingerprint import digest_callable as callable_digest"
    code += "\nprint(callable_digest(check))"
    digests = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(digests) == 1


def test_digest_distinguishes_lambdas_on_one_line():
    first, second, third = lambda answer: 1, lambda answer: 2, lambda answer: 1
    assert digest_callable(first) == digest_callable(third) != digest_callable(second)


def test_digest_uses_loaded_code_when_source_file_changes(tmp_path):
    file = tmp_path / "checks.py"
    file.write_text("def check(answer): return 2")
    old, new = (define_check(compile(f"def check(answer): return {n}", file, "exec")) for n in (1, 2))
    assert digest_callable(old) != digest_callable(new)


STATEFUL_SOURCE = """
LOG, OPTIONS = [], {"calls": 0, "floor": 1}

def note(text):
    LOG.append(text)
    OPTIONS["calls"] += 1

class Judge:
    def __init__(self, width):
        self.width, self.calls, self.seen = width, 0, {}
    def update(self, width):
        self.width = width
    def count(self, text):
        self.calls += 1
        self.last = self.seen[text] = text
    def grade(self, text):
        self.count(text)
        return len(text) < self.width

JUDGE, PANEL = Judge(9), [Judge(7)]

def check(text):
    note(text)
    {}.update(a=1)
    return JUDGE.grade(text), [one.grade(text) for one in PANEL], len(LOG) > OPTIONS["floor"]
"""


def test_digest_ignores_state_mutated_by_called_code():
    check = define_check(STATEFUL_SOURCE)
    before = digest_callable(check)
    check("text")
    assert digest_callable(check) == before


@pytest.mark.parametrize("edit", [("Judge(9)", "Judge(8)"), ("Judge(7)", "Judge(6)"), ('r": 1', 'r": 2')])
def test_digest_changes_with_constant_stored_next_to_mutable_state(edit):
    assert digest_callable(define_check(STATEFUL_SOURCE)) != digest_callable(
        define_check(STATEFUL_SOURCE.replace(*edit))
    )
