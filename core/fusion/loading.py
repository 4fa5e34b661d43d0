"""Getting the kernels ready without holding a job up.

Compiling takes some 20 seconds, and would starve the workers of the GIL. So another process does it, by running this
file, and leaves the code in numba's cache.
"""

import sqlite3
import subprocess
import sys
import threading
import zlib
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

_HERE = Path(__file__).parent
_MODULES = ("sums", "casts", "edits", "ties", "blocks")
_LONGEST_COMPILING = 600  # seconds
SOURCES = sorted([*_HERE.glob("kernels/*.py"), *_HERE.parent.glob("steps/**/*.py")])  # all that kernels are made from


class Kernels:
    def __init__(self) -> None:
        self.failure = ""
        self._compiler: subprocess.Popen[bytes] | None = None
        self._loader: threading.Thread | None = None
        self._lock = threading.Lock()

    def are_loaded(self, names: Collection[str]) -> bool:
        return all(hasattr(sys.modules.get(f"{__package__}.kernels.{name}"), "fused") for name in names)

    @property
    def are_compiled(self) -> bool:
        return self._compiler.poll() is not None if self._compiler else self._marker.exists()

    @property
    def are_loading(self) -> bool:
        return self._loader is not None and self._loader.is_alive()

    def prepare(self, names: Collection[str]) -> None:
        """Start whatever comes next, compiling or loading, and return at once."""
        with self._lock:
            if self.failure or self.are_loading or self.are_loaded(names):
                return
            if self.are_compiled:
                self._loader = threading.Thread(target=self.load, args=[names], name="weightloom-kernels")
                self._loader.start()
            elif self._compiler is None:
                command = [sys.executable, __file__, str(__package__), str(self._marker)]
                nowhere = subprocess.DEVNULL
                try:
                    self._compiler = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere)
                except OSError as error:
                    self.failure = f"its compiler cannot be started: {error.strerror}"

    def load(self, names: Collection[str]) -> None:
        try:
            for name in names:
                import_module(f".kernels.{name}", __package__)
        except Exception as error:  # importing or compiling can fail in any way
            self.failure = f"{type(error).__name__}: {error}".partition("\n")[0][:200]

    @cached_property
    def _marker(self) -> Path:
        """A file that says that the compiler has run on these sources. If it failed, loading tells why."""
        numba = find_spec("numba")
        files = [*SOURCES, Path((numba and numba.origin) or __file__)]
        state = (__package__, sys.version, [it.stat().st_mtime_ns for it in files])
        return _HERE / "__pycache__" / f"compiled_{zlib.crc32(ascii(state).encode()):08x}"


def _alone(marker: Path) -> ExitStack:
    """Wait for any other compiler, since each command starts one. SQLite's lock ends with its process."""
    stack = ExitStack()
    with suppress(OSError, sqlite3.Error):  # numba has another place for its cache if this one is read-only
        marker.parent.mkdir(exist_ok=True)
        lock = stack.enter_context(closing(sqlite3.connect(marker.with_name("compiling"), _LONGEST_COMPILING)))
        lock.execute("BEGIN EXCLUSIVE")
    return stack


def _compile(package: str, marker: Path) -> None:
    """numba's cache holds the names of modules, so the pack is imported under the name that its host gave it."""
    pack = package.removesuffix(".core.fusion")
    spec = spec_from_file_location(pack, _HERE.parents[1] / "__init__.py")
    assert spec and spec.loader
    spec.loader.exec_module(sys.modules.setdefault(pack, module_from_spec(spec)))
    with suppress(Exception):
        for name in _MODULES:
            import_module(f"{package}.kernels.{name}")
    marker.touch()


if __name__ == "__main__":
    with _alone(marker := Path(sys.argv[2])):
        if not marker.exists():
            _compile(sys.argv[1], marker)
