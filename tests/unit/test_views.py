"""The CLI, chat and the page say the same of a preview, a run and a wrapper."""

import html
import re
from datetime import UTC, datetime

import pytest

from planrunner.cli import show
from planrunner.frontends import views
from planrunner.frontends.chat import messages
from planrunner.frontends.pages import rendering
from planrunner.model import Run, Wait
from planrunner.wire import Changes, Preview

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
LINK = "https://planrunner.example.com/runs/r1"
MARKUP = "<b>bold</b>"


def a_preview(**fields):
    usual = {
        "wrapper": "patch",
        "plan": "ops::patch",
        "environment": "production",
        "revision": "abc123",
        "stale_code": None,
        "params": {"service": "nginx"},
        "nodes": ["web1", "web2"],
        "disconnected": [],
        "locked": {},
        "changes": None,
        "approver_role": "dba",
        "approvals_needed": 1,
        "waves": None,
        "confirmation": None,
    }
    return Preview(**usual | fields)


def changes(**fields):
    usual = {"module": "ops", "since_run": "r0", "since_revision": "old", "since": NOON}
    return Changes(**usual | {"added": [], "changed": [], "removed": []} | fields)


def a_run(**fields):
    usual = {
        "id": "r1",
        "wrapper": "patch",
        "state": "failed",
        "requester": "alice",
        "environment": "production",
        "revision": "abc123",
        "params": {"service": "nginx"},
        "reason": None,
        "cancelled_by": None,
        "created_at": NOON,
        "started_at": NOON,
        "finished_at": NOON,
        "node_counts": {"unknown": 1},
        "approver_role": None,
        "approvals_needed": 0,
        "result": None,
        "error": None,
        "nodes": {"web1": "unknown"},
        "approvals": [],
        "jobs": [],
        "plan_jobs": [],
        "drift": [],
    }
    return Run(**usual | fields)


RETRY = {
    "id": "r2",
    "state": "queued",
    "requester": MARKUP,
    "created_at": NOON,
    "from_failure": False,
}
PARKED = Wait(kind="worker", detail="it was parked; it waits for a worker")
BUSY_JOB = {"number": 1, "task": "ops::nap", "state": "unknown", "nodes": {"web1": "unknown"}}


def page_parts():
    return rendering._environment().get_template("parts.html").module


def without_tags(markup):
    text = re.sub("<[^>]*>", "", str(markup).replace("</dt>", ": "))
    return " ".join(html.unescape(text).split())


class Cli:
    def __init__(self, capsys):
        self._capsys = capsys

    def preview(self, preview):
        show.preview(preview)
        return " ".join(self._capsys.readouterr().out.split())

    def status(self, run):
        show.run_in_full(run)
        return " ".join(self._capsys.readouterr().out.split())


class Chat:
    def preview(self, preview):
        return " ".join(messages.approval_request(a_run(), preview, LINK).body.split())

    def status(self, run):
        return " ".join(messages.status(run, LINK).body.split())


class Page:
    def preview(self, preview):
        return without_tags(page_parts().preview_facts(preview))

    def status(self, run):
        parts = page_parts()
        notes = "".join(map(parts.note, views.run_notes(run)))
        return without_tags(notes + str(parts.fact_rows(views.run_facts(run))))


@pytest.fixture(params=["cli", "chat", "page"])
def front_end(request, capsys):
    return {"cli": Cli(capsys), "chat": Chat(), "page": Page()}[request.param]


