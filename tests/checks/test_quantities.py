"""`number` parses complete quantities and rejects partial matches."""

import pytest


@pytest.mark.parametrize(
    ("value", "outputs"),
    [
        ("13", ["√13", r"\sqrt{13}", r"$\boxed{\sqrt{13}}$", "sqrt(13)", r"\sqrt[3]{13}", "∛13", r"\sqrt13"]),
        (
            "13",
            ["the square root of 13", "13 squared", "log 13", r"\ln(13)", r"\log_2 13", "sin(13)", "f(13)"],
        ),
        ("13", ["minus 13", "negative 13", "x > 13", r"x \le 13", "≠ 13", "(2, 13)", "[2, 13)", "负13"]),
        ("6", [r"6\pi", "6π", "6 pi", r"6\,\pi", "6万", "6 億", "6만", "6k", "$6M", "6B", "6 bn"]),
        ("6", ["6 hundred", "6 lakh", "6 millions", "6 Millionen", "6 млн", "6 and a half", "6 tenths"]),
        ("6", ["6x", "6i", "6x^2", "6e^2", "6^x", "6^{n}", "6 + x", "6 - x", "6/x", r"6\sqrt{x}", "6(x+y)"]),
        ("6", [r"\frac{6}{x}", r"\frac{x}{6}", r"\frac{\pi}{6}", "π/6", "x/6", r"\binom{9}{6}", "(6)^2"]),
        (
            "6",
            ["x + 6", "x - 6", "2x-6", "2 + 6", "2*6", "2 * 6", "2**6", "2 × 6", "2 x 6", "12 / 6", "2(6)"],
        ),
        (
            "6",
            ["2 hours 6 minutes", "5 ft 6 inches", "5'6\"", "3万6", "百分之6", r"6.\overline{3}", "1\u200b6"],
        ),
        ("7", [r"2 \pm \sqrt{7}", "2 ± 7", "2 +/- 7", r"\sqrt{2} - 7", "√2 - 7", r"\frac{1+\sqrt{5}}{7}"]),
        ("450", ["7 450", "7\u00a0450", "7\u2007450", r"7\ 450", r"7\;450", "7~450 \\text{m}", "7\u2019450"]),
        ("5", ["31_5", "31_{5}", "31₅", "5_8", "5_{8}", "5₈", r"- \frac{1}{5}", r"$x = - 5$\,"]),
        ("0.5", [r"\frac{1}{2}\pi", r"\frac12 \sqrt{x}", r"\left(\frac{1}{2}\right)^n", r"x + \frac12"]),
        ("-1", [r"\sqrt{2}-1", "π -1", "√-1"]),
        ("3", [r"3 \times 10^{4}", "3×10⁴", r"3 \cdot 10^n"]),
    ],
)
def test_partial_quantity_match_fails(value, outputs, make_assertion, grade_output):
    check = make_assertion("number", value=value)
    assert [output for output in outputs if grade_output(output, check).outcome != "fail"] == []


@pytest.mark.parametrize(
    ("value", "outputs"),
    [
        (
            "0.75",
            [r"\frac34", r"\dfrac 3 4", r"\frac3{4}", r"\tfrac{3}4", r"\frac{1.5}{2}", r"\frac{-3}{-4}"],
        ),
        ("-0.75", [r"-\frac34", r"$- \frac{3}{4}$", r"\frac{3}{-4}"]),
        ("30000", [r"3 \times 10^{4}", r"3\cdot10^4", "3 × 10⁴", "3x10^4", "3*10**4", "3万", "30k", "$30K"]),
        ("0.003", [r"3 \times 10^{-3}", "3×10⁻³", "3 * 10^(-3)", r"3 \times 10^{-3} \text{ m}"]),
        (
            "7450",
            ["7 450", "It costs 7 450 €.", r"7\,450", r"7\ 450", "7\u2019450", "74\u200b50", "7 450.00"],
        ),
        ("1234567.5", ["1 234 567.5", r"1,\!234,\!567.5"]),
        ("6000000", ["6百万", "$6M", "6 million", r"6 \text{ million}", "60 lakh"]),
        ("450", ["In 2020 450 came", "Q1 450", "7\n450", "Step 7: 450", "7, 450", "Step 3 **450**"]),
        (
            "6",
            ["$6/hour", "6 km/h", "6m", "6 K", "6千克", "6个", "6 μm", r"6^\circ", r"6\%", r"6\text{ cm}^2"],
        ),
        ("6", ["2 + 4 = 6", "x = 6", "so -> 6", "<b>6</b>", "<<2*3=6>>6", r"\(\boxed{\textbf{6}}\)", "(6)"]),
        (
            "6",
            ["* 6", "> 6", "Total - 6", "6 a day", "6 - a lot", r"x \approx 6", "6th", "6 dozen", "6 (six)"],
        ),
    ],
)
def test_complete_quantity_passes(value, outputs, make_assertion, grade_output):
    check = make_assertion("number", value=value)
    assert [output for output in outputs if grade_output(output, check).outcome != "pass"] == []


@pytest.mark.parametrize("value", [r"\sqrt{13}", "√13", r"6\pi", "31_5", "2x", r"\frac{x}{2}", "x > 3"])
def test_symbolic_value_is_rejected(value, make_assertion):
    with pytest.raises(ValueError, match="one number"):
        make_assertion("number", value=value)


@pytest.mark.parametrize("output", ["√13", "thirteen", "1.2.13"])
def test_unparsable_output_fails_not_number(output, make_assertion, grade_output):
    assert grade_output(output, make_assertion("not-number", value="13")).outcome == "fail"


@pytest.mark.parametrize(
    ("pattern", "output", "outcome"),
    [
        (r"is (\d+)", r"It is 6\pi", "fail"),
        (r"is (\d+)", "It is 6.5", "fail"),
        (r"is (\d+)", "It is 6 000", "fail"),
        (r"(\d+) cm", "It is √6 cm", "fail"),
        (r"(\d+) cm", "It is -6 cm", "fail"),
        (r"is (\d+)", "It is\u202f6. Not 7", "pass"),
        (r"(\d+)/10", "I give it 6/10", "pass"),
    ],
)
def test_pattern_capture_expands_to_complete_quantity(pattern, output, outcome, make_assertion, grade_output):
    assert grade_output(output, make_assertion("number", value="6", pattern=pattern)).outcome == outcome


@pytest.mark.parametrize(
    ("output", "settings", "outcomes"),
    [
        ("7~450", {"value": "450"}, ["fail", "fail"]),
        ("7\uff5e450", {"value": "450"}, ["fail", "fail"]),
        ("It is 7~450", {"value": "7", "pattern": r"is (\d+)"}, ["fail", "fail"]),
        ("13!!", {"value": "13"}, ["fail", "fail"]),
        ("about ~450", {"value": "450"}, ["pass", "fail"]),
        ("It is 13!", {"value": "13"}, ["pass", "fail"]),
    ],
)
def test_infix_tilde_and_double_factorial_are_part_of_the_quantity(
    output, settings, outcomes, make_assertion, grade_output
):
    assert [
        grade_output(output, make_assertion(kind, **settings)).outcome for kind in ("number", "not-number")
    ] == outcomes
