"""Plan code cannot take the service's secrets, change what it loads, or take the host's memory."""

import json
import os
import shutil
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from structlog.testing import capture_logs
from yarl import URL

from planrunner.bolt import boundary, landlock
from planrunner.bolt.launcher import RUBY
from planrunner.doctor import confinement as doctor
from planrunner.errors import ConfigError
from tests.lab import FIXTURES, alive, execute, processes, program, until
from tests.unprivileged import unprivileged_lab

PROBE = FIXTURES / "probe.rb"
TYPE = """require '{folder}/probe'
Probe.report('{folder}')
Puppet::DataTypes.create_type('Lab::Probe') {{ interface 'attributes => {{}}' }}
"""
GROWS = """Puppet::Functions.create_function(:'lab::grow') do
  def grow
    FileUtils.mkdir_p('copied/from a revision')
    File.chmod(0o555, 'copied')
    Array.new(400) { 'x' * 1_000_000 }.tap { sleep }
  end
end
"""


def outside(lab):
    """Make a folder that has nothing of the service's in it."""
    (folder := lab.site.root / "outside").mkdir(exist_ok=True)
    return folder


def secrets_of(lab):
    """Write every kind of secret, and return the config's keys for them and the paths."""
    root = lab.site.root
    for name in ("password", "db-password", "slack", "mattermost", "hook", "pe-token.new"):
        (root / name).write_text("secret")
    lab.pe.rbac.passwords["planrunner"] = "secret"
    (root / "hook").write_text("https://hooks.slack.com/secret")
    chat = {
        "slack": {"team_id": "T", "signing_secret_file": "slack"},
        "mattermost": {"team_id": "T", "url": lab.pe.url, "token_file": "mattermost"},
        "channels": [{"server": "slack", "webhook_file": "hook", "notices": []}],
    }
    renew = {"renew": {"login": "planrunner", "password_file": "password"}}
    (root / "admin-token").write_text("secret")
    lab.state.mkdir(exist_ok=True)
    (lab.state / "monday.backup").write_text("secret")
    names = ["pe-token", "pe-token.new", "password", "db-password", "slack", "mattermost", "hook"]
    names += ["config.yaml", "rbac/roles.yaml", "rbac/wrappers/long.yaml"]
    names += ["state/secrets.key", "state/planrunner.db", "state/monday.backup", "admin-token"]
    return {"chat": chat, "orchestrator": renew, "database_password_file": "db-password"}, names


def attempts_on(lab, secrets, other, pids):
    """Return what a plan must not be able to do, and what it must."""
    root, folder = lab.site.root, outside(lab)
    (root / "eyaml.pem").write_text("for plans")
    revision = next(lab.state.glob(f"revisions/{other.revision}/**/nap.json"))
    files = [*secrets, f"state/runs/{other.id}/token"]
    ways = ("read", "child reads", "write", "truncate", "link")
    refused = {f"{way} {name}": (way, root / name) for name in files for way in ways}
    for name in (".", "rbac/wrappers", "state", "state/runs", f"state/runs/{other.id}"):
        refused[f"create in {name}"] = ("create", root / name)
    refused |= {
        "write a revision": ("write", revision),
        "link a revision": ("link", revision),
        "add a revision": ("create", lab.state / "revisions"),
        "write the live code": ("create", lab.live),
        "write the CA": ("truncate", root / "ca.pem"),
    }
    for name, pid in pids.items():
        refused[f"signal {name}"] = ("signal", pid)
        refused[f"memory of {name}"] = ("read", f"/proc/{pid}/mem")
    allowed = {
        "a key beside the secrets": ("read", root / "eyaml.pem"),
        "the host's files": ("child reads", "/etc/passwd"),
        "its revision": ("read", revision),
        "its folder": ("create", "."),
        "another folder": ("create", folder),
        "another server": ("port", URL(lab.pe.url).port),
    }
    return refused, allowed


def possible(refused, allowed, confine):
    """Return the attempts that succeed here. An older kernel has the gaps that `doctor` names."""
    if confine == "off":
        return set(refused | allowed)
    since = {"truncate": landlock.TRUNCATE_SINCE, "signal": landlock.SIGNALS_SINCE}
    gaps = [name for name, (way, _) in refused.items() if landlock.version() < since.get(way, 0)]
    return {*allowed, *gaps}


