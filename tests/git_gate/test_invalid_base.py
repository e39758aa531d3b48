from support.git_project import GitProject

BOT = """
import contextlib, pathlib
from errorbar import Response

def answer(request):
    with contextlib.suppress(Exception):
        pathlib.Path(pathlib.Path({pointer!r}).read_text()).read_text()
    return Response("yes", cost_usd=0.01)
"""


def test_partial_run_with_an_invalid_base_does_not_advise_resuming(project, tmp_path_factory):
    external_directory = tmp_path_factory.mktemp("external")
    repository = GitProject(project, external_directory)
    repository.create_main(dict.fromkeys("abcdefghij", "P"))
    (pointer := external_directory / "pointer").write_text(str(project.directory / "scripts.json"))
    project.write("bot.py", BOT.format(pointer=str(pointer)))
    repository.merge_into_main()
    project.write("scripts.json", {})
    report = repository.run_gate("--max-cost", "0.13", "--concurrency", "1").json
    assert (report["verdict"], report["run"]["complete"]) == ("error", False)
    assert report["summary"].startswith("The base is invalid")
    assert "--resume" not in (report["advice"] or "")
