"Put in the wheel what the commands need: the notebooks, without outputs, and the data."

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUNDLE = "layoutrepro/_bundle"
NOTEBOOKS = ("nbs/papers/*.ipynb", "nbs/benchmark.ipynb", "nbs/workshop/*.ipynb")


class Bundle(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        root, self.stripped = Path(self.root), TemporaryDirectory()
        build_data["force_include"][str(root / "data")] = f"{BUNDLE}/data"
        for number, path in enumerate(path for pattern in NOTEBOOKS for path in root.glob(pattern)):
            notebook = json.loads(path.read_bytes())
            for cell in notebook["cells"]:
                cell.get("outputs", []).clear()
            (copy := Path(self.stripped.name, str(number))).write_text(json.dumps(notebook, indent=1))
            build_data["force_include"][str(copy)] = f"{BUNDLE}/{path.relative_to(root).as_posix()}"
