"""A failed plan goes on from the step that failed, on real Bolt."""

import asyncio

import pytest

from planrunner.admin import backup, retention
from planrunner.admin.keys import rotate_key
from planrunner.client import ServiceError
from planrunner.store import workers
from planrunner.wire import FreezeRequest, RetryRequest, ThawRequest
from planrunner.worker.gateway import relay
from tests.interruptions import Killer
from tests.lab import TARGETS, until

THREE_STEPS = """
    $first = run_task('lab::one', $targets)
    $second = run_task('lab::two', $targets)
    run_task('lab::three', $second.ok_set.targets)
    return ['old code', $first.count, $second.names.sort]"""
GO_ON = RetryRequest(from_failure=True)


@pytest.fixture
def lab(real_lab):
    tasks = {f"modules/lab/tasks/{name}.sh": "#!/bin/sh\n" for name in ("one", "two", "three")}
    real_lab.site.edit(tasks)
    real_lab.puppet_plan("three", THREE_STEPS)
    real_lab.pe.faults.failing_tasks = {"lab::two": ["b"]}
    return real_lab


def sent_since(lab, count):
    return [(job["task"], job["scope"]["nodes"]) for job in lab.sent("plan_task")[count:]]


async def go_on(lab, run, request=GO_ON):
    """Mend the nodes, go on from the failure, and return the new run and what it sent."""
    lab.pe.faults.failing_tasks, before = {}, len(lab.sent("plan_task"))
    new = await lab.ended(await lab.client.retry(run.id, request))
    return new, sent_since(lab, before)


async def refusal(lab, run, request=GO_ON):
    with pytest.raises(ServiceError) as raised:
        await lab.client.retry(run.id, request)
    return str(raised.value)


async def in_database(lab, work, *arguments):
    return await lab.service.worker._database.write(work, *arguments)


async def test_it_sends_the_failed_step_to_the_failed_nodes_and_goes_on_in_the_old_code(lab):
    await lab.start()
    run = await lab.run("three", targets="a,b")
    assert (run.state, run.failed_step) == ("failed", 2)
    lab.puppet_plan("three", "return 'new code'")
    await lab.environment(when=lambda found: found.revision != run.revision)
    new, sent = await go_on(lab, run)
    assert sent == [("lab::two", ["b"]), ("lab::three", ["a", "b"])]
    assert (new.state, new.result) == ("succeeded", ["old code", 2, ["a", "b"]])
    assert (new.revision, new.from_failure, new.suspicious) == (run.revision, True, None)
    assert new.nodes == {"a": "ok", "b": "ok"}
    replayed, live = (await lab.client.log(new.id)).split("the replay ends here")
    assert ("lab::one" in live, "lab::two" in replayed) == (False, False)


@pytest.mark.parametrize(("lines", "width"), [(500, 1), (100, 60_000)])
async def test_all_that_the_replay_logs_comes_before_the_note_of_its_end(lab, lines, width):
    talk = f"""
        $text = sprintf('%{width}s', 'x')
        Integer[1, {lines}].each |$n| {{ out::message("said ${{n}} ${{text}}") }}
        run_task('lab::two', $targets)"""
    lab.puppet_plan("talk", talk)
    await lab.start()
    new, _ = await go_on(lab, await lab.run("talk", targets="a,b"))
    replayed, live = (await lab.client.log(new.id)).split("the replay ends here")
    assert (replayed.count("said "), live.count("said ")) == (lines, 0)


async def test_its_preview_lists_what_is_skipped_and_what_is_sent_again(lab):
    await lab.start()
    run = await lab.run("three", targets="a,b")
    shown = (await lab.client.preview_retry(run.id, GO_ON)).from_failure
    assert [step.name for step in shown.skipped] == ["lab::one"]
    assert (shown.step.name, shown.nodes) == ("lab::two", ["b"])