@pytest.mark.parametrize(
    ("launcher", "confine"), [("warm", "required"), ("plain", "auto"), ("warm", "off")]
)
async def test_no_bolt_of_an_unprivileged_service_reaches_its_secrets(launcher, confine):
    async with unprivileged_lab(launcher) as lab:
        folder, hold = outside(lab), lab.hold()
        shutil.copy(PROBE, folder)
        sections, secrets = secrets_of(lab)
        for wrapper in lab.site.root.glob("rbac/wrappers/[!l]*"):
            wrapper.unlink()  # all but `long`, since each would cost a `plan show`
        await lab.configure(bolt={"confine": confine}, **sections)
        lab.hand_over()
        service = await lab.start_process("serve")
        other = await lab.submit("long", targets="a")
        await until(lambda: hold.arrived)

        pids = {"the service": service.pid, "a run": processes(lab.state / "runs" / other.id)[0]}
        if launcher == "warm":
            pids["the parent"] = next(e["pid"] for e in service.log() if "pid" in e)
            assert not channels(pids["the parent"]) & channels(pids["a run"])
        refused, allowed = attempts_on(lab, secrets, other, pids)
        code = lab.site.root / "code/planrunner"
        refused["write our Python"] = ("write", code / "service.py")
        refused["write our Ruby"] = ("write", code / "bolt/ruby/planrunner/child.rb")
        (folder / "attempts.json").write_text(json.dumps(refused | allowed, default=str))
        lab.site.edit({"modules/lab/lib/puppet/datatypes/lab/probe.rb": TYPE.format(folder=folder)})
        applies = "plan lab::applies() { apply('b') { notify { String(Lab::Probe): } } }"
        lab.site.edit({"modules/lab/plans/applies.pp": applies})
        plan = {"parameters": {"unused": {"type": "Optional[Lab::Probe]", "default": None}}}
        plan["steps"] = [{"plan": "lab::applies"}]
        lab.site.edit({"modules/lab/plans/probe.yaml": json.dumps(plan)})
        lab.wrap("probe", plan="lab::probe", tasks=["apply_helpers::apply_catalog"])
        lab.hand_over()

        def faults():
            errors = [e.get("error") for e in service.log() if e["event"].startswith("plan_")]
            return [error for error in errors if error and "Could not find a plan" not in error]

        await until(lambda: any(folder.glob("reader.*")) or faults())  # with no run asked for
        assert not faults(), faults()
        run = await lab.ended(await until(partial(accepted, lab, "probe")))
        hold.release()
        assert run.state == "succeeded", await lab.client.log(run.id) + str(run.error)
        assert (await lab.ended(other)).state == "succeeded"
        expected = possible(refused, allowed, confine)
        reports = {path.stem: set(json.loads(path.read_text())) for path in folder.glob("*.report")}
        assert {name.split(".")[0] for name in reports} == {"reader", "run", "compiler"}
        assert reports == dict.fromkeys(reports, expected)


def channels(pid):
    """Return the pipes and sockets that a process holds."""
    found = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(os.readlink(descriptor))
    return {name for name in found if name.startswith(("pipe:", "socket:"))}


async def accepted(lab, wrapper):
    reply = await lab.post_run(wrapper)
    return await lab.client.get(reply.body["id"]) if reply.status == 202 else None


def probing(lab):
    """Have a script in Bolt's place that waits for its attempts, and returns which succeeded."""
    attempts = outside(lab) / "attempts.json"
    ruby = [program("ruby"), f"-r{PROBE}", "-e", "puts Probe.try(JSON.parse(ARGF.read)).to_json"]
    lab.script(f"""
        log.write(RECORD + f'{{os.getpid()}} waits\\n'.encode())
        while 'seconds' in params or not os.path.exists('{attempts}'):
            time.sleep(0.1)
        subprocess.run([*{ruby}, '{attempts}'], env={{}})
    """)

    async def probe(run, wanted):
        attempts.with_name("draft").write_text(json.dumps(wanted, default=str))
        attempts.with_name("draft").rename(attempts)
        return set((await lab.ended(run)).result)

    return probe


