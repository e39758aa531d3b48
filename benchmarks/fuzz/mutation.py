"""Mutate one value in a sample, preserving its syntax."""

import json
import random
import re
from collections.abc import Iterator
from typing import Any

from benchmarks.fuzz.samples import encode_json_lines

EDGE_CASE_TEXTS = [
    "",
    " ",
    "0",
    "-1",
    "1e999",
    "1,250",
    "nan",
    "²",
    "٣",
    "9" * 5000,
    "a\0b",
    "é",
    "\ud83d",
    "Total",
]
EDGE_CASE_TEXTS += [
    "{{ x }}",
    "{{",
    "{% if %}",
    "${X}",
    "[",
    "[1]",
    "{}",
    "(",
    "file://",
    "file://gone",
    "*",
    "x" * 300,
]
EDGE_CASE_TEXTS += [
    "file://" + "x" * 300,
    "file://a\0",
    "file://.",
    "file://**",
    "http://[",
    "#/a",
    "a{99999}" * 2,
]
EDGE_CASE_TEXTS += ["[" * 5000, "[" * 700 + "]" * 700]
EDGE_CASE_NUMBERS = [0, 1, -1, 2, 0.5, -0.5, 10**6, 2**63, 10**400, 1e308, float("inf"), float("nan")]
EDGE_CASE_STRUCTURES = [
    None,
    True,
    False,
    [],
    {},
    [None],
    [[]],
    [{}],
    ["a"],
    [1],
    {"": None},
    {"a": {"b": 1}},
]
_EDGE_CASE_VALUES = [*EDGE_CASE_TEXTS, *EDGE_CASE_NUMBERS, *EDGE_CASE_STRUCTURES]


def mutate_value(data: bytes, rng: random.Random) -> bytes | None:
    """Return `data` with one JSON value or table cell mutated, or `None` if it has neither."""
    try:
        values = [json.loads(line) for line in data.splitlines()]
    except ValueError, RecursionError:
        cells = _find_cells(data)
        return _replace_cell(data, rng.choice(cells), rng.choice(_EDGE_CASE_VALUES)) if cells else None
    if not values:
        return None
    slots = _list_slots(values)
    container, key = rng.choice(slots)
    step = rng.random()
    if step < 0.15 and container is not values:
        del container[key]
    elif step < 0.3:
        other, index = rng.choice(slots)
        value = json.loads(json.dumps(other[index]))
        if isinstance(container, list):
            container.insert(key, container[key] if step < 0.25 else value)
        else:
            container[index if isinstance(index, str) else key] = value
    else:
        alike = {str: EDGE_CASE_TEXTS, int: EDGE_CASE_NUMBERS, float: EDGE_CASE_NUMBERS}.get(
            type(container[key]), EDGE_CASE_STRUCTURES
        )
        container[key] = rng.choice(alike if step < 0.7 else _EDGE_CASE_VALUES)
    return encode_json_lines(*values)


def generate_all_mutations(data: bytes) -> Iterator[bytes]:
    """Yield `data` with each edge-case value substituted for each value in turn."""
    try:
        values = [json.loads(line) for line in data.splitlines()]
    except ValueError:
        yield from (
            _replace_cell(data, cell, value) for cell in _find_cells(data) for value in _EDGE_CASE_VALUES
        )
        return
    for container, key in _list_slots(values):
        original = container[key]
        for container[key] in _EDGE_CASE_VALUES:
            yield encode_json_lines(*values)
        container[key] = original


def _list_slots(root: list[Any]) -> list[tuple[Any, Any]]:
    slots, containers = [], [root]
    for container in containers:
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            slots.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    return slots


def _find_cells(data: bytes) -> list[re.Match[bytes]]:
    """Return the table cells and quoted strings in `data`. A zip archive has none."""
    return [] if data.startswith(b"PK") else list(re.finditer(rb'[^,\n"]+', data))


def _replace_cell(data: bytes, cell: re.Match[bytes], value: object) -> bytes:
    return data[: cell.start()] + str(value).encode(errors="surrogatepass") + data[cell.end() :]