async def test_a_failure_is_gone_on_from_only_once(lab):
    await lab.start()
    run = await lab.run("three", targets="a,b")
    first = await lab.client.retry(run.id, GO_ON, "key")
    assert f"run {first.id} goes on from this failure" in await refusal(lab, run)
    first = await lab.ended(first)
    assert f"run {first.id} goes on from this failure" in await refusal(lab, run)
    assert (await lab.client.retry(run.id, GO_ON, "key")).id == first.id
    run = await lab.client.get(run.id)
    assert (run.failed_step, [each.id for each in run.retries]) == (None, [first.id])


async def test_the_offer_stands_if_the_new_run_is_cancelled_before_it_sends_anything(
    lab, monkeypatch
):
    await lab.start()
    run = await lab.run("three", targets="a,b")
    send = relay.Relay._send

    async def freeze_and_send(self, call, job):
        await lab.client.freeze(FreezeRequest(reason="just in time"))
        return await send(self, call, job)

    with monkeypatch.context() as patch:
        patch.setattr(relay.Relay, "_send", freeze_and_send)
        first = await lab.client.retry(run.id, GO_ON)
        await lab.logged(first, "is held until the thaw")
    await lab.client.cancel(first.id)
    assert (await lab.ended(first)).state == "cancelled"
    await lab.client.thaw(ThawRequest())
    new, sent = await go_on(lab, run)
    assert (new.state, sent) == ("succeeded", [("lab::two", ["b"]), ("lab::three", ["a", "b"])])


async def test_it_is_withdrawn_once_any_other_run_has_worked_on_its_nodes(lab):
    await lab.start()
    first = await lab.run("three", targets="a,b")
    second = await lab.ended(await lab.client.retry(first.id, GO_ON))
    lab.pe.faults.failing_tasks = {}
    await lab.run("three", targets="c")
    assert (await lab.client.get(second.id)).failed_step == 2
    whole = await lab.ended(await lab.client.retry(first.id, RetryRequest()))
    assert (await lab.client.get(second.id)).failed_step is None
    assert f"run {whole.id} has worked on its nodes since" in await refusal(lab, second)
    shown = await lab.client.preview_retry(second.id, RetryRequest())
    assert [(each.retry.id, each.nodes) for each in shown.repeats] == [(whole.id, ["b"])]


async def test_it_sends_nothing_if_another_run_got_there_while_it_waited(lab):
    await lab.start()
    run = await lab.run("three", targets="a,b")
    lab.pe.faults.failing_tasks = {}
    lab.puppet_plan("three", THREE_STEPS, approval={"role": "helpdesk"})

    async def needs_approval():
        return any(each.approvals_needed for each in (await lab.client.wrappers()).items)

    await until(needs_approval)
    waiting, other = await lab.client.retry(run.id, GO_ON), await lab.submit("three", targets="a")
    approver = await lab.client_of("helpdesk1")
    await lab.ended(await approver.decide(other.id, "approve", None))
    ended = await lab.ended(await approver.decide(waiting.id, "approve", None))
    assert (ended.state, ended.jobs) == ("failed", [])
    assert f"run {other.id} has worked on its nodes since" in ended.error.msg


async def test_a_run_that_fails_again_can_be_gone_on_from_in_turn(lab):
    lab.pe.faults.failing_tasks = {"lab::two": ["b", "c"]}
    await lab.start()
    run = await lab.run("three", targets="a,b,c")
    lab.pe.faults.failing_tasks = {"lab::two": ["c"]}
    again = await lab.ended(await lab.client.retry(run.id, GO_ON))
    assert (again.state, again.failed_step, again.nodes["c"]) == ("failed", 2, "failed")
    _, sent = await go_on(lab, again)
    assert sent == [("lab::two", ["c"]), ("lab::three", ["a", "b", "c"])]
    assert [each.state for each in (await lab.client.get(run.id)).retries] == [
        "failed",
        "succeeded",
    ]
    assert "whose state is succeeded" in await refusal(lab, run)


async def test_it_is_recovered_like_any_other_run(lab, monkeypatch):
    killer = Killer(lab, monkeypatch, forgetful=True)
    await lab.start()
    run = await lab.run("three", targets="a,b")
    killer.wanted = lambda point, step: point == "inside"
    new, sent = await go_on(lab, run)
    assert (new.state, new.recoveries) == ("succeeded", 3)
    assert sent == [("lab::two", ["b"]), ("lab::three", ["a", "b"])]