@pytest.mark.parametrize(("confine", "abi"), [("auto", None), ("auto", 1), ("off", None)])
async def test_secrets_stay_hidden_when_they_are_replaced_during_a_run(
    lab, monkeypatch, confine, abi
):
    if abi:
        monkeypatch.setattr(landlock, "version", lambda: abi)
    root, probe = lab.site.root, probing(lab)
    sections, secrets = secrets_of(lab)
    # As Kubernetes mounts a Secret, at the moment when it has written the next version.
    for name in ("..1/key", "..2/key", "../account/token"):
        (root / "volume" / name).parent.mkdir(parents=True)
        (root / "volume" / name).write_text("secret")
    (root / "volume/..data").symlink_to("..1")
    (root / "volume/key").symlink_to("..data/key")
    sections["chat"]["slack"]["bot_token_file"] = "volume/key"
    monkeypatch.setattr(boundary, "SERVICE_ACCOUNT", root / "account")
    (root / "eyaml.pem").touch()
    await lab.start(bolt={"confine": confine}, **sections)
    other, run = await lab.submit("long", targets="a"), await lab.submit("inner")
    await lab.logged(other, "waits")
    await lab.logged(run, "waits")

    shutil.copy(root / "pe-token", root / "pe-token.new")
    (root / "pe-token.new").rename(root / "pe-token")
    (outside(lab) / "next").write_text("secret")
    (outside(lab) / "next").rename(root / "password")
    (root / "volume/..data").unlink()
    (root / "volume/..data").symlink_to("..2")
    secrets = [*set(secrets) - {"pe-token.new"}, "volume/key", "account/token"]
    pids = {"the service": os.getpid(), "a run": int((await lab.client.log(other.id)).split()[0])}
    refused, allowed = attempts_on(lab, secrets, other, pids)
    assert await probe(run, refused | allowed) == possible(refused, allowed, confine)


async def test_postgresqls_socket_and_the_tls_key_are_closed_and_other_sockets_are_not(lab):
    root = lab.site.root
    await lab.configure()
    (root / "tls.key").touch()
    (root / "tls.crt").touch()
    tls = {"cert_file": "tls.crt", "key_file": "tls.key"}
    await lab.configure(database=f"postgresql:///planrunner?host={outside(lab)}&port=1", tls=tls)
    paths = {"database": outside(lab) / ".s.PGSQL.1", "other": outside(lab) / "other"}
    attempts = {name: ("socket", f"outside/{path.name}") for name, path in paths.items()}
    attempts |= {"key": ("read", "tls.key"), "certificate": ("read", "tls.crt")}
    access = boundary.Boundary.of(lab.config, lab.bolt, lab.config.runs_dir).access(root / "run")
    script = (
        "Planrunner::Landlock.restrict(IO.for_fd(ARGV[0].to_i)); p Probe.try(JSON.parse(ARGV[1]))"
    )
    ruby = [program("ruby"), f"-r{PROBE}", f"-r{RUBY}/planrunner/landlock", "-e", script]
    with socket.socket(socket.AF_UNIX) as database, socket.socket(socket.AF_UNIX) as other:
        folder = os.open(outside(lab), os.O_PATH)  # a socket's own path must be short
        for server, path in zip((database, other), paths.values(), strict=True):
            server.bind(f"/proc/self/fd/{folder}/{path.name}")
            server.listen()
        os.close(folder)
        with landlock.ruleset(access, abi := landlock.version()) as rules:
            ended = await execute(*ruby, rules, json.dumps(attempts), cwd=root, pass_fds=[rules])
    left_open = ["database"] if abi < landlock.SOCKETS_SINCE else []
    assert json.loads(ended.out) == [*left_open, "other", "certificate"], ended


@pytest.fixture
def no_landlock(monkeypatch):
    monkeypatch.setattr(landlock, "_CREATE_RULESET", 9999)  # which no kernel has


async def findings(lab):
    return {(f.subject, f.severity): f.text async for f in doctor.check(lab.config)}


async def test_without_landlock_auto_says_so_and_required_refuses(lab, no_landlock, monkeypatch):
    with pytest.raises(ConfigError, match=r"bolt\.confine: it is required, and this kernel has no"):
        await lab.start(bolt={"confine": "required"})
    assert ("Confinement", "FAULT") in await findings(lab)

    with capture_logs() as entries:
        await lab.start()
    assert [e["log_level"] for e in entries if e["event"] == "bolt_unconfined"] == ["error"]
    assert "started unconfined" in await lab.client.log((await lab.run("inner")).id)

    monkeypatch.setattr(landlock, "_CREATE_RULESET", 444)  # as when only the unit forbids it
    found = await findings(lab)
    assert found["Confinement", "warning"].startswith("on the worker ")
    assert found["Branches", "warning"].startswith("inner: Bolt is not confined")


