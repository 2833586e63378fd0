"""add2.enable(): the mechanism, and that it changes no bit."""

import os
import re
import subprocess
import sys

import pytest
import torch

import add2
import support
from support import Coverage, assert_same, reduces, run_python, taking


def is_on(device):
    """Whether the dispatcher's table holds our kernel, which must be so for all forms or none."""
    rows = add2._C.enable_forms().items()
    forms = [x for name, own in rows if device == "cuda" or not reduces(name) for x in own]
    tables = (torch._C._dispatch_dump(form).splitlines() for form in forms)
    (answer,) = {
        any(
            line.startswith(f"{device.upper()}:") and "enable/bindings.cpp" in line
            for line in table
        )
        for table in tables
    }
    assert answer == add2.is_enabled(device)
    return answer


@pytest.mark.filterwarnings("error")
def test_calls_repeat_nest_and_restore(device, capfd):
    add2.disable(device)
    with add2.enabled(device):
        with add2.enabled(torch.device(device)):
            add2.enable(device)
        assert is_on(device)
    assert not is_on(device)

    add2.enable(device)
    add2.enable(device)
    with add2.enabled(device):
        pass
    assert is_on(device)
    add2.disable(device)
    assert not is_on(device)

    with pytest.raises(KeyError), add2.enabled(device):
        raise KeyError
    assert not is_on(device)
    assert capfd.readouterr().err == ""


def test_other_devices_are_refused():
    with pytest.raises(ValueError, match="`device`"):
        add2.enable("meta")


def test_exit_while_enabled():
    assert (
        run_python(
            "import add2, torch; add2.enable(); add2.enable('cpu'); print(torch.ones(1) + 1)"
        )
        == "tensor([2.])\n"
    )


def test_the_counts_and_the_profiler_show_what_was_ours(device):
    a, b = torch.ones(3, device=device), torch.ones(3, dtype=torch.bfloat16, device=device)
    with taking(device):
        calls = [lambda: a + b, lambda: a.add_(b), lambda: torch.add(a, b, out=a)]
        calls[0]()  # The first use also checks the operator.
        for call in calls:
            assert support.operators_run(call)[1:] == ["add2::add"]
        a[:0] + b[:0]
    a + b
    counts = add2.stats(reset=True)
    assert (counts["add"].taken, counts["add"].left, counts["mul"]) == (4, 1, (0, 0))
    assert re.search(r"ran 4 of \d calls\s+add \(4 calls\)", str(counts))
    assert not any(map(any, add2.stats().values()))


def test_exclude(device):
    a = torch.ones(3, device=device)
    with taking(device, exclude=["mul"]):
        a * a + a
        with add2.enabled(device, exclude=["add"]):
            a * a + a
        a * a + a
    assert (add2.stats()["add"].taken, add2.stats()["mul"].taken) == (2, 1)
    with pytest.raises(ValueError, match=r"'matmul'.*mul, neg"):
        add2.enable(device, exclude=["add", "matmul"])
    assert not is_on(device)


def test_another_librarys_kernel_is_left_alone():
    code = """
        import pytest, torch, add2
        library = torch.library.Library("aten", "IMPL")
        library.impl("add.Tensor", lambda a, b, alpha=1: torch.full_like(a, 7), "CPU")
        with pytest.warns(UserWarning, match="leaves add on cpu alone"):
            add2.enable("cpu")
        x, y = torch.ones(99_000), torch.ones(99_000, dtype=torch.bfloat16)
        print((x + y)[0].item(), (x * y)[0].item(), add2.stats()["mul"].taken)
    """
    assert run_python(code) == "7.0 1.0 1\n"


def test_an_operator_that_differs_at_first_use_is_left_to_torch():
    """On the CPU torch rounds a number to 16 bits before adding it, and a GPU does not."""
    a, state = torch.full((3,), 2.0), torch.get_rng_state()
    with taking("cpu", Coverage.EVERYTHING, checked=True), pytest.warns() as heard:
        assert [(-a + a + a).tolist() for _ in range(2)] == [[2] * 3] * 2
    (warning,) = heard
    assert "leaves `add` to torch" in str(warning.message)
    assert (add2.stats()["add"], add2.stats()["neg"]) == ((0, 4), (2, 0))
    assert torch.equal(state, torch.get_rng_state())


