"""What only real Bolt can show: the Puppet language, Hiera, and public modules."""

import asyncio
import json

import pytest

from tests.lab import TARGETS, until


async def test_hiplan_says_its_message_once(real_lab):
    lab = await real_lab.start()
    ended = await lab.cli("run", "hiplan", "message=Hello World!")
    assert ended.code == 0, ended
    (run,) = await lab.all_runs()
    assert (await lab.client.log(run["id"])).count("solarch::hiplan says: Hello World!\n") == 1
    assert "solarch::hiplan says: Hello World!\n" in ended.out


async def test_notices_warnings_and_messages_all_show_once(real_lab):
    real_lab.wrap("noisy", plan="solarch::noisy")
    lab = await real_lab.start()
    lines = (await lab.client.log((await lab.run("noisy")).id)).splitlines()
    assert [lines.count(x) for x in ("a notice", "Warning: a warning", "an info")] == [1, 1, 1]


async def test_the_log_keeps_the_order_of_the_plan(real_lab):
    talk = """
        Integer[1, 200].each |$n| {
          out::message("said ${n} first")
          notice("said ${n} second")
        }"""
    real_lab.puppet_plan("talk", talk)
    await real_lab.start()
    run = await real_lab.run("talk", targets="a")
    said = [line for line in (await real_lab.client.log(run.id)).splitlines() if "said" in line]
    assert said == [f"said {n} {turn}" for n in range(1, 201) for turn in ("first", "second")]


async def test_bolts_dumps_reach_neither_log_nor_disk(real_lab):
    async def fetch(node, params):
        return {"key": "from-node"}

    real_lab.pe.fleet.behaviours["lab::fetch"] = fetch
    real_lab.wrap(
        "tell", plan="lab::tell", params=TARGETS, tasks=["lab::fetch", "bolt_shim::command"]
    )
    lab = await real_lab.start()
    run = await lab.run("tell", targets="a")
    assert run.state == "succeeded", run.error
    assert lab.sent("plan_task")[0]["params"] == {"password": "from-hiera"}
    lines = (await lab.client.log(run.id)).splitlines()
    assert {'["a notice that looks like a result"]', "Starting: command", "red"} <= set(lines)
    assert lines.count("same") == 2
    assert b"from-hiera" not in lab.stored()
    assert b"from-node" not in lab.stored()


async def test_a_sensitive_value_reaches_the_task_and_nothing_else(real_lab):
    secret = 'hunter2 "quoted" é'
    params = TARGETS | {"password": {"type": "Sensitive[String]"}}
    real_lab.wrap("secret", plan="solarch::secret", params=params)
    lab = await real_lab.start()
    run = await lab.run("secret", targets="a", password=secret)
    assert (run.result, run.params["password"]) == ({"echo": "[masked]"}, "[masked]")
    assert "unwrapped: [masked]\n" in await lab.client.log(run.id)
    assert lab.sent("plan_task")[0]["params"]["password"] == secret
    assert "hunter2" not in json.dumps(lab.sent("plan_start") + lab.sent("plan_finish"))
    assert b"hunter2" not in lab.stored()


async def test_values_reach_the_plan_literally(real_lab):
    value = ["--modulepath=x", "@file", "$(x) ${x}", {"_plugin": "env_var", "var": "HOME"}, "a\n界"]
    real_lab.wrap("echo", plan="lab::echo", params={"value": {"type": "Data"}})
    lab = await real_lab.start()
    assert (await lab.run("echo", value=value)).result == value


async def test_fail_plan_and_swallowed_failures_are_told_truthfully(real_lab):
    real_lab.wrap("fail", plan="solarch::fail")
    real_lab.wrap("swallow", plan="lab::swallow", params=TARGETS)
    lab = await real_lab.start()
    failed, swallowed = await asyncio.gather(lab.run("fail"), lab.run("swallow", targets="a bad"))
    assert (failed.state, failed.error.kind, failed.error.msg) == (
        "failed",
        "solarch/gave-up",
        "gave up",
    )
    assert (swallowed.state, swallowed.result) == ("partial", "done")


@pytest.mark.parametrize("datadir", ["data", "../../hieradata", "{root}/hieradata"])
async def test_hiera_and_base_modules_are_pinned(real_lab, datadir):
    datadir = datadir.format(root=real_lab.site.root)
    base = real_lab.site.root / "modules/shared/plans/version.pp"
    base.parent.mkdir(parents=True)

    def deploy(version):
        base.write_text(f"plan shared::version () {{ return '{version}' }}")
        real_lab.site.edit({f"{datadir}/common.yaml": f"lab::greeting: {version}"})

    deploy("v1")
    hiera = f"version: 5\nhierarchy: [{{name: Common, path: common.yaml, datadir: {datadir}}}]\n"
    real_lab.site.edit(
        {"hiera.yaml": hiera, "environment.conf": "modulepath = site:$basemodulepath"}
    )
    (real_lab.live / "modules").rename(real_lab.live / "site")
    real_lab.wrap("hiera", plan="lab::hiera", params=TARGETS)
    lab = await real_lab.start()
    hold = lab.hold()
    first = await lab.submit("hiera", targets="a")
    await until(lambda: hold.arrived)
    deploy("v2")
    await lab.environment(when=lambda found: found.revision != first.revision)
    hold.release()
    assert (await lab.ended(first)).result == {"data": "v1", "base": "v1"}
    assert (await lab.run("hiera", targets="a")).result == {"data": "v2", "base": "v2"}


