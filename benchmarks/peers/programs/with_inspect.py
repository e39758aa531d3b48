"""The workload as an Inspect task."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample, csv_dataset
from inspect_ai.scorer import includes, pattern
from inspect_ai.solver import generate, prompt_template


@task
def create_task():
    return Task(
        # Each scorer passes on any one of the targets.
        dataset=csv_dataset(
            "cases.csv", lambda row: Sample(row["question"], id=row["id"], target=["answer", "42"])
        ),
        solver=[prompt_template("Answer briefly: {prompt}"), generate()],
        scorer=[includes(), pattern("([0-9]+)")],
    )
