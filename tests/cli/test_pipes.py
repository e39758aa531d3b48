import json
import os
import select
import signal

from support.project import make_scripts


def test_report_is_complete_when_signal_interrupts_stdout_write(project, monkeypatch):
    project.write_scripted_suite(make_scripts(400, "P"))
    project.run()
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    with project.spawn("report", "--format", "json") as process:
        select.select([process.stdout], [], [], 60)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        process.send_signal(signal.SIGCONT)
        assert len(json.loads(process.communicate()[0])["variants"][0]["per_case"]) == 400
