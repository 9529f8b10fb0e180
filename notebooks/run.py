"""Run one notebook: python notebooks/run.py NOTEBOOK [--inplace].

The kernel listens on Unix sockets in a folder of its own. Over TCP, Jupyter releases the
ports it picks before the kernel binds them, so two kernels can be given the same one.
"""

import argparse
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config


def main():
    parser = argparse.ArgumentParser(description="Run one notebook.")
    parser.add_argument("notebook", type=Path)
    parser.add_argument("--inplace", action="store_true", help="store the new outputs")
    arguments = parser.parse_args()
    path = arguments.notebook
    print(f"Running {path}", flush=True)
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as sockets:
        config = Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"})
        NotebookClient(notebook, config=config, timeout=900).execute(cwd=path.parent.resolve())
    if arguments.inplace:
        nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
