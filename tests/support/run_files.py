"""Edit stored run files, to reproduce the states left by a killed process or an earlier release."""

import json


def rewrite_lines(project, transform):
    """Apply `transform` to each line of every run. It returns the new line, or None to drop it."""
    for path in (project.directory / ".errorbar" / "runs").glob("*.jsonl"):
        lines = (transform(json.loads(line)) for line in path.read_text().splitlines())
        path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines if line))


def drop_errored_trials(project):
    """Remove errored trials and their run's footer, as if the run had been killed before those trials."""

    def transform(line):
        return None if line.get("outcome") == "error" or line.get("errored") else line

    rewrite_lines(project, transform)


def drop_error_attribution(project):
    """Remove the fields that record the cause of errors from every run file."""
    names = ("failed_attempts", "retried_errors", "system_error", "bills")
    rewrite_lines(project, lambda line: {name: value for name, value in line.items() if name not in names})
