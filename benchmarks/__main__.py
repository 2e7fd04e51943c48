"""Lists the benchmark commands: python -m benchmarks"""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def commands() -> dict[str, str]:
    """The first line of each command's docstring, by module. Nothing is imported, so no extra is needed."""
    found = {}
    for path in sorted(ROOT.glob("benchmarks/*/**/*.py")):
        source = path.read_text(encoding="utf-8")
        if 'if __name__ == "__main__":' in source:
            module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__main__")
            found[module] = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
    return found


if __name__ == "__main__":
    for module, summary in commands().items():
        print(f"python -m {module}\n    {summary}")
    print("\nEach explains itself with --help, and saves its results in the folder given by --out.")
