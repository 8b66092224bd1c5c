"""The commands that run the service: `serve`, `api` and `worker`."""

import asyncio
import gc
import os
import sys

import click

from planrunner import service
from planrunner.cli.options import config_option
from planrunner.config import Config
from planrunner.runtime.logs import configure_logging

commands = click.Group()

_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # at Python's 700, a busy service spends 3% on collecting


@commands.command()
@config_option
def serve(config: Config) -> None:
    """Run the API, the web UI and a worker in one process.

    On SIGTERM, the worker takes no more runs, and finishes or parks those that it has.
    """
    _run(config, api=True, worker=True)


@commands.command()
@config_option
def api(config: Config) -> None:
    """Run the API and the web UI, without a worker.

    This needs no Bolt.
    """
    _run(config, api=True, worker=False)


@commands.command()
@config_option
def worker(config: Config) -> None:
    """Run a worker, which publishes code and runs plans.

    On SIGTERM, it takes no more runs, and finishes or parks those that it has.
    """
    _run(config, api=False, worker=True)


def _run(config: Config, *, api: bool, worker: bool) -> None:
    configure_logging(sys.stderr)
    config = config.with_defaults_from(os.environ)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    asyncio.run(service.run_until_signalled(config, api=api, worker=worker))
