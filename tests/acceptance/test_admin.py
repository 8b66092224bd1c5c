"""The doctor, backups and retention."""

import re
import resource
import shutil

import pytest

from planrunner.doctor import examine
from planrunner.sandbox.simulator import server_context
from planrunner.wire import RunRequest, ThawRequest
from tests.lab import free_port, until

NO_BOLT = {"command": "./no-bolt"}


async def findings(lab, **sections):
    await lab.configure(**sections)
    return {f.subject: f async for f in examine(lab.config) if f.severity != "ok"}


async def test_the_doctor_passes_a_working_installation_and_sends_no_job(real_lab):
    lab = real_lab
    lab.pe.rbac.passwords["planrunner"] = "secret"
    (lab.site.root / "password").write_text("secret\r\n")
    await lab.configure(
        orchestrator={"renew": {"login": "planrunner", "password_file": "password"}}
    )
    ended = await lab.cli("doctor", "-c", lab.config_file)
    assert ended.code == 0, ended
    assert "API: people will reach it on a port that is chosen at each start" in ended.out
    assert set(re.findall(r"(?m)^ok +([\w ]+):", ended.out)) >= {
        "Bolt",
        "PCP transport",
        "Warm start",
        "Confinement",
        "CA",
        "Orchestrator",
        "Token",
        "Renewal",
        "PuppetDB",
        "Policy",
        "Environments",
        "API",
        "Database",
        "Disk",
        "Memory",
        "Descriptors",
    }
    assert "Plain launcher" not in ended.out
    assert lab.pe.orchestrator.jobs == lab.pe.orchestrator.plan_jobs == {}


async def test_the_doctor_names_each_fault_of_the_host_with_its_fix(lab, monkeypatch):
    root = lab.site.root
    lab.script("print('Unknown transport pcp', file=sys.stderr)")
    (root / "pe-token").write_text(lab.pe.rbac.issue("planrunner", 3600))
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 1024))
    found = await findings(lab, limits={"max_running": 100_000, "min_free_disk_mb": 10**9})
    assert "Unknown transport pcp" in found["PCP transport"].text
    assert "OpenBolt" in found["PCP transport"].fix
    assert {"Warm start", "Renewal", "Disk", "Memory", "Descriptors"} <= found.keys()
    assert all(finding.fix for finding in found.values())


@pytest.mark.parametrize("launcher", ["plain", "auto"])
async def test_the_doctor_says_what_the_plain_launcher_misses(lab, launcher):
    found = await findings(lab, bolt={"launcher": launcher})  # the Bolt stand-in cannot start warm
    for missed in ("two places in a plan", "fails before it makes a job", "over 16 MiB"):
        assert missed in found["Plain launcher"].text
    assert "its runs cannot be recovered" in found["Plain launcher"].text


async def test_the_doctor_finds_a_missing_bolt_a_wrong_password_and_missing_code(lab):
    root = lab.site.root
    (root / "password").write_text("wrong")
    renew = {"renew": {"login": "planrunner", "password_file": "password"}}
    found = await findings(lab, bolt=NO_BOLT, orchestrator=renew, code={"environments_dir": "none"})
    assert [found[name].severity for name in ("Bolt", "Renewal", "Environments")] == ["FAULT"] * 3


async def test_the_doctor_finds_an_expired_token_and_a_failed_deploy(lab):
    lab.pe.faults.token_expired = True
    lab.site.mark(success=False)
    found = await findings(lab, bolt=NO_BOLT)
    assert "PE refuses it" in found["Token"].text
    assert "r10k" in found["Environments"].text


async def test_the_doctor_finds_a_ca_that_did_not_sign_pes_certificate(lab):
    root = lab.site.root
    (root / "other").mkdir()
    server_context(root / "other")
    found = await findings(lab, bolt=NO_BOLT, orchestrator={"cacert": "other/ca.pem"})
    assert "cannot verify the certificate" in found["Orchestrator"].text


async def test_the_doctor_exits_with_1_on_a_fault_and_shows_no_password(lab):
    await lab.configure()  # which makes the lab's tokens while there is a database
    away = f"postgresql://someone:hunter2@127.0.0.1:{free_port()}/none"
    await lab.configure(bolt=NO_BOLT, orchestrator={"cacert": "pe-token"}, database=away)
    ended = await lab.cli("doctor", "-c", lab.config_file)
    assert (ended.code, re.findall(r"FAULT +(CA|Database):", ended.out)) == (1, ["CA", "Database"])
    assert "hunter2" not in ended.out + ended.err