async def test_an_apply_is_compiled_and_sent_again_only_for_the_failed_node(lab):
    task = "apply_helpers::apply_catalog"
    lab.puppet_plan("applies", "apply($targets) { notify { 'x': } }.count", tasks=[task])
    lab.pe.faults.failing_tasks = {task: ["b"]}
    await lab.start()
    new, sent = await go_on(lab, await lab.run("applies", targets="a,b"))
    assert (new.nodes, sent) == ({"a": "ok", "b": "ok"}, [(task, ["b"])])


async def test_the_last_branch_to_send_a_step_can_go_on(lab):
    body = """parallelize(['a', 'b']) |$node| { run_task('lab::two', $node) }
      run_task('lab::three', 'a')"""
    lab.puppet_plan("branches", body)
    await lab.start()
    _, sent = await go_on(lab, await lab.run("branches", targets="a,b"))
    assert sent == [("lab::two", ["b"]), ("lab::three", ["a"])]


@pytest.mark.parametrize(
    "body",
    [
        """$error = catch_errors() || { run_task('lab::two', 'b') }
           run_task('lab::three', 'b')
           fail_plan($error)""",
        "run_task('lab::two', 'b', _catch_errors => true)\nfail_plan('gave up')",
        "parallelize(['b', 'a']) |$node| { run_task('lab::two', $node) }",
    ],
    ids=["cleaned up", "caught", "a branch sent a later step"],
)
async def test_a_plan_that_is_past_its_failure_is_refused(lab, body):
    lab.puppet_plan("past", body)
    await lab.start()
    run = await lab.run("past", targets="a,b")
    assert (run.state, run.failed_step) == ("failed", None)
    assert "it is past that point; `retry --failed" in await refusal(lab, run)


async def failed_after_giving_up_on_a_branch(lab, monkeypatch):
    """Return a failed run whose first job passed, though neither the plan nor its poll saw that."""
    body = """wait(background() || { run_task('lab::one', 'a') }, 1, _catch_errors => true)
      run_task('lab::two', 'b')"""
    lab.puppet_plan("impatient", body)
    watch = relay.watch

    async def watch_all_but_the_first(parts, job):
        return await (asyncio.Future() if job.task == "lab::one" else watch(parts, job))

    monkeypatch.setattr(relay, "watch", watch_all_but_the_first)
    await lab.start()
    run = await lab.run("impatient", targets="a,b")
    assert (run.state, run.jobs[0].nodes) == ("failed", {"a": "ok"})
    return run


async def test_a_plan_that_gave_up_on_a_branch_is_refused(lab, monkeypatch):
    run = await failed_after_giving_up_on_a_branch(lab, monkeypatch)
    assert run.failed_step is None
    assert "it is past that point" in await refusal(lab, run)


async def test_a_job_that_the_journal_does_not_answer_is_never_sent_again(lab, monkeypatch):
    monkeypatch.setattr(relay.Relay, "may_go_on_from", lambda self, step: True)
    new, sent = await go_on(lab, await failed_after_giving_up_on_a_branch(lab, monkeypatch))
    assert (new.state, sent) == ("failed", [])
    assert "lacks the answers to step 1, lab::one" in new.error.msg


async def test_a_plan_that_is_not_safe_to_replay_is_refused(lab):
    lab.puppet_plan("unsafe", f"$x = generate('/bin/true')\n{THREE_STEPS}")
    await lab.start()
    run = await lab.run("unsafe", targets="a,b")
    assert "not safe to replay, since the plan called generate" in await refusal(lab, run)


async def test_a_node_that_pe_gave_up_on_refuses_it(lab):
    lab.pe.faults.silent_nodes = ["b"]
    await lab.start()
    run = await lab.run("three", targets="a,b")
    assert "these nodes are unknown, so check them: b" in await refusal(lab, run)


