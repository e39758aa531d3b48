import subprocess
import sys

import pytest
from support.server import MockServer

BOT = "import sys\n\ndef answer(request):\n    return str('aiohttp' in sys.modules)\n"


@pytest.mark.parametrize("has_judge", [True, False])
def test_http_library_is_imported_before_the_first_timed_call_only_for_a_judge(project, has_judge):
    project.write("bot.py", BOT)
    with MockServer(lambda *_: (400, {})) as server:
        judge_keys = {
            "grader": {"type": "openai", "model": "a", "base_url": server.url},
            "defaults": {"assert": [{"type": "llm-rubric", "value": "Is polite"}]},
        }
        tests = [{"id": "a", "vars": {"q": "x"}, "assert": [{"type": "contains", "value": "e"}]}]
        project.write_suite(
            providers=["python:bot.py:answer"], tests=tests, **(judge_keys if has_judge else {})
        )
        subprocess.run([sys.executable, "-m", "errorbar", "run"], capture_output=True)
    assert [trial["output"] for trial in project.read_trials("a")] == [str(has_judge)]
