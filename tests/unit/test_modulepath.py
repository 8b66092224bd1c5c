import asyncio
from pathlib import Path

import pytest

from planrunner.code.modulepath import read_modulepath
from planrunner.errors import CodeError
from tests.lab import execute, program

CONFS = [
    None,
    "# only a comment\nconfig_version = x",
    "modulepath = site:modules",
    '  modulepath="site-modules:$basemodulepath"  \r\n',
    "[main]\nmodulepath = $basemodulepath:site/*:../shared:/nowhere",
    "modulepath = site\nmodulepath = modules",
    "modulepath = $codedir/base1:site::modules",
]


@pytest.fixture
def environment(tmp_path):
    for folder in ("site/a", "site/b", "site-modules", "modules", "../shared"):
        (tmp_path / "environments/production" / folder).mkdir(parents=True, exist_ok=True)
    return tmp_path / "environments/production"


async def test_the_module_path_is_real_puppets(tmp_path):
    async def both(number, conf):
        code = tmp_path / str(number)
        environment, base = code / "environments/production", [code / "base1", code / "base2"]
        for folder in (*base, *("site/a", "site/b", "site-modules", "modules", "../shared")):
            (environment / folder).mkdir(parents=True, exist_ok=True)
        if conf is not None:
            (environment / "environment.conf").write_text(conf)
        ended = await execute(
            *(program("puppet"), "config", "print", "modulepath", "--environment", "production"),
            *("--codedir", code, "--environmentpath", environment.parent),
            *("--basemodulepath", ":".join(map(str, base))),
            *("--confdir", code / "conf", "--vardir", code / "var"),
        )
        puppets = [Path(folder) for folder in ended.out.strip().split(":")]
        assert read_modulepath(environment, base) == puppets, conf

    await asyncio.gather(*(both(*pair) for pair in enumerate(CONFS)))


def test_a_bom_changes_nothing(environment):
    (environment / "environment.conf").write_text("\ufeffmodulepath = site")
    assert read_modulepath(environment, []) == [environment / "site"]


@pytest.mark.parametrize(
    ("conf", "cause"),
    [
        ("modulepath: site", "environment.conf:1: Puppet cannot read this line"),
        ("modulepath = $basemodulpath", "did you mean 'basemodulepath'"),
        ("modulepath = ${basemodulepath}", "braces"),
    ],
)
def test_a_file_that_puppet_cannot_read_says_why(environment, conf, cause):
    (environment / "environment.conf").write_text(conf)
    with pytest.raises(CodeError, match=cause):
        read_modulepath(environment, [])
