"""`label` with single letters as its classes."""

import pytest

from errorbar.checks import NO_LABEL

LABEL_SETTINGS = pytest.mark.parametrize("settings", [{}, {"labels": list("ABCD")}])
SINGLE_CHOICES = [
    *("$C$", "(C)", r"\boxed{C}", "ANSWER: C", "C)", "[C]", r"$\boxed{\text{(C)}}$", "**Answer:** (c)"),
    *("The answer is C.", "The correct option is **C** because it floats.", "C. Paris", "(C) Vitamin D"),
    *("A is too small and B is odd.\n\nANSWER: $C$", r"So we get \boxed{C}.", "It floats.\n\nC", "Option C"),
    *("Answer: C\nExplanation: A and B sink.", "Answer: C. I am sure.", "<answer>C</answer>", "答案\uff1aC"),
    *("A) no\nB) no\nC) yes\nFinal answer: C", "Answer:\nC", r"The final answer is $\boxed{C}$"),
]
AMBIGUOUS = [
    *("A or C", "C, D", "(A) (C)", "C/D", "ANSWER: C or D", "ANSWER: C, D", "Answer: C and A", "C\nD"),
    *("ANSWER: A\nANSWER: C", r"\boxed{A} \boxed{C}", r"\boxed{C, D}", r"A or \boxed{C}", "answer: c or d"),
    *("C) Paris\nD) Rome", "The answer is C. Actually, it is D.", "Answer: C\nOr maybe D", "not C"),
    *("The answer is not C", "I don't think the answer is C.", "(C) is wrong", "Answer: C++", "C.S. Lewis"),
    *("Answer: C (or D)", "Answer: C, A"),
]


@LABEL_SETTINGS
def test_single_choice_letter_is_extracted_as_class(settings, make_assertion, grade_output):
    right, wrong = (
        make_assertion("label", value="C", **settings),
        make_assertion("label", value="A", **settings),
    )
    assert [output for output in SINGLE_CHOICES if grade_output(output, right).outcome != "pass"] == []
    assert {grade_output(output, wrong).labels[1].upper() for output in SINGLE_CHOICES} == {"C"}


@LABEL_SETTINGS
@pytest.mark.parametrize("kind", ["label", "not-label"])
def test_ambiguous_choice_fails_check_and_negation(kind, settings, make_assertion, grade_output):
    check = make_assertion(kind, value="C", **settings)
    assert [output for output in AMBIGUOUS if grade_output(output, check).outcome != "fail"] == []


@pytest.mark.parametrize("output", ["A good question.", "The answer is a prime.", "Answer: A cat", "AB"])
def test_indefinite_article_is_not_parsed_as_choice(output, make_assertion, grade_output):
    assert grade_output(output, make_assertion("label", value="A", labels=list("ABCD"))).labels == (
        "A",
        NO_LABEL,
    )


@pytest.mark.parametrize("output", ["(spam)", r"\boxed{\text{spam}}", "Answer: **Spam**."])
def test_markup_around_any_class_is_ignored(output, make_assertion, grade_output):
    assert grade_output(output, make_assertion("label", value="spam")).outcome == "pass"


@pytest.mark.parametrize(("kind", "setting"), [("not-label", "labels"), ("not-ordinal", "scale")])
def test_unknown_class_fails_the_negated_form(kind, setting, make_assertion, grade_output):
    check = make_assertion(kind, value="spam", **{setting: ["spam", "ham"]})
    assert [grade_output(output, check).outcome for output in ("ham", "It is spam")] == ["pass", "fail"]
