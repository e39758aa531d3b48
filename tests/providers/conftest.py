import os

import pytest
from providers.harness import build_provider


@pytest.fixture
def make_shell_provider(tmp_path):
    def make_provider(script, **settings):
        steps = {name: ["sh", "-c", settings[name]] for name in ("setup", "teardown") if name in settings}
        return build_provider("exec", tmp_path, os.environ, command=["sh", "-c", script], **settings | steps)

    return make_provider
