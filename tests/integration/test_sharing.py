"""Limits, priorities, turns, node locks and drift, in a running service."""

import asyncio
import json

import pytest

from planrunner import service
from planrunner.db import schema
from tests.lab import PATIENCE, TARGETS, finish, until

LONG = {"plan": "solarch::long", "params": TARGETS}


async def test_an_urgent_run_has_a_slot_and_a_place_behind_a_full_queue(lab):
    lab.wrap("restart", **LONG, priority="urgent")
    await lab.start(limits={"max_running": 2, "max_queued": 2, "max_per_requester": 2})
    hold = lab.hold()
    await lab.submit("long", targets="p0")
    await until(lambda: hold.arrived)
    patches = [await lab.submit("long", targets=f"p{number}") for number in (1, 2)]
    assert [run.queue_position for run in patches] == [1, 2]
    assert "kept for urgent" in patches[0].waiting_for.detail
    full = await lab.post_run("long", {"targets": "p3"})
    assert (full.status, full.headers["Retry-After"]) == (429, "30")
    hold.release("web")
    assert (await lab.run("restart", targets="web")).state == "succeeded"
    assert hold.arrived == ["p0", "web"]


async def test_requesters_take_turns_within_a_priority(lab):
    lab.wrap("chore", **LONG, priority="low")
    await lab.start_without_worker()
    runs = [await lab.submit("chore", targets="low")]
    for user, nodes in (("helpdesk1", ["a1", "a2", "a3"]), ("helpdesk2", ["b1", "b2"])):
        runs += [await lab.submit("long", user=user, targets=node) for node in nodes]
    listed = sorted(await lab.all_runs(), key=lambda run: run["queue_position"])
    assert {run["waiting_for"]["kind"] for run in listed} == {"worker"}
    await lab.stop()
    await lab.start(limits={"max_running": 1})
    await lab.ended(runs[0])
    sent = [body["scope"]["nodes"] for body in lab.sent("plan_task")]
    assert sent == [["a1"], ["b1"], ["a2"], ["b2"], ["a3"], ["low"]]
    assert sent == [run["params"]["targets"] for run in listed]


async def test_wrapper_and_requester_limits_hold_back_only_their_own(lab):
    lab.wrap("single", **LONG, max_concurrent=1)
    await lab.start(limits={"max_per_requester": 2, "max_queued_per_requester": 1})
    hold = lab.hold()
    await lab.submit("single", targets="a")
    await until(lambda: hold.arrived)
    by_wrapper = await lab.submit("single", user="helpdesk1", targets="b")
    await lab.submit("long", targets="c")
    await until(lambda: len(hold.arrived) == 2)
    by_requester = await lab.submit("long", targets="d")
    assert (await lab.post_run("inner")).status == 429
    assert (await lab.ended(await lab.submit("inner", user="helpdesk2"))).state == "succeeded"
    await lab.waiting(by_wrapper, "wrapper_limit")
    await lab.waiting(by_requester, "requester_limit")
    hold.release()
    assert {(await lab.ended(run)).state for run in (by_wrapper, by_requester)} == {"succeeded"}


async def test_a_run_that_waits_too_long_expires_and_says_what_for(lab):
    lab.wrap("inner", queue_timeout="1h")
    await lab.start()
    await lab.cli("freeze", "--reason", "INC-3")
    command = await lab.spawn("run", "inner")
    waiting = b"Waiting at position 1: admin froze everything: INC-3\n"
    await asyncio.wait_for(command.stdout.readuntil(waiting), PATIENCE)
    an_hour_later = schema.runs.update().values(expires_at=schema.runs.c.expires_at - 3600)
    async with service.database_on_host(lab.config) as database:
        await database.write(lambda conn: conn.execute(an_hour_later))
    ended = await finish(command)
    assert ended.code == 8
    assert "was not started: admin froze everything" in ended.out
    metrics = (await lab.http("GET", "/metrics")).body
    assert 'planrunner_timeouts_total{kind="queue",wrapper="inner"} 1.0' in metrics


async def test_launches_wait_for_memory(lab):
    await lab.start(limits={"min_free_memory_mb": 2**30})
    assert (await lab.waiting(await lab.submit("inner"), "memory")).state == "queued"


async def test_no_more_runs_start_together_than_fit_in_memory(lab, monkeypatch):
    monkeypatch.setattr("planrunner.worker.worker.available_mb", lambda: 1150)
    monkeypatch.setattr("planrunner.worker.supervisor._START_LIMIT", 3600)
    lab.script("time.sleep(600)")  # it never gets as far as its plan
    await lab.start(limits={"min_free_memory_mb": 1000})
    await lab.cli("freeze", "--reason", "so that all are claimed together")
    runs = [await lab.submit("inner") for _ in range(4)]
    await lab.cli("thaw")
    await lab.waiting(runs[-1], "memory")
    states = [(await lab.client.get(run.id)).state for run in runs]
    assert states == ["running", "running", "queued", "queued"]


@pytest.fixture
def exclusive(lab):
    lab.wrap("patch", **LONG, exclusive=True)
    lab.wrap("reboot", plan="solarch::caught", params=TARGETS, exclusive=True)
    return lab


