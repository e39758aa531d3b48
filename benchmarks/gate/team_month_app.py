"""The noisy app and the judge that `team_month` copies into its repository."""

import json
import os
import random
from pathlib import Path

DIRECTORY = Path(__file__).parent
PASS_RATES = json.loads((DIRECTORY / "pass_rates.json").read_text())
# The base's checkout lacks this marker. With one seed for both sides, their noise would cancel.
SIDE = "head" if (DIRECTORY / ".git/is-head").exists() else "base"
CALL_LOG = Path(os.environ["TEAM_MONTH_CALL_LOG"])


def log_call(role: str) -> None:
    with CALL_LOG.open("a") as call_log:
        call_log.write(f"{role}\n")


def answer_question(request) -> str:
    log_call(SIDE)
    index = int(request.vars["index"])
    generator = random.Random(f"{CALL_LOG.with_name('seed').read_text()}:{SIDE}:{index}:{request.trial}")
    label = "ANSWER_RIGHT" if generator.random() < PASS_RATES[index] else "ANSWER_WRONG"
    # Outputs are unique, as free text is, so that the judge's cache does not hide its cost.
    return f"{label} {generator.getrandbits(64):x}"


def judge_answer(request) -> str:
    log_call("judge")
    verdict = "pass" if "ANSWER_RIGHT" in str(request.messages) else "fail"
    return json.dumps({"reason": "Read the label.", "verdict": verdict})
