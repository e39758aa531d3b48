"""Read JUnit XML: one report, or a directory with a report per class."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from msgspec import Struct

from errorbar.importers.base import Reader, ReadOptions, ResultSource
from errorbar.importers.run_builder import RunBuilder
from errorbar.importers.scores import build_result
from errorbar.parsing.location import SourceLocation
from errorbar.records.run import Run, TrialResult

_ROOT_TAGS = ("testsuites", "testsuite")
_PYTEST_ATTRIBUTES = ("name", "errors", "failures", "skipped", "tests", "time")
_COUNT = re.compile(r"\d{1,18}")
# pytest-repeat adds "step-count" as a test's last parameter.
_REPEAT = re.compile(r"([^\[]*)\[(?:(.*)-)?([1-9]\d{0,4})-([1-9]\d{0,4})\]", re.DOTALL)


class _JUnitTest(Struct):
    file: Path
    suite: str
    name: str
    fields: dict[str, str]
    attempts: list[TrialResult]
    """The result of each attempt. Empty if the test was skipped."""
    skip_reason: str = ""
    is_class_level_error: bool = False


class JUnitReader(Reader):
    def recognises(self, source: ResultSource) -> bool:
        return source.kind == "xml" or (source.kind == "folder" and any(source.path.glob("*.xml")))

    def read(self, source: ResultSource, options: ReadOptions) -> Run:
        builder = RunBuilder(source.path, "JUnit", options)
        files = [source] if source.kind == "xml" else map(ResultSource, sorted(source.path.glob("*.xml")))
        roots = {file.path: root for file in files if (root := _parse_xml(file)).tag in _ROOT_TAGS}
        if not roots:
            raise source.location.make_error(
                "this XML is not a JUnit report: it has no <testsuite> at the top."
            )
        tests = _join_nested_reruns(
            [test for path, root in roots.items() for test in _read_tests(path, root, builder)]
        )
        _record_setup_errors(tests, builder)
        _disambiguate_names(tests, builder)
        builder.select_metric(["pass"], "pass")
        # Reruns stop at a pass, so counting them would bias the pass rate upward.
        if rerun := sum(len(test.attempts) > 1 for test in tests):
            builder.notes.append(
                f"{rerun:,} of the tests ran again after failing. Only first attempts count."
            )
        system = builder.get_or_add_system(builder.name)
        repeats = _find_repeats(tests)
        if repeats:
            builder.notes.append("Test ids that end in [step-count] are read as repeats of one test.")
        skipped = {repeats[test.name][0] for test in tests if test.name in repeats and not test.attempts}
        for test in sorted(tests, key=lambda test: repeats.get(test.name, ("", 0))[1]):
            if not test.attempts:
                builder.excluded_counts[test.skip_reason] += 1
                continue
            name, _, count = repeats.get(test.name, (test.name, 0, 1))
            case_index = builder.add_case_from_fields(name, None, test.fields)
            builder.set_planned_trials(system, [case_index], 1 if name in skipped else count)
            builder.add_trial(system, case_index, test.attempts[0])
        if final_outcomes := [test.attempts[-1].outcome == "pass" for test in tests if test.attempts]:
            explanation = "the report counts each test's last attempt, and an error as not passed"
            builder.record_reported_metric(
                builder.name, "tests passed", sum(final_outcomes) / len(final_outcomes), explanation
            )
        suite = next(next(iter(roots.values())).iter("testsuite"), None)
        return builder.build_run(None, None if suite is None else suite.get("timestamp"), files=roots)


def _parse_xml(source: ResultSource) -> Element:
    builder = TreeBuilder()
    parser = expat.ParserCreate()

    def reject_doctype(*_: object) -> NoReturn:
        location = SourceLocation(source.path, parser.CurrentLineNumber)
        raise location.make_error(
            "the XML has a DOCTYPE, which can define entities. A JUnit report needs none."
        )

    parser.StartDoctypeDeclHandler = reject_doctype
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.buffer_text = True
    try:
        with source.path.open("rb") as file:
            parser.ParseFile(file)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise SourceLocation(source.path, parser.CurrentLineNumber).make_error(
            f"the XML is truncated or malformed ({error})."
        ) from None
    return builder.close()


def _read_tests(path: Path, root: Element, builder: RunBuilder) -> Iterator[_JUnitTest]:
    for suite in (element for element in root.iter() if element.tag in _ROOT_TAGS):
        name, elements = suite.get("name", ""), suite.findall("testcase")
        is_leaf_suite = suite.tag == "testsuite" and suite.find("testsuite") is None
        reported_count = (
            int(suite.attrib["tests"]) if is_leaf_suite and _COUNT.fullmatch(suite.get("tests", "")) else None
        )
        if _is_pytest_suite(root, suite) or _has_uncounted_reruns(elements, reported_count):
            yield from _read_pytest_tests(path, name, elements, reported_count)
            continue
        if reported_count and reported_count > len(elements):
            builder.incomplete_reasons.append(
                f"{path.name} counts {reported_count:,} tests, and lists {len(elements):,}."
            )
        yield from _join_listed_reruns([_parse_test(path, name, element) for element in elements])


def _is_pytest_suite(root: Element, suite: Element) -> bool:
    """Return whether pytest wrote `suite`.

    `junit_suite_name` renames the suite, but changes neither the root's name nor the attribute order.
    """
    attributes = tuple(suite.attrib)
    has_pytest_attributes = attributes[: len(_PYTEST_ATTRIBUTES)] == _PYTEST_ATTRIBUTES
    return has_pytest_attributes or suite.get("name") == "pytest" or root.get("name") == "pytest tests"


def _has_uncounted_reruns(elements: list[Element], reported_count: int | None) -> bool:
    """Return whether `elements` has attempts with no outcome that `reported_count` does not include."""
    if reported_count is None or reported_count >= len(elements):
        return False
    listings = _group_by_name(elements).values()
    has_surefire_reruns = any(
        child.tag.startswith(("flaky", "rerun")) for element in elements for child in element
    )
    return len(listings) <= reported_count and not has_surefire_reruns and _has_no_earlier_failures(listings)


def _has_selective_reruns(elements: list[Element]) -> bool:
    """Return whether only some tests are repeated, each directly after an element with no failure."""
    listings = _group_by_name(elements).values()
    are_adjacent = len(list(itertools.groupby(map(_get_test_name, elements)))) == len(listings)
    return are_adjacent and len(set(map(len, listings))) > 1 and _has_no_earlier_failures(listings)


def _group_by_name(elements: list[Element]) -> dict[str, list[Element]]:
    listings: dict[str, list[Element]] = {}
    for element in elements:
        listings.setdefault(_get_test_name(element), []).append(element)
    return listings


def _has_no_earlier_failures(listings: Iterable[list[Element]]) -> bool:
    earlier = [
        element for listed in listings for element in listed[:-1] if not _is_teardown_error(listed[-1])
    ]
    return all(element.find("failure") is None for element in earlier)


def _read_pytest_tests(
    path: Path, suite: str, elements: list[Element], reported_count: int | None
) -> list[_JUnitTest]:
    """Parse a pytest suite's `elements`, merging teardown errors and reruns.

    pytest counts subtests without listing them, so a higher `reported_count` does not imply missing tests.
    """
    # A test that fails and then raises an error in teardown is listed twice.
    failed = {_get_test_name(element) for element in elements if element.find("failure") is not None}
    elements = [
        element
        for element in elements
        if not (_is_teardown_error(element) and _get_test_name(element) in failed)
    ]
    tests = [_parse_test(path, suite, element) for element in elements]
    # A test that passes and then raises an error in teardown is counted twice.
    expected_count = len(elements) + sum(map(_is_teardown_error, elements))
    # The count can match despite reruns: subtests add to it, and tools that merge reports recompute it.
    has_reruns = reported_count not in (None, expected_count) or _has_selective_reruns(elements)
    return _join_pytest_reruns(tests) if has_reruns else tests


def _get_test_name(element: Element) -> str:
    return "::".join(filter(None, [element.get("classname"), element.get("name")]))


def _is_teardown_error(element: Element) -> bool:
    return _get_message(element.find("error")).startswith(("failed on teardown", "test teardown failure"))


def _parse_test(path: Path, suite: str, element: Element) -> _JUnitTest:
    properties = {item.get("name", ""): item.get("value", "") for item in element.iter("property")}
    test = _JUnitTest(
        path, suite, _get_test_name(element), {"suite": suite} | element.attrib | properties, []
    )
    failure = next((child for tag in ("failure", "error") if (child := element.find(tag)) is not None), None)
    skip = element.find("skipped")
    if failure is None and (skip is not None or element.get("status") in ("notrun", "skipped", "disabled")):
        expected = skip is not None and skip.get("type") == "pytest.xfail"
        test.skip_reason = "marked as expected to fail" if expected else "skipped"
        return test
    test.is_class_level_error = failure is not None and (
        element.get("name") == "" or _get_message(failure) == "collection failure"
    )
    latency = None
    with contextlib.suppress(ValueError):
        latency = seconds * 1000 if math.isfinite(seconds := float(element.get("time", ""))) else None
    # Surefire lists the failures before a pass as "flaky", and those after a first failure as "rerun".
    before = [_build_attempt(child) for child in element if child.tag in ("flakyFailure", "flakyError")]
    after = [_build_attempt(child) for child in element if child.tag in ("rerunFailure", "rerunError")]
    test.attempts = [*before, _build_attempt(failure, latency), *after]
    return test


def _build_attempt(failure: Element | None, latency_ms: float | None = None) -> TrialResult:
    score = 1.0 if failure is None else 0.0 if failure.tag.lower().endswith("failure") else None
    return build_result(score, _get_message(failure), latency_ms=latency_ms)


def _get_message(failure: Element | None) -> str:
    return "" if failure is None else failure.get("message") or failure.text or ""


def _join_pytest_reruns(tests: list[_JUnitTest]) -> list[_JUnitTest]:
    """Merge the entries of each rerun test into one test with several attempts.

    pytest-rerunfailures lists a failed attempt as if it had passed, and omits it from the count.
    """
    listings: dict[str, list[_JUnitTest]] = {}
    for test in tests:
        listings.setdefault(test.name, []).append(test)
    for *earlier, last in listings.values():
        if earlier:
            # Earlier outcomes are not recorded. If the last attempt is an error, assume that they were too.
            is_error = any(attempt.outcome == "error" for attempt in last.attempts)
            last.attempts[:0] = (
                last.attempts if is_error else [build_result(0.0, "failed, and was run again")]
            )
    return [listed[-1] for listed in listings.values()]


def _join_listed_reruns(tests: list[_JUnitTest]) -> list[_JUnitTest]:
    """Merge reruns from runners that list every attempt with its outcome.

    Entries with the same name are reruns only if none of them follows a pass.
    """
    listings: dict[str, list[_JUnitTest]] = {}
    for test in tests:
        listings.setdefault(test.name, []).append(test)
    earlier = [test for listed in listings.values() for test in listed[:-1]]
    stop_at_pass = all(test.attempts and test.attempts[-1].outcome != "pass" for test in earlier)
    if not stop_at_pass or len(set(map(len, listings.values()))) == 1:
        return tests
    for first, *reruns in listings.values():
        first.attempts += [attempt for test in reruns for attempt in test.attempts]
    return [listed[0] for listed in listings.values()]


def _join_nested_reruns(tests: list[_JUnitTest]) -> list[_JUnitTest]:
    """Merge a test's attempts across the reports of a class and its nested classes.

    Surefire reports a class's tests under its nested class, and some of their reruns in another report.
    """
    groups: dict[tuple[str, str], list[_JUnitTest]] = {}
    for test in tests:
        groups.setdefault((test.suite.partition("$")[0], test.name), []).append(test)
    joined = []
    for duplicates in groups.values():
        if len({test.suite for test in duplicates}) > 1 and all(test.attempts for test in duplicates):
            # The first attempt is one that did not pass, or there would have been no rerun.
            duplicates.sort(key=lambda test: (test.attempts[0].outcome == "pass", "$" not in test.suite))
            duplicates[0].attempts = [attempt for test in duplicates for attempt in test.attempts]
            del duplicates[1:]
        joined += duplicates
    return joined


def _record_setup_errors(tests: list[_JUnitTest], builder: RunBuilder) -> None:
    """Mark the run as incomplete if the setup of a module or class failed.

    The report then lists one error instead of that module's or class's tests.
    """
    listed = {test.fields.get("classname") for test in tests if not test.is_class_level_error}
    if names := [test.name for test in tests if test.is_class_level_error and test.name not in listed]:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        builder.incomplete_reasons.append(f"{names[0]}{more} could not be set up, so some tests did not run.")


def _disambiguate_names(tests: list[_JUnitTest], builder: RunBuilder) -> None:
    by_name: dict[str, list[_JUnitTest]] = {}
    for test in tests:
        by_name.setdefault(test.name, []).append(test)
    repeated = 0
    for name, duplicates in by_name.items():
        if len({test.suite for test in duplicates}) == len(duplicates) > 1:
            for test in duplicates:
                test.name = f"{test.suite}::{name}"
        elif len({test.file for test in duplicates}) > 1:
            raise builder.location.make_error(
                f"several reports contain {name!r}, so they are not one run. Pass one file."
            )
        else:
            repeated += len(duplicates) > 1
    if repeated:
        builder.notes.append(
            f"{repeated:,} of the names are listed more than once, and each listing is a trial."
        )


def _find_repeats(tests: list[_JUnitTest]) -> dict[str, tuple[str, int, int]]:
    """Return the case id, step and count of each pytest-repeat test, by test name.

    Ordinary parameters can have the same format, so every test of a function must match it.
    """
    functions: dict[str, list[re.Match[str] | None]] = {}
    for test in tests:
        functions.setdefault(test.name.partition("[")[0], []).append(_REPEAT.fullmatch(test.name))
    repeats: dict[str, tuple[str, int, int]] = {}
    steps: dict[tuple[str, int], set[int]] = {}
    for matches in functions.values():
        valid_matches = [match for match in matches if match and int(match[3]) <= int(match[4]) > 1]
        if len(valid_matches) == len(matches) and len({match[4] for match in valid_matches}) == 1:
            for match in valid_matches:
                case = match[1] if match[2] is None else f"{match[1]}[{match[2]}]"
                repeats[match[0]] = case, int(match[3]), int(match[4])
                steps.setdefault((case, int(match[4])), set()).add(int(match[3]))
    complete = {count for (_, count), seen in steps.items() if len(seen) == count}
    return {name: repeat for name, repeat in repeats.items() if repeat[2] in complete}
