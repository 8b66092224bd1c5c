import random
from collections import Counter
from dataclasses import replace

import pytest

from planrunner.model import Freeze, Lock, Priority
from planrunner.policy.queue import FreeSlots, Holder, Lane, QueueSnapshot, Waiting, reserved_slots
from planrunner.runtime.host_memory import available_mb

NORMAL, URGENT = Priority.NORMAL.rank, Priority.URGENT.rank


def run(position, nodes="", requester="u", wrapper="w", priority=NORMAL, most=None):
    lane = Lane(priority, requester, wrapper, "production", bool(nodes), most)
    return Waiting(position, f"r{position}", lane, frozenset(nodes))


def holder(each, lasting=False):
    lock = Lock(node="", run=each.id, wrapper="w", requester="u", state="running", created_at=0)
    return Holder(lock, each.nodes, lasting)


def snapshot(queued, running=(), **changes):
    found = QueueSnapshot(
        lanes=Counter(each.lane for each in queued),
        read_exclusive=lambda: [each for each in queued if each.lane.exclusive],
        by_wrapper=Counter(each.lane.wrapper for each in running),
        by_requester=Counter(each.lane.requester for each in running),
        last_turn={},
        freezes=[],
        read_holders=lambda: list(map(holder, running)),
        max_per_requester=None,
        unverified=(),
    )
    return replace(found, **changes)


def random_run(rng, position):
    wrapper = rng.choice("xyz")
    nodes = rng.sample("abcdef", rng.choice([1, 1, 2, 6])) if wrapper != "z" else ""
    return run(position, nodes, rng.choice("pqr"), wrapper, most={"x": 1, "z": 2}.get(wrapper))


@pytest.mark.parametrize("seed", range(30))
def test_under_endless_arrivals_no_limit_or_lock_is_broken_and_no_run_starves(seed):
    rng = random.Random(seed)
    queued, running, turns = [random_run(rng, position) for position in range(12)], [], {}
    first = set(range(12))
    for step in range(12, 600):
        now = snapshot(queued, running, last_turn=turns, max_per_requester=2)
        chosen = now.admit(queued, FreeSlots.of(4, 0, len(running), 0))
        assert chosen or running, "deadlock"
        for each in [each for each in queued if each.id in chosen]:
            queued.remove(each)
            running.append(each)
            turns[each.lane.requester] = step
            first.discard(each.position)
        assert len(running) <= 4
        assert max(Counter(node for each in running for node in each.nodes).values() or [0]) <= 1
        assert max(Counter(each.lane.requester for each in running).values()) <= 2
        wrappers = Counter(each.lane.wrapper for each in running)
        assert wrappers["x"] <= 1
        assert wrappers["z"] <= 2
        if not first:
            return
        running.remove(rng.choice(running))
        queued += [random_run(rng, step * 2 + extra) for extra in range(2)]
    pytest.fail(f"these starved: {first}")


@pytest.mark.parametrize("seed", range(30))
def test_positions_are_the_order_of_starts(seed):
    rng = random.Random(seed)
    priorities = [each.rank for each in Priority]
    queued = [run(n, "", rng.choice("pqr"), priority=NORMAL) for n in range(20)]
    queued += [run(20, "", "s", priority=rng.choice(priorities))]
    running = [run(99, "", rng.choice("pqr")) for _ in range(4)]
    now = snapshot(queued, running, last_turn={name: rng.random() for name in "pq"})

    def place(each):
        same = [other for other in queued if other.lane == each.lane]
        return now.place(each.lane, same.index(each))

    assert sorted(map(place, queued)) == list(range(1, 22))
    assert [each.id for each in sorted(queued, key=place)] == now.admit(queued, FreeSlots(99, 99))


def test_an_urgent_run_passes_waiting_runs_for_a_node_but_not_its_holder():
    queued = [run(1, "ab"), run(2, "b", priority=URGENT), run(3, "a", priority=URGENT)]
    assert snapshot(queued, [run(0, "a")]).admit(queued, FreeSlots(9, 9)) == ["r2"]


def test_a_run_that_waits_for_a_thaw_or_an_operator_keeps_no_other_node():
    queued = [run(1, "ab"), run(2, "c", wrapper="cold"), run(3, "bc", wrapper="other")]
    freeze = Freeze(wrapper="cold", environment=None, reason="r", user="u", created_at=0)
    now = snapshot(
        queued, freezes=[freeze], read_holders=lambda: [holder(run(0, "a"), lasting=True)]
    )
    assert now.admit(queued, FreeSlots(9, 9)) == ["r3"]


def test_a_long_line_behind_a_wrappers_limit_keeps_only_its_first_runs_nodes():
    queued = [run(1, "a", most=1), run(2, "b", most=1), run(3, "b", wrapper="other")]
    assert snapshot(queued, [run(0, "z")]).admit(queued, FreeSlots(9, 9)) == ["r3"]


def test_urgent_runs_use_kept_slots_first_and_ignore_the_requester_limit():
    assert FreeSlots.of(10, 2, running=9, urgent=2) == FreeSlots(1, 1)
    queued = [run(1), run(2, priority=URGENT)]
    assert snapshot(queued, [run(0)], max_per_requester=1).admit(queued, FreeSlots(9, 9)) == ["r2"]


def test_slots_are_kept_only_if_a_wrapper_is_urgent():
    assert [reserved_slots(None, most, True) for most in (1, 2, 150)] == [0, 1, 15]
    assert (reserved_slots(3, 150, True), reserved_slots(3, 150, False)) == (3, 0)


def test_available_memory_is_the_least_of_the_machines_and_each_control_groups(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 4096000 kB\n",
        "proc/self/cgroup": "0::/pod/service\n",
        "sys/fs/cgroup/pod/service/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.current": f"{900 * 2**20}\n",
        "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {200 * 2**20}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_mb(tmp_path) == 4000
    (tmp_path / "sys/fs/cgroup/pod/memory.max").write_text(f"{1000 * 2**20}\n")
    assert available_mb(tmp_path) == 300
