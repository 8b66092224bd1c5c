"""Runs whose Bolt is killed or parked, on real Bolt."""

import asyncio
import signal

import pytest

from planrunner.code.revisions import Revisions
from planrunner.db import clock
from planrunner.errors import CodeError
from planrunner.pe.orchestrator import Orchestrator
from planrunner.store import workers
from planrunner.wire import FreezeRequest, ThawRequest
from tests.interruptions import Killer, kill_bolt, steps_received
from tests.lab import processes, until
from tests.records import sql

NAP = "run_task('solarch::nap', $targets)"
TWO_STEPS = f"{NAP}\nout::message('between')\n{NAP}\nreturn 'done'"
APPLY = {"tasks": ["apply_helpers::apply_catalog", "solarch::nap"]}
FUNCTION = """Puppet::Functions.create_function(:'lab::count') do
  def count(path)
    File.write(path, 'x', mode: 'a')
    File.size(path)
  end
end"""


@pytest.fixture
def lab(real_lab):
    real_lab.puppet_plan("two", TWO_STEPS, exclusive=True)
    real_lab.site.edit({"modules/lab/lib/puppet/functions/lab/count.rb": FUNCTION})
    real_lab.effects = real_lab.site.root / "outside" / "effects"
    real_lab.effects.parent.mkdir()
    return real_lab


async def held_in_its_first_step(lab, wrapper="two", targets="a"):
    hold = lab.hold()
    run = await lab.submit(wrapper, targets=targets)
    await until(lambda: hold.arrived)
    return await lab.job_accepted(run), hold


async def in_database(lab, work, *arguments):
    return await lab.service.worker._database.write(work, *arguments)


async def parked(lab, wrapper="two"):
    """Return a run that was parked in its first step, with the API running and no worker."""
    await lab.start(limits={"drain_timeout": 0.01})
    run, hold = await held_in_its_first_step(lab, wrapper)
    await lab.service.worker.drain()
    await lab.stop()
    await lab.start(worker=False, ready=False)
    return await lab.waiting(run, "worker"), hold


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
async def test_a_killed_bolts_job_is_taken_up_and_not_stopped(lab, number):
    await lab.start()
    run, hold = await held_in_its_first_step(lab)
    kill_bolt(lab, run.id, number)
    going = await lab.when(run, lambda now: now.recoveries)
    assert (going.state, going.recoverable, going.revision) == ("running", True, run.revision)
    assert [lock.run for lock in (await lab.client.locks()).items] == [run.id]
    assert "Finished" not in await lab.client.log(run.id)
    hold.release()
    run = await lab.ended(run)
    assert (run.state, run.result, run.nodes) == ("succeeded", "done", {"a": "ok"})
    assert (hold.arrived, lab.sent("stop"), len(lab.sent("plan_start"))) == (["a", "a"], [], 1)


async def test_a_recovery_is_noted_counted_and_audited_and_leaves_no_journal(lab, monkeypatch):
    Killer(lab, monkeypatch).wanted = lambda point, step: (point, step) == ("inside", 2)
    await lab.start()
    run = await lab.run("two", targets="a")
    log = await lab.client.log(run.id)
    assert (log.count("between"), log.count("recovery 1: a new Bolt replays")) == (1, 1)
    (entry,) = await lab.audit("action=recover")
    assert (entry["run"], entry["details"]["why"]) == (run.id, "its Bolt was killed (Killed)")
    metric = 'planrunner_recoveries_total{cause="interrupted",wrapper="two"} 1.0'
    assert metric in (await lab.http("GET", "/metrics")).body
    assert await in_database(lab, sql, "SELECT * FROM journal_pages") == []


async def test_a_recovered_run_keeps_its_code_after_a_deploy(lab):
    await lab.start()
    run, hold = await held_in_its_first_step(lab)
    lab.puppet_plan("two", "return 'new code'", exclusive=True)
    await lab.environment(when=lambda found: found.revision != run.revision)
    kill_bolt(lab, run.id)
    hold.release()
    assert (await lab.ended(run)).result == "done"


