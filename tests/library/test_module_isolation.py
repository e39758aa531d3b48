import sys

import pytest

import errorbar

MODULE_LEVEL_IMPORT = "import {0}\ndef f(request): return {0}.ANSWER"
FUNCTION_LEVEL_IMPORT = "def f(request):\n    import {0}\n    return {0}.ANSWER"
TESTS = [{"vars": {"x": "a"}, "assert": [{"type": "contains", "value": "Paris"}]}]


def build_provider(file):
    return {"id": file, "type": "python", "function": f"{file}:f"}


def write_two_versions(project, module, *sources):
    for directory, answer, source in zip(("v1", "v2"), ("Paris", "Lima"), sources, strict=True):
        project.write(f"{directory}/{module.replace('.', '/')}.py", f"ANSWER = {answer!r}")
        project.write(f"{directory}/app.py", source.format(module))
        project.write(f"{directory}/errorbar.yaml", {"providers": [build_provider("app.py")], "tests": TESTS})
    project.write(
        "errorbar.yaml",
        {"providers": [build_provider("v1/app.py"), build_provider("v2/app.py")], "tests": TESTS},
    )


@pytest.mark.parametrize("second", [MODULE_LEVEL_IMPORT, FUNCTION_LEVEL_IMPORT])
@pytest.mark.parametrize("module", ["rag", "parts.rag"])
def test_same_module_name_is_isolated_per_directory(project, module, second):
    write_two_versions(project, module, MODULE_LEVEL_IMPORT, second)
    assert [variant.passed for variant in errorbar.run(".").variants] == [1, 0]


def test_same_module_name_is_isolated_between_runs_in_one_process(project):
    write_two_versions(project, "rag", MODULE_LEVEL_IMPORT, MODULE_LEVEL_IMPORT)
    assert [errorbar.run(directory).variants[0].passed for directory in ("v1", "v2", "v1")] == [1, 0, 1]


def test_function_level_import_of_ambiguous_module_is_rejected(project):
    write_two_versions(project, "rag", FUNCTION_LEVEL_IMPORT, FUNCTION_LEVEL_IMPORT)
    assert "each have a module 'rag'" in project.run_expecting_input_error()


def test_module_already_imported_from_another_directory_is_rejected(project, monkeypatch):
    write_two_versions(project, "taken", MODULE_LEVEL_IMPORT, MODULE_LEVEL_IMPORT)
    monkeypatch.syspath_prepend(project.directory / "v1")
    __import__("taken")
    try:
        assert "already imported" in project.run_expecting_input_error("run", "v2")
    finally:
        del sys.modules["taken"]
