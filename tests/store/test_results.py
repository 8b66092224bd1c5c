"""Reading the journal's results: pages, groups of failures, filters and retention."""

import pytest

from planrunner.admin.retention import old_logs
from planrunner.model import Identity, Outcome, Step, Verdict
from planrunner.policy.masking import Masker
from planrunner.policy.output import OutputKeeper
from planrunner.policy.roles import Caller, Right
from planrunner.policy.steps import Answer
from planrunner.runs import lifecycle
from planrunner.runs.steps import StepNews
from planrunner.store import history, steps
from planrunner.store.steps import Result
from planrunner.wire import ResultQuery, RunQuery
from tests.records import TERMS, record_jobs, sql, start_run

GOOD = Answer(Outcome.OK, {})
ADMIN = Caller("admin", frozenset(), frozenset({Right.VIEW_ALL}), Identity(user="admin"))


def bad(message):
    return Answer(Outcome.FAILED, {}, {"kind": "a/b", "msg": message})


def journal(conn, *said, **changes):
    """Start a run with one step for each of `said`, which maps nodes to answers."""
    run_id = start_run(conn, nodes=sorted(said[0]), **changes)
    keeper = OutputKeeper(Masker([]), "failures")
    for number, answers in enumerate(said, 1):
        step = Step(number=number, kind="task", name=f"task{number}", description=None)
        results = [Result(number, n, number, keeper.keep(n, a)) for n, a in answers.items()]
        outcomes = {node: answer.outcome for node, answer in answers.items()}
        record_jobs(conn, run_id, [], outcomes, StepNews([step], results))
    return run_id


def returned(conn, *said, **changes):
    run_id = journal(conn, *said, **changes)
    lifecycle.finish(conn, run_id, Verdict(state="succeeded"))
    return run_id


def every_page(conn, run_id, **query):
    pages, cursor = [], None
    while not pages or cursor:
        page = steps.page(conn, run_id, ResultQuery(cursor=cursor, **query))
        pages.append([(item.step, item.node) for item in page.items])
        cursor = page.next_cursor
    return pages


async def test_pages_follow_steps_and_nodes_without_a_gap(database):
    everyone = dict.fromkeys(["a.x", "b.x", "c.x"], GOOD)
    run_id = await database.write(returned, everyone, everyone)
    assert await database.read(every_page, run_id, limit=4) == [
        [(1, "a.x"), (1, "b.x"), (1, "c.x"), (2, "a.x")],
        [(2, "b.x"), (2, "c.x")],
    ]


async def test_large_results_make_a_page_shorter(database, monkeypatch):
    monkeypatch.setattr(steps, "MAX_PAGE_SIZE", 100)
    run_id = await database.write(returned, dict.fromkeys("ab", bad("x" * 200)))
    assert await database.read(every_page, run_id) == [[(1, "a")], [(1, "b")]]


async def test_a_rollouts_pages_go_through_its_runs(database):
    rollout = await database.write(returned, {"z": GOOD})
    for wave in ("ab", "cd"):
        await database.write(returned, dict.fromkeys(wave, GOOD), parent=rollout)
    pages = await database.read(every_page, rollout, limit=2)
    assert [[node for _, node in page] for page in pages] == [["z", "a"], ["b", "c"], ["d"]]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({"node": " B "}, [(1, "b"), (2, "b")]),
        ({"step": 2}, [(2, "a"), (2, "b")]),
        ({"name": " Task2"}, [(2, "a"), (2, "b")]),
        ({"outcome": "failed"}, [(1, "b")]),
        ({"unresolved": True}, [(1, "b")]),
    ],
)
async def test_results_can_be_narrowed(database, query, found):
    run_id = await database.write(returned, {"a": GOOD, "b": bad("no")}, {"a": GOOD, "b": GOOD})
    assert await database.read(every_page, run_id, **query) == [found]


async def test_failures_are_grouped_by_reason_with_the_largest_first(database):
    many = {f"web{n:02}": bad(f"web{n:02} has no space left") for n in range(25)}
    run_id = await database.write(returned, {"db1": bad("locked")} | many)
    failures = (await database.read(history.get, run_id)).failures
    assert [(each.reason, each.count, len(each.nodes)) for each in failures] == [
        ("the node has no space left", 25, 20),
        ("locked", 1, 1),
    ]


async def test_a_failure_is_not_called_caught_before_the_run_ends(database):
    run_id = await database.write(journal, {"a": bad("no"), "b": bad("no")}, {"a": GOOD})
    (failure,) = (await database.read(history.get, run_id)).failures
    assert failure.nodes == ["b"]
    assert failure.caught is False


async def test_one_filter_finds_all_that_went_wrong(database):
    await database.write(returned, {"a": GOOD, "b": GOOD})
    partial = await database.write(returned, {"a": bad("no"), "b": GOOD})
    caught = await database.write(returned, {"a": GOOD, "b": bad("no")}, {"b": GOOD})

    async def found(**query):
        page = await database.read(history.page, RunQuery(problems=True, **query), ADMIN)
        return [(run.id, run.node_outcome) for run in page.items]

    assert await found() == [(caught, None), (partial, None)]
    assert await found(node="a") == [(partial, "failed")]
    assert await found(node="b") == [(caught, "ok")]


async def test_a_nodes_history_says_where_it_may_be_half_done(database):
    def failed(conn, **changes):
        run_id = journal(conn, {"a": GOOD, "b": bad("no")}, **changes)
        lifecycle.finish(conn, run_id, Verdict(state="failed"))
        return run_id

    partial = await database.write(returned, {"a": GOOD, "b": bad("no")})
    judged = await database.write(failed, terms=TERMS.model_copy(update={"must_run": ["task1"]}))
    stopped = await database.write(failed)

    async def found(**query):
        page = await database.read(history.page, RunQuery(**query), ADMIN)
        return {run.id: (run.node_outcome, run.node_half_done) for run in page.items}

    assert await found(node="a") == {
        partial: ("ok", False),
        judged: ("ok", False),
        stopped: ("ok", True),
    }
    assert await found(node="a", problems=True) == {stopped: ("ok", True)}
    assert set((await found(node="b")).values()) == {("failed", False)}
    for run_id, (_, half_done) in (await found(node="a")).items():
        assert ("a" in (await database.read(history.get, run_id)).perhaps_half_done) is half_done


async def test_results_go_with_the_log_and_the_verdict_stays(database):
    run_id = await database.write(returned, {"a": bad("no"), "b": bad("no")}, {"a": GOOD})
    await database.write(old_logs, -1)
    run = await database.read(history.get, run_id)
    assert await database.read(every_page, run_id) == [[]]
    assert (run.nodes, run.caught_failures) == ({"a": "ok", "b": "failed"}, ["a"])
    assert run.steps[0].node_counts == {"failed": 2}


async def test_a_release_that_knows_no_journal_can_still_delete_a_run(database):
    await database.write(returned, {"a": bad("no")})
    for table in ("run_nodes", "events", "runs"):
        await database.write(sql, f"DELETE FROM {table}")
    assert await database.read(sql, "SELECT count(*) FROM results") == [(0,)]
