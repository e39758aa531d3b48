"""Escape text that a terminal or a CI runner would interpret: control characters and log commands."""

import re

_CONTROL_CHARACTER = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufffe\uffff]"
_CONTROL = re.compile(_CONTROL_CHARACTER)
_STYLE_OR_CONTROL = re.compile(rf"(\x1b\[(?:[01]|3[1-6])m)|{_CONTROL_CHARACTER}")

# Each alternative ends at the one character to escape. GitLab, Travis and Jenkins commands need a control
# character, so they need no alternative.
_CI_COMMAND = re.compile(
    r"""
      \#\#[a-z]*\[                            # ##[error], ##vso[, ##teamcity[: anywhere in a line
    | :(?:(?<!\w:)|(?<=\\n:)):                # ::error::, but not the separator in a test id
      (?=[a-z][\w-]*(?:\s|::|$))
    | ^(?=(?:---|\+\+\+|~~~|\^\^\^)[ ]).      # Buildkite's group headers
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)


def escape_controls(text: str) -> str:
    """Write control characters as Python escapes, so that they cannot move the cursor or break XML."""
    return _CONTROL.sub(_format_control, text)


def escape_commands(text: str, template: str = "\\{:c}") -> str:
    """Disable CI log commands by writing one code point of each with `template`."""
    return _CI_COMMAND.sub(lambda match: match[0][:-1] + template.format(ord(match[0][-1])), text)


def escape_plain(text: str) -> str:
    """Escape every control character and CI log command."""
    return escape_commands(escape_controls(text))


def escape_styled(text: str) -> str:
    """Escape control characters and CI log commands, except the ANSI color and bold codes of reports."""
    return escape_commands(_STYLE_OR_CONTROL.sub(lambda match: match[1] or _format_control(match), text))


def escape_document(text: str, template: str) -> str:
    """Escape JSON or HTML with `template`, its own syntax for a code point, so that it parses the same."""
    return escape_commands(_CONTROL.sub(lambda match: template.format(ord(match[0])), text), template)


def _format_control(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
