import pytest

from errorbar.errors import InputError
from errorbar.importers import ReadOptions, read_results


class ResultFiles:
    """Writes result files in the project directory and imports them."""

    def __init__(self, project):
        self.write = project.write
        self._directory = project.directory

    def read(self, name, content=None, **options):
        path = self._directory / name if content is None else self.write(name, content)
        return read_results(path, ReadOptions(**options))

    def read_expecting_error(self, name, content=None, **options):
        with pytest.raises(InputError) as raised:
            self.read(name, content, **options)
        return str(raised.value)

    def read_outcome_codes(self, name, content=None, **options):
        return self.get_outcome_codes(self.read(name, content, **options))

    @staticmethod
    def get_outcome_codes(run):
        """Return a string per system and case: P, F or E for each trial, and ? for each missing trial."""
        return {
            name: {
                case.id: "".join(trial.outcome[0].upper() for trial in trials).ljust(planned, "?")
                for case, trials, planned in zip(
                    run.cases, run.trials[name], run.planned_trials[name], strict=True
                )
                if planned
            }
            for name in run.trials
        }


@pytest.fixture
def files(project):
    return ResultFiles(project)