async def test_a_step_that_a_freeze_holds_is_sent_once_after_a_recovery_and_the_thaw(lab):
    await lab.start()
    run, hold = await held_in_its_first_step(lab)
    await lab.client.freeze(FreezeRequest(reason="audit"))
    hold.release()
    await lab.logged(run, "held until the thaw")
    kill_bolt(lab, run.id)
    await lab.when(run, lambda now: now.recoveries)
    assert hold.arrived == ["a"]
    await lab.client.thaw(ThawRequest())
    assert ((await lab.ended(run)).state, hold.arrived) == ("succeeded", ["a", "a"])
    assert (await lab.client.log(run.id)).count("held until the thaw") == 1


async def test_a_rollout_goes_on_through_the_recovery_of_each_wave(lab, monkeypatch):
    Killer(lab, monkeypatch).wanted = lambda point, step: (point, step) == ("inside", 2)
    lab.puppet_plan("two", TWO_STEPS, rollout={"batch": 2})
    await lab.start()
    run = await lab.run("two", targets="a,b,c")
    assert (run.state, run.node_counts) == ("succeeded", {"ok": 3})
    assert [job["scope"]["nodes"] for job in lab.sent("plan_task")] == [["a"]] * 2 + [
        ["b", "c"]
    ] * 2


BACKEND = """Puppet::Functions.create_function(:'lab::backend') do
  def backend(key, _options, context)
    key == 'counted' ? File.write('EFFECTS', 'x', mode: 'a') : context.not_found
  end
end"""
EFFECTS = {
    "lab::count('EFFECTS')": "called lab::count, a Ruby function",
    "generate('/bin/sh', '-c', 'printf x >> EFFECTS')": "called generate, a Ruby function",
    "lookup('counted')": "called lab::backend",
    "inline_epp('<%= lab::count(\"EFFECTS\") %>')": "called lab::count",
    "file::write('EFFECTS', 'x')": "called file::write outside its working folder",
}


@pytest.mark.parametrize("call", EFFECTS)
async def test_a_plan_with_an_effect_outside_its_steps_is_lost_and_not_repeated(lab, call):
    backend = BACKEND.replace("EFFECTS", str(lab.effects))
    hiera = "{version: 5, hierarchy: [{name: ours, lookup_key: 'lab::backend'}]}"
    lab.site.edit({"modules/lab/lib/puppet/functions/lab/backend.rb": backend, "hiera.yaml": hiera})
    lab.puppet_plan("effect", f"$result = {call.replace('EFFECTS', str(lab.effects))}\n{TWO_STEPS}")
    await lab.start()
    run, hold = await held_in_its_first_step(lab, "effect")
    assert (run.recoverable, EFFECTS[call] in run.unrecoverable) == (False, True)
    kill_bolt(lab, run.id)
    run = await lab.ended(run)
    assert (run.state, run.recoveries, run.nodes) == ("lost", 0, {"a": "unknown"})
    assert EFFECTS[call] in run.error.msg
    assert (lab.effects.read_text(), hold.arrived) == ("x", ["a"])


async def test_a_declared_function_is_called_again_and_its_first_result_counts(lab, monkeypatch):
    Killer(lab, monkeypatch).wanted = lambda point, step: point == "after"
    body = f"$count = lab::count('{lab.effects}')\n{NAP}\nreturn $count"
    lab.puppet_plan("declared", body, pure_functions=["LAB::* "])
    await lab.start()
    run = await lab.run("declared", targets="a")
    assert (run.state, run.result, lab.effects.read_text()) == ("succeeded", 1, "xx")


async def test_what_a_plan_read_is_not_read_again(lab):
    lab.effects.write_text("before")
    lab.puppet_plan("reads", f"$text = file::read('{lab.effects}')\n{NAP}\nreturn $text")
    await lab.start()
    run, hold = await held_in_its_first_step(lab, "reads")
    lab.effects.unlink()
    kill_bolt(lab, run.id)
    hold.release()
    assert (await lab.ended(run)).result == "before"


async def test_a_time_from_strftime_is_the_same_in_a_replay(lab, monkeypatch):
    lab.puppet_plan("stamps", "run_task('solarch::nap', $targets, stamp => strftime('%s%L'))")
    Killer(lab, monkeypatch).wanted = lambda point, step: point == "inside"
    await lab.start()
    run = await lab.run("stamps", targets="a")
    assert (run.state, run.recoveries) == ("succeeded", 1)


