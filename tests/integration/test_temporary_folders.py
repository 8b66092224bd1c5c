"""A temporary folder is removed only after all the work in it has ended."""

import asyncio
import threading

import pytest

from planrunner.authoring.check import LiveCode, PlanReader, Report, check_plans, live_aliases
from planrunner.bolt.output import NoResultError
from planrunner.bolt.project import Project
from planrunner.policy.rules import load_policy

ONE_FAILS_WHILE_ANOTHER_READS = """
    def stopped(*_):
        open('{marks}/stopped', 'w').write('in its folder' if os.path.isdir(folder) else 'too late')
        sys.exit(1)

    folder = os.getcwd()
    if sys.argv[3] == 'solarch::fails':
        while not os.path.exists('{marks}/reading'):
            time.sleep(0.01)
        sys.exit('out of order')
    signal.signal(signal.SIGTERM, stopped)
    open('{marks}/reading', 'w')
    time.sleep(600)
"""


@pytest.mark.parametrize("other_environment", ["production", "staging"])
async def test_check_stops_its_other_bolts_when_one_fails(lab, monkeypatch, other_environment):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    marks, rbac = lab.site.root, lab.site.root / "rbac"
    lab.script(ONE_FAILS_WHILE_ANOTHER_READS.format(marks=marks), shows_plans=True)
    for wrapper in (rbac / "wrappers").iterdir():
        wrapper.unlink()
    lab.wrap("fails", plan="solarch::fails")
    lab.wrap("reads", plan="solarch::reads", environments=[other_environment])
    await lab.configure(bolt={"confine": "off"})
    code = LiveCode(lab.live, live_aliases(lab.live, []))
    environments = {"production": code, other_environment: code}

    with pytest.raises(NoResultError, match="out of order"):
        async with PlanReader.open(lab.config, many=False) as reader:
            await check_plans(Report(), rbac, load_policy(rbac), reader, environments)
    assert [path.read_text() for path in marks.glob("stopped")] == ["in its folder"]
    assert not reader.folder.exists()


async def test_a_cancel_while_a_project_is_being_written_leaves_no_folder(tmp_path, monkeypatch):
    began, go_on, wrote = threading.Event(), threading.Event(), threading.Event()
    write = Project._write

    def write_slowly(project):
        began.set()
        go_on.wait()
        write(project)
        wrote.set()

    async def use():
        async with Project(tmp_path / "project", [], {}).written():
            await asyncio.Future()

    monkeypatch.setattr(Project, "_write", write_slowly)
    task = asyncio.create_task(use())
    await asyncio.to_thread(began.wait)
    task.cancel()
    await asyncio.wait([task], timeout=0.2)  # a removal that does not wait has its chance
    go_on.set()
    await asyncio.wait([task])
    await asyncio.to_thread(wrote.wait)
    assert (task.cancelled(), (tmp_path / "project").exists()) == (True, False)
