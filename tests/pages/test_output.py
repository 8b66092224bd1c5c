"""From a run's page to a step's nodes, and from a node to its output."""

import html
import re

import pytest

from tests.lab import TARGETS
from tests.pages.visitor import MARKUP, logged_in

TIDY = """
parameters:
  targets: {type: TargetSpec}
steps:
  - {task: solarch::nap, targets: $targets, parameters: {seconds: 0}, catch_errors: true}
  - {task: lab::tidy, targets: $targets}
"""


async def click(visitor, page, text):
    link = re.search(f'<a [^>]*href="([^"]*)"[^>]*>{re.escape(text)}</a>', page.source)
    return await visitor.get(html.unescape(link[1]))


async def page_of(lab, wrapper, targets):
    await lab.start()
    run = await lab.run(wrapper, targets=targets)
    visitor = await logged_in(lab, "admin")
    return visitor, await visitor.get(f"/runs/{run.id}")


@pytest.fixture
def tidy(lab):
    """It adds a wrapper whose plan catches a failure on the node `sick`, and goes on."""
    lab.site.edit({"modules/lab/tasks/tidy.sh": "#!/bin/sh\n", "modules/lab/plans/tidy.yaml": TIDY})
    lab.pe.faults.failing_tasks = {"solarch::nap": ["sick"]}
    return lambda **fields: lab.wrap("tidy", plan="lab::tidy", params=TARGETS, **fields)


async def test_a_step_opens_to_its_nodes_grouped_by_their_output(lab):
    visitor, page = await page_of(lab, "long", "a bad1 bad2")
    step = await click(visitor, page, "solarch::nap")
    assert "failed on bad1, bad2 error it broke (lab/boom) ok on a" in step.text


async def test_what_a_node_said_stays_text(lab):
    async def behaviour(node, params):
        return {"_error": {"kind": MARKUP, "msg": MARKUP}, "stdout": MARKUP, MARKUP: MARKUP}

    lab.pe.fleet.behaviours["solarch::nap"] = behaviour
    visitor, page = await page_of(lab, "long", "a")
    for each in (page, await click(visitor, page, "a")):
        assert MARKUP in each.text
        assert "<img src=x" not in each.source


async def test_a_long_list_of_results_comes_in_pages(lab):
    visitor, page = await page_of(lab, "long", [f"web{number:03}" for number in range(502)])
    first = await click(visitor, page, "All output")
    assert "ok on 500 nodes" in first.text
    assert "ok on web500, web501" in (await click(visitor, first, "More results")).text


async def test_a_rollouts_failure_links_to_the_step_in_its_wave(lab):
    lab.wrap("caught", rollout={"canary": 1, "batch": 1, "max_failures": 1})
    visitor, page = await page_of(lab, "caught", "a bad1")
    wave = (await lab.all_runs())[0]["id"]
    assert (await click(visitor, page, "step 1")).path == f"/runs/{wave}/output?step=1"


async def test_a_rollouts_node_opens_to_its_steps_in_its_wave(lab, tidy):
    tidy(rollout={"canary": 1, "batch": 1})
    visitor, page = await page_of(lab, "tidy", "a sick")
    text = (await click(visitor, page, "sick")).text
    assert re.search(r"ok \(caught failure\).*Step 1: solarch::nap.*it broke.*Step 2: lab::", text)


async def test_a_wave_with_caught_failures_is_not_plain_green(lab, tidy):
    tidy(rollout={"canary": 1, "batch": 1})
    _, page = await page_of(lab, "tidy", "a sick")
    waves = page.source.partition('id="waves"')[2]
    assert re.findall(r'class="state (\w+)">succeeded', waves) == ["succeeded", "partial"]
    assert "its plan caught failures on sick" in page.text


async def test_the_front_page_asks_for_a_look_at_caught_failures(lab, tidy):
    tidy()
    visitor, _ = await page_of(lab, "tidy", "a sick")
    page = await visitor.get("/")
    assert "Needs a look 1 in the last 1h succeeded caught failures on 1 node" in page.text
    assert '<rect class="succeeded"' not in page.source