def test_verify_raises_at_a_differing_bit():
    a, b = torch.ones(2, 3), torch.randn(20, 30).bfloat16()
    with taking("cpu", Coverage.EVERYTHING, verify=True):
        assert a.add_(a).add_(a)._version == 2 and a.unique() == 4
        for call in (torch.add, torch.Tensor.add_):
            with pytest.raises(
                RuntimeError, match=r"`add`.*BFloat16 of shape \[30, 20\] and strides \[1, 30\]"
            ):
                call(b.T, 1.003)


@pytest.mark.cuda
@pytest.mark.parametrize("verify", [False, True])
def test_a_first_use_inside_a_capture_is_left_to_torch(verify):
    a, graph = torch.ones(3, device="cuda"), torch.cuda.CUDAGraph()
    with taking("cuda", verify=verify):
        a + a
        with torch.cuda.graph(graph):
            result = (a + a) * a
    graph.replay()
    assert result.sum() == 6 and (add2.stats()["add"], add2.stats()["mul"]) == ((2, 0), (0, 1))


@pytest.fixture
def program(tmp_path):
    (tmp_path / "neighbour.py").write_text("STATUS = 3")
    (tmp_path / "program.py").write_text(
        "import sys, torch, add2, neighbour\n"
        "add2.enable('cpu')  # This must not cancel the command's options.\n"
        "x = torch.ones(99_000)\n"
        "print(__name__, sys.argv[1:], add2.is_enabled(), (x * x.half() + x)[:3].sum().item())\n"
        "sys.exit(neighbour.STATUS if sys.argv[1:] else 0)\n"
    )
    return tmp_path / "program.py"


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.slow
def test_run(as_module, program):
    named = ["-m", "program"] if as_module else [program]
    command = [sys.executable, "-m", "add2", "run", "--verify", "--exclude", "add,cat", *named]
    path = os.pathsep.join([str(support.ROOT), *sys.path, *[str(program.parent)] * as_module])
    done = subprocess.run(
        [*command, "--verify", "-h"],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": path},
    )
    assert (done.returncode, done.stdout) == (3, "__main__ ['--verify', '-h'] True 6.0\n")
    assert "mul (1 call)" in done.stderr and "add (" not in done.stderr
    assert re.search(r"Verified +[1-9]\d* comparison", done.stderr)


@pytest.mark.slow
def test_run_is_python_itself(tmp_path):
    (tmp_path / "program.py").write_text(
        "import atexit, importlib.util, multiprocessing, os, pickle, sys\n"
        "os.environ['OMP_NUM_THREADS'] = '1'\n"
        "assert importlib.util.find_spec('torch') and 'torch' not in sys.modules\n"
        "import torch\n"
        "class Own: pass\n"
        "def make(): return Own()\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(type(pool.apply(make)) is Own)\n"
        "    os.chdir('/')\n"
        "    print(os.path.exists(__file__), torch.get_num_threads(), sys.path, sys.flags)\n"
        "    print(sorted(x for x in os.environ if 'ADD2' in x), os.environ['PYTHONPATH'])\n"
        "    atexit.register(lambda: print(len(pickle.dumps(Own())) > 0))\n"
    )
    options = {"cwd": tmp_path, "PYTHONPATH": os.pathsep.join([str(support.ROOT), *sys.path[1:]])}
    python = [sys.executable, "-O", *["-P"] * (sys.version_info >= (3, 11))]
    said = support.run(*python, "-m", "add2", "run", "program.py", **options)
    assert said == support.run(*python, "program.py", **options)
    assert said.startswith("True\nTrue 1 ") and said.endswith("True\n")