@pytest.mark.parametrize(
    ("then", "why"),
    [
        ("run_task('solarch::nap', $targets, seconds => $count)", "its inputs are not the same"),
        ("if $count == 2 { return 1 }", "the plan ended before its journal did"),
        (f"if $count == 2 {{ $now = Timestamp() }}\n{NAP}", "the plan came to a call of Timestamp"),
        (f"if $count == 2 {{ background() || {{ {NAP} }}.wait }}\n{NAP}", "no branch of the plan"),
    ],
)
async def test_a_plan_that_diverges_is_lost_and_sends_nothing(lab, then, why):
    """A function that is wrongly declared pure returns a Target, which the journal cannot hold."""
    function = FUNCTION.replace(
        "File.size(path)", "call_function('get_target', File.size(path).to_s)"
    )
    lab.site.edit({"modules/lab/lib/puppet/functions/lab/count.rb": function})
    body = f"$count = Integer(lab::count('{lab.effects}').name)\n{then}\n{NAP}"
    lab.puppet_plan("diverges", body, pure_functions=["lab::count"])
    await lab.start()
    run, hold = await held_in_its_first_step(lab, "diverges")
    kill_bolt(lab, run.id)
    run = await lab.ended(run)
    assert (run.state, run.nodes, hold.arrived) == ("lost", {"a": "unknown"}, ["a"])
    assert "the replay diverged" in run.error.msg
    assert why in run.error.msg


async def test_a_replay_that_stops_advancing_is_lost(lab, monkeypatch):
    monkeypatch.setattr("planrunner.worker.gateway.replay.STALL_LIMIT", 0.5)
    function = FUNCTION.replace("File.size(path)", "sleep if File.size(path) > 1")
    lab.site.edit({"modules/lab/lib/puppet/functions/lab/count.rb": function})
    lab.puppet_plan("hangs", f"lab::count('{lab.effects}')\n{NAP}", pure_functions=["lab::count"])
    await lab.start()
    run, _ = await held_in_its_first_step(lab, "hangs")
    kill_bolt(lab, run.id)
    assert "the replay did not advance" in (await lab.ended(run)).error.msg


async def test_a_catalog_with_an_unknown_function_is_compiled_once(lab, monkeypatch):
    Killer(lab, monkeypatch).wanted = lambda point, step: point == "inside"
    block = f"notify {{ String(lab::count('{lab.effects}')): }}"
    lab.puppet_plan("applies", f"apply($targets) {{ {block} }}", **APPLY)
    await lab.start()
    run = await lab.run("applies", targets="a")
    assert (run.state, run.recoveries, lab.effects.read_text()) == ("succeeded", 1, "x")


async def test_a_compile_that_is_cut_short_after_an_unknown_function_is_not_repeated(lab):
    block = f"generate('/bin/sh', '-c', 'printf x >> {lab.effects}; exec sleep 600')"
    lab.puppet_plan("applies", f"apply($targets) {{ $x = {block} }}", **APPLY)
    await lab.start()
    run = await lab.submit("applies", targets="a")
    await until(lab.effects.exists)
    kill_bolt(lab, run.id)
    run = await lab.ended(run)
    assert (run.state, lab.effects.read_text()) == ("lost", "x")
    assert "an apply is compiling with generate" in run.error.msg


async def test_a_compile_that_is_cut_short_in_a_declared_template_is_repeated(lab):
    file = f'"{lab.effects}"'
    erb = f'<% File.write({file}, "x", mode: "a"); sleep if File.size({file}) == 1 %>'
    body = f"apply($targets) {{ $x = inline_template('{erb}') }}"
    lab.puppet_plan("applies", body, pure_functions=["inline_template"], **APPLY)
    await lab.start()
    run = await lab.submit("applies", targets="a")
    await until(lambda: lab.effects.exists() and lab.effects.read_text())
    kill_bolt(lab, run.id)
    run = await lab.ended(run)
    assert (run.state, run.recoveries, lab.effects.read_text()) == ("succeeded", 1, "xx")


async def test_a_later_try_of_a_wait_makes_good_one_that_was_replayed(lab, monkeypatch):
    wait = "wait_until_available($targets, wait_time => 1, _catch_errors => true)"
    lab.puppet_plan("waits", f"ctrl::do_until() || {{ {wait}.ok }}", caught_failures="fail")
    lab.pe.faults.disconnected_nodes = ["a"]

    def in_the_second_try(point, step):
        if step == 2:
            lab.pe.faults.disconnected_nodes = []
        return (point, step) == ("inside", 2)

    Killer(lab, monkeypatch).wanted = in_the_second_try
    await lab.start()
    run = await lab.run("waits", targets="a")
    assert (run.state, run.nodes, run.recoveries) == ("succeeded", {"a": "ok"}, 1)


