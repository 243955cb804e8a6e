"""What kspy spares a real PyTorch of observing, and that neither the program nor the records lose by it."""

import json
import textwrap

import pytest

from harness import torch_on_mock

# The first launch makes kspy add its observer.
PRELUDE = """
import json
from torch import nn
x = on_gpu(torch.ones(2, 3))
launch_on(x)

@contextlib.contextmanager
def replaced(name):
    '''Gives the operator a kernel that launches by itself.'''
    def kernel(tensor, **keywords):
        launch_on(tensor)
        return torch.ones(1)
    with torch.library._scoped_library("aten", "IMPL") as kernels:
        kernels.impl(name, kernel, "CPU")
        yield
"""


def traced(pytorch, source, option):
    run = pytorch.trace(torch_on_mock(PRELUDE + textwrap.dedent(source)), {option: True})
    assert run.messages == []
    return run


@pytest.mark.parametrize("option", ["ops", "tensors"])
def test_only_kspys_own_observer_is_spared(pytorch, option):
    source = """
        def profiled():
            weight = torch.ones(3, 3, requires_grad=True)
            with torch.profiler.profile(record_shapes=True) as profile:
                nn.functional.linear(x.view(1, 2, 3), weight).double()[0].t().sum().backward()
            return [[event.name, event.input_shapes] for event in profile.events()]
        first = profiled()
        for _ in range(20): x.double(), x.t(), x.clone(), torch.empty(1), nn.functional.linear(x, x)
        print(json.dumps([first, profiled()]))
        with replaced("t"):
            x.t()
            with torch.profiler.profile(): x.t()
        with replaced("clone"):
            x.clone(), x.clone()
        """
    run = traced(pytorch, source, option)
    first, later = json.loads(run.stdout)
    assert first == later
    assert ["aten::t", [[2, 3]]] in later and ["aten::view", [[2, 3], []]] in later
    assert [(launch.get("op"), launch.get("op_shapes")) for launch in run.launches[1:]] == [
        ("aten::t" if option == "tensors" else None, None),
        ("aten::t", [[2, 3]]),
        ("aten::clone", None),
        ("aten::clone", [[2, 3], []]),
    ]


def test_a_kernel_that_is_replaced_from_the_start_loses_nothing(pytorch):
    source = """
        with replaced("clone"):
            for _ in range(20): x.clone()
        """
    launches = traced(pytorch, source, "tensors").launches[1:]
    assert [launch["op_args"][0]["tensor"]["shape"] for launch in launches] == [[2, 3]] * 20


def test_an_allocation_is_observed_once_it_fills_its_memory(pytorch):
    source = """
        def fill(tensor, value):
            launch_on(x)
            return tensor
        with torch.library._scoped_library("aten", "IMPL") as kernels:
            kernels.impl("fill_.Scalar", fill, "CPU")
            for is_deterministic in [False] * 20 + [True]:
                torch.use_deterministic_algorithms(is_deterministic)
                torch.empty_like(x)
        """
    (launch,) = traced(pytorch, source, "ops").launches[1:]
    assert [*launch["op_parents"], launch["op"]] == ["aten::empty_like", "aten::empty_strided", "aten::fill_"]


def test_later_steps_have_the_records_of_the_first(pytorch):
    source = """
        from torch.utils.checkpoint import checkpoint
        class Rows(nn.Module):
            def forward(self, x): return x[:2]
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.rows, self.act = nn.Linear(3, 3), Rows(), nn.Tanh()
            def forward(self, x): return self.act(self.rows(self.up(x).repeat(2, 1)))
        model = model_on_gpu(nn.ModuleDict({"plain": Block(), "again": Block()}))
        model.forward = lambda x: checkpoint(model.again, model.plain(x), use_reentrant=True).sum()

        # These launch from their own operators, as on a GPU.
        def kernel(*arguments):
            launch_on(*tensors_in(arguments))
            return torch.ones(arguments[1] if isinstance(arguments[1], list) else arguments[1].shape)
        with torch.library._scoped_library("aten", "IMPL") as kernels:
            kernels.impl("slice_backward", kernel, "CPU"), kernels.impl("tanh_backward", kernel, "CPU")
            for _ in range(20): model(x).backward()
        """
    launches = traced(pytorch, source, "tensors").launches[1:]
    assert [(launch["op"], launch["layer"]) for launch in launches] == [
        ("aten::tanh_backward", "again.act"),
        ("aten::slice_backward", "again.rows"),
        ("aten::tanh_backward", "plain.act"),
        ("aten::slice_backward", "plain.rows"),
    ] * 20
    facts = [(launch["op_parents"], launch["op_shapes"], launch["op_args"]) for launch in launches]
    assert facts == facts[:4] * 20


@pytest.mark.parametrize("option", ["ops", "tensors"])
def test_the_engines_steps_are_as_pytorch_names_them_for_the_profiler(pytorch, option):
    source = """
        class FunctionWithALongName(torch.autograd.Function):
            @staticmethod
            def forward(context, x, fails):
                context.fails = fails
                return x + 1
            @staticmethod
            def backward(context, gradient):
                launch_on(gradient)
                if context.fails: raise ValueError
                return gradient, None

        model = model_on_gpu(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
        def step(fails):
            model.zero_grad()
            y = model(x)
            y.register_hook(launch_on)  # This runs before the node.
            loss = (FunctionWithALongName.apply(y, fails) + model(x)).sum()
            with contextlib.suppress(ValueError): loss.backward()
            launch_on(x)

        for observer in [contextlib.nullcontext(), torch.profiler.profile(), contextlib.nullcontext()]:
            with observer, launching(): step(True), step(False)
        """
    launches = traced(pytorch, source, option).launches[1:]
    facts = [[launch.get(key) for key in ("op", "op_parents", "op_shapes", "layer")] for launch in launches]
    third = len(facts) // 3
    assert facts == facts[third : 2 * third] * 3
    step = "autograd::engine::evaluate_function: "
    calls = [[*(parents or []), op] for op, parents, _, _ in facts]
    assert [step + "TanhBackward0"] in calls
    assert [step + "FunctionWithALongNameBackward", "FunctionWithALongNameBackward"] in calls
    # The engine adds up a weight's two gradients after the node.
    assert any(call[0] == step + "TBackward0" and call[1].startswith("aten::add") for call in calls)
    assert calls.count([None]) == 6


def test_a_thread_that_turns_observers_off_is_not_observed_in_backward(pytorch):
    source = """
        weight = on_gpu(torch.ones(3, requires_grad=True))
        weight.register_hook(launch_on)
        for is_on in (True, False, True):
            torch.autograd._enable_record_function(is_on)
            weight.sum().backward()
        """
    step = "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"
    assert [launch.get("op") for launch in traced(pytorch, source, "ops").launches[1:]] == [step, None, step]
