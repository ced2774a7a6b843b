import re
from pathlib import Path

import csrun

# An import from a private module, of a private name, or an attribute such as torch._C.
PRIVATE = re.compile(r"from torch[\w.]*(\._| import (.*, )?_)|\btorch(?!\.ops\.aten)[\w.]*\._[A-Za-z]")


def test_no_other_module_uses_a_private_name_of_torch():
    root = Path(csrun.__file__).parents[1]
    sources = [*root.glob("csrun/**/*.py"), *root.glob("modelzoo/**/*.py")]
    assert [path.name for path in sources if PRIVATE.search(path.read_text())] == ["torch_private.py"]
