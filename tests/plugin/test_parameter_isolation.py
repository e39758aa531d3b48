import pytest

MODULE = """
import array, collections, enum, functools, io, random, threading, unittest.mock
import pytest

class Chat:
    def __init__(self):
        self.history, self.lock = [], threading.Lock()
    def add(self):
        self.history.append(1)
        return len(self.history)

class Slotted:
    __slots__ = ("history", "flag")
    def __init__(self):
        self.history = []

class Color(enum.Enum):
    RED = 1

CHAT, SENTINEL = Chat(), object()

@pytest.mark.errorbar(repeat=3)
@pytest.mark.parametrize("other", [0, 1])
@pytest.mark.parametrize("data", [{value}])
def test_it(data, other):
    {body}
"""


@pytest.mark.parametrize(
    ("value", "body"),
    [
        ("CHAT", "assert data is CHAT and data.add() == 1"),
        ("{'chat': [Chat()]}", "assert data['chat'][0].add() == 1"),
        ("Chat().add", "assert data() == 1"),
        ("functools.partial(Chat.add, Chat())", "assert data() == 1"),
        ("Chat()", "assert not hasattr(data, 'flag'); data.flag = 1"),
        (
            "Slotted()",
            "assert not data.history and not hasattr(data, 'flag'); data.flag = data.history.append(1)",
        ),
        ("array.array('i', [1])", "assert data.pop() == 1"),
        ("collections.UserList([1])", "assert data.pop() == 1"),
        ("io.StringIO('text')", "assert data.read() == 'text'"),
        ("iter([1])", "assert list(data) == [1]"),
        ("random.Random(1)", "assert data.random() == random.Random(1).random()"),
        ("unittest.mock.Mock()", "data.send(); data.send.assert_called_once()"),
        (
            "(SENTINEL, Color.RED, Chat, len, pytest)",
            "assert data == (SENTINEL, Color.RED, Chat, len, pytest)",
        ),
    ],
)
def test_every_trial_gets_the_initial_state_of_a_parameter(session, value, body):
    session.write("test_it.py", MODULE.format(value=value, body=body))
    result = session.run()
    assert (result.exit_code, session.outcome_counts) == (0, (6, 0, 0)), result.output


def test_generator_parameter_is_rejected(session):
    session.write("test_it.py", MODULE.format(value="(n for n in [1])", body="assert not any(data)"))
    result = session.run()
    assert result.exit_code == pytest.ExitCode.USAGE_ERROR
    assert "'data' is a generator" in result.output
