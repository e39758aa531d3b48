"""Which head trials are paired with the base's, given what they replayed."""

import pytest

from errorbar.analysis.replay_flags import collect_replay_flags
from errorbar.records.replay import TrialReplay
from errorbar.records.run import TrialResult
from errorbar.stats.gate import DecisionReason, PairedGate, TrialTotals


@pytest.mark.parametrize("replayed_calls", [0, 1])
def test_a_trial_with_a_source_in_the_history_is_in_no_pair(replayed_calls):
    # An app that picks a prompt at random misses the history more often with its rare, failing prompt.
    replay = TrialReplay(source="history", source_index=0, calls=replayed_calls, live_calls=1)
    base = [[TrialResult(outcome="pass")] * 60] * 20
    head = [[TrialResult(outcome="fail", replay=replay), *base[0]]] * 20
    gate = PairedGate(20, history=TrialTotals.from_outcomes([[1] * 10] * 20), has_recordings=True)
    result = gate.step([[1] * 60] * 20, 60, [[0] + [1] * 60] * 20, 61, collect_replay_flags(base, head))
    assert (result.reason, result.drop.estimate) == (DecisionReason.WITHIN_TOLERANCE, 0)