def test_changes_that_cannot_be_compared_are_not_called_none(front_end):
    said = front_end.preview(a_preview(changes=changes(compared=False)))
    assert "Changes: unknown: module ops cannot be compared with the last success, run r0" in said


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "Changes: unknown: the wrapper has not succeeded in this environment yet"),
        ({"changes": changes()}, "Changes: none in module ops since the last success, run r0 at"),
        ({"changes": changes(added=["plans/new.pp"])}, "Changes: module ops has changed since"),
        ({"changes": changes(removed=["plans/old.pp"])}, "Removed: plans/old.pp"),
        ({}, "Nodes (2): web1, web2"),
        ({"nodes": []}, "Nodes: none named; the plan may pick some"),
        ({"disconnected": None}, "Disconnected: unknown, since PE could not say"),
        ({"disconnected": ["web2"]}, "Disconnected: web2"),
        ({"locked": {"web1": "r7", "web2": "r7"}}, "Locked: web1, web2 (run r7)"),
        ({"locked": {"web1": "r7", "web2": "r8"}}, "Held: web2 (run r8)"),
        ({"waves": [["web1"], ["web2"]]}, "Wave 2: web2"),
        ({"stale_code": MARKUP}, f"Stale code: {MARKUP}"),
        ({}, "Approvals needed: 1 of the role dba"),
        ({"approvals_needed": 0}, "Approvals needed: none"),
    ],
)
def test_a_preview_is_worded_alike_everywhere(front_end, fields, words):
    assert words in front_end.preview(a_preview(**fields))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"error": {"kind": "ops/boom", "msg": MARKUP}}, f"Error: {MARKUP} (ops/boom)"),
        ({"suspicious": "it was too fast"}, "Suspicious: it was too fast"),
        ({"caught_failures": ["web1"]}, "Caught failures on: web1"),
        ({"stale_code": "git is down"}, "Stale code: git is down (at the submit)"),
        ({"drift": ["ops::nap"]}, "Drift: the live files of ops::nap were not the revision's"),
        ({"jobs": [BUSY_JOB]}, "Nodes that may still be busy: web1"),
        ({"attributed_to": "carol"}, "Requester: alice (probably carol)"),
        ({"retry_of": "r0"}, "Retry of: r0"),
        ({"retries": [RETRY]}, f"Retried: as run r2 (queued), by {MARKUP} at 2026-03-01"),
        ({"retries": [RETRY, RETRY | {"id": "r3"}]}, "Earlier: as run r2 (queued)"),
        ({"from_failure": True}, "Goes on from: the failed step of a run that is no longer kept"),
        ({"state": "running", "recoverable": True}, "Recoverable: yes"),
        (
            {"state": "running", "recoverable": False, "unrecoverable": "it called generate"},
            "Recoverable: no, since it called generate; if its worker dies, it is lost",
        ),
        ({"recoveries": 2}, "Recoveries: 2"),
        ({"state": "running", "waiting_for": PARKED}, "Held: it was parked; it waits for a worker"),
        ({"approvals": [{"user": "bob", "comment": "go ahead", "at": NOON}]}, ": go ahead"),
        ({"state": "running", "cancelled_by": "bob"}, "Cancelling: bob asked for it"),
        (
            {"state": "running", "waiting_for": Wait(kind="freeze", detail="bob froze it")},
            "Held: bob froze it",
        ),
        (
            {
                "state": "queued",
                "queue_position": 3,
                "waiting_for": Wait(kind="node_lock", detail="run r7 has web1", holder="r7"),
            },
            "Waiting at position 3: run r7 has web1",
        ),
    ],
)
def test_a_status_is_worded_alike_everywhere(front_end, fields, words):
    assert words in front_end.status(a_run(**fields))


def test_a_new_note_appears_everywhere_with_its_details(front_end, monkeypatch):
    note = views.Fact("Caught", ["1 failure"], details=[views.Fact("Step 2", ["no route"])])
    monkeypatch.setattr(views, "run_notes", lambda run: [note])
    assert "Caught: 1 failure Step 2: no route" in front_end.status(a_run())


def test_a_new_note_stays_out_of_chat_channels_unless_it_is_public(monkeypatch):
    monkeypatch.setattr(views, "run_notes", lambda run: [views.Fact("Output", ["private"])])
    assert messages.public_status(a_run(), LINK).lines == []


def test_a_channel_is_told_no_parameter_node_or_result():
    message = messages.public_status(a_run(jobs=[BUSY_JOB], result="the result"), LINK)
    assert message.headline == "Run r1 (patch, for alice) failed after 0s: 1 unknown"
    assert message.lines == ["Nodes that may still be busy: 1"]


def test_in_chat_a_fact_cannot_pass_for_another_line():
    lines = messages.preview_lines(a_preview(stale_code="x\nChanges: none"))
    assert "Stale code: x Changes: none" in lines


def test_chat_does_not_shorten_a_previews_parameters():
    lines = messages.preview_lines(a_preview(params={"message": "x" * 3000}))
    assert lines[-1] == "Parameters: message=" + "x" * 3000


