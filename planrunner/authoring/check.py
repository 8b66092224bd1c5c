"""The work behind `planrunner check` and `can`, which need no running service.

They check wrappers against the code in a folder, and explain why a user may or may not run one.
"""

import asyncio
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from planrunner.bolt.confinement import ConfinedLauncher, Confinement, glob_warning
from planrunner.bolt.launcher import Launcher, PlainLauncher, bolts_ruby, find_bolt
from planrunner.bolt.project import Project
from planrunner.bolt.signature import (
    MOST_AT_ONCE,
    BadPlanError,
    outline_plans,
    parameters_of_plans,
    show_plan,
)
from planrunner.bolt.warm import ParentSettings, WarmLauncher
from planrunner.code.boltproject import read_project
from planrunner.code.modulepath import Aliases, read_modulepath
from planrunner.code.plans import content_digest
from planrunner.code.tasks import read_metadata, task_names
from planrunner.config import BoltConfig, Config
from planrunner.deploys.inventories import check_inventory
from planrunner.errors import CodeError, ForbiddenError, PlanrunnerError, quoted, some_of, suggest
from planrunner.model import Identity
from planrunner.policy import outlines, signatures
from planrunner.policy.nodes import require_nodes
from planrunner.policy.outlines import Outline, Reading
from planrunner.policy.params import check_params
from planrunner.policy.rules import Policy, schedule_files, wrapper_files
from planrunner.policy.signatures import Finding, PlanParameters
from planrunner.policy.wrappers import Wrapper
from planrunner.runs.schedules import fault_in_files
from planrunner.runtime.concurrency import all_of
from planrunner.text.yaml import fault_at


@dataclass
class Report:
    """What a check of the wrappers found, as lines that name the file and the key."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What could not be checked. No author can mend that, so it never fails the check."""


class LiveCode(NamedTuple):
    """An environment's folder, and its module path with the type aliases on it."""

    folder: Path
    aliases: Aliases


@dataclass
class PlanReader:
    """Asks Bolt for plans' signatures and outlines, as many at once as there are cores."""

    launcher: Launcher
    folder: Path
    env: Mapping[str, str]
    _by_content: dict[str, PlanParameters] = field(default_factory=dict)
    _read: dict[tuple[Aliases, str], PlanParameters | BadPlanError] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _slots: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(os.cpu_count() or 1)
    )

    @classmethod
    @asynccontextmanager
    async def open(cls, config: Config | None, *, many: bool) -> AsyncIterator["PlanReader"]:
        """Give a reader for the block. With `many` plans to read, Bolt is started warm.

        Given a service's config, it confines Bolt as that service would.
        """
        settings = config.bolt if config else BoltConfig()
        plain = PlainLauncher(find_bolt(settings.command))
        async with AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="planrunner-")))
            launcher: Launcher = plain
            if many and settings.launcher != "plain":
                argv = bolts_ruby(plain.command, settings.ruby)
                parent = ParentSettings(argv, settings.env, folder, Path(os.devnull))
                warm = WarmLauncher(parent, plain)
                stack.push_async_callback(warm.close)
                launcher = warm
            if config:
                confining = ConfinedLauncher.around(launcher, config, plain.command, folder)
                launcher = await stack.enter_async_context(confining)
            yield cls(launcher, folder, settings.env)

    async def show(self, aliases: Aliases, plan: str) -> dict[str, Any]:
        """Return what `bolt plan show` says of a plan on the module path of `aliases`."""
        async with self._slots:
            return await show_plan(self.launcher, self._project(aliases), plan)

    async def read_ahead(self, aliases: Aliases, plans: Iterable[str]) -> None:
        """Read many plans to a Bolt, but for those that another environment had just the same."""
        contents = dict.fromkeys(plans, "")
        for plan in contents:
            with suppress(CodeError):  # Bolt will say whether that matters
                contents[plan] = content_digest(plan, aliases) or ""
        unread = [plan for plan, content in contents.items() if content not in self._by_content]
        for start in range(0, len(unread), MOST_AT_ONCE):
            batch, project = unread[start : start + MOST_AT_ONCE], self._project(aliases)
            with suppress(PlanrunnerError):  # then `parameters` shows them one by one
                for plan, said in (
                    await parameters_of_plans(self.launcher, project, batch)
                ).items():
                    self._read[aliases, plan] = said
                    if contents[plan] and not isinstance(said, BadPlanError):
                        self._by_content[contents[plan]] = said
        for plan, content in contents.items():
            if content in self._by_content:
                self._read[aliases, plan] = self._by_content[content]

    async def parameters(self, aliases: Aliases, plan: str) -> PlanParameters:
        """Return a plan's parameters. Raises BadPlanError, or another PlanrunnerError."""
        if (aliases, plan) not in self._read:
            self._read[aliases, plan] = (await self.show(aliases, plan))["parameters"]
        if isinstance(said := self._read[aliases, plan], BadPlanError):
            raise said
        return said

    async def outline(self, aliases: Aliases, readings: Iterable[Reading]) -> dict[str, Outline]:
        """Return the outlines of some plans, by their readings' digests."""
        async with self._slots:
            return await outline_plans(self.launcher, self._project(aliases), readings)

    def _project(self, aliases: Aliases) -> Project:
        return Project(self.folder / str(next(self._numbers)), aliases.modulepath, self.env)


