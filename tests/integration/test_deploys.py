"""How deploys become revisions while the service runs."""

import asyncio
import os
import re
import shutil
import time

import pytest
import yaml

from planrunner.code.live import MARKER
from tests.lab import execute, program, until

HOOK = "/api/v1/hooks/code-manager"


async def version(lab, environment=None):
    return (await lab.run("inner", environment)).result


async def a_full_round(lab):
    """Return once the publisher has looked at every environment again."""
    for name in ("zz_probe1", "zz_probe2"):
        lab.site.edit({"file": name}, name)
        await lab.environment(name)


async def test_a_queued_run_keeps_the_revision_of_its_submit(lab):
    await lab.start(limits={"max_running": 1})
    hold = lab.hold()
    blocker, queued = await lab.submit("long", targets="a"), await lab.submit("inner")
    await until(lambda: hold.arrived)
    lab.rewrite("v1", "v2")
    await lab.environment(when=lambda found: found.revision != blocker.revision)
    hold.release()
    assert (await lab.ended(queued)).result == "v1"
    await until(lambda: not (lab.state / "revisions" / queued.revision).exists())
    assert await version(lab) == "v2"


async def test_under_an_old_marker_files_are_mixed_and_are_not_published(lab):
    lab.site.mark()
    await lab.start()
    lab.rewrite("v1", "v2")
    await a_full_round(lab)
    assert await version(lab) == "v1"
    signature = lab.site.mark()
    await lab.environment(when=lambda found: found.commit == signature)
    assert await version(lab) == "v2"


async def a_moment_later():
    """File times come from a coarse clock."""
    now = time.time()
    await until(lambda: time.time() > now + 0.05)


@pytest.mark.parametrize("announced", [None, [], ["production"]])
async def test_a_deploy_that_ended_unseen_does_not_vouch_for_the_next_one(lab, announced):
    lab.site.edit({".git/HEAD": "r10k's checkout"})
    lab.site.mark()
    await lab.start_without_worker()
    lab.rewrite("v1", "v2")
    lab.site.mark()
    if announced is not None:
        await lab.http("POST", "/api/v1/code/publish", json={"environments": announced})
    await lab.stop()
    await a_moment_later()
    lab.site.edit({"modules/solarch/plans/half.yaml": "steps: []"})
    await lab.start()
    held = await lab.environment(when=lambda found: found.error)
    assert re.match(r"modules/solarch/plans\S* changed after its last deploy", held.error)
    assert await version(lab) == "v1"
    lab.site.mark(success=False)
    await lab.environment(when=lambda found: "failed" in (found.error or ""))
    assert await version(lab) == "v1"
    lab.site.mark()
    await lab.environment(when=lambda found: not found.error)
    assert await version(lab) == "v2"


async def test_newer_files_are_published_once_someone_vouches_for_them(lab):
    lab.site.edit({".git/HEAD": "r10k's checkout"})
    lab.site.mark()
    await a_moment_later()
    lab.rewrite("v1", "v2")
    await lab.start(ready=False)
    held = await lab.environment(when=lambda found: found.error)
    assert held.revision is None
    assert "`planrunner code publish production`" in held.error
    assert (await lab.cli("code", "publish", "--wait", "production")).code == 0
    assert await version(lab) == "v2"


async def test_file_sync_may_bring_the_marker_before_the_files(lab):
    finished = '"finished_at": "2021-10-26 14:03:06 +0000"'
    lab.site.edit({MARKER: f'{{"deploy_success": true, {finished}}}'})
    await a_moment_later()
    lab.rewrite("v1", "v2")
    await lab.start()
    assert await version(lab) == "v2"


async def test_new_permissions_generated_types_and_base_modules_are_not_a_deploy(lab):
    lab.site.edit({".resource_types/old.pp": ""})
    lab.site.mark()
    await a_moment_later()
    lab.site.edit({".resource_types/new.pp": "", "../../modules/base/README": ""})
    for path in lab.live.rglob("*.yaml"):
        path.chmod(0o640)
    await lab.start()
    assert await version(lab) == "v1"


async def test_lockless_deploys_are_followed_through_their_link(lab):
    root, link = lab.site.root, lab.site.root / "code"
    for name in ("v1", "v2"):
        lab.rewrite("v1", name)
        lab.site.mark()
        shutil.copytree(lab.site.environments, root / name / "environments")
    link.symlink_to(root / "v1")
    await lab.start(code={"environments_dir": "code/environments"})
    first = await lab.environment()
    assert await version(lab) == "v1"
    (root / "next").symlink_to(root / "v2")
    (root / "next").rename(link)
    shutil.rmtree(root / "v1")
    await lab.environment(when=lambda found: found.revision != first.revision)
    assert await version(lab) == "v2"


