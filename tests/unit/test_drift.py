import json
import shutil

import pytest

from planrunner.code.drift import DriftCheck

METADATA = {"files": ["lib/files/"], "implementations": [{"name": "unix.sh", "files": ["m/lib/x"]}]}
FILES = {
    "m/tasks/init.json": json.dumps(METADATA),
    **dict.fromkeys(["m/tasks/unix.sh", "m/tasks/other.sh", "m/tasks/init.md"], "v1"),
    **dict.fromkeys(["m/lib/x", "m/plans/p.pp", "lib/files/deep/helper"], "v1"),
}


@pytest.fixture
def check(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "pinned" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "pinned" / name).write_text(text)
    shutil.copytree(tmp_path / "pinned", tmp_path / "live/modules")
    return DriftCheck([tmp_path / "pinned"], tmp_path / "live", [])


@pytest.mark.parametrize(
    ("changed", "drifts"),
    [
        *((name, True) for name in ("m/tasks/unix.sh", "m/lib/x", "lib/files/deep/helper")),
        *((name, True) for name in ("m/tasks/init.py", "lib/files/new")),
        *((name, False) for name in ("m/tasks/other.sh", "m/tasks/init.md", "m/plans/p.pp")),
    ],
)
def test_only_the_tasks_own_files_count(check, changed, drifts):
    (check.environment / "modules" / changed).write_text("v2")
    assert check.differences("m") == check.differences("m::init") == [changed] * drifts


def test_a_task_that_is_gone_or_cannot_be_compared_has_drifted(check):
    assert check.differences("only::in_pe") == []
    (check.environment / "environment.conf").write_text("broken")
    assert "cannot be compared" in check.differences("m")[0]
    shutil.rmtree(check.environment)
    assert check.differences("m::other") == ["m/tasks/other.sh"]
