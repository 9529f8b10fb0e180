import subprocess
import sys

import numpy as np
import pytest

from ebmjax.runtime.memory import cgroup_limits

UNLIMITED = 9223372036854771712
V1, V2 = "memory.limit_in_bytes", "memory.max"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        pytest.param(
            "0::/slurm/job_7/step_0/task_0\n",
            {f"slurm/job_7/step_0/task_0/{V2}": "max", f"slurm/job_7/{V2}": 4000, f"slurm/job_8/{V2}": 1},
            id="Slurm, version 2",
        ),
        pytest.param(
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/\n",
            {
                f"memory/{V1}": UNLIMITED,
                f"memory/slurm/job_7/{V1}": 4000,
                f"memory/slurm/job_7/step_0/{V1}": 8000,
                f"memory/other/{V1}": 1,
            },
            id="Slurm, version 1",
        ),
        pytest.param("4:memory:/docker/abc\n", {f"memory/{V1}": 4000}, id="a container, version 1"),
        pytest.param("0::/\n", {V2: 4000}, id="a container, version 2"),
    ],
)
def test_the_tightest_limit_above_the_process_is_found(tmp_path, membership, files):
    for name, content in {"cgroup": membership.strip(), **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert min(cgroup_limits(tmp_path / "cgroup", tmp_path)) == 4000


def test_a_system_without_control_groups_has_no_such_limit(tmp_path):
    assert cgroup_limits(tmp_path / "absent", tmp_path) == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_a_wide_table_is_refused_by_the_address_space_that_is_left(tmp_path):
    """Its arrays need 1.8 GB, which is under the limit, but not beside what JAX has taken."""
    np.save(tmp_path / "wide.npy", np.random.default_rng(0).integers(0, 2, (200, 3000), np.int8))
    code = (
        "import jax, resource, ebmjax.cli, ebmjax.fitting; jax.devices(); "
        "used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize(); "
        "resource.setrlimit(resource.RLIMIT_AS, (used + 2_500_000_000,) * 2); ebmjax.cli.main()"
    )
    command = [sys.executable, "-c", code, "fit", tmp_path / "wide.npy", "--l2", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "ulimit -v" in done.stderr) == (2, True), done.stderr


UNDER_A_LIMIT = """
import resource, numpy as np, ebmjax as ebm
fit = ebm.fit("ising", np.random.default_rng(0).integers(2, size=(50, 4)))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 3 * 10**9,) * 2)
large = ebm.Ising(30), np.zeros(465)
for call in [
    lambda: ebm.log_partition(*large, chains=10**9),
    lambda: ebm.entropy(*large, chains=10**9, method="tempering"),
    lambda: ebm.sample(*large, 2 * 10**6, chains=10**9),
    lambda: ebm.marginals(*large, sweeps=10**8),
    lambda: fit.sample(5 * 10**8),
    lambda: ebm.check_fit(fit, draws=2 * 10**9),
]:
    try:
        call()
    except ebm.InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
@pytest.mark.slow
def test_chains_and_draws_that_cannot_fit_are_refused():
    done = subprocess.run([sys.executable, "-c", UNDER_A_LIMIT], capture_output=True, text=True)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 6), done.stderr
