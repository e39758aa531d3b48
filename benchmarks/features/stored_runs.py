"""Benchmarks that read stored runs, baselines and labels."""

from benchmarks.features.rows import build_command, register_benchmark
from benchmarks.features.running import create_model_provider, create_python_provider, write_suite


def store_noisy_runs(inputs, count):
    write_suite(inputs, create_python_provider("noisy"))
    for seed in range(count):
        inputs.run_setup_command("run", "--repeat", 3, "--seed", seed)
    return sorted((inputs.directory / ".errorbar/runs").glob("*.jsonl"))


@register_benchmark("report as a table", 300, "case", "report", "latest")
@register_benchmark("report as JSON", 300, "case", "report", "latest", "--format", "json")
@register_benchmark("report as Markdown", 300, "case", "report", "latest", "--format", "md")
@register_benchmark("report as JUnit", 300, "case", "report", "latest", "--format", "junit")
@register_benchmark("show a run", 300, "case", "show", "latest")
@register_benchmark("show a case", 300, "case", "show", "latest", "case-7")
def prepare_single_run(inputs, *arguments):
    store_noisy_runs(inputs, 1)
    return build_command(*arguments)


@register_benchmark("diff two runs", 300, "case")
def prepare_run_diff(inputs):
    return build_command("diff", *store_noisy_runs(inputs, 2))


@register_benchmark("runs", 50, "run")
def prepare_run_list(inputs):
    [stored] = store_noisy_runs(inputs._replace(size=200), 1)
    text = stored.read_text()
    for number in range(inputs.size - 1):
        name = f"{stored.stem[:-4]}{number:04x}"
        inputs.write(stored.with_stem(name), text.replace(stored.stem, name))
    return build_command("runs")


@register_benchmark("baseline record", 200, "case")
def prepare_recording(inputs):
    write_suite(inputs, create_python_provider("noisy"))
    return build_command("baseline", "record")


@register_benchmark("baseline show", 200, "case", "baseline", "show")
@register_benchmark("run against a baseline", 200, "case", "run", "--against", "baseline", "--seed", "1")
@register_benchmark("plan from a baseline", 200, "case", "plan")
def prepare_baseline(inputs, *arguments):
    write_suite(inputs, create_python_provider("noisy"))
    inputs.run_setup_command("baseline", "record", "--seed", 0)
    return build_command(*arguments)


@register_benchmark("plan from a rate", 200, "case")
def prepare_plan(inputs):
    return build_command("plan", "--rate", 0.8, "--cases", inputs.size)


@register_benchmark("judge stability", 100, "case", "stability")
@register_benchmark("judge export", 100, "case", "export")
def prepare_judged_run(inputs, command):
    write_suite(
        inputs,
        create_python_provider("answer"),
        [{"type": "llm-rubric", "value": "Is polite"}],
        grader=create_model_provider(inputs),
    )
    inputs.run_setup_command("run")
    return build_command("judge", command)


@register_benchmark("judge calibrate, pass or fail", 500, "label", ["fail", "pass"])
@register_benchmark("judge calibrate, grades", 500, "label", [1, 2, 3, 4, 5])
def prepare_calibration(inputs, scale):
    def create_label(number):
        human = inputs.rng.choice(scale)
        judge = human if inputs.rng.random() < 0.8 else inputs.rng.choice(scale)
        return {
            "case": number // 2,
            "output": inputs.generate_words(80),
            "human_label": human,
            "judge_label": judge,
        }

    return build_command(
        "judge", "calibrate", inputs.write("labels.csv", map(create_label, range(inputs.size)))
    )