async def test_the_gateway_refuses_commands_and_nodes_that_the_wrapper_does_not_name(real_lab):
    host = {"plan": "solarch::host", "params": {"host": {"type": "String"}}}
    real_lab.wrap("no_shim", **host)
    real_lab.wrap("web_only", **host, tasks=["bolt_shim::command"], nodes={"match": ["web*"]})
    lab = await real_lab.start()
    runs = await asyncio.gather(
        lab.run("no_shim", host="web1"), lab.run("web_only", host="pcp://db1")
    )
    kinds = [run.error.details["result_set"][0]["value"]["_error"]["kind"] for run in runs]
    assert kinds == ["planrunner/task-not-allowed", "planrunner/node-not-allowed"]
    assert not lab.pe.orchestrator.jobs


async def test_the_services_own_bolt_variables_do_not_reach_a_run(real_lab, monkeypatch):
    monkeypatch.setenv("BOLT_PROJECT", "/nonexistent")
    monkeypatch.setenv("BOLT_INVENTORY", "config: {transport: local}")
    lab = await real_lab.start()
    assert (await lab.run("long", targets="a")).nodes == {"a": "ok"}


async def test_puppetlabs_facts_runs_unchanged(real_lab):
    await real_lab.install("facts")
    real_lab.wrap("facts", plan="facts", params=TARGETS, tasks=["facts"])
    real_lab.wrap("info", plan="facts::info", params=TARGETS, tasks=["facts"])
    lab = await real_lab.start()
    facts, info = await asyncio.gather(
        lab.run("facts", targets="a b"), lab.run("info", targets="a bad")
    )
    assert (facts.state, facts.result[1]["value"]["networking"]) == ("succeeded", {"fqdn": "b"})
    assert (info.state, info.result) == ("partial", ["a: Debian 12.5 (Debian)"])


async def test_puppetlabs_reboot_runs_unchanged(real_lab):
    await real_lab.install("reboot")
    tasks = ["reboot", "reboot::last_boot_time"]
    real_lab.wrap(
        "reboot", plan="reboot", params=TARGETS, fixed={"disconnect_wait": 0}, tasks=tasks
    )
    lab = await real_lab.start()
    run = await lab.submit("reboot", targets="a b")
    # One node is slow to come back: the plan's first look at it fails, and it waits.
    await lab.when(run, lambda r: [job.state for job in r.jobs] == ["finished"] * 2)
    lab.pe.faults.disconnected_nodes = ["b"]
    await until(lambda: lab.sent("inventory"))
    lab.pe.faults.disconnected_nodes = []
    run = await lab.ended(run)
    assert (run.state, run.nodes) == ("succeeded", {"a": "ok", "b": "ok"})
    assert [result["value"] for result in run.result] == [{"_output": "rebooted"}] * 2
    assert run.jobs[2].nodes == {"a": "ok", "b": "failed"}


async def test_pe_lists_a_plan_without_its_sensitive_parameters(each_real_lab):
    lab = each_real_lab
    text = """# @param gone It has been removed.
    plan lab::keyed(TargetSpec $targets, Sensitive[String] $key, String $note) {
      run_task('solarch::nap', $targets)
      return $note
    }"""
    lab.site.edit({"modules/lab/plans/keyed.pp": text})
    params = TARGETS | {"key": {"type": "Sensitive[String]"}, "note": {"type": "String"}}
    lab.wrap("keyed", plan="lab::keyed", params=params)
    await lab.start()
    run = await lab.run("keyed", targets="a", key="hunter2", note="plain")
    assert run.result == "plain"
    assert [each["params"] for each in lab.sent("plan_start")] == [
        {"targets": ["a"], "note": "plain"}
    ]
    assert (await lab.client.log(run.id)).count("parameter 'gone' does not exist") == 1


@pytest.mark.parametrize(
    ("text", "kind", "said"),
    [
        (None, "bolt/unknown-plan", "Could not find a plan named 'lab::odd'"),
        ("plan lab::odd( {", "bolt/pal-error", "Syntax error at '{'"),
        ("# @private maybe\nplan lab::odd() {}", "bolt/invalid-plan", "must be a boolean"),
    ],
)
async def test_a_plan_that_does_not_load_fails_in_bolts_words(each_real_lab, text, kind, said):
    lab = each_real_lab
    lab.site.edit({"modules/lab/plans/odd.pp": text} if text else {})
    lab.wrap("odd", plan="lab::odd")
    await lab.start(code={"check_plans": False})
    run = await lab.run("odd")
    assert (run.state, run.error.kind, said in run.error.msg) == ("failed", kind, True), run.error
