"""The commands that start, read and cancel runs."""

import asyncio
import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress

import click

from planrunner import wire
from planrunner.cli import show
from planrunner.cli.connection import client_command
from planrunner.cli.exits import Exit
from planrunner.cli.params import add_pairs, ask_for_secrets, read_json_params
from planrunner.cli.progress import live_progress
from planrunner.client import Client, ServiceError, UnreachableError
from planrunner.model import Event, Run, State
from planrunner.periodic import repeating

commands = click.Group()

_FORCE_PATIENCE = 10
_QUEUE_PAUSE = 2.0


def _check_key(ctx: click.Context, param: click.Parameter, key: str | None) -> str | None:
    if key is not None and not re.fullmatch(wire.IDEMPOTENCY_KEY, key.strip()):
        raise click.BadParameter("use 1 to 255 printable ASCII characters")
    return key


@commands.command()
@click.argument("wrapper")
@click.argument("pairs", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--params", metavar="JSON|@FILE|-", help="Parameters as a JSON object.")
@click.option("--environment", "-e", help="The Puppet environment. Default: the wrapper's first.")
@click.option("--reason", help="Why, for the run's record.")
@click.option("--detach", "-d", is_flag=True, help="Print the run's id, and do not wait.")
@click.option(
    "--idempotency-key", "key", callback=_check_key, help="Repeats with this key get the same run."
)
@client_command
async def run(
    client: Client,
    as_json: bool,
    wrapper: str,
    pairs: Sequence[str],
    params: str | None,
    environment: str | None,
    reason: str | None,
    detach: bool,
    key: str | None,
) -> int:
    """Run a wrapper, and follow it to its end.

    Exits with 0 if it succeeded, 1 failed, 2 refused, 3 partial, 4 timed out, 5 cancelled, 6 lost,
    7 rejected, 8 expired, and 9 if the service is unavailable. Ctrl-C leaves the run going.
    """
    name = wrapper.strip().lower()
    values = {} if params is None else read_json_params(params)
    if pairs or sys.stdin.isatty():
        info = next((each for each in (await client.wrappers()).items if each.name == name), None)
        declared = {key: param.type for key, param in info.params.items()} if info else {}
        values = add_pairs(values, pairs, declared, info.aliases.get if info else None)
        values = ask_for_secrets(values, info) if info else values
    request = wire.RunRequest(
        wrapper=name, params=values, environment=environment and environment.strip(), reason=reason
    )
    accepted = await client.submit(request, key)
    if detach:
        show.as_json(accepted) if as_json else click.echo(accepted.id)
        return 0
    code = f"{accepted.environment}, revision {accepted.revision}"
    click.echo(f"Run {accepted.id} of {accepted.wrapper} is {accepted.state} ({code})", err=True)
    ended = await _follow(client, accepted.id, to_stderr=as_json)
    show.as_json(ended) if as_json else show.ending(ended)
    return Exit[ended.state.name]


async def _follow(client: Client, run_id: str, *, to_stderr: bool) -> Run:
    try:
        with live_progress(to_stderr=to_stderr) as progress:

            async def report_wait() -> None:
                if progress.state in (State.AWAITING_APPROVAL, State.QUEUED):
                    with suppress(UnreachableError, ServiceError):  # `follow` deals with those
                        progress.on_wait(await client.get(run_id))

            async with repeating(report_wait, _QUEUE_PAUSE):
                return await client.follow(run_id, progress.on_event, patient=True)
    except (asyncio.CancelledError, UnreachableError):
        hint = f"`planrunner logs -f {run_id}` follows it; `planrunner cancel {run_id}` stops it"
        click.echo(f"The run is not cancelled: {hint}.", err=True)
        raise


@commands.command()
@click.argument("run_id", metavar="RUN")
@client_command
async def status(client: Client, as_json: bool, run_id: str) -> None:
    """Show a run: its state, jobs, nodes and result."""
    found = await client.get(run_id)
    show.as_json(found) if as_json else show.run_in_full(found)


@commands.command("list")
@click.option(
    "--state",
    type=click.Choice([state.value for state in State], case_sensitive=False),
    metavar="STATE",
    help="Only runs in this state.",
)
@click.option("--wrapper", help="Only runs of this wrapper.")
@click.option("--limit", type=click.IntRange(1, 500), default=20, help="How many. Default: 20.")
@click.option("--cursor", type=click.IntRange(0), help="Go on where an earlier page ended.")
@client_command
async def list_runs(client: Client, as_json: bool, **wanted: object) -> None:
    """List runs, newest first."""
    page = await client.runs(wire.RunQuery.model_validate(wanted))
    show.as_json(page) if as_json else show.runs(page.items)
    if page.next_cursor is not None and not as_json:
        click.echo(f"There are older runs: add --cursor {page.next_cursor}", err=True)


@commands.command()
@click.argument("run_id", metavar="RUN")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
@client_command
async def logs(client: Client, as_json: bool, run_id: str, follow: bool) -> None:
    """Print a run's log. As JSON, each line is an object with `text`."""

    def write(text: str) -> None:
        for line in text.split("\n")[:-1]:
            click.echo(json.dumps({"text": line}) if as_json else line)

    def on_event(event: Event) -> None:
        if event.kind == "log":
            write(event.data["text"])

    if follow:
        ended = await client.follow(run_id, on_event)
        click.echo(f"Run {ended.id} {show.coloured(ended.state)}", err=True)
    else:
        write(await client.log(run_id))


@commands.command()
@click.argument("run_id", metavar="RUN")
@click.option("--force", is_flag=True, help="Also end tasks that have begun, where PE can.")
@click.option("--detach", "-d", is_flag=True, help="Do not wait for the run to end.")
@client_command
async def cancel(client: Client, as_json: bool, run_id: str, force: bool, detach: bool) -> None:
    """Cancel a run, stop its PE jobs, and say which nodes may still be busy."""
    found = await client.cancel(run_id, force=force)
    if not detach:
        found = await client.follow(found.id, patient=True)
        for _ in range(_FORCE_PATIENCE if force else 0):
            if all(job.force_tried or job.state.ended for job in found.jobs):
                break
            await asyncio.sleep(1)
            found = await client.get(found.id)
    show.as_json(found) if as_json else show.ending(found)


@commands.command()
@client_command
async def wrappers(client: Client, as_json: bool) -> None:
    """List the wrappers that you may run, with their parameters."""
    found = await client.wrappers()
    show.as_json(found) if as_json else show.wrappers(found.items)
