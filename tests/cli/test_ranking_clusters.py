"""Multiple-comparison correction of a ranking's ties on new clusters."""

import pytest


@pytest.mark.parametrize(("other_systems", "tied"), [("y", False), ("yzw", True)])
def test_tie_on_new_clusters_is_corrected_for_multiple_comparisons(project, other_systems, tied):
    # Winning 6 clusters of 12 is significant at α, but not at α divided among six pairs.
    rows = [
        {"system": system, "case": case, "cluster": case // 5, "passed": system == "x" and case < 30}
        for system in "x" + other_systems
        for case in range(60)
    ]
    _, *others = project.run_json("rank", project.write("t.jsonl", rows)).json["ranking"]["systems"]
    assert [system["tied_on_new_clusters"] for system in others] == [tied] * len(other_systems)