async def move_to_a_new_host(lab, **database):
    await lab.stop()
    (lab.site.root / "new").mkdir()
    shutil.copy(lab.state / "secrets.key", lab.site.root / "new")
    await lab.configure(state_dir="new", **database)


async def test_a_backup_is_private_and_neither_it_nor_a_restore_overwrites(lab, either_database):
    await lab.start(worker=False, ready=False, **either_database)
    file = lab.site.root / "backup"
    assert (await lab.cli("backup", file, "-c", lab.config_file)).code == 0
    assert file.stat().st_mode & 0o077 == 0
    assert "exists already" in (await lab.cli("backup", file, "-c", lab.config_file)).err
    assert "empty database" in (await lab.cli("restore", file, "-c", lab.config_file)).err
    nowhere = lab.site.root / "nowhere"
    refused = await lab.cli("backup", nowhere / "backup", "-c", lab.config_file)
    assert f"cannot use {nowhere}: No such file" in refused.err


async def test_a_backup_that_is_cut_short_is_refused_and_a_whole_one_then_restores(
    lab, either_database
):
    await lab.start()
    await lab.run("hiplan", message="é")
    file, cut = lab.site.root / "backup", lab.site.root / "cut"
    await lab.cli("backup", file, "-c", lab.config_file)
    await move_to_a_new_host(lab, **either_database)
    cut.write_bytes(file.read_bytes()[:-8192])
    assert "not a whole backup" in (await lab.cli("restore", cut, "-c", lab.config_file)).err
    assert (await lab.cli("restore", file, "-c", lab.config_file)).code == 0


@pytest.mark.parametrize("kinds", ["sqlite to postgresql", "postgresql to sqlite"])
async def test_a_restore_of_an_online_backup_comes_up_frozen_and_replays_nothing(
    lab, postgres_url, kinds
):
    old, new = (
        {"database": postgres_url} if k == "postgresql" else {} for k in kinds.split(" to ")
    )
    await lab.start(limits={"max_running": 1}, **old)
    done = await lab.client.submit(RunRequest(wrapper="hiplan", params={"message": "é"}), "key")
    done, hold, file = await lab.ended(done), lab.hold(), lab.site.root / "backup"
    running, queued = [await lab.submit("long", targets=node) for node in "ab"]
    await lab.job_accepted(running)
    record, log = await lab.audit(), await lab.client.log(done.id)
    assert (await lab.cli("backup", file, "-c", lab.config_file)).code == 0
    hold.release()
    await lab.ended(queued)

    await move_to_a_new_host(lab, **new)
    assert "are now lost: 2" in (await lab.cli("restore", file, "-c", lab.config_file)).out
    await lab.start(state_dir="new", worker=False, ready=False, code={"submit_wait": 0.1}, **new)
    assert (await lab.post_run("inner", {})).body["code"] == "no-revision"
    await lab.stop()
    lab.pe.calls.clear()
    await lab.start(state_dir="new", **new)
    assert (await lab.client.get(done.id), await lab.client.log(done.id)) == (done, log)
    assert (await lab.audit())[: len(record)] == record
    assert (await lab.post_run("hiplan", {"message": "é"}, key="key")).body["id"] == done.id
    for run, node in ((running, "a"), (queued, "b")):
        found = await lab.client.get(run.id)
        assert (found.state, found.nodes) == ("lost", {node: "unknown"})
    fresh = await lab.waiting(await lab.submit("inner"), "freeze")
    await lab.client.thaw(ThawRequest())
    assert (await lab.ended(fresh)).result == "v1"
    assert [call for call in lab.pe.calls if "/command/" in call["path"]] == []


async def test_retention_takes_logs_then_runs_and_keeps_their_audit_record(lab, either_database):
    await lab.start(retention={"logs": 0.5, "revisions": "1h"}, **either_database)
    run = await lab.run("hiplan", message="Hello")
    await lab.logged(run, "the log was removed")
    assert "Hello" not in await lab.client.log(run.id)
    lab.rewrite("v1", "v2")
    await lab.environment(when=lambda found: found.revision != run.revision)
    await lab.stop()
    await lab.start(retention={"runs": 0.5, "revisions": "1h"}, **either_database)

    async def gone():
        return not await lab.all_runs()

    await until(gone)
    assert [entry["action"] for entry in await lab.audit(f"run={run.id}")] == [
        "request",
        "start",
        "end",
    ]
    assert (lab.state / "revisions" / run.revision).exists()
    await lab.stop()
    await lab.start(retention={"runs": 0.5, "revisions": 0.5}, **either_database)
    await until(lambda: not (lab.state / "revisions" / run.revision).exists())