async def test_code_publish_suggests_the_name_that_r10k_gave_a_branch(lab):
    for name in ("feature_ABC_1", "team_fix_2"):
        lab.site.edit({"file": ""}, name)
    await lab.start()
    for branch, folder, *wait in (
        ("feature/ABC-1", "feature_ABC_1"),
        ("feature-ABC-1", "feature_ABC_1", "--wait"),
        ("fix/2", "team_fix_2"),
    ):
        ended = await lab.cli("code", "publish", branch, *wait)
        assert (ended.code, "Announced" in ended.out) == (1, False)
        assert f"did you mean '{folder}'?" in ended.err
    ended = await lab.cli("code", "publish", "brand_new")  # as r10k's postrun, it must not fail
    assert (ended.code, ended.out) == (0, "Announced: brand_new\n")


async def test_code_publish_covers_a_deploy_that_leaves_the_marker(lab):
    lab.site.mark()
    await lab.start()
    lab.rewrite("v1", "v2")
    assert (await lab.cli("code", "publish", "production other")).code == 0
    assert await version(lab) == "v2"


async def test_a_failed_deploy_keeps_the_last_good_revision_and_says_so(lab):
    lab.site.mark()
    await lab.start()
    lab.rewrite("v1", "v2")
    lab.site.mark(success=False)
    refused = await lab.cli("code", "publish", "--wait")
    assert refused.code == 1
    assert "marked its last deploy as failed" in refused.out
    run = await lab.run("inner")
    assert run.result == "v1"
    assert "the live code may be newer" in await lab.client.log(run.id)
    assert (await lab.cli("code", "publish", "--wait", "--force")).code == 0
    assert await version(lab) == "v2"


async def test_a_broken_environment_conf_keeps_the_last_good_revision(lab):
    await lab.start()
    lab.site.edit({"environment.conf": "modulepath: site"})
    assert "environment.conf:1" in (await lab.environment(when=lambda found: found.error)).error
    assert await version(lab) == "v1"
    (lab.live / "environment.conf").unlink()
    await lab.environment(when=lambda found: not found.error)


async def test_a_submit_after_the_hook_waits_for_its_signature(lab):
    lab.site.mark()
    await lab.start(code={"submit_wait": 60})
    body = {"environment": "production", "deploy-signature": "abc", "status": "complete", "id": 3}
    reply = await lab.http("POST", f"{HOOK}?token={lab.tokens['admin']}", json=body, user=None)
    assert reply.status == 202
    asked = asyncio.create_task(version(lab))
    lab.rewrite("v1", "v2")
    await a_full_round(lab)
    assert not asked.done()
    lab.site.mark(signature="abc")
    assert await asked == "v2"


async def test_neither_hiera_nor_a_link_brings_a_secret_into_a_revision(lab):
    token = lab.site.root / "pe-token"
    lab.site.edit({"hiera.yaml": f"{{version: 5, hierarchy: [{{name: a, path: {token}}}]}}"})
    await lab.start()
    assert "read live" in (await lab.environment()).warnings[0]
    (lab.live / "link").symlink_to(token)
    assert "service's secrets" in (await lab.environment(when=lambda found: found.error)).error
    assert not list((lab.state / "revisions").rglob("pe-token"))


async def test_announcing_needs_the_right(lab):
    await lab.start()
    for path, body in ((HOOK, {"environment": "production"}), ("/api/v1/code/publish", {})):
        assert (await lab.http("POST", path, json=body, user="helpdesk1")).status == 403


async def test_branches_come_and_go(lab):
    await lab.start()
    assert (await lab.post_run("inner", environment="feature_x")).status == 422
    shutil.copytree(lab.live, lab.site.root / "draft")
    (lab.site.root / "draft").rename(lab.site.environments / "feature_x")
    lab.rewrite("v1", "v9", "feature_x")
    revision = (await lab.environment("feature_x")).revision
    assert (await version(lab, "feature_x"), await version(lab)) == ("v9", "v1")
    shutil.rmtree(lab.site.environments / "feature_x")
    await until(lambda: not (lab.state / "revisions" / revision).exists())
    assert (await lab.post_run("inner", environment="feature_x")).status == 422


