"""`serve`, `api` and `worker` as real processes that get real signals."""

import asyncio
import signal

from tests.lab import until


async def test_an_accepted_run_survives_a_kill_and_runs_once_on_two_workers(lab):
    await lab.start()
    await lab.stop()
    api = await lab.start_process("api")
    runs = [await lab.submit("long", targets=f"n{number}") for number in range(12)]
    api.kill()
    await asyncio.gather(lab.start_process("api"), *(lab.start_process("worker") for _ in "ab"))
    assert {(await lab.ended(run)).state for run in runs} == {"succeeded"}
    assert sorted(body["scope"]["nodes"] for body in lab.sent("plan_task")) == sorted(
        list(run.nodes) for run in runs
    )


async def test_the_service_log_is_json_with_the_runs_id_and_no_token(lab):
    await lab.configure()
    process = await lab.start_process("serve")
    run = await lab.run("long", targets="a")
    await lab.http("POST", f"/api/v1/hooks/code-manager?token={lab.tokens['nobody']}", json={})
    process.terminate()
    assert await process.wait() == 0
    about_the_run = [entry["event"] for entry in process.log() if entry.get("run_id") == run.id]
    assert sorted(about_the_run) == ["job_sent", "run_accepted", "run_finished", "run_started"]
    assert "prt_" not in str(process.log())


async def test_a_killed_workers_run_is_lost_and_not_started_again(lab):
    await lab.configure()
    process = await lab.start_process("serve")
    hold = lab.hold()
    run = await lab.submit("long", targets="a")
    await until(lambda: hold.arrived)
    process.kill()
    await lab.start_process("serve")
    run = await lab.ended(run)
    assert (run.state, run.nodes, hold.arrived) == ("lost", {"a": "unknown"}, ["a"])
    await until(lambda: not list((lab.state / "runs").iterdir()))


async def test_one_signal_drains_a_worker_and_a_second_cancels_its_runs(lab):
    await lab.configure()
    worker = await lab.start_process("worker")
    await lab.start_process("api")
    hold = lab.hold()
    finished, cancelled = [await lab.submit("long", targets=node) for node in "ab"]
    await until(lambda: len(hold.arrived) == 2)
    worker.terminate()
    await until(lambda: any(entry["event"] == "worker_draining" for entry in worker.log()))
    waiting = await lab.submit("inner")
    hold.release("a")
    assert (await lab.ended(finished)).state == "succeeded"
    worker.send_signal(signal.SIGINT)
    assert await worker.wait() == 0
    states = [(await lab.client.get(run.id)).state for run in (cancelled, waiting)]
    assert states == ["cancelled", "queued"]
