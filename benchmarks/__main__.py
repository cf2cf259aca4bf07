"""`python benchmarks` lists the benchmarks, and `python benchmarks NAME ...` runs one."""

import ast
import runpy
import sys
from pathlib import Path

SCRIPTS = {
    path.stem.replace("_", "-"): path for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
}

if len(sys.argv) > 1 and sys.argv[1] in SCRIPTS:
    del sys.argv[0]
    runpy.run_path(str(SCRIPTS[sys.argv[0]]), run_name="__main__")
else:
    print("Usage: python benchmarks NAME [OPTIONS]\n")
    for name, path in SCRIPTS.items():
        summary = ast.get_docstring(ast.parse(path.read_text())).partition("\n")[0]
        print(f"{name:14} {summary}")
    sys.exit(2 if sys.argv[1:] and sys.argv[1] not in ("-h", "--help") else 0)