async def test_secrets_have_to_be_the_same(lab):
    plan = """plan lab::secret(TargetSpec $targets, Sensitive[String] $password) {
      run_task('lab::two', $targets)
    }"""
    lab.site.edit({"modules/lab/plans/secret.pp": plan})
    params = TARGETS | {"password": {"type": "Sensitive[String]"}}
    lab.wrap("secret", plan="lab::secret", params=params)
    await lab.start()
    run = await lab.run("secret", targets="a,b", password="swordfish")
    assert "the secret 'password' was erased" in await refusal(lab, run)
    other = RetryRequest(from_failure=True, secrets={"password": "marlin"})
    assert "a secret is not the one that the failed run had" in await refusal(lab, run, other)
    same = RetryRequest(from_failure=True, secrets={"password": "swordfish"})
    assert (await go_on(lab, run, same))[1] == [("lab::two", ["b"])]


async def test_scope_and_approval_are_checked_anew(lab):
    await lab.start()
    run = await lab.run("three", targets="a,b")
    await lab.stop()
    lab.puppet_plan("three", THREE_STEPS, nodes={"match": ["a"]})
    await lab.start()
    assert "'b'" in await refusal(lab, run)
    await lab.stop()
    lab.puppet_plan("three", THREE_STEPS, approval={"role": "helpdesk"})
    await lab.start()
    new = await lab.client.retry(run.id, GO_ON)
    assert new.state == "awaiting_approval"
    assert (await lab.client.preview_run(new.id)).from_failure.nodes == ["b"]


async def test_a_halted_rollout_finishes_its_half_done_wave_and_then_the_rest(lab):
    lab.puppet_plan("three", THREE_STEPS, rollout={"batch": 2})
    await lab.start()
    run = await lab.run("three", targets="c,a,b,d")
    assert (run.state, run.failed_step) == ("failed", 2)
    assert run.nodes == {"c": "ok", "a": "unknown", "b": "failed", "d": "untouched"}
    new, sent = await go_on(lab, run)
    assert sent[:2] == [("lab::two", ["b"]), ("lab::three", ["a", "b"])]
    assert sent[2:] == [(f"lab::{name}", ["d"]) for name in ("one", "two", "three")]
    assert (new.state, new.nodes) == ("succeeded", dict.fromkeys("abd", "ok"))


async def test_a_rollout_that_went_on_keeps_no_journal(lab):
    lab.puppet_plan("three", THREE_STEPS, rollout={"batch": 1, "max_failures": 1})
    await lab.start()
    run = await lab.run("three", targets="a,b,c")
    assert run.state == "partial"
    assert not await in_database(lab, retention.old_journals, 0)


async def test_retention_erases_the_journal(lab):
    await lab.start()
    run = await lab.run("three", targets="a,b")
    assert not await in_database(lab, retention.old_journals, 3600)
    assert await in_database(lab, retention.old_journals, 0)
    assert "its journal is no longer kept" in await refusal(lab, run)


async def test_a_restore_erases_the_journal(lab):
    await lab.start()
    run = await lab.run("three", targets="a,b")
    await in_database(lab, backup.make_safe, "admin", "backup")
    assert "its journal is no longer kept" in await refusal(lab, run)


async def test_the_journal_outlasts_rotations_of_the_key(lab):
    await lab.start()
    run = await lab.run("three", targets="a,b")
    for _ in range(3):
        await in_database(lab, rotate_key, lab.service.worker._parts.context.vault, "admin")
    assert (await go_on(lab, run))[0].state == "succeeded"


async def test_it_is_refused_while_a_worker_of_the_first_release_lives(lab):
    await lab.start()
    run = await lab.run("three", targets="a,b")
    await in_database(lab, workers.heartbeat, "old", workers.WorkerStatus(capacity=1))
    assert "a worker of release 0.1.0 is alive" in await refusal(lab, run)


async def test_a_second_ordinary_retry_is_warned_of_the_first(lab):
    await lab.start()
    run = await lab.run("three", targets="a,b")
    first = await lab.ended(await lab.client.retry(run.id, RetryRequest()))
    shown = await lab.client.preview_retry(run.id, RetryRequest())
    assert [(each.id, each.state) for each in shown.earlier_retries] == [(first.id, "failed")]
