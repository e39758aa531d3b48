import random
from decimal import Decimal

import pytest


@pytest.mark.parametrize(
    ("value", "texts"),
    [
        (
            "8",
            ["8!", "It is 8.", "8.00", "08", "+8", "$8", "8%", "8kg", "**8**", "_8_", "3-8", "3–8", "3 - 8"],
        ),
        (
            "8",
            [
                "- 8",
                "so...8",
                "Rs.8",
                "16/2",
                "0.8e1",
                "8 m2",
                "8 cm^2",
                "8 m²",
                r"\boxed{8}",
                "is—8",
                "\uff18",
            ],
        ),
        ("-5", ["-5", "−5", "–5", "$-5", "-$5", "x=-5", "(-5)", "**-5**", "A:-5", "3 -5", "是-5", r"-\$5"]),
        ("1,234", ["1234", "1,234.", "$1,234.00", "1{,}234", "1\u202f234", "1'234", "1.234E+3"]),
        ("0.5", [".5", "1/2", "½", r"\frac{1}{2}", "5e-1", "5e−1", "$.50"]),
        ("-1.5", ["-1 1/2", "-1½", "-3/2", r"-1\frac{1}{2}", r"\dfrac{-3}{2}"]),
        ("$18", ["18", "First 3, then 18"]),
        ("1800000", ["1.8 million", "$1.8 Million.", "18,00,000"]),
        ("0", ["0", "-0.0"]),
    ],
)
def test_number_is_compared_by_value(value, texts, make_assertion, grade_output):
    check = make_assertion("number", value=value)
    assert [text for text in texts if grade_output(text, check).outcome != "pass"] == []


@pytest.mark.parametrize(
    ("value", "texts"),
    [
        (
            "8",
            [
                "128",
                "-8",
                "−8",
                "-$8",
                "0.8",
                ".8",
                "8.5",
                "8,000",
                "1/8",
                "8/3",
                "8½",
                "8²",
                "8e3",
                "8 million",
            ],
        ),
        ("8", ["eight", "8 or 9", "v8", "2^8", "2^{8}", "1.2.8", "3,8", "3:8", "8, not 1.2.3", "8/0", "5x8"]),
        ("-8", ["8", "3-8", "GPT-8", "--8"]),
        ("123", ["0,123", "1,23"]),
        ("1/3", ["0.3333333333333333"]),
        ("9007199254740993", ["9007199254740992"]),
        ("1", ["1e999999999", "1" * 100_000, "1," * 50_000]),
    ],
)
def test_different_number_or_partial_match_fails(value, texts, make_assertion, grade_output):
    check = make_assertion("number", value=value)
    assert [text for text in texts if grade_output(text, check).outcome != "fail"] == []


def test_formatted_numbers_round_trip_exactly(make_assertion, grade_output):
    rng = random.Random(1)
    for _ in range(200):
        value = Decimal(rng.randint(-(10**20), 10**20) // 10 ** rng.randint(0, 19)).scaleb(-rng.randint(0, 6))
        text = rng.choice(["So {:,f}.", "${:f}!", "x = {:e}", "({:,f})"]).format(value)
        assert grade_output(text, make_assertion("number", value=str(value))).outcome == "pass"
        assert (
            grade_output(text, make_assertion("number", value=str(value + Decimal("1e-7")))).outcome == "fail"
        )


@pytest.mark.parametrize(
    ("settings", "within_tolerance", "beyond_tolerance"),
    [
        ({"value": "1", "tolerance": 0.1}, "1.1", "1.1000001"),
        ({"value": "-200", "relative_tolerance": 0.01}, "-202", "-197.9"),
        ({"value": "200", "tolerance": 5, "relative_tolerance": 0.01}, "205", "206"),
    ],
)
def test_tolerance_bounds_are_inclusive(
    settings, within_tolerance, beyond_tolerance, make_assertion, grade_output
):
    assert grade_output(within_tolerance, make_assertion("number", **settings)).outcome == "pass"
    assert grade_output(beyond_tolerance, make_assertion("number", **settings)).outcome == "fail"


@pytest.mark.parametrize(
    ("pattern", "text", "reason"),
    [
        ("A: *(.*)", "A: 3\nA: 8\nChecked 2 times", ""),
        ("A: *(.*)", "A: 8\nA: 3", "expected 8, found 3"),
        ("A: *(.*)", "A: 8\nA: unsure", "expected 8, found no number in 'unsure'"),
        ("A: *(.*)", "8", "expected 8, found no match for 'A: *(.*)'"),
        (r"\d+ eggs", "8 eggs in 2 boxes", ""),
        (r"A: (\d+)|#### (\d+)", "#### 8 of 9", ""),
    ],
)
def test_number_is_parsed_from_last_pattern_match(pattern, text, reason, make_assertion, grade_output):
    assert grade_output(text, make_assertion("number", value="8", pattern=pattern)).reason == reason


@pytest.mark.parametrize("value", ["", "many", "3 or 4", "3,5", "nan", "1/0"])
def test_value_other_than_single_number_is_rejected(value, make_assertion):
    with pytest.raises(ValueError, match="one number"):
        make_assertion("number", value=value)