async def test_a_folder_that_cannot_be_listed_is_not_a_deleted_branch(lab):
    await lab.start()
    await lab.stop()
    lab.site.environments.rename(lab.site.root / "away")
    await lab.start()
    assert await version(lab) == "v1"


async def test_a_deploy_while_the_service_was_down_reaches_the_first_run(lab):
    await lab.start()
    await lab.stop()
    lab.rewrite("v1", "v2")
    await lab.start()
    assert await version(lab) == "v2"


async def test_real_r10k_deploys_and_announces_through_postrun(lab):
    r10k, repo = program("r10k"), lab.site.root / "control"
    lab.live.rename(repo)

    async def deploy(**settings):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["add", "."], [*identity, "commit", "-m", "Change"]):
            assert (await execute("git", "-C", repo, *command)).code == 0
        settings["cachedir"] = str(lab.site.root / "cache")
        settings["sources"] = {"main": {"remote": str(repo), "basedir": str(lab.site.environments)}}
        (lab.site.root / "r10k.yaml").write_text(yaml.safe_dump(settings))
        ended = await execute(r10k, "deploy", "environment", "-c", lab.site.root / "r10k.yaml")
        assert ended.code == 0, ended
        return (await execute("git", "-C", repo, "rev-parse", "HEAD")).out.strip()

    await execute(program("git"), "init", "-b", "production", repo)
    commit = await deploy()
    await lab.start(code={"poll_interval": "1h"})
    assert (await lab.environment()).commit == commit
    (repo / "modules/solarch/plans/inner.yaml").write_text("steps: []\nreturn: v2")
    (lab.site.root / "token").write_text(lab.tokens["admin"])
    options = ["--url", lab.url, "--token-file", str(lab.site.root / "token")]
    commit = await deploy(postrun=[*lab.command, "code", "publish", *options, "$modifiedenvs"])
    assert await version(lab) == "v2"
    assert (await lab.environment()).commit == commit


async def test_a_submit_right_after_a_marker_or_a_new_branch_gets_the_new_code(lab):
    lab.site.mark()
    await lab.start(code={"poll_interval": 2, "submit_wait": 60})
    lab.rewrite("v1", "v2")
    lab.site.mark()
    assert await version(lab) == "v2"
    shutil.copytree(lab.live, lab.site.root / "draft")
    (lab.site.root / "draft").rename(lab.site.environments / "feature_x")
    assert await version(lab, "feature_x") == "v2"


async def test_a_submit_that_cannot_wait_for_an_announced_deploy_says_so(lab):
    await lab.start_without_worker(code={"submit_wait": 0.1})
    await lab.http("POST", "/api/v1/code/publish", json={})
    assert "live code may be newer" in await lab.client.log((await lab.submit("inner")).id)


@pytest.mark.parametrize(("half_done", "expected"), [(False, "v2"), (True, "v1")])
async def test_a_failed_copy_is_tried_again_after_a_restart_with_only_what_was_announced(
    lab, half_done, expected
):
    lab.site.edit({".git/HEAD": "r10k's checkout"})
    lab.site.mark()
    await lab.start()
    await a_moment_later()
    lab.rewrite("v1", "v2")
    (conf := lab.site.root / "shared.conf").write_text("broken")
    (lab.live / "environment.conf").symlink_to(conf)
    assert (await lab.cli("code", "publish", "--wait")).code == 1
    await lab.stop()
    conf.write_text("")
    if half_done:
        await a_moment_later()
        lab.rewrite("v2", "v3")
    await lab.start()
    found = await lab.environment(when=lambda found: "environment.conf" not in (found.error or ""))
    assert ("changed after its last deploy" in (found.error or "")) == half_done
    assert await version(lab) == expected


async def test_an_environment_that_is_slow_to_read_holds_up_no_other(lab):
    await lab.start()
    lab.site.edit({"file": ""}, "../draft")
    os.mkfifo(lab.site.root / "draft/environment.conf")  # reading it waits for a writer
    (lab.site.root / "draft").rename(lab.site.environments / "a_slow_one")
    before = (await lab.environment()).revision
    for old, new in (("v1", "v2"), ("v2", "v3")):
        lab.rewrite(old, new)
        before = (await lab.environment(when=lambda e, was=before: e.revision != was)).revision
    assert await version(lab) == "v3"
    assert (await lab.client.environments()).items[0].publishing_since
