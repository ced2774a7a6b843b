import importlib
import re
from operator import attrgetter

from tests.end_to_end.model_folder import ROOT

PAGE = (ROOT / "docs/public-surface.md").read_text()


def test_every_promised_name_can_be_imported():
    tables = re.findall(r"\| Module, under `(\S+)` .*\n.*\n((?:\|.*\n)+)", PAGE)
    assert tables
    for package, rows in tables:
        for row in rows.splitlines():
            module, *names = re.findall(r"`(\S+?)`", row)
            assert attrgetter(*names)(importlib.import_module(f"{package}.{module}"))


def test_every_installed_command_is_listed():
    assert [script.name for script in (ROOT / "bin").iterdir() if f"`{script.name}`" not in PAGE] == []