def test_the_page_links_the_runs_that_a_fact_names():
    markup = page_parts().preview_facts(a_preview(locked={"web1": "r7"}, changes=changes()))
    assert re.findall('href="(.*?)"', str(markup)) == ["/runs/r7", "/runs/r0"]


RULES = {
    "canary": True,
    "max_failures": 2,
    "pause_seconds": 300,
    "health_check": "ops::health",
    "skips_offline": False,
    "skipped": [],
    "halts_after": None,
    "halts_because": None,
}


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({}, "Canary: web1 Failures allowed: 2 Pause after each wave: 5m Health check: ops::h"),
        ({"canary": False}, "Canary: none"),
        ({}, "If they stay disconnected: they fail, and count towards the failures allowed"),
        ({"skips_offline": True, "skipped": ["web2"]}, "they are skipped: web2"),
        ({"skips_offline": True, "skipped": ["web1", "web2"]}, "with those that are apart from"),
        (
            {"halts_after": 1, "halts_because": "why"},
            "it halts after wave 1 of 2 at the latest, with 1 of its nodes untouched: why",
        ),
    ],
)
def test_a_preview_gives_a_rollouts_rules_and_what_follows(front_end, rules, words):
    preview = a_preview(waves=[["web1"], ["web2"]], disconnected=["web2"], rollout=RULES | rules)
    assert words in front_end.preview(preview)


def test_a_preview_names_the_freeze_that_would_hold_the_run(front_end):
    said = front_end.preview(a_preview(freeze="admin froze everything: audit"))
    assert "Frozen: admin froze everything: audit; it would wait for the thaw" in said


def test_a_status_says_how_a_retry_reaches_half_done_nodes(front_end):
    said = front_end.status(a_run(nodes={"web1": "ok"}))
    assert "half done: web1; the plan stopped early, so a retry of the unknown nodes takes" in said


def test_a_list_in_chat_says_that_a_run_waits_for_a_worker():
    lines = messages.listed(a_run(state="running", waiting_for=PARKED))
    assert lines[1:] == [f"  Held: {PARKED.detail}"]


def test_an_ended_run_does_not_say_whether_it_is_recoverable(front_end):
    assert "Recover" not in front_end.status(a_run(unrecoverable="it called generate"))


def test_a_long_poll_does_not_fill_the_list_of_skipped_steps(front_end):
    polls = [
        {"number": n, "kind": "task", "name": "poll", "description": None} for n in range(1, 42)
    ]
    point = {"run": "r0", "skipped": polls[:-1], "step": polls[-1], "nodes": ["web2"]}
    said = front_end.preview(a_preview(from_failure=point))
    assert "40 steps from 1 to 40: poll Sent again: step 41, poll, to 1 node: web2" in said


@pytest.mark.parametrize("rules", [{}, {"halts_after": 2, "halts_because": "why"}])
def test_a_preview_warns_that_a_disconnected_node_may_leave_its_wave_half_done(front_end, rules):
    preview = a_preview(waves=[["a"], ["b", "c"]], disconnected=["c"], rollout=RULES | rules)
    assert "May be left half done: b; these count as failures too" in front_end.preview(preview)


def test_a_disconnected_node_that_is_alone_in_its_wave_leaves_none_half_done(front_end):
    preview = a_preview(waves=[["a"], ["b"]], disconnected=["b"], rollout=RULES)
    assert "half done" not in front_end.preview(preview)


@pytest.mark.parametrize(("state", "words"), [("running", "ok so far"), ("succeeded", "ok")])
def test_a_node_is_only_ok_so_far_until_its_run_ends(state, words):
    run = a_run(state=state, nodes={"web1": "ok"}, node_outcome="ok")
    assert views.node_verdict(run, "web1") == views.node_in_run(run, "web1") == words
    assert f"Nodes {words}: web1" in messages.status(run, LINK).lines


def test_a_nodes_history_warns_as_the_run_does():
    run = a_run(state="failed", nodes={"web1": "ok"}, node_outcome="ok", node_half_done=True)
    assert views.node_verdict(run, "web1") == views.node_in_run(run, "web1")
    assert views.node_in_run(run, "web1") == "ok (may be half done)"