def live_aliases(environment: Path, basemodulepath: Sequence[Path]) -> Aliases:
    """Return the type aliases on a live environment's module path. Raises CodeError.

    The repo's own Bolt project is on that path through a link, which lasts as long as the result.
    """
    if not os.path.isdir(environment):
        raise CodeError(f"{environment} is not a folder; name a Puppet environment")
    try:
        root = Path(os.path.abspath(environment))
        project = read_project(root)
        modulepath = project.modulepath(root, read_modulepath(root, basemodulepath))
        if project.name is None:
            return Aliases(tuple(modulepath))
        holder = Path(tempfile.mkdtemp(prefix="planrunner-"))
        aliases = Aliases((holder, *modulepath))
        weakref.finalize(aliases, shutil.rmtree, holder)
        (holder / project.name).symlink_to(project.folder)
    except OSError as error:
        raise CodeError(f"cannot read {error.filename}: {error.strerror}") from error
    return aliases


def check_form(rbac_dir: Path, policy: Policy, *, puppetdb: bool) -> Report:
    """Check the files by themselves: that they load, and name what exists."""
    report = Report([*policy.broken.values(), *policy.broken_schedules.values()])
    report.errors += [policy.windows_fault] if policy.windows_fault else []
    for path in wrapper_files(rbac_dir):
        if wrapper := policy.wrappers.get(path.stem):
            report.errors += _located(path, _form_faults(wrapper, policy, puppetdb))
            report.warnings += _located(path, _form_warnings(wrapper))
    for path in schedule_files(rbac_dir) if policy.schedules else []:
        if (schedule := policy.schedules.get(path.stem)) and (
            fault := fault_in_files(policy, schedule)
        ):
            report.errors += _located(path, [fault])
    return report


def check_globs(report: Report, rbac_dir: Path, policy: Policy, config: Config) -> None:
    """Warn of the wrappers that allow whole families of branches, if Bolt is not confined here."""
    if why := Confinement.here(config).why_not:
        for path in wrapper_files(rbac_dir):
            if (wrapper := policy.wrappers.get(path.stem)) and (problem := glob_warning(wrapper)):
                text = f"{problem} ({why}); list each environment by name"
                report.warnings.append(fault_at(path, ("environments",), text))


