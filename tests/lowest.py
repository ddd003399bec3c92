"""Print pip constraints that hold every dependency at the lowest version that the project allows.

``make test-lowest`` installs with them. So each lower bound in ``pyproject.toml`` must name a
version that was released.
"""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]
for group in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in group:
        if bound := re.fullmatch(r"([\w.-]+)(?:\[.*\])?>=([\w.]+).*", requirement):
            print(f"{bound[1]}=={bound[2]}")
