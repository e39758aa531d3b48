import pytest
from support.viewer import ViewerProcess


@pytest.fixture
def start_viewer(project):
    """Return a function that starts `errorbar view`. Teardown asserts that each process exits cleanly."""
    started = []

    def start_process(*arguments):
        started.append(project.spawn("view", "--port", 0, *arguments))
        return ViewerProcess(started[-1])

    yield start_process
    for process in started:
        process.terminate()
        _, errors = process.communicate(timeout=30)
        assert (process.returncode, "Traceback" in errors) == (0, False), errors


@pytest.fixture
def read_stored_files(project):
    """Return a function that reads the store's files, except the indexes that are built in the background."""
    root = project.directory / ".errorbar"

    def read_files():
        entries = [entry for entry in root.iterdir() if entry.name != "index"]
        return {
            file: file.read_bytes() for path in entries for file in (path, *path.rglob("*")) if file.is_file()
        }

    return read_files
