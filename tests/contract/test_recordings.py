"""One suite, drawn from recordings of Bolt 4.0.0, that real Bolt and the Bolt stand-in both pass.

Real Bolt replays every recording. The stand-in cannot read the Puppet language, so it gets YAML
twins of the plans; real Bolt runs the twins too, which shows that they are twins.
"""

import itertools
import json
import os
import re
import shutil
import signal
import socket

import pytest
import yaml

from planrunner.sandbox import standin
from tests.lab import FIXTURES, finish, real_bolt, spawn, until

RECORDINGS = {case["case"]: case for case in json.loads((FIXTURES / "recordings.json").read_text())}
TWINNED = [
    *("notice-default-level", "notice-info-level", "task-ok", "yaml-plan", "node-fails"),
    *("exit-0-with-failed-node", "result-looks-like-error", "unknown-plan", "wrong-type"),
    *("unknown-parameter", "missing-parameter", "sigint", "sigterm", "orchestrator-blip"),
    *("poll-timeout", "token-expired", "orchestrator-down", "deploy-mid-run"),
    *("show-steps", "show-nope"),
]
# YAML has no notice(): these twins say their text as a message, which Bolt prints to the console.
TWIN_STDERR = {
    "notice-default-level": ["solarch::hiplan says: Hello World!"],
    "notice-info-level": [
        "Loaded project from '<project>'\x1b[0m",
        "Starting: plan solarch::hiplan\x1b[0m",
        "solarch::hiplan says: Hello World!",
        "solarch::hiplan says: Hello World!\x1b[0m",
        "Finished: plan solarch::hiplan in 0.0 sec\x1b[0m",
    ],
    "result-looks-like-error": [
        line
        for line in RECORDINGS["result-looks-like-error"]["stderr"].splitlines()
        if not line.startswith(("a notice", "a warning", "an info"))
    ],
}


class Stage:
    def __init__(self, site, command, plans):
        self.pe, self.command, self.folder = site.simulator, command, site.root / "project"
        shutil.copytree(FIXTURES / plans, self.folder / "modules")
        self.pcp = {
            "service-url": self.pe.url,
            "cacert": str(self.pe.cacert),
            "token-file": str(site.root / "pe-token"),
        }
        self.settings = {"analytics": False}

    async def start(self, argv, stdin):
        (self.folder / "bolt-project.yaml").write_text(yaml.safe_dump(self.settings))
        inventory = {"config": {"transport": "pcp", "pcp": self.pcp}}
        (self.folder / "inventory.yaml").write_text(yaml.safe_dump(inventory))
        env = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "LANG": "C.UTF-8"}
        process = await spawn(self.command, *argv, cwd=self.folder, env=env)
        process.stdin.write(json.dumps(stdin or {}).encode())
        process.stdin.close()
        return process

    async def replay(self, name):
        case = RECORDINGS[name]
        with socket.socket() as unheard:
            unheard.bind(("127.0.0.1", 0))
            if name == "orchestrator-down":
                self.pcp["service-url"] = f"https://127.0.0.1:{unheard.getsockname()[1]}"
            if name == "poll-timeout":
                self.pcp["job-poll-timeout"] = 2
            self.pe.faults.token_expired = name == "token-expired"
            process = await self.start(case["argv"][1:], case["stdin"])
            await self.interfere(name, process)
            return await finish(process, None)

    async def interfere(self, name, process):
        if name in ("sigint", "sigterm", "orchestrator-blip", "deploy-mid-run"):
            await until(lambda: any(call["method"] == "GET" for call in self.pe.calls))
        if name in ("sigint", "sigterm"):
            process.send_signal(signal.Signals[name.upper()])
        elif name == "orchestrator-blip":
            self.pe.faults.outage = True
        elif name == "deploy-mid-run":
            for path in self.folder.glob("modules/solarch/plans/*er.*"):
                path.write_text(path.read_text().replace("v1", "v2"))

    def text(self, text):
        """Remove what differs from one machine or moment to the next."""
        text = text.replace(str(self.folder), "<project>")
        text = re.sub(r"in [\d.]+ sec", "in N sec", text)
        text = re.sub(r"orchestrator https://\S+", "orchestrator <key>", text)
        return re.sub(r".*connection refused.*", "connection refused", text, flags=re.I)

    def value(self, value):
        """Remove that too from JSON, with Ruby's source positions and class names."""
        if isinstance(value, dict):
            unstable = ("file", "line", "column", "class", "stack_trace")
            kept = {key: self.value(item) for key, item in value.items() if key not in unstable}
            if kept.get("kind") == "bolt/pal-error":  # the stand-in words a mismatch its own way
                kept["msg"] = re.sub(r"(' expects) .*", r"\1", kept["msg"])
            if kept.get("details") == {}:
                del kept["details"]
            return kept | ({"plan_job": "N"} if "plan_job" in kept else {})
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def calls(self, calls):
        """Polls are one a second, so only their place in the order counts."""
        general = [self.value(c) | {"path": re.sub(r"/\d+", "/N", c["path"])} for c in calls]
        return [call for call, _ in itertools.groupby(general)]

    def lines(self, lines):
        return sorted(map(self.text, lines))  # Bolt logs from several threads


