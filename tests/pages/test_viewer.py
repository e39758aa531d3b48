from support.project import make_scripts
from support.viewer import ParsedPage

MARKUP = "\"'></pre></title></script><img src=x onerror=alert(1)>{{ 7*7 }}"


def test_every_page_escapes_user_markup(project, start_viewer):
    project.write(
        "bot.py",
        """
        import pathlib

        def answer(request):
            text = request.vars["text"]
            if request.vars["raises"] and pathlib.Path("changed").exists():
                raise RuntimeError("error" + text)
            return "output" + text + ("" if pathlib.Path("changed").exists() else " yes")
        """,
    )
    providers = [
        {"id": f"variant{n}<img src=x>", "type": "python", "function": "bot.py:answer"} for n in "ab"
    ]
    tests = [
        {"id": f"case{n}{MARKUP}", "tags": [f"tag{MARKUP}"], "vars": {"text": MARKUP, "raises": n}}
        for n in (0, 1)
    ]
    checks = {"assert": [{"type": "contains", "value": "yes"}]}
    project.write_suite(providers=providers, prompts=["{{ text }}"], tests=tests, defaults=checks)
    base = project.run().id
    project.write("changed", "")
    head, viewer = project.run().id, start_viewer()
    run = viewer.get(f"/runs/{head}")
    cases = [viewer.get(link) for link in run.links if "/case?" in link]
    paths = ["/", f"/runs/{head}/compare?base={base}", f"/runs/{base}/ranking", f"/ranking?of={base}"]
    payload = "%22%3E%3Cimg%20src=x%3E"
    paths += [f"/?q={payload}", f"/runs/{head}?q={payload}&show={payload}&variant={payload}"]
    served = [run, *cases, *map(viewer.get, paths)]
    assert {page.status for page in served} == {200}
    files = [
        ParsedPage(project.run_cli(*arguments, "--format", "html").out)
        for arguments in (["diff", base, head], ["rank", base])
    ]
    for page in [*served, *files, viewer.get(f"/runs/{head}/case?id={payload}")]:
        tags = [tag for tag, _ in page.elements]
        assert ("img" in tags, tags.count("script")) == (False, 1)
        assert not any(name.startswith("on") for _, attributes in page.elements for name in attributes)
    for text in (" ".join(page.text for page in cases), files[0].text):
        assert all(prefix + MARKUP in text for prefix in ("output", "case0", "tag", "error"))
        assert "varianta<img src=x>" in text


def test_filters_search_and_pagination_use_query_parameters(project, start_viewer):
    project.write_scripted_suite(make_scripts(120, "P") | {"flaky": "PF", "wrong": "F", "crash": "E"})
    run, viewer = "/runs/" + project.run("--repeat", 2).id, start_viewer()
    assert run in viewer.get("/").links
    queries = [
        "",
        "page=2",
        "page=99",
        "page=x",
        "show=failing",
        "show=unstable",
        "show=errors",
        "q=BOT+broke",
    ]
    assert [viewer.get(f"{run}?{query}").rows for query in queries] == [100, 23, 23, 100, 2, 1, 1, 1]
    assert f"{run}?q=c&page=2" in viewer.get(f"{run}?q=c").links
    assert viewer.get(f"{run}?tag=absent").rows == 0
    assert "Trial 1✕ fail" in viewer.get(f"{run}/case?id=flaky").text


def test_compare_defaults_to_baseline_and_reports_incomparable_runs(project, start_viewer):
    project.write_scripted_suite({"other": "P"})
    unrelated, viewer = project.run().id, start_viewer()
    assert "There is no baseline" in viewer.get(f"/runs/{unrelated}/compare").text
    project.write_scripted_suite(make_scripts(3, "P"))
    project.run_cli("baseline", "record")
    same = f"/runs/{project.run().id}/compare"
    assert "Nothing changed" in viewer.get(same).text
    incomparable = viewer.get(f"{same}?base={unrelated}").text
    assert ("Nothing was comparable" in incomparable, "Nothing changed" in incomparable) == (True, False)
    project.write_scripted_suite(make_scripts(3, "P") | {"c1": "F"})
    gated = viewer.get(f"/runs/{project.run('--against', 'baseline').id}/compare")
    assert "No, it got worse" in gated.text
    assert "<del>yes</del>" in gated.source


def test_viewer_opens_imported_file_and_reloads_it_on_change(project, start_viewer):
    project.write("results.csv", "case,passed\na,1\nb,0\n")
    viewer = start_viewer("results.csv")
    assert viewer.address.endswith("/runs/source-1")
    assert viewer.get("/runs/source-1").rows == 2
    assert "Only a single stored run has prompts" in viewer.get("/runs/source-1/case?id=b").text
    project.write("results.csv", "case,passed\na,1\nb,0\nc,1\n")
    assert viewer.get("/runs/source-1").rows == 3
    assert "neither a file nor a run" in project.run_expecting_input_error("view", "absent.csv")
    assert "Choose another --port" in project.run_expecting_input_error("view", "--port", viewer.port)


def test_viewer_rejects_foreign_hosts_posts_and_unlisted_files(project, start_viewer, read_stored_files):
    project.write_scripted_suite({"a": "P"})
    run, viewer = "/runs/" + project.run().id, start_viewer()
    project.write("private.csv", "case,passed\na,1\n")
    stored = read_stored_files()
    hosts = ["example.com", f"localhost.example.com:{viewer.port}", "", f"localhost:{viewer.port}"]
    assert [viewer.get(run, Host=host).status for host in hosts] == [403, 403, 403, 200]
    assert viewer.get(run, "POST").status == 405
    for path in (
        "/runs/private.csv",
        f"{run}/compare?base=private.csv",
        "/ranking?of=../../private",
        "/runs/" + "a" * 300,
    ):
        assert viewer.get(path).status == 404
    assert "frame-ancestors 'none'" in viewer.get(run).headers["Content-Security-Policy"]
    assert read_stored_files() == stored
