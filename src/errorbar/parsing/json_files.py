"""Parse JSON files strictly, and report the line and the cause of each error."""

import json
import re
from pathlib import Path
from typing import Any

from errorbar.parsing.location import SourceLocation
from errorbar.parsing.text_values import (
    MAX_JSON_DEPTH,
    NAN_AS_NULL_DECODER,
    STRICT_DECODER,
    DuplicateKeyError,
    JsonConstantError,
    exceeds_max_depth,
)

CODE_FENCE_MESSAGE = "the file has a Markdown code fence. Delete the lines with ```"
TOO_DEEP_MESSAGE = f"the JSON is nested more than {MAX_JSON_DEPTH} levels deep."

_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"|(NaN|-?Infinity)')


def parse_json_document(text: str, path: Path, first_line: int = 1, *, nan_as_null: bool = False) -> Any:
    """Parse `text`, which starts at `first_line` of `path`. Raise `InputError` if it is invalid."""
    try:
        value = (NAN_AS_NULL_DECODER if nan_as_null else STRICT_DECODER).decode(text)
        if text.count("[") + text.count("{") > MAX_JSON_DEPTH and exceeds_max_depth(value):
            raise SourceLocation(path, first_line).make_error(TOO_DEEP_MESSAGE)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
        return value
    except json.JSONDecodeError as error:
        raise SourceLocation(path, first_line + error.lineno - 1).make_error(
            f"{describe_syntax_error(error)}."
        ) from None
    except JsonConstantError as error:
        offset = next(
            match.start() for match in _STRING_OR_CONSTANT.finditer(text) if match[1] == error.constant
        )
        raise SourceLocation(path, first_line + text.count("\n", 0, offset)).make_error(
            f"not valid JSON: {error}; write null."
        ) from None
    except DuplicateKeyError as error:
        raise SourceLocation(path, first_line).make_error(
            f"not valid JSON: the key {error.key!r} is given twice."
        ) from None
    except UnicodeEncodeError:
        raise SourceLocation(path, first_line).make_error(
            "the JSON contains an unpaired Unicode surrogate."
        ) from None
    except RecursionError:
        raise SourceLocation(path, first_line).make_error(TOO_DEEP_MESSAGE) from None
    except ValueError as error:
        raise SourceLocation(path, first_line).make_error(f"not valid JSON: {error}.") from None


def describe_syntax_error(error: json.JSONDecodeError) -> str:
    """Return a message for `error` that names the likely cause, such as a comment or a code fence."""
    preceding_text, remaining_text = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip(" \t\r\n")
    if not preceding_text and not remaining_text:
        return "the file is empty"
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    if remaining_text.startswith("```"):
        cause = CODE_FENCE_MESSAGE
    elif remaining_text.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        cause = "the file has a merge conflict"
    elif remaining_text.startswith(("//", "/*", "#")):
        cause = "JSON has no comments. Delete this one"
    elif "trailing comma" in cause or (
        preceding_text.endswith(",") and remaining_text.startswith(("]", "}"))
    ):
        cause = "there is a comma before a closing bracket. Delete it"
    elif remaining_text.startswith(("'", "“", "”")):
        cause = 'strings require straight double quotes (")'
    elif remaining_text[:1].isspace():
        cause = "there is a no-break or other special space here. Replace it with an ASCII space"
    elif cause == "Extra data" and remaining_text.startswith("{"):
        cause = "a second value starts here. Put the values in a list, or one per line in a .jsonl file"
    return f"not valid JSON: {cause}"
