"""Simulated devices, and real processes on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.io.container import read_container
from tests import distributed, oracle


@pytest.fixture
def launch():
    started = []

    def start(arguments, processes=1, devices=1):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        shared = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": devices, "JAX_COORDINATOR_ADDRESS": address}
        for rank in range(processes):
            own = shared | {"JAX_NUM_PROCESSES": processes, "JAX_PROCESS_ID": rank}
            environment = os.environ | {name: str(value) for name, value in own.items()}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            command = [sys.executable, "-m", *map(str, arguments)]
            started.append(subprocess.Popen(command, env=environment, cwd=Path(__file__).parent.parent, **pipes))
        return started[-processes:]

    # A background job ignores Ctrl-C, and so would its children unless it has a handler of its own.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield start
    signal.signal(signal.SIGINT, before)
    for process in started:
        with process:
            process.kill()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return distributed.results(tmp_path_factory.mktemp("alone"), 1)


@pytest.mark.parametrize(
    ("processes", "devices", "name", "held"), [(1, 4, "4 × cpu", 1003), (2, 1, "2 × cpu in 2 processes", 501)]
)
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_answers_are_one_devices(launch, alone, tmp_path, processes, devices, name, held):
    running = launch(["tests.distributed", tmp_path, "processes" if processes > 1 else "one"], processes, devices)
    outputs = [process.communicate(timeout=250) for process in running]
    assert not any(process.returncode for process in running), outputs
    shared = json.loads(outputs[0][0])
    assert (shared.pop("device"), shared.pop("held")) == (name, held)
    for case, numbers in shared.items():
        assert numbers == pytest.approx(alone[case], abs=1e-8, rel=0), case
    assert len((tmp_path / "sweep.csv").read_text().splitlines()) == 78
    assert len((tmp_path / "study.csv").read_text().splitlines()) == 7


def wait_for(path, process):
    deadline = time.monotonic() + 200
    while not path.exists():
        assert time.monotonic() < deadline, "no checkpoint was written"
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_after_a_stop_the_checkpoint_is_whole_and_the_fit_goes_on(launch, tmp_path, processes):
    x, state = np.tile(oracle.draw_ising(6, 1001).astype(np.int8), (600, 1)), tmp_path / "state"
    np.save(tmp_path / "x.npy", x)
    command = ["ebmjax", "fit", tmp_path / "x.npy", "--stream", "--checkpoint", state, "--json"]
    command += ["--distributed"] * (processes > 1)
    running = launch(command, processes)
    wait_for(state, running[0])
    running[-1].send_signal(signal.SIGKILL if processes > 1 else signal.SIGINT)
    out, err = running[0].communicate(timeout=200)
    assert (running[0].returncode, out, "Traceback" in err) == (4 if processes > 1 else 130, "", False), err
    assert read_container(state, ["checkpoint"]).meta["leaves"]
    resumed = launch(command, processes)[0]
    out, err = resumed.communicate(timeout=200)
    assert resumed.returncode == 0, err
    result = json.loads(out)
    assert "Resumed from a checkpoint." in result["notes"]
    assert [row["estimate"] for row in result["parameters"]] == pytest.approx(ebm.fit("ising", x).theta, abs=1e-8)