async def check_plans(
    report: Report,
    rbac_dir: Path,
    policy: Policy,
    reader: PlanReader,
    environments: Mapping[str | None, LiveCode],
) -> None:
    """Compare each wrapper with the code of each environment that it allows, adding to `report`.

    An environment under the name None is used for every wrapper.
    """

    def allowed_in(name: str | None) -> dict[Path, Wrapper]:
        return {
            path: wrapper
            for path in wrapper_files(rbac_dir)
            if (wrapper := policy.wrappers.get(path.stem))
            and (name is None or wrapper.allows_environment(name))
        }

    async def check(name: str | None, code: LiveCode) -> None:
        found = await _check_environment(reader, allowed_in(name), code)
        where = f" (environment {name})" if name else ""
        report.errors += [line + where for line in found.errors]
        # A warning that the file alone gives is not repeated for each environment.
        report.warnings += [line + where for line in found.warnings if line not in report.warnings]
        report.notes += [line + where for line in found.notes]

    for name in sorted(environments, key=lambda name: name != "production"):
        plans = [call.plan for each in allowed_in(name).values() for call in each.plan_calls]
        await reader.read_ahead(environments[name].aliases, plans)
    await all_of(check(name, code) for name, code in environments.items())


async def _check_environment(
    reader: PlanReader, wrappers: Mapping[Path, Wrapper], code: LiveCode
) -> Report:
    report, aliases, tasks = Report(), code.aliases, task_names(code.aliases.modulepath)
    faults = await all_of(_faults(reader, each, aliases) for each in wrappers.values())
    readings = [reading for each in wrappers.values() for reading in outlines.readings(each)]
    try:
        known = await reader.outline(aliases, readings) if readings else {}
    except PlanrunnerError as error:
        known = {}
        report.warnings.append(f"the plans' steps were not checked: {error}")
    for (path, wrapper), its_faults in zip(wrappers.items(), faults, strict=True):
        report.errors += _located(path, its_faults)
        report.warnings += _located(path, outlines.warnings(wrapper, known, tasks))
        _check_inventory(report, path, wrapper, code)
        if not its_faults:
            report.warnings += _located(path, _type_warnings(wrapper, aliases))
            report.notes += _located(path, _doubts(wrapper, known))
    return report


async def _faults(reader: PlanReader, wrapper: Wrapper, aliases: Aliases) -> list[Finding]:
    if findings := list(signatures.type_faults(wrapper, aliases)):
        return findings
    findings = await _mismatches(reader, wrapper, aliases)
    if wrapper.as_health_check:
        faults = await _mismatches(reader, wrapper.as_health_check, aliases)
        findings += [Finding(("rollout", "health_check"), str(fault)) for fault in faults]
    return findings


def _type_warnings(wrapper: Wrapper, aliases: Aliases) -> Iterator[Finding]:
    yield from signatures.warnings(wrapper, aliases)
    if wrapper.task:
        metadata = read_metadata(wrapper.task, aliases.modulepath)
        yield from signatures.task_warnings(wrapper, metadata)


def _check_inventory(report: Report, path: Path, wrapper: Wrapper, code: LiveCode) -> None:
    """A task has no use for groups and vars, so only a plan can go wrong without them."""
    if wrapper.inventory:
        try:
            notes = check_inventory(code.folder / wrapper.inventory).notes
            report.notes += [fault_at(path, ("inventory",), note) for note in notes]
        except ValueError as error:
            report.errors.append(fault_at(path, ("inventory",), f"{wrapper.inventory}: {error}"))
    elif not wrapper.task and (code.folder / "inventory.yaml").is_file():
        problem = "the environment has an inventory.yaml, and the plan gets none of its groups"
        fix = "add inventory: inventory.yaml"
        report.warnings.append(fault_at(path, ("inventory",), f"{problem} and vars; {fix}"))


def _doubts(wrapper: Wrapper, known: Mapping[str, Outline]) -> Iterator[Finding]:
    for reading in outlines.readings(wrapper):
        for doubt in outlines.doubts(known.get(reading.digest, Outline())):
            yield Finding(("tasks",), f"could not tell {doubt}, so some steps were not checked")