async def test_a_wrapper_can_forbid_recovery(lab):
    lab.puppet_plan("two", TWO_STEPS, recover=False)
    await lab.start()
    run, _ = await held_in_its_first_step(lab)
    kill_bolt(lab, run.id)
    assert "its wrapper says recover: false" in (await lab.ended(run)).error.msg


async def test_a_journal_past_its_cap_ends_recovery_and_not_the_run(lab, monkeypatch):
    monkeypatch.setattr("planrunner.worker.gateway.recorder.MAX_JOURNAL", 100)
    await lab.start()
    run, hold = await held_in_its_first_step(lab)
    assert "its journal passed the cap" in run.unrecoverable
    hold.release()
    assert (await lab.ended(run)).state == "succeeded"


async def test_a_run_is_recovered_only_five_times_without_progress(lab):
    await lab.start()
    run, hold = await held_in_its_first_step(lab)
    for number in range(6):
        await until(lambda n=number: processes(f"{lab.state}/runs/{run.id}{f'.{n}' if n else ''}"))
        kill_bolt(lab, run.id)
    run = await lab.ended(run)
    assert (run.state, run.recoveries, hold.arrived) == ("lost", 5, ["a"])
    assert "recovered 5 times without progress" in run.error.msg


async def test_a_job_that_pe_does_not_list_loses_the_run_and_is_not_sent_again(lab, monkeypatch):
    intend, sent = Orchestrator.command, asyncio.Event()

    async def never_arrives(pe, name, body, **options):
        if name == "plan_task":
            sent.set()
            await asyncio.Future()
        return await intend(pe, name, body, **options)

    monkeypatch.setattr(Orchestrator, "command", never_arrives)
    monkeypatch.setattr("planrunner.worker.gateway.relay._WIND_DOWN", 0.01)
    lab.puppet_plan(
        "loop",
        "ctrl::do_until() || { run_task('solarch::nap', $targets, _catch_errors => true).ok }",
    )
    await lab.start()
    run = await lab.submit("loop", targets="a")
    await until(sent.is_set)
    kill_bolt(lab, run.id)
    run = await lab.ended(run)
    assert (run.state, run.nodes, len(run.jobs)) == ("lost", {"a": "unknown"}, 1)
    assert "may or may not have reached PE, which does not list it" in run.error.msg


async def test_a_job_whose_id_was_never_committed_is_found_by_its_tag(lab, monkeypatch):
    Killer(lab, monkeypatch, forgetful=True).wanted = lambda point, step: point == "inside"
    await lab.start()
    run = await lab.run("two", targets="a")
    assert (run.state, run.recoveries) == ("succeeded", 2)
    assert sum(steps_received(lab, run).values()) == 2
    listings = [call for call in lab.pe.calls if call["path"].endswith("/jobs")]
    searches = [call for call in listings if "min_finish_timestamp" not in call["query"]]
    assert len(searches) == 2


async def test_a_parked_run_goes_on_under_the_next_worker(lab):
    run, hold = await parked(lab)
    assert (run.state, run.recoverable, lab.sent("stop")) == ("running", True, [])
    assert "parked" in run.waiting_for.detail
    assert "Finished" not in await lab.client.log(run.id)
    await lab.stop()
    hold.release()
    await lab.start(limits={"recover_within": 0.001})
    run = await lab.ended(run)
    assert (run.state, run.recoveries, hold.arrived) == ("succeeded", 1, ["a", "a"])
    assert await in_database(lab, sql, "SELECT * FROM compatibility") == [("0.2.0",)]


@pytest.mark.parametrize("since", ["before its claim", "its claim"])
async def test_a_run_waits_for_its_recovery_while_its_revision_cannot_be_read(
    lab, monkeypatch, since
):
    run, hold = await parked(lab)
    await lab.stop()
    hold.release()
    monkeypatch.setattr("planrunner.worker.worker._VET_AGAIN_AFTER", 1)
    held = Revisions.held
    with monkeypatch.context() as fault:

        def unreadable(*_):
            raise CodeError("Input/output error")

        def unreadable_from_now(*arguments):
            fault.setattr(Revisions, "open", unreadable)
            return held(*arguments)

        fault.setattr(Revisions, "held", unreadable_from_now)
        if since == "before its claim":
            fault.setattr(Revisions, "open", unreadable)
        await lab.start()
        run = await lab.when(run, lambda now: "can read its revision" in str(now.waiting_for))
        assert run.recoveries == (since == "its claim")
    assert ((await lab.ended(run)).state, hold.arrived) == ("succeeded", ["a", "a"])


