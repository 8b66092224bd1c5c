"""The commands that run on the service's host, from its config file."""

import asyncio
import sys
from pathlib import Path

import click

from planrunner import service
from planrunner.config import Config
from planrunner.errors import ConfigError
from planrunner.logs import configure_logging
from planrunner.policy.roles import user_name

commands = click.Group()

_config = click.option(
    "--config",
    "-c",
    type=click.Path(path_type=Path),
    default="/etc/planrunner/config.yaml",
    envvar="PLANRUNNER_CONFIG",
    show_default=True,
    show_envvar=True,
    callback=lambda ctx, param, path: Config.load(path),
    help="The service's config file.",
)


@commands.command()
@_config
def serve(config: Config) -> None:
    """Run the API and a worker together."""
    _run(config, api=True, worker=True)


@commands.command()
@_config
def api(config: Config) -> None:
    """Run the API alone. It needs no Bolt."""
    _run(config, api=True, worker=False)


@commands.command()
@_config
def worker(config: Config) -> None:
    """Run a worker alone. It publishes code, and runs plans."""
    _run(config, api=False, worker=True)


@commands.command()
@_config
def check(config: Config) -> None:
    """Check the form of the config, roles and wrappers."""
    policy = service.read_policy(config)
    click.echo(f"No faults in {len(policy.roles.root)} roles and {len(policy.wrappers)} wrappers.")


@commands.group()
def token() -> None:
    """Make API tokens."""


@token.command()
@_config
@click.option("--user", required=True, help="The name that roles.yaml knows the holder by.")
def create(config: Config, user: str) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    name = user_name(user)
    if not name or not name.isprintable():
        raise click.BadParameter("give a name without control characters", param_hint="--user")
    click.echo(asyncio.run(service.create_token(config, name)))
    try:
        if not service.read_policy(config).roles.caller(name).roles:
            click.echo(
                f"Warning: no role lists {name}, so the token can run nothing yet.", err=True
            )
    except ConfigError as error:
        click.echo(f"Warning: cannot tell which roles {name} has: {error}", err=True)


def _run(config: Config, *, api: bool, worker: bool) -> None:
    configure_logging(sys.stderr)
    asyncio.run(service.run_until_signalled(config, api=api, worker=worker))
