"""What mypy sees of the installed package from a user's project. `scripts/check-versions` runs it."""

import re
from pathlib import Path

import elbowroom
from mypy import api

uses = [f"reveal_type(elbowroom.{name})" for name in elbowroom.__all__]
mistakes = ["elbowroom.install(budget=[8])", "elbowroom.record(8)", "elbowroom.misspelt"]
lines = ["import elbowroom", "from elbowroom import _native", "reveal_type(_native.manages)", *uses, *mistakes]
Path("user.py").write_text("\n".join(lines))
# Torch would be nearly all of the work.
Path("mypy.ini").write_text("[mypy]\n[mypy-torch.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n")
output = api.run(["--strict", "user.py"])[0]

types = re.findall(r'Revealed type is "(.*)"', output)
assert len(types) == 1 + len(uses) and all(text.startswith(("def ", "Overload(")) for text in types), output
assert [lines[int(line) - 1] for line in re.findall(r"user.py:(\d+): error", output)] == mistakes, output
