"""A seeded classifier with configurable recall, scores, cost and latency, and each way to compare it."""

from support.git_project import GitProject

_APP = """
import asyncio, json, pathlib, random
from errorbar import Response, Usage

async def answer(request):
    settings = json.loads(pathlib.Path(__file__).with_name("settings.json").read_text())
    rng = random.Random(f"{settings['side']} {request.vars['key']} {request.trial}")
    label = request.vars["label"]
    if rng.random() >= settings.get("recall", {}).get(label, 1):
        label = "legit" if label == "fraud" else "fraud"
    await asyncio.sleep(settings.get("delay_s", 0) + (0 if request.trial else settings.get("warm_up_s", 0)))
    tokens = round(settings.get("tokens", 100) * rng.uniform(0.8, 1.2))
    cached = int(tokens * settings.get("cached", 0))
    means = settings.get("scores", {}) | settings.get("case_scores", {}).get(str(request.vars["key"]), {})
    return Response(
        label,
        scores={name: mean * rng.uniform(0.97, 1.03) for name, mean in means.items()},
        usage=Usage(input_tokens=tokens, output_tokens=0, cached_tokens=cached),
        cost_usd=settings.get("price", 1e-5) and tokens * settings.get("price", 1e-5),
    )
"""

LABEL_CHECK = {"type": "label", "value": "{{ label }}"}
EQUALS_CHECK = {"type": "equals", "value": "{{ label }}"}


class MetricProject(GitProject):
    def __init__(self, project, external_directory, mode):
        super().__init__(project, external_directory)
        self.mode = mode
        self._head_count = 0

    def create_base(self, checks=(EQUALS_CHECK,), fraud=0, legit=20, tagged=False, gate=None, **settings):
        labels = ["fraud"] * fraud + ["legit"] * legit
        cases = [
            {"id": f"c{index}", "vars": {"key": index, "label": label}, "tags": [label] if tagged else []}
            for index, label in enumerate(labels)
        ]
        self.project.write("app.py", _APP)
        self.project.write("settings.json", {"side": "base"} | settings)
        provider = {"id": "app", "type": "python", "function": "app.py:answer"}
        self.write_suite(
            cases, providers=[provider], defaults={"assert": list(checks)}, gate=gate or {}, concurrency=32
        )
        self.run_git("init", "-b", "main")
        self.commit()
        self.run_git("checkout", "-b", "change")
        if self.mode == "baseline":
            assert self.project.run_cli("baseline", "record").code == 0
        elif self.mode == "diff":
            self._base_id = self.project.run("--no-cache").id
        elif self.mode == "git with history":
            self.run_gate("--repeat", 6)

    def compare_head(self, *flags, **settings):
        self._head_count += 1
        self.project.write("settings.json", {"side": f"head {self._head_count}"} | settings)
        if self.mode == "diff":
            self._diff_arguments = ("diff", self._base_id, self.project.run("--no-cache").id, *flags)
            return self.project.run_json(*self._diff_arguments)
        return self.project.run("--against", "baseline" if self.mode == "baseline" else "git:main", *flags)

    def render_report(self, *flags):
        command = self._diff_arguments if self.mode == "diff" else ("report", "latest")
        return self.project.run_cli(*command, *flags).out

    def read_terminal_text(self):
        return " ".join(self.render_report().split())


def get_metric(result, kind, name=None):
    (metric,) = (
        metric
        for metric in result.comparison["metrics"]
        if metric["kind"] == kind and name in (None, metric["name"])
    )
    return metric
