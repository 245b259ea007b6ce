"""The import directions of docs/architecture.md, and the package's shape."""

import ast
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {
    path.name: path for path in ROOT.glob("*/rankwatch/*") if (path / "__init__.py").exists()
}
MAY_IMPORT = {
    "probe": set(),
    "wire": {"msgspec"},
    "agent": {"probe", "wire", "msgspec", "websockets"},
    "diagnosis": {"probe", "wire", "msgspec"},
    "postmortem": {"probe", "wire", "diagnosis", "msgspec", "ahocorasick_rs", "server"},
}
MAY_NOT_IMPORT = {
    "server": {"agent", "cli", "postmortem", "simulation"},
    "simulation": {"agent", "cli"},
    "diagnosis": {"time", "datetime", "socket", "subprocess", "asyncio", "pathlib", "random"},
}


def imports_of(package):
    found = set()
    for file in PACKAGES[package].rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found.add(node.module)
    return {name.removeprefix("rankwatch.").partition(".")[0] for name in found} - {package}


@pytest.mark.parametrize("package", sorted(MAY_IMPORT.keys() | MAY_NOT_IMPORT.keys()))
def test_imports_point_one_way(package):
    imports = imports_of(package)
    assert not imports & MAY_NOT_IMPORT.get(package, set())
    if package in MAY_IMPORT:
        assert imports - sys.stdlib_module_names <= MAY_IMPORT[package]


def test_wheel_has_every_file_in_one_namespace(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
        capture_output=True,
    )
    packed = {
        name
        for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
        if ".dist-info" not in name
    }
    files = (
        file
        for package in PACKAGES.values()
        for file in package.rglob("*")
        if file.is_file() and file.suffix != ".pyc"
    )
    assert packed == {"/".join(file.relative_to(ROOT).parts[1:]) for file in files}
    assert not list(ROOT.glob("*/rankwatch/__init__.py"))
