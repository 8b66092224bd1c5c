"""A run as it happens: its log, a line for each node, and on a terminal a running count."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from planrunner.cli import show
from planrunner.model import Event, Outcome

_MOST_LINES = 20


@contextmanager
def live_progress(*, to_stderr: bool) -> Iterator[Callable[[Event], None]]:
    console = Console(stderr=to_stderr, soft_wrap=True)
    nodes: dict[str, Outcome] = {}
    state = "queued"

    def on_event(event: Event) -> None:
        nonlocal state
        if event.kind == "log":
            console.out(event.data["text"], end="", highlight=False)
        elif event.kind == "state":
            state = event.data["state"]
        else:
            news = {node: Outcome(outcome) for node, outcome in event.data["nodes"].items()}
            nodes.update(news)
            for line in _node_lines(news):
                console.print(Text.from_ansi(line))
        counts = show.node_counts(Counter(nodes.values()))
        status.update(Text(f"{state}: {counts}" if counts else state))

    with console.status(Text(state)) as status:
        yield on_event


def _node_lines(news: dict[str, Outcome]) -> Iterator[str]:
    for outcome in Outcome:
        names = [node for node, found in news.items() if found is outcome]
        if outcome is Outcome.UNTOUCHED:
            continue
        if len(names) > _MOST_LINES and outcome in (Outcome.OK, Outcome.RUNNING):
            names = [f"{len(names)} nodes"]
        yield from (f"  {name}: {show.coloured(outcome)}" for name in names)
