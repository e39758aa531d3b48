"""The checks that grade an output, one class per kind, and the rules that combine them."""

from errorbar.checks.base import AskJudge, Assertion, Check, CheckError, Grade, Judge, Program, Rule
from errorbar.checks.grading import Graded, grade_answer
from errorbar.registry import Registry

CHECKS: Registry[Rule | Program | Judge] = Registry(
    "check",
    {
        "equals": "errorbar.checks.equals:Equals",
        "exact-match": "errorbar.checks.equals:Equals",
        "contains": "errorbar.checks.contains:Contains",
        "contains-any": "errorbar.checks.contains:ContainsAny",
        "contains-all": "errorbar.checks.contains:ContainsAll",
        "icontains": "errorbar.checks.contains:IContains",
        "icontains-any": "errorbar.checks.contains:IContainsAny",
        "icontains-all": "errorbar.checks.contains:IContainsAll",
        "starts-with": "errorbar.checks.contains:StartsWith",
        "regex": "errorbar.checks.patterns:Regex",
        "number": "errorbar.checks.number:Number",
        "is-json": "errorbar.checks.structure:IsJson",
        "contains-json": "errorbar.checks.structure:ContainsJson",
        "length": "errorbar.checks.length:Length",
        "python": "errorbar.checks.python:Python",
        "llm-rubric": "errorbar.checks.rubric:Rubric",
        "llm-as-judge": "errorbar.checks.rubric:Rubric",
    },
)

__all__ = [
    "CHECKS",
    "AskJudge",
    "Assertion",
    "Check",
    "CheckError",
    "Grade",
    "Graded",
    "Judge",
    "Program",
    "Rule",
    "grade_answer",
]
