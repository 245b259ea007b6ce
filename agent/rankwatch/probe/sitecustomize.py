"""Loaded by every Python of the job. It does nothing until `torch.distributed` is imported."""

from __future__ import annotations

import os
import sys

FOLDER = os.path.dirname(os.path.abspath(__file__))


class TorchWatcher:
    """An import finder that finds nothing. It starts the probe when c10d is first looked for."""

    started = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch.distributed.distributed_c10d" and not self.started:
            self.started = True
            try:  # noqa: SIM105 - contextlib is not worth importing at every start of Python
                start_probe()
            except Exception:  # The job must run without us; the verdict says what was unseen.
                pass


def start_probe() -> None:
    from importlib import import_module, machinery, util

    spec = machinery.PathFinder.find_spec("_rankwatch_probe", [FOLDER])
    if spec is not None:
        sys.modules[spec.name] = util.module_from_spec(spec)
        import_module("_rankwatch_probe.reporter").start(FOLDER)


def run_users_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, TorchWatcher())
    run_users_sitecustomize()