async def test_a_line_with_a_carriage_return_is_not_logged_again_after_a_recovery(lab):
    lab.puppet_plan("progress", f'out::message("half\\rwhole")\n{NAP}')
    run, hold = await parked(lab, "progress")
    await lab.stop()
    hold.release()
    await lab.start()
    assert (await lab.ended(run)).recoveries == 1
    assert (await lab.client.log(run.id)).count("half\nwhole\n") == 1


async def test_status_and_the_timeline_tell_of_a_park_and_its_recovery(lab):
    run, hold = await parked(lab)
    said = " ".join((await lab.cli("status", run.id)).out.split())
    assert "Held: it was parked, so that its worker could stop; it waits for a worker" in said
    assert "Recoverable: yes" in said
    await lab.stop()
    hold.release()
    await lab.start()
    await lab.ended(run)
    assert "Recoveries: 1" in " ".join((await lab.cli("status", run.id)).out.split())
    timeline = (await lab.cli("timeline")).out
    assert f"|  | Run `{run.id}` (two) was **recovered** by worker " in timeline
    assert "(recovery 1): it was parked" in timeline


async def test_a_rollout_says_that_its_parked_wave_waits_for_a_worker(lab):
    lab.puppet_plan("waves", TWO_STEPS, rollout={"batch": 1})
    await lab.start(limits={"drain_timeout": 0.01})
    hold, rollout = lab.hold(), await lab.submit("waves", targets="a,b")
    await until(lambda: hold.arrived)
    await lab.service.worker.drain()
    rollout = await lab.waiting(rollout, "worker")
    assert f"{rollout.rollout.waves[0].run} is held: it was parked" in rollout.waiting_for.detail


async def test_time_without_a_bolt_does_not_use_up_the_timeout_of_a_wait(lab):
    lab.puppet_plan("waits", f"wait(background() || {{ {NAP} }}, 8)\nreturn 'done'")
    run, hold = await parked(lab, "waits")
    hold.release()
    await lab.stop()
    await asyncio.sleep(8)  # Ruby's clock cannot be moved on
    await lab.start()
    assert (await lab.ended(run)).result == "done"


async def test_a_parked_run_is_cancelled_with_no_bolt_and_its_job_is_stopped(lab):
    run, _ = await parked(lab)
    assert (await lab.client.cancel(run.id)).state == "cancelled"
    await until(lambda: lab.sent("stop") and lab.sent("plan_finish"))


async def test_a_parked_run_times_out_with_no_bolt(lab, monkeypatch):
    run, _ = await parked(lab)
    now = clock.now
    monkeypatch.setattr(clock, "now", lambda conn: now(conn) + 3601)
    assert (await lab.ended(run)).state == "timed_out"


async def test_a_drain_parks_what_it_can_and_waits_for_the_rest(lab):
    lab.puppet_plan("must_stay", TWO_STEPS, recover=False)
    await lab.start(limits={"drain_timeout": 0.01})
    run, hold = await held_in_its_first_step(lab)
    stays = await lab.job_accepted(await lab.submit("must_stay", targets="b"))
    drain = asyncio.create_task(lab.service.worker.drain())
    await lab.waiting(run, "worker")
    assert not drain.done()
    hold.release()
    await drain
    assert (await lab.client.get(stays.id)).state == "succeeded"


async def test_nothing_is_parked_while_a_worker_of_the_first_release_lives(lab):
    await lab.start(limits={"drain_timeout": 0.01})
    run, hold = await held_in_its_first_step(lab)
    await in_database(
        lab, workers.heartbeat, "old", workers.WorkerStatus(capacity=1, draining=True)
    )
    worker = lab.service.worker
    with pytest.raises(Exception, match=r"release 0\.1\.0 is alive"):
        await worker._park()
    hold.release()
    await worker.drain()
    run = await lab.client.get(run.id)
    assert (run.state, run.recoveries) == ("succeeded", 0)