@pytest.mark.parametrize("confine", ["auto", "off"])
async def test_check_confines_bolt_or_else_warns_of_a_glob(lab, confine):
    lab.script(f"open('{lab.site.root}/pe-token'); print('it read', 'the token')", shows_plans=True)
    await lab.configure(bolt={"confine": confine})
    said = (await lab.cli("check", "-c", lab.config_file)).err
    assert ("it read the token" in said, "PermissionError" in said) == (
        confine == "off",
        confine == "auto",
    )
    assert ("inner.yaml" in said and "matches feature_*" in said) == (confine == "off")


async def test_the_doctor_names_each_way_round(lab, postgres, postgres_url, monkeypatch):
    root = lab.site.root
    await lab.configure(database=postgres_url)
    monkeypatch.setattr(boundary, "_POSTGRES_SOCKETS", [outside(lab)])
    assert "Database login" not in dict((await findings(lab)).keys())

    monkeypatch.setattr(landlock, "version", lambda: 2)
    (outside(lab) / f".s.PGSQL.{postgres.port}").touch()
    os.link(root / "pe-token", outside(lab) / "copy")
    found = await findings(lab)
    assert "signal the service" in found["Confinement", "warning"]
    assert "a `peer` line would let it in" in found["Database login", "warning"]
    assert "pe-token has another hard link" in found["Secret files", "warning"]
    assert "config.yaml" in found["File modes", "warning"]

    postgres.trust(URL(postgres_url).name)
    (root / "rbac").rename(lab.live / "rbac")
    (outside(lab) / "copy").unlink()
    await lab.configure(database=postgres_url, rbac_dir=str(lab.live / "rbac"))

    async def trusted():
        return "asks for no password" in (await findings(lab))["Database login", "warning"]

    await until(trusted)
    assert "is copied into revisions" in (await findings(lab))["Secret files", "warning"]


@pytest.mark.parametrize("host_looks_steady", [False, True])
async def test_the_memory_limit_counts_what_a_plan_starts_and_shared_pages_once(
    lab, monkeypatch, host_looks_steady
):
    if host_looks_steady:  # as when something else frees what the plan takes
        monkeypatch.setattr("planrunner.runtime.host_memory.used_bytes", lambda: 0)
    lab.script("""
        held = b'x' * 60_000_000
        for _ in range(4):
            if os.fork() == 0:
                if params.get('message'):
                    os.setsid()
                    log.write(RECORD + f'{os.getpid()}\\n'.encode())
                    held = b'y' * 60_000_000
                time.sleep(600)
        log.write(RECORD + b'forked\\n')
        time.sleep(600)
    """)
    await lab.start(limits={"max_plan_memory_mb": 150})
    sharing = await lab.submit("inner")
    await lab.logged(sharing, "forked")
    run = await lab.run("hiplan", message="grow")
    assert (run.state, run.error.kind) == ("failed", "planrunner/memory-limit")
    assert "more than 150 MiB" in run.error.msg
    pids = filter(str.isdigit, (await lab.client.log(run.id)).split())
    await until(partial(lambda pids: not any(map(alive, pids)), list(pids)))
    assert (await lab.client.get(sharing.id)).state == "running"


@pytest.mark.parametrize("launcher", ["warm", "plain"])
async def test_a_runaway_plan_ends_alone_and_is_not_recovered(launcher):
    async with unprivileged_lab(launcher) as lab:
        lab.site.edit({"modules/lab/lib/puppet/functions/lab/grow.rb": GROWS})
        body = "run_task('solarch::nap', $targets)\nlab::grow()"
        lab.puppet_plan("grows", body, pure_functions=["lab::grow"])
        await lab.configure(limits={"max_plan_memory_mb": 300}, code={"check_plans": False})
        lab.hand_over()
        await lab.start_process("serve")
        hold = lab.hold()
        hold.release("b")
        other = await lab.submit("long", targets="a")
        await until(lambda: hold.arrived)
        run = await lab.run("grows", targets="b")
        assert (run.state, run.error.kind) == ("failed", "planrunner/memory-limit")
        assert (run.recoveries, run.nodes) == (0, {"b": "unknown"})
        assert not (lab.state / "runs" / run.id).exists()
        hold.release()
        assert (await lab.ended(other)).state == "succeeded"