def _form_faults(wrapper: Wrapper, policy: Policy, puppetdb: bool) -> Iterator[Finding]:
    named: list[tuple[tuple[str, ...], str]] = [(("allow",), role) for role in wrapper.allow]
    if wrapper.approval:
        named.append((("approval", "role"), wrapper.approval.role))
    for location, role in named:
        if role not in policy.roles.root:
            fix = suggest(role, policy.roles.root)
            yield Finding(location, f"roles.yaml has no role {quoted(role)}; {fix}")
    for key in ("query", "select"):
        if getattr(wrapper.nodes, key) and not puppetdb:
            yield Finding(("nodes", key), "the config has no PuppetDB; add puppetdb.url to it")
    if wrapper.window and wrapper.window not in policy.windows and not policy.windows_fault:
        fix = suggest(wrapper.window, policy.windows)
        yield Finding(("window",), f"windows.yaml has no window {quoted(wrapper.window)}; {fix}")
    probes = {name.strip().lower() for name in wrapper.may_fail}
    for name in wrapper.must_run:
        if name.strip().lower() in probes:
            yield Finding(("must_run",), f"{quoted(name)} is also under may_fail; keep one")


def _form_warnings(wrapper: Wrapper) -> Iterator[Finding]:
    yield from signatures.warnings(wrapper, None)
    if wrapper.rollout and not wrapper.task and "caught_failures" not in wrapper.model_fields_set:
        problem = "a failure that the plan catches may not count against the canary or max_failures"
        fix = "add caught_failures: fail, or caught_failures: warn if you mean that"
        yield Finding(("rollout",), f"{problem}; {fix}")


async def _mismatches(reader: PlanReader, wrapper: Wrapper, aliases: Aliases) -> list[Finding]:
    if wrapper.task:
        try:
            metadata = read_metadata(wrapper.task, aliases.modulepath)
        except CodeError as error:
            return [Finding(("task",), str(error))]
        return list(signatures.task_mismatches(wrapper, metadata, aliases))
    try:
        signature = await reader.parameters(aliases, wrapper.plan)
    except BadPlanError as error:
        return [Finding(("plan",), f"{str(error).rstrip('.')}; fix the plan, or its name here")]
    return list(signatures.mismatches(wrapper, signature, aliases))


def _located(path: Path, findings: Iterable[Finding]) -> list[str]:
    return [fault_at(path, finding.location, finding.problem) for finding in findings]


def explain(
    policy: Policy,
    identity: Identity,
    name: str,
    environment: str | None,
    params: Mapping[str, Any] | None,
    aliases: Aliases | None,
    protected: list[str],
) -> Iterator[str]:
    """Go through the rules for a user's request, and yield a line for each one that is met.

    Raises RefusedError at the first that is not.
    """
    caller, grounds = policy.caller(identity), policy.roles.grounds(identity, policy.people)
    for role, why in grounds.items():
        yield f"{caller.user} has the role {role}: {why}"
    if not grounds:
        yield f"roles.yaml gives {caller.user} no role"
    if name in policy.wrappers:
        yield f"{name} has allow: [{', '.join(policy.wrappers[name].allow)}]"
    wrapper = policy.wrapper_for(caller, name)
    if environment and not wrapper.allows_environment(environment):
        message = f"{name} has environments: [{', '.join(wrapper.environments)}]"
        raise ForbiddenError("environment-not-allowed", message)
    if params is None:
        yield "parameters and nodes were not checked, since no key=value was given"
    else:
        checked = check_params(wrapper, params, aliases)
        yield "the parameters match their types"
        # What a query or a group holds is known only at a submit, so here it stands to be in scope.
        queried = checked.nodes if wrapper.nodes.query or wrapper.inventory else []
        terms = wrapper.terms.model_copy(update={"protected": protected, "queried_nodes": queried})
        require_nodes(terms, checked.nodes)
        if wrapper.nodes.query:
            yield "provided that nodes.match or nodes.query covers each node"
        elif wrapper.inventory:
            yield "provided that nodes.match covers each name that is not a group of its inventory"
        elif checked.nodes:
            yield f"nodes.match [{', '.join(wrapper.nodes.match)}] covers {some_of(checked.nodes)}"
        if checked.leaving_pcp:
            yield f"provided that the transport guard is on: {checked.leaving_pcp} could leave PCP"
    if wrapper.window:
        yield f"it would wait for the window {wrapper.window}"
    if wrapper.require_reason:
        yield "provided that a reason is given"
    if approval := wrapper.approval:
        yield f"provided that it is approved by {approval.count} more of the role {approval.role}"
