"""Benchmarks that import other tools' results and tables."""

import json
import zipfile
from functools import partial

from benchmarks.features.rows import build_command, register_benchmark


def generate_outcomes(inputs, trials):
    """Yield the case index, the trial index and whether the trial passed."""
    for case, rate in enumerate(inputs.generate_pass_rates()[: inputs.size // trials]):
        for trial in range(trials):
            yield case, trial, inputs.rng.random() < rate


def generate_transcript(inputs, turns):
    return [
        {"role": ("user", "assistant")[turn % 2], "content": inputs.generate_words(60)}
        for turn in range(turns)
    ]


def write_promptfoo_results(inputs):
    def create_result(case, passed):
        check, variables = (
            {"type": "icontains", "value": inputs.generate_words(2)},
            {"question": inputs.generate_words(25)},
        )
        graded = {"pass": passed, "score": int(passed), "reason": inputs.generate_words(8)}
        return {
            "success": passed,
            "score": int(passed),
            "promptIdx": 0,
            "testIdx": case,
            "prompt": {"raw": "Answer: " + variables["question"], "label": "Answer: {{question}}"},
            "provider": {"id": "openai:mock"},
            "vars": variables,
            "testCase": {"vars": variables, "assert": [check]},
            "response": {"output": inputs.generate_words(80), "tokenUsage": {"prompt": 60, "completion": 90}},
            "gradingResult": graded | {"componentResults": [graded | {"assertion": check}]},
            "latencyMs": inputs.rng.randint(200, 3000),
        }

    results = [create_result(case, passed) for case, _, passed in generate_outcomes(inputs, 1)]
    return inputs.write("results.json", {"results": {"version": 3, "results": results, "stats": {}}})


def write_inspect_log(inputs):
    spec = {"task": "help", "model": "mock", "config": {"epochs": 2}}
    with zipfile.ZipFile(inputs.directory / "log.eval", "w", zipfile.ZIP_DEFLATED) as log:
        log.writestr("header.json", json.dumps({"status": "success", "eval": spec, "plan": {}}))
        for case, trial, passed in generate_outcomes(inputs, 2):
            messages = generate_transcript(inputs, 4)
            sample = {"id": case, "epoch": trial + 1, "input": f"Question {case}", "messages": messages}
            sample["scores"] = {"match": {"value": "IC"[passed], "answer": inputs.generate_words(5)}}
            sample["events"] = [{"event": "model", "input": messages[: index + 1]} for index in range(4)]
            log.writestr(f"samples/{case}_epoch_{trial + 1}.json", json.dumps(sample))
    return "log.eval"


def write_lm_eval_samples(inputs):
    samples = (
        {
            "doc_id": case,
            "doc": {"question": inputs.generate_words(40), "answer": inputs.generate_words(40)},
            "arguments": {"gen_args_0": {"arg_0": inputs.generate_words(400)}},
            "filtered_resps": [inputs.generate_words(2)],
            "filter": "strict",
            "metrics": ["exact_match"],
            "exact_match": int(passed),
        }
        for case, _, passed in generate_outcomes(inputs, 1)
    )
    return inputs.write("samples_math_2026-01-01T00-00-00.1.jsonl", samples)


def write_harbor_job(inputs):
    for case, trial, passed in generate_outcomes(inputs, 5):
        name = f"task-{case}__{trial}"
        result = {"task_name": f"task-{case}", "trial_name": name, "agent_info": {"name": "agent"}}
        result["config"] = {"agent": {"model_name": "mock"}}
        inputs.write(
            f"job/{name}/result.json", result | {"verifier_result": {"rewards": {"reward": int(passed)}}}
        )
    return "job"


def write_terminal_bench_results(inputs):
    results = [
        {"task_id": f"task-{case}", "trial_name": f"task-{case}.{trial}", "is_resolved": passed}
        | {"failure_mode": "unset", "instruction": f"Make test {case} pass. " * 20}
        for case, trial, passed in generate_outcomes(inputs, 5)
    ]
    return inputs.write("run/results.json", {"results": results, "n_resolved": 0})


def write_tau_results(inputs):
    episodes = [
        {
            "task_id": case,
            "trial": trial,
            "reward": int(passed),
            "info": {},
            "traj": generate_transcript(inputs, 20),
        }
        for case, trial, passed in generate_outcomes(inputs, 4)
    ]
    return inputs.write("results.json", episodes)


def write_pydantic_evals_report(inputs):
    cases = [
        {"name": f"case-{case}", "inputs": inputs.generate_words(25), "output": inputs.generate_words(80)}
        | {"assertions": {"Contains": {"value": passed}}}
        for case, _, passed in generate_outcomes(inputs, 1)
    ]
    return inputs.write("report.json", {"name": "help", "cases": cases, "failures": []})


def write_junit_report(inputs):
    tests = "\n".join(
        f'<testcase classname="tests.test_{case // 50}" name="test_{case}" time="0.4">'
        + ("" if passed else f'<failure message="assert False">{inputs.generate_words(150)}</failure>')
        + "</testcase>"
        for case, _, passed in generate_outcomes(inputs, 1)
    )
    return inputs.write("junit.xml", f'<testsuite name="pytest">{tests}</testsuite>')


def generate_records(inputs, rates, systems=1, trials=5, scores=False, clusters=0):
    """Yield result records for `systems` systems with decreasing pass rates."""
    for system in range(systems):
        for case, rate in enumerate(rates):
            probability = rate ** (1 + system / 10)
            cluster = {"cluster": f"group-{case % clusters}"} if clusters else {}
            for trial in range(trials):
                if scores:
                    result = {"score": round(probability * inputs.rng.uniform(0.8, 1), 4)}
                else:
                    result = {"passed": int(inputs.rng.random() < probability)}
                yield {"system": f"model-{system}", "case": f"case-{case}", "trial": trial} | result | cluster


def write_table(name, inputs, **shape):
    return inputs.write(
        name, generate_records(inputs, inputs.generate_pass_rates()[: inputs.size // 5], **shape)
    )


def write_workbook(inputs):
    import pandas

    pandas.read_csv(inputs.directory / write_table("rows.csv", inputs)).to_excel(
        inputs.directory / "rows.xlsx", index=False
    )
    return "rows.xlsx"


@register_benchmark("read promptfoo", 1000, "trial", write_promptfoo_results)
@register_benchmark("read Inspect", 1000, "trial", write_inspect_log)
@register_benchmark("read lm-eval", 1000, "trial", write_lm_eval_samples)
@register_benchmark("read Harbor", 500, "trial", write_harbor_job)
@register_benchmark("read Terminal-Bench", 500, "trial", write_terminal_bench_results)
@register_benchmark("read τ-bench", 400, "trial", write_tau_results)
@register_benchmark("read pydantic-evals", 1000, "trial", write_pydantic_evals_report)
@register_benchmark("read JUnit", 1000, "trial", write_junit_report)
@register_benchmark("read CSV", 100_000, "trial", partial(write_table, "rows.csv"))
@register_benchmark("read CSV, scores", 100_000, "trial", partial(write_table, "rows.csv", scores=True))
@register_benchmark("read JSON Lines", 10_000, "trial", partial(write_table, "rows.jsonl"))
@register_benchmark("read xlsx", 2000, "trial", write_workbook)
def prepare_report(inputs, write):
    return build_command("report", write(inputs))


@register_benchmark("diff, 1 trial a case", 1000, "case", {"trials": 1})
@register_benchmark("diff, 5 trials", 1000, "case", {})
@register_benchmark("diff, 5 trials in clusters", 1000, "case", {"clusters": 40})
@register_benchmark("diff, 5 scores", 1000, "case", {"scores": True})
@register_benchmark("diff, 5 trials, bootstrap", 1000, "case", {}, "--method", "bootstrap")
@register_benchmark("diff, 5 scores, sign-flip", 1000, "case", {"scores": True}, "--method", "sign-flip")
def prepare_diff(inputs, shape, *flags):
    rates = inputs.generate_pass_rates()
    sides = [
        inputs.write(f"{side}.csv", generate_records(inputs, rates, **shape)) for side in ("base", "head")
    ]
    return build_command("diff", *sides, *flags)


@register_benchmark("rank, 500 cases", 20, "system", {"trials": 1})
@register_benchmark("rank, 500 cases in clusters", 20, "system", {"trials": 1, "clusters": 12})
@register_benchmark("rank, 500 cases × 3 scores", 10, "system", {"trials": 3, "scores": True})
def prepare_rank(inputs, shape):
    rates = inputs._replace(size=500).generate_pass_rates()
    return build_command(
        "rank", inputs.write("board.csv", generate_records(inputs, rates, inputs.size, **shape))
    )