async def test_exclusive_runs_never_share_a_node_and_a_large_one_is_not_starved(exclusive):
    lab = await exclusive.start()
    hold = lab.hold()
    first = await lab.submit("patch", user="helpdesk1", targets="a")
    await until(lambda: hold.arrived)
    large, small = await lab.submit("reboot", targets="a b"), await lab.submit("patch", targets="b")
    hold.release("c")
    assert (await lab.run("patch", targets="c")).state == "succeeded"
    holders = [(await lab.waiting(run, "node_lock")).waiting_for.holder for run in (large, small)]
    assert holders == [first.id, large.id]
    status = (await lab.cli("status", large.id)).out
    assert f"at position 1: a is locked by run {first.id} (patch, for helpdesk1)" in status
    hold.release()
    await lab.ended(small)
    assert hold.arrived == ["a", "c", "a", "b", "b"]
    assert (await lab.client.locks()).items == []


async def test_a_node_that_a_plan_picks_is_locked_or_fails_the_step_at_once(either_lab):
    either_lab.wrap("patch", **LONG, exclusive=True)
    either_lab.plan("picks", "a", exclusive=True)
    lab = await either_lab.start()
    hold = lab.hold()
    holder = await lab.submit("picks")
    await until(lambda: hold.arrived)
    await lab.waiting(await lab.submit("patch", targets="a"), "node_lock")
    refused = await lab.run("picks")
    error = refused.error.details["result_set"][0]["value"]["_error"]
    assert error["kind"] == "planrunner/node-locked"
    assert holder.id in error["msg"]
    assert (refused.nodes, hold.arrived) == ({"a": "untouched"}, ["a"])


async def test_the_lock_on_an_unknown_node_stays_until_its_job_ends_or_an_operator_says(exclusive):
    lab = await exclusive.start()
    hold = lab.hold()
    hold.release("done")
    run = await lab.submit("patch", targets="a b done")
    await lab.when(run, lambda found: found.nodes["done"] == "ok")
    assert "cancel that run first" in (await lab.cli("unlock", "a")).err
    await lab.ended(await lab.client.cancel(run.id))
    locks = json.loads((await lab.cli("locks", "--format", "json")).out)["items"]
    assert [(lock["node"], lock["state"]) for lock in locks] == [(n, "cancelled") for n in "ab"]
    on_a, on_b = [await lab.submit("reboot", targets=node) for node in "ab"]
    assert "may still have a task running" in on_a.waiting_for.detail
    hold.release("a")
    assert (await lab.ended(on_a)).state == "succeeded"
    await lab.waiting(on_b, "node_lock")
    assert (await lab.cli("unlock", "b", user="helpdesk1")).code == 2
    assert (await finish(await lab.spawn("unlock", " B", "--reason", "checked"))).code == 0
    await lab.when(on_b, lambda found: found.state == "running")
    assert "admin unlocked b: checked" in await lab.client.log(run.id)


@pytest.mark.parametrize("on_drift", ["warn", "fail"])
async def test_a_task_that_changed_under_a_run_is_reported_or_refused(either_lab, on_drift):
    either_lab.plan("two", "a", "b", on_drift=on_drift)
    either_lab.site.edit({"modules/solarch/tasks/nap.sh": "v1"})
    lab = await either_lab.start()
    hold = lab.hold()
    run = await lab.submit("two")
    await until(lambda: hold.arrived)
    lab.site.edit({"modules/solarch/tasks/nap.sh": "v2"})
    hold.release()
    run = await lab.ended(run)
    assert [job.drift for job in run.jobs] == [[], ["solarch/tasks/nap.sh"]]
    assert run.drift == ["solarch::nap"]
    assert "not the revision's: solarch/tasks/nap.sh" in await lab.client.log(run.id)
    expected = {"warn": ("succeeded", ["a", "b"]), "fail": ("failed", ["a"])}
    assert (run.state, hold.arrived) == expected[on_drift]


async def test_a_plan_cannot_pick_a_node_that_an_earlier_run_is_waiting_for(exclusive):
    exclusive.plan("picks", "b", exclusive=True)
    lab = await exclusive.start()
    hold = lab.hold()
    await lab.submit("patch", targets="a")
    await until(lambda: hold.arrived)
    await lab.submit("patch", targets="a b")
    refused = await lab.run("picks")
    assert "another run holds b" in await lab.client.log(refused.id)
    assert (refused.state, hold.arrived) == ("failed", ["a"])


async def test_fixed_targets_are_locked_at_the_start(lab):
    lab.wrap("db", plan="solarch::long", fixed={"targets": "db1"}, exclusive=True)
    await lab.start()
    hold = lab.hold()
    first, second = await lab.submit("db"), await lab.submit("db")
    assert (await lab.waiting(second, "node_lock")).waiting_for.holder == first.id
    hold.release()
    assert (await lab.ended(second)).state == "succeeded"


async def test_on_a_nearly_full_disk_runs_wait_and_new_ones_are_refused(lab):
    await lab.start_without_worker()
    run = await lab.submit("inner")
    await lab.stop()
    await lab.start(ready=False, limits={"min_free_disk_mb": 2**40})
    refused = await lab.post_run("inner")
    assert refused.status == 503
    assert refused.body["code"] == "disk-full"
    assert not await lab.ready()
    await lab.waiting(run, "disk")