async def check(stage, name, stderr):
    case = RECORDINGS[name]
    ended = await stage.replay(name)
    assert ended.code == case["exit"], ended
    printed, recorded = (json.loads(text or '"nothing"') for text in (ended.out, case["stdout"]))
    if name in ("localhost-leaves-pcp", "uri-leaves-pcp"):  # these print whoever runs the test
        printed[0]["value"], recorded[0]["value"] = (
            set(printed[0]["value"]),
            set(recorded[0]["value"]),
        )
    assert stage.value(printed) == stage.value(recorded)
    assert stage.calls(stage.pe.calls) == stage.calls(case["orchestrator_calls"])
    assert stage.lines(ended.err.splitlines()) == stage.lines(stderr)


@pytest.fixture(params=["stand-in", "real-bolt"])
def twins(request, site):
    command = real_bolt() if request.param == "real-bolt" else standin.install(site.root)
    return Stage(site, command, "yaml_plans")


@pytest.mark.parametrize("name", RECORDINGS)
async def test_real_bolt_does_as_recorded(site, name):
    stage = Stage(site, real_bolt(), "puppet_plans")
    await check(stage, name, RECORDINGS[name]["stderr"].splitlines())


@pytest.mark.parametrize("name", TWINNED)
async def test_yaml_twins_do_as_recorded(twins, name):
    await check(twins, name, TWIN_STDERR.get(name, RECORDINGS[name]["stderr"].splitlines()))


async def test_the_log_file_names_the_logger_of_each_record(twins):
    twins.settings["log"] = {"run.log": {"level": "info"}}
    await twins.replay("task-ok")
    records = re.findall(
        r"(?m)^[\dT:.-]{26} INFO   \[[^\]]*\] \[(\S+)\] (\S+)",
        (twins.folder / "run.log").read_text(),
    )
    assert sorted((logger, word[:9]) for logger, word in records) == [
        ("Bolt::Executor", "Running"),
        ("Bolt::Executor", '[{"target'),
        ("Bolt::Logger", "Loaded"),
        *[("Bolt::Outputter::Logger", "Finished:")] * 2,
        *[("Bolt::Outputter::Logger", "Starting:")] * 2,
    ]


@pytest.mark.parametrize("name", sorted(RECORDINGS.keys() - TWINNED))
async def test_the_stand_in_refuses_the_other_recordings_by_name(site, name):
    stage = Stage(site, standin.install(site.root), "puppet_plans")
    ended = await stage.replay(name)
    error = json.loads(ended.out)
    assert (ended.code, error["kind"]) == (1, "stand-in/unsupported")
    assert RECORDINGS[name]["argv"][3] in error["msg"]
    assert not site.simulator.calls


@pytest.mark.parametrize(
    ("step", "named"),
    [
        ("{command: id, targets: a}", "the command step"),
        ("{name: x, eval: 1}", "the eval step"),
        ("{task: t, targets: a, run_as: root}", "run_as in a task step"),
        ("{task: t, targets: localhost}", "the target localhost"),
        ("{task: t, targets: 'local://x'}", "the target local://x"),
        ("{message: $x.length}", "the expression $x.length"),
    ],
)
async def test_the_stand_in_refuses_other_yaml_by_name(site, step, named):
    stage = Stage(site, standin.install(site.root), "yaml_plans")
    (stage.folder / "modules/solarch/plans/odd.yaml").write_text(f"steps: [{step}]")
    ended = await finish(
        await stage.start(["plan", "run", "solarch::odd", "--format", "json"], {}), None
    )
    assert ended.code == 1
    assert f"does not support {named};" in json.loads(ended.out)["msg"]
