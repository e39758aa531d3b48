import asyncio
import subprocess
import sys
import threading

import pytest

from errorbar.user_code import UserFunction, UserFunctionError


@pytest.fixture
def load_function(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load_source(source, reference="bot.py:f"):
        (tmp_path / "bot.py").write_text(source)
        return UserFunction(reference, tmp_path)

    return load_source


@pytest.mark.parametrize(
    "source",
    [
        "def f(x, step=1): return x + step",
        "async def f(x): return x + 1",
        "class Bot:\n    async def __call__(self, x): return x + 1\nf = Bot()",
    ],
)
def test_sync_and_async_functions_return_same_result(load_function, source):
    assert asyncio.run(load_function(source)(1)) == 2


def test_file_imports_sibling_module_and_reference_can_name_module(load_function, tmp_path):
    (tmp_path / "sibling_of_bot.py").write_text("def f(x): return -x")
    assert asyncio.run(load_function("from sibling_of_bot import f")(1)) == -1
    assert asyncio.run(load_function("", "sibling_of_bot:f")(1)) == -1


def test_file_is_loaded_once_until_edited(load_function):
    first, reloaded, edited = (load_function(f"def f(x): return {value}") for value in (1, 1, 2))
    assert first.target is reloaded.target
    assert (edited.target(0), edited.source_digest != first.source_digest) == (2, True)


@pytest.mark.parametrize(
    ("source", "reference", "expected_message"),
    [
        ("", "bot.py", "file.py:function"),
        ("", "absent.py:f", "no file"),
        ("def answer(x): ...", "bot.py:anser", "Did you mean 'answer'"),
        ("def f(a, b): ...", "bot.py:f", "exactly one argument"),
        ("def f(", "bot.py:f", "SyntaxError"),
        ("\nraise SystemExit", "bot.py:f", r"SystemExit.*bot\.py:2"),
    ],
)
def test_load_failure_reports_reason(load_function, source, reference, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        load_function(source, reference)


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize(
    "error", [ValueError, SystemExit, StopIteration, TimeoutError, asyncio.CancelledError]
)
def test_any_exception_is_wrapped_in_user_function_error(load_function, kind, error):
    with pytest.raises(UserFunctionError):
        asyncio.run(load_function(f"{kind} f(error): raise error")(error))


def test_keyboard_interrupt_is_not_wrapped(load_function):
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(load_function("async def f(error): raise error")(KeyboardInterrupt))


def test_timeout_is_not_wrapped(load_function):
    function = load_function("import asyncio\nasync def f(x): await asyncio.sleep(x)")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(function(60), 0.01))


def test_sync_functions_run_concurrently(load_function):
    function = load_function("def f(barrier): return barrier.wait()")
    barrier = threading.Barrier(40, timeout=10)

    async def call_concurrently():
        return await asyncio.gather(*(function(barrier) for _ in range(barrier.parties)))

    assert len(set(asyncio.run(call_concurrently()))) == barrier.parties


def test_hanging_function_does_not_block_process_exit():
    script = (
        "import asyncio, contextlib, pathlib; from errorbar.user_code import UserFunction\n"
        "with contextlib.suppress(TimeoutError):\n"
        "    asyncio.run(asyncio.wait_for(UserFunction('time:sleep', pathlib.Path())(60), 0.01))"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=20)
