"""Valid seed inputs for the fuzzer. Each document is one line of JSON, which is also YAML."""

import io
import json
import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import yaml

_ROOT = Path(__file__).parents[2]


def encode_json_lines(*values: Any) -> bytes:
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def encode_yaml_documents(text: str) -> list[bytes]:
    """Encode each YAML document in `text` as one line of JSON."""
    return [encode_json_lines(document) for document in yaml.safe_load_all(text)]


def load_samples(name: str) -> list[bytes]:
    return encode_yaml_documents((Path(__file__).parent / "samples" / f"{name}.yaml").read_text())


def load_record_samples(name: str) -> list[bytes]:
    """Load the sample documents `name`, which are lists, as JSON Lines."""
    return [encode_json_lines(*json.loads(document)) for document in load_samples(name)]


def encode_texts(*texts: str) -> list[bytes]:
    return [text.encode() for text in texts]


def create_baseline_samples() -> list[bytes]:
    document = json.loads((_ROOT / "examples/router/errorbar.baseline.json").read_text())
    for variant in document["variants"].values():
        variant["cases"] = dict(list(variant["cases"].items())[:2])
        variant["cases"]["scored"] = {"trials": ["PFE"], "scores": [1, 0.25, None]}
    return [encode_json_lines(document)]


@cache
def create_run_file_samples() -> list[bytes]:
    """Run a suite with two variants, and return its run file."""
    tests = [{"id": word, "tags": ["t"], "vars": {"q": word}} for word in ("yes", "no")]
    suite = {"providers": [{"type": "promptfoo-echo"}], "prompts": ["{{ q }}", "yes"], "repeat": 2}
    suite |= {"defaults": {"assert": [{"type": "contains", "value": "yes"}]}, "tests": tests}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "errorbar.yaml").write_bytes(encode_json_lines(suite))
        subprocess.run([sys.executable, "-m", "errorbar", "run"], cwd=directory, capture_output=True)
        return [path.read_bytes() for path in Path(directory, ".errorbar/runs").glob("*.jsonl")]


def create_archive_samples() -> list[bytes]:
    """Return an Inspect archive and a workbook, uncompressed so that a mutation stays local."""
    import openpyxl

    log = next(log for log in map(json.loads, load_samples("results")) if "eval" in log)
    parts = {
        f"samples/{number}.json": encode_json_lines(item) for number, item in enumerate(log.pop("samples"))
    }
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in (["case", "passed"], ["a", True], ["b", 0]):
        book.active.append(row)
    book.save(saved)
    with zipfile.ZipFile(saved) as file:
        sheets = {
            name: file.read(name)
            for name in file.namelist()
            if "theme" not in name and "docProps" not in name
        }
    return [_create_zip(parts | {"header.json": encode_json_lines(log)}), _create_zip(sheets)]


def _create_zip(parts: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as file:
        for name, content in parts.items():
            file.writestr(zipfile.ZipInfo(name), content)
    return packed.getvalue()
