import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_router_example_passes_and_regression_output_matches_readme(project):
    example = "examples/router"
    shutil.copytree(ROOT / example, example, ignore=shutil.ignore_patterns(".errorbar"))
    passing = project.run(example, "--against", "baseline")
    assert (passing.code, bool(passing.variant["unstable"])) == (0, True)
    commit = project.commit()
    suite = project.directory / example / "errorbar.yaml"
    suite.write_text(suite.read_text().replace(" or security", ""))
    expected = re.search(r"```text\n(REGRESSION.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    expected = re.sub(r"(?<=git:HEAD \()\w+", commit[:7], expected)
    assert project.run_cli("run", example, "--against", "git:HEAD").out.startswith(expected)


def test_readme_links_to_every_docs_page():
    assert not [
        page
        for page in ROOT.glob("docs/*.md")
        if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()
    ]


def test_relative_docs_links_and_anchors_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ], (page.name, anchor)
