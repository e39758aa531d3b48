"""Grade trials with the base's own checks. This runs in the base's checkout, which has their code.

The argument is the path of a pickled `RegradeRequest`, which is replaced by the pickled result.
"""

import asyncio
import pickle
import sys
from pathlib import Path

from msgspec import Struct

from errorbar.engine.trial_grading import grade_trial
from errorbar.records.run import TrialDetail
from errorbar.records.settings import RunOptions
from errorbar.suite import load_suite


class RegradeRequest(Struct, frozen=True):
    suite_path: Path
    options: RunOptions
    import_paths: list[str]
    trials: list[tuple[str, TrialDetail]]
    """Each trial, after the digest of its case's inputs."""


def regrade_trials(request: RegradeRequest) -> list[bool | None]:
    """Return whether each trial passes, or `None` if its case needs a judge or a check cannot grade it."""
    sys.path[:0] = request.import_paths
    cases = load_suite(request.suite_path, request.options, saved_answers={}).all_cases
    cases_by_inputs = {case.inputs_digest: case for case in cases}
    cases_by_key = {(case.id, case.inputs_digest): case for case in cases}

    async def grade_all() -> list[bool | None]:
        results: list[bool | None] = []
        for inputs_digest, trial in request.trials:
            case = cases_by_key.get((trial.case, inputs_digest)) or cases_by_inputs[inputs_digest]
            outcome = "error" if case.judges else (await grade_trial(trial, case, None)).outcome
            results.append(None if outcome == "error" else outcome == "pass")
        return results

    return asyncio.run(grade_all())


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps(regrade_trials(pickle.loads(path.read_bytes()))))
