"""Freezes with exceptions, and several people's freezes of one scope."""

from dataclasses import replace

import pytest

from planrunner.errors import RefusedError
from planrunner.frontends import views
from planrunner.runs import freezes, releases
from planrunner.wire import FreezeRequest, ThawRequest


@pytest.fixture
def freeze(context, admin):
    async def as_user(user, **fields):
        request = FreezeRequest(**{"reason": f"{user}'s incident"} | fields)
        caller = replace(admin, user=user)
        return await freezes.freeze(context.database, caller, request, context.policy.wrappers)

    return as_user


@pytest.fixture
def thaw(context, admin):
    return lambda **fields: freezes.thaw(context.database, admin, ThawRequest(**fields))


async def test_two_peoples_freezes_of_one_scope_both_stand_until_each_is_lifted(
    driver, freeze, thaw
):
    await driver.wrap()
    await driver.submit("a")
    await freeze("ops1")
    first, second = (await freeze("ops2")).items
    assert (first.reason, second.reason) == ("ops1's incident", "ops2's incident")
    left = await thaw(id=first.id)
    assert (left.lifted, left.items, await driver.start()) == ([first], [second], None)
    await thaw(id=second.id)
    assert await driver.start()


async def test_a_thaw_of_a_scope_lifts_everybodys_freeze_of_it_and_says_whose(freeze, thaw):
    for user in ("ops1", "ops2"):
        await freeze(user)
    await freeze("ops1", wrapper="single")
    left = await thaw()
    assert [each.user for each in left.lifted] == ["ops1", "ops2"]
    assert [each.wrapper for each in left.items] == ["single"]


@pytest.mark.parametrize("thawed_between", [True, False])
async def test_an_id_does_not_lift_a_newer_freeze(freeze, thaw, thawed_between):
    (shown,) = (await freeze("ops1")).items
    if thawed_between:
        await thaw()
    await freeze("ops1", reason="a new incident")
    with pytest.raises(RefusedError, match="nothing was lifted"):
        await thaw(id=shown.id)


async def test_an_exception_runs_and_is_not_cancelled_while_the_rest_is(driver, freeze):
    await driver.wrap()
    run = await driver.submit("a")
    await freeze("ops1")
    assert await driver.start() is None
    listing = await freeze("ops1", except_wrappers=["w"], cancel=True)
    assert [each.describe() for each in listing.items] == [
        "ops1 froze everything except w: ops1's incident"
    ]
    assert (listing.cancelled, (await driver.start()).id) == ([], run.id)


async def test_an_exception_does_not_open_a_colleagues_freeze(driver, freeze):
    await driver.wrap()
    await driver.submit("a")
    (other,) = (await freeze("ops2")).items
    listing = await freeze("ops1", except_wrappers=["w"])
    assert await driver.start() is None
    assert views.exceptions_still_held(listing.items) == [
        f"w is still held by freeze {other.id} of ops2"
    ]


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"except_wrappers": ["singel"]}, "did you mean 'single'"),
        ({"except_wrappers": ["single"], "wrapper": "waves"}, "either name the one wrapper"),
    ],
)
async def test_a_doubtful_exception_freezes_nothing(context, freeze, fields, why):
    with pytest.raises(RefusedError, match=why):
        await freeze("ops1", **fields)
    assert (await freezes.list_freezes(context.database)).items == []


async def test_exceptions_wait_for_the_first_releases_workers_to_go(freeze, monkeypatch):
    monkeypatch.setattr(releases, "any_older_worker", lambda conn: True)
    with pytest.raises(RefusedError, match=r"0\.1\.0 is alive.*nothing was frozen"):
        await freeze("ops1", except_wrappers=["single"])
    assert (await freeze("ops1")).items


async def test_a_held_rollout_counts_once_in_a_wave_and_between_waves(driver, freeze):
    async def held():
        listing = await freeze("ops1")
        return listing.running, listing.queued

    await driver.wrap(rollout={"batch": 1})
    rollout = await driver.submit("a,b")
    canary = await driver.start()
    assert await held() == (1, 0)
    await driver.end(canary)
    assert await held() == (1, 0)
    await driver.get(rollout)  # which queues the next wave
    assert await held() == (0, 1)


@pytest.mark.parametrize("wrapper", [{}, {"rollout": {"batch": 1}}], ids=["run", "rollout"])
async def test_a_run_that_is_being_cancelled_is_not_counted_as_held(
    context, driver, freeze, wrapper
):
    await driver.wrap(**wrapper)
    await driver.submit("a")
    await driver.start()
    assert (await freeze("ops1")).running == 1
    assert (await freeze("ops1", cancel=True)).running == 0
    assert (await freezes.list_freezes(context.database)).running == 0