async def test_a_halted_rollout_needs_one_look_and_not_another_for_its_wave(lab):
    lab.wrap("long", rollout={"batch": 1})
    await lab.start()
    run = await lab.run("long", targets="a,bad1")
    page = await (await logged_in(lab, "admin")).get("/")
    assert re.findall(r'id="ended-(\w+)"', page.source) == [run.id]


async def test_a_wave_in_trouble_is_marked_as_a_part_while_its_rollout_goes_on(lab):
    lab.wrap("long", rollout={"canary": 0, "batch": 1, "max_failures": 1, "pause": "1h"})
    await lab.start()
    await lab.logged(await lab.submit("long", targets="bad1,a"), "ended as failed")
    page = await (await logged_in(lab, "admin")).get("/")
    assert "Needs a look 1 in the last 1h failed long part" in page.text


async def test_a_running_runs_node_is_ok_so_far(lab):
    hold = lab.hold()
    await lab.start()
    run = await lab.submit("long", targets="a,b")
    hold.release("a")
    await lab.when(run, lambda now: now.nodes["a"] == "ok")
    page = await (await logged_in(lab, "admin")).get(f"/runs/{run.id}")
    assert "a ok so far b running" in page.text


async def test_an_open_page_drops_the_so_far_when_the_run_ends(lab):
    lab.wrap("long", rollout={"batch": 1, "pause": "1h"})
    await lab.start()
    run, admin = await lab.submit("long", targets="a,b"), await logged_in(lab, "admin")
    await lab.logged(run, "for rollout.pause")
    before = await admin.get(f"/runs/{run.id}")
    assert "a ok so far b untouched" in before.text
    await lab.ended(await lab.client.cancel(run.id))
    source = html.unescape(re.search(r'"(/runs/\w+\?[^"]*grid=[^"]*)"', before.source)[1])
    assert "a ok b untouched" in (await admin.ask("GET", source, {"X-Live": "1"})).text


async def test_the_history_finds_what_went_wrong_on_a_node(lab, tidy):
    tidy()
    visitor, _ = await page_of(lab, "tidy", "a sick")
    found = await visitor.get("/runs?node=sick&problems=true")
    assert "This node: ok (caught failure)" in found.text
    assert "No run that you may see" in (await visitor.get("/runs?node=a&problems=true")).text


async def test_output_is_hidden_from_whoever_may_not_see_the_run(lab):
    _, page = await page_of(lab, "long", "bad1")
    other = await logged_in(lab, "helpdesk1")
    assert (await other.get(f"{page.path}/output")).status == 404


@pytest.mark.parametrize("query", ["step=x", "outcome=nice", "cursor=1"])
async def test_a_wrong_filter_is_refused(lab, query):
    visitor, page = await page_of(lab, "long", "a")
    assert (await visitor.get(f"{page.path}/output?{query}")).status == 422


async def test_a_nodes_page_and_its_history_say_that_it_may_be_half_done(lab):
    visitor, page = await page_of(lab, "long", "a bad1")
    assert "ok (may be half done)" in (await click(visitor, page, "a")).text
    history = await visitor.get("/runs?node=a")
    assert '<span class="state half-done">ok (may be half done)</span>' in history.source


async def test_a_wrong_cursor_is_called_one_by_the_page_and_the_api(lab):
    await lab.start()
    run = await lab.run("long", targets="a")
    page = await (await logged_in(lab, "admin")).get(f"/runs/{run.id}/output?cursor=2")
    reply = await lab.http("GET", f"/api/v1/runs/{run.id}/results?cursor=2")
    assert "not a cursor that an earlier page gave" in page.text
    assert "not a cursor that an earlier page gave" in reply.body["detail"]


async def test_the_front_page_leads_to_the_problems_that_it_has_no_room_for(lab):
    await lab.start()
    runs = [await lab.submit("long", targets=f"bad{number}") for number in range(9)]
    for run in runs:
        await lab.ended(run)
    visitor = await logged_in(lab, "admin")
    history = await click(visitor, await visitor.get("/"), "See all that went wrong")
    assert all(run.id in history.source for run in runs)
