"""Records a baseline of a noisy system, and gates two builds on it. It needs no network or key."""

import random
import tempfile

import errorbar


def create_adder(error_rate):
    """Stands in for a model that drops a carry in a share of its answers."""

    def add(request):
        total = request.vars["a"] + request.vars["b"]
        return str(total - 10 if random.Random(request.seed).random() < error_rate else total)

    return add


def is_correct_sum(answer):
    return int(answer.text) == answer.vars["a"] + answer.vars["b"]


with tempfile.TemporaryDirectory() as suite_directory:
    suite = errorbar.Suite(
        folder=suite_directory,
        suite="sums",
        providers=[create_adder(error_rate=0.1)],
        defaults={"assert": [is_correct_sum]},
        tests=[{"id": f"sum-{n}", "vars": {"a": 17 * n, "b": 29 + n}} for n in range(40)],
    )
    print(errorbar.record_baseline(suite, seed=1))

    unchanged = errorbar.run(suite, against="baseline", seed=2).require_pass()
    print(unchanged)

    worse = errorbar.run(
        errorbar.Suite(suite, providers=[create_adder(error_rate=0.4)]), against="baseline", seed=3
    )
    print(worse)
    assert worse.verdict == "regression"
    for row in [row for row in worse.trial_rows() if not row["passed"]][:3]:
        print(row["vars"], "->", row["output"])