@pytest.mark.slow
def test_run_fuses_each_outermost_module_call(tmp_path):
    (tmp_path / "program.py").write_text(
        "import torch, add2\n"
        "class Gate(torch.nn.Module):\n"
        "    def forward(self, x): return x * x + x\n"
        "model, x = torch.nn.Sequential(Gate(), Gate()), torch.ones(3)\n"
        "log = add2._C.fuse_log(lambda: print(model(x).tolist(), (x * x + x).tolist()))\n"
        "print([kernel.operators for kernel in log.kernels])\n"
    )
    said = support.run(sys.executable, "-m", "add2", "run", "--fuse", tmp_path / "program.py")
    assert said == "[6.0, 6.0, 6.0] [2.0, 2.0, 2.0]\n[['mul', 'add', 'mul', 'add']]\n"


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.masked_fill(x == 0, -1e9),
        lambda x: x.masked_fill_(x == 0, 70000),
        lambda x: torch.nn.functional.pad(x, (1, 1), value=1e6),
    ],
)
def test_an_overflow_is_still_an_error(call, device):
    with taking(device), pytest.raises(RuntimeError, match="overflow"):
        call(torch.zeros(90000, dtype=torch.float16, device=device))


@pytest.mark.cuda
def test_a_kernel_that_is_compiled_is_checked_too():
    code = """
        import re, pytest, torch, add2, add2._runtime
        def negating(source, *rest, real=add2._runtime.for_cuda):
            body = "{ template <class T> ADD2_FN T operator()(T x) const { return -x; } };"
            return real(re.sub("using Op = (.*?);", r"struct Op : \\1" + body, source), *rest)
        add2._runtime.for_cuda = negating
        x = torch.randn(2048, 1024, dtype=torch.float16, device="cuda")
        expected = x.double()
        add2.enable()
        x.T.contiguous()  # The operator passes its own check, on the kernels that are built.
        with pytest.warns(UserWarning, match="leaves `copy` to torch"):
            print(torch.equal(x.double(), expected))
    """
    assert run_python(code) == "True\n"


@pytest.mark.cuda
def test_the_current_context_stays():
    code = """
        import ctypes, torch, add2
        from torch.cuda.green_contexts import GreenContext
        def context():
            ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(found := ctypes.c_void_p()))
            return found.value
        x = torch.ones(3, device="cuda")
        (green := GreenContext.create(num_sms=8, device_id=0)).set_context()
        before = context()
        print(add2.add(x, x).sum().item(), context() == before)
        green.pop_context()
    """
    assert run_python(code) == "6.0 True\n"


@pytest.mark.slow
def test_run_under_torchrun(program):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
    ]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    assert support.run(*torchrun, *local, "-m", "add2", "run", program).count("True") == 2


@pytest.mark.cuda
def test_our_kernel_is_what_runs_inside_a_convolution():
    convolution, x = (
        torch.nn.Conv2d(3, 8, 3, device="cuda"),
        torch.randn(2, 3, 16, 16, device="cuda"),
    )
    with add2.enabled(), torch.profiler.profile() as profile:
        convolution(x)
        torch.cuda.synchronize()
    assert any("add2::cuda::kernel" in event.name for event in profile.events())


def test_rounding_versions_and_errors_are_torchs(device):
    def behaviour():
        torch.manual_seed(0)
        a, b = (support.random((1000,), torch.bfloat16, device) for _ in range(2))
        results = [torch.add(a, b, alpha=1.001), a + 1.001, a.add_(b), torch.add(a, b, out=b)]
        with pytest.raises(RuntimeError) as error:
            a + b[:3]
        return results, (a._version, b._version, str(error.value))

    expected, expected_facts = behaviour()
    with add2.enabled(device):
        actual, facts = behaviour()
    assert facts == expected_facts
    assert all(map(support.same_bits, actual, expected))


def test_a_model_trains_to_the_same_bits(device):
    def train():
        torch.manual_seed(0)
        with torch.device(device):
            convolution, block = (
                torch.nn.Conv1d(4, 4, 1),
                torch.nn.TransformerEncoderLayer(16, 2, 32),
            )
            model, x = torch.nn.Sequential(convolution, block), torch.randn(8, 4, 16)
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        for _ in range(3):
            with torch.autocast(device, torch.bfloat16):
                (model(x) + x).square().mean().backward()
            optimizer.step()
        return list(model.parameters())

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected = train()
        with taking(device):
            actual = train()
    assert all(add2.stats()[name].taken > 10 for name in ("add", "mul", "div", "copy"))
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)
