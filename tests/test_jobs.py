"""The benchmark of complete jobs runs them all, and tells the truth about their bits."""

import itertools
import sys

import pytest
import torch

import jobs
from add2._replay import counters
from emulator import replaying_on
from results import Results, Row
from support import ROOT, run
from workloads import JOBS, TRAINING_STEPS, Job, Workload


def measure(name):
    trial = jobs.Trial(name, "cpu", ["torch", "add2"], rounds=1)
    return [stage.method(trial) for stage in jobs.STAGES][-1]


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Or a check would leave it set.
    monkeypatch.setattr(jobs, "FIRST_STEPS", 2)
    monkeypatch.setattr(jobs, "SETTLED_STEPS", 2)
    monkeypatch.setattr(jobs, "STEPS_A_TURN", 1)
    # A full collection takes longer than a tiny job, and the CPU's memory is not measured.
    monkeypatch.setattr(jobs.gc, "collect", lambda *generation: 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_a_job_does_its_work_and_keeps_eagers_bits(name):
    if missing := JOBS[name].missing():
        pytest.skip(f"needs {missing}")
    given = []
    workload = JOBS[name].create("cpu", lambda model: given.append(model) or model)
    assert len(given) == (3 if name == "stable-diffusion" else 1)
    before = [x.clone() for x in workload.state()]
    workload.step()
    if name not in ("deltanet-prefill", "generate", "stable-diffusion", "mask-rcnn"):
        assert not jobs.same_bits(before, workload.state())
        assert name == "fluid-stencil" or given[0].training
    assert measure(name).note == "bits equal"


@pytest.mark.parametrize(
    ("eager_varies", "add2_differs", "verdict"),
    [
        ("never", False, "bits equal"),
        ("never", True, "BITS DIFFER: add2"),
        ("by default", False, "bits equal when deterministic"),
        ("by default", True, "BITS DIFFER when deterministic: add2"),
        ("always", False, "eager varies"),
        ("always", True, "eager varies"),
    ],
)
def test_the_verdict_on_bits(eager_varies, add2_differs, verdict, monkeypatch):
    noise = itertools.count()

    def build(setup):
        weight = torch.zeros(1)
        is_fused = setup.fuse is jobs.CONTENDERS["add2"].fuse

        def step():
            weight.fill_(-0.0 if is_fused and add2_differs else 0.0)
            repeats = eager_varies == "never" or (
                eager_varies == "by default" and torch.are_deterministic_algorithms_enabled()
            )
            return [torch.rand(1) + (0 if repeats else next(noise))]

        return Workload(step, lambda: [weight])

    monkeypatch.setitem(JOBS, "fake", Job("fakes", build, 1))
    assert measure("fake").note == verdict
    assert not torch.are_deterministic_algorithms_enabled()


def test_replay_is_timed_once_it_has_settled(monkeypatch):
    monkeypatch.setattr(jobs, "SETTLED_STEPS", 8)
    trial = jobs.Trial("nanogpt", "cpu", ["torch", "add2"], rounds=1)
    with replaying_on("cpu"):
        row = [stage.method(trial) for stage in jobs.STAGES][-1]
    assert row.note == "bits equal" and list(row.microseconds) == ["add2", "torch"]
    share, misses = counters.summary()
    assert share and counters.WARMING_UP.text not in [x.reason for x in misses], misses


def test_the_verdicts_on_the_training_steps():
    row = Row(TRAINING_STEPS, "job", {"add2": 12_000, "torch": 40_000, "compile": 13_000})
    row.figures |= {
        "GPU ms": {"add2": 10, "fuse": 10, "compile": 9.5},
        "first s": {"add2": 9, "compile": 50},
        "reserved MB": {"add2": 130, "torch": 100},
    }
    verdicts = " ".join(line.split()[-1] for line in jobs.judge([row]))
    assert verdicts == "met. MISSED. met. MISSED. met. MISSED."


def test_the_goal_holds_for_enable_too():
    def verdict(add2, enable):
        times = {"add2": add2, "torch": 100, "fuse": 100, "enable": enable}
        return Row("", "", times, goal=jobs.GOAL).verdict(0)

    assert verdict(101, 101) == "0.98x torch: met"
    assert verdict(50, 103) == "0.98x torch: MISSED by enable"
    assert verdict(103, 103) == "0.98x torch: MISSED by add2 and enable"


@pytest.mark.parametrize("gigabytes", [1, 20, 63, 1000])
def test_every_job_is_in_one_batch_that_fits(gigabytes):
    batches = jobs.share_out(list(JOBS), gigabytes)
    assert sorted(itertools.chain(*batches)) == sorted(JOBS)
    assert all(len(x) == 1 or sum(JOBS[name].gigabytes for name in x) <= gigabytes for x in batches)


def test_a_job_without_its_library_is_skipped(monkeypatch, capsys):
    monkeypatch.setitem(JOBS, "fake", Job("fakes", None, 1, ("no_such_library",)))
    monkeypatch.setattr(sys, "argv", ["jobs.py", "--device", "cpu", "--jobs", "fake"])
    jobs.main()
    assert "skipping fake: it needs no_such_library" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_line(device, tmp_path):
    names, path = ["physics-informed", "ppo"], tmp_path / "jobs.json"
    options = ["--device", device, "--rounds", 2, "--json", path, "--jobs", *names]
    output = run(sys.executable, ROOT / "benchmarks/jobs.py", *options)
    results = Results.read(path)
    assert [row.case for row in results.rows] == names
    for row in results.rows:
        # On a GPU, two eager runs of physics-informed differ from each other.
        may_vary = device == "cuda" and row.case == "physics-informed"
        assert row.note in ["bits equal", *["bits equal when deterministic"] * may_vary]
        assert row.case in output
        assert list(row.microseconds) == ["add2", "torch", "fuse", "enable"]
        for name, wall in row.microseconds.items():
            assert 0 < row.figures["host ms"][name] <= wall / 1e3 + 1e-3
            if device == "cuda":
                assert row.figures["GPU ms"][name] > 0 and row.figures["peak MB"][name] > 0
    assert "host ms: torch / add2 / fuse / enable" in results.tables()
