"""One harmless run, on a service that exists only for it, through the real Bolt and gateway."""

import asyncio
import tempfile
from pathlib import Path

import yaml

from planrunner import service
from planrunner.client import Client
from planrunner.code.harmless import HarmlessTask
from planrunner.config import Config
from planrunner.model import NodeResult, Run
from planrunner.runtime.concurrency import finish_in_thread
from planrunner.wire import ResultQuery, RunRequest

ENVIRONMENT = "production"
_NAME = "planrunner_doctor"
_RUN_TIMEOUT = 120
_TIMEOUT = 300


async def run_once(
    config: Config, node: str, task: HarmlessTask
) -> tuple[Run, list[NodeResult], str]:
    """Return the ended run, its results and its log. Raises PlanrunnerError or TimeoutError.

    It shares only PE and Bolt with the installed service, which need not be running.
    """
    with tempfile.TemporaryDirectory(prefix="planrunner-doctor-") as folder:
        own = await finish_in_thread(_lay_out, Path(folder), config, node, task)
        token = await service.create_token(own, _NAME, _NAME)
        async with service.started(own, api=True, worker=True) as started:
            assert started.url
            assert started.worker
            try:
                async with asyncio.timeout(_TIMEOUT), Client(started.url, token) as client:
                    while not any(each.revision for each in (await client.environments()).items):  # noqa: ASYNC110
                        await asyncio.sleep(0.1)
                    run = await client.follow((await client.submit(RunRequest(wrapper=_NAME))).id)
                    results = await client.results(run.id, ResultQuery())
                    return run, list(results.items), await client.log(run.id)
            finally:
                started.worker.cancel_runs()


def _lay_out(root: Path, config: Config, node: str, task: HarmlessTask) -> Config:
    """Write a plan, its wrapper and a config. It is a plan so that PE is asked for a plan job."""
    step = {"task": task.name, "targets": node, "parameters": dict(task.params)}
    wrapper = {
        "plan": _NAME,
        "allow": [_NAME],
        "nodes": {"match": [node]},
        "tasks": [task.name],
        "timeout": _RUN_TIMEOUT,
        "queue_timeout": _RUN_TIMEOUT,
    }
    files = {
        f"environments/{ENVIRONMENT}/modules/{_NAME}/plans/init.yaml": {"steps": [step]},
        f"rbac/wrappers/{_NAME}.yaml": wrapper,
        "rbac/roles.yaml": {_NAME: {"users": [_NAME]}},
        "config.yaml": {
            "listen": "127.0.0.1:0",
            "state_dir": "state",
            "rbac_dir": "rbac",
            "code": {
                "environments_dir": "environments",
                "basemodulepath": [],
                "quiet_period": 0.1,
                "check_plans": False,
            },
            "orchestrator": {"url": "https://replaced", "cacert": "below", "token_file": "below"},
        },
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(yaml.safe_dump(content), encoding="utf-8")
    shared = {"orchestrator": config.orchestrator, "bolt": config.bolt}
    return Config.load(root / "config.yaml").model_copy(update=shared)
