"""Runs a module in every way that we offer, and compares outputs and gradients with eager float32."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nodulenet.core.errors import UsageError
from nodulenet.diagnostics.deviations import GRADIENT, Deviation, Report, Results, Section, deviations_of
from nodulenet.model.pipeline.devices import choose_device, true_float32
from nodulenet.model.recompute import BlockSequence, set_recompute_segment
from nodulenet.ops import library, use_fallback_ops
from nodulenet.ops.torch_private import is_compiler_error, tree_flatten_with_path, tree_map_only

BACKENDS = ("fallback", "torchscript", "compile", "recompute", "cuda", "autocast-ops", "autocast")
HALF_TOLERANCE = 0.1  # relative
# The share of the largest gradient that is put down to rounding.
FLOAT_FLOOR = 1e-6
HALF_FLOOR = 1e-3
ATTEMPTS = 4  # the weights as they are, then nudged
NUDGE = 1e-3  # relative standard deviation
REPEATS = 3  # TorchScript optimises only after it has run twice.
LARGEST_CHANCE = 0.25  # relative
WIDEST_CHANCE_SPREAD = 1.1  # the largest difference among repeats, over the smallest
_RECOMPUTED_BLOCKS = 2
_QUOTED_CHARACTERS = 200  # from each end of a long error
Call = tuple[Any, ...]


class _Unavailable(Exception):
    """This back end does not apply here. That is no fault of the module's."""


@dataclass(frozen=True)
class _Variant:
    """A copy of the module, prepared in some way. `owner` has the parameters under their own names."""

    owner: nn.Module
    call: Callable[..., Any]
    device: torch.device
    autocast: bool = False

    def results(self, state: dict[str, Tensor], calls: Sequence[Call]) -> Results:
        """Every output of the calls and every parameter's gradient, by name, with the weights of `state`."""
        self.owner.load_state_dict(state, strict=False)  # TorchScript counts constant buffers as state.
        self.owner.zero_grad()
        results: Results = {}
        terms = []
        generator = torch.Generator().manual_seed(0)
        for number, arguments in enumerate(calls, 1):
            arguments = tree_map_only(Tensor, lambda x: x.detach().to(self.device, copy=True), arguments)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
                outputs = self.call(*arguments)
            for path, output in tree_flatten_with_path(outputs)[0]:
                if isinstance(output, Tensor):
                    results[f"call {number} output{''.join(map(str, path))}"] = output.detach().cpu().double()
                    # Uneven weights: a plain sum has no gradient through a softmax or a norm.
                    weights = torch.rand(output.shape, generator=generator).to(self.device)
                    if output.requires_grad:
                        terms.append((output * weights).sum() / max(output.numel(), 1))
        if terms:
            torch.stack(terms).sum().backward()
        for name, parameter in self.owner.named_parameters():
            if parameter.requires_grad:
                results[GRADIENT + name] = None if parameter.grad is None else parameter.grad.cpu().double()
        return results


class _Comparison(NamedTuple):
    title: str
    reference: _Variant
    other: _Variant


def _cause(error: Exception) -> str:
    words = " ".join(str(error).split())
    if len(words) >= 2 * _QUOTED_CHARACTERS:
        words = f"{words[:_QUOTED_CHARACTERS]} ... {words[-_QUOTED_CHARACTERS:]}"
    return f"{type(error).__name__}: {words}"


def _comparison(backend: str, module: nn.Module, device: torch.device) -> _Comparison:
    cpu = torch.device("cpu")
    plain = copy.deepcopy(module)
    other = copy.deepcopy(module)
    eager = _Variant(plain, plain, cpu)
    if backend in ("fallback", "autocast-ops"):
        if not any(isinstance(child, library.OpModule) for child in module.modules()):
            raise _Unavailable("the module has none of nodulenet's operator modules")
        if not library.CPU:
            raise _Unavailable(f"there are no compiled ops to compare with: {library.PROBLEMS['cpu']}")
        use_fallback_ops(other)
    if backend == "fallback":
        return _Comparison("fallback ops against compiled ops", eager, _Variant(other, other, cpu))
    if backend == "torchscript":
        try:
            scripted = torch.jit.script(other)
        except Exception as error:
            raise _Unavailable(f"the module does not script: {_cause(error)}") from error
        return _Comparison("TorchScript against eager", eager, _Variant(scripted, scripted, cpu))
    if backend == "compile":
        torch.compiler.reset()
        return _Comparison(
            "torch.compile against eager", eager, _Variant(other, torch.compile(other, dynamic=False), cpu)
        )
    if backend == "recompute":
        if not any(isinstance(child, BlockSequence) for child in module.modules()):
            raise _Unavailable("the module has no chain of blocks to recompute")
        set_recompute_segment(plain, 0)
        set_recompute_segment(other, _RECOMPUTED_BLOCKS)
        return _Comparison("recomputation against eager", eager, _Variant(other, other, cpu))
    if backend == "cuda":
        if device.type != "cuda":
            raise _Unavailable("the device is the CPU" if torch.cuda.is_available() else "there is no GPU")
        return _Comparison(f"{device} against the CPU", eager, _Variant(other.to(device), other, device))
    half = _Variant(other.to(device), other, device, autocast=True)
    if backend == "autocast":
        return _Comparison("bfloat16 autocast against float32", eager, half)
    compiled_half = _Variant(plain.to(device), plain, device, autocast=True)
    return _Comparison("fallback ops against compiled ops, under bfloat16 autocast", compiled_half, half)


def _nudged(module: nn.Module, attempt: int) -> dict[str, Tensor]:
    state = copy.deepcopy(module.state_dict())
    if attempt == 0:
        return state
    generator = torch.Generator().manual_seed(attempt)
    for name, parameter in module.named_parameters():
        state[name] *= 1 + NUDGE * torch.randn(parameter.shape, generator=generator)
    return state


def _worst(rows: Sequence[Deviation]) -> Deviation:
    return max(rows, key=lambda row: (not row.ok, row.problem is not None, row.absolute or 0))


def _may_be_chance(runs: Sequence[Deviation]) -> bool:
    """A gradient that is a little off, and by just as much each time that the same weights are run."""
    first = runs[0]
    if not first.name.startswith(GRADIENT) or any(row.problem or row.ok != first.ok for row in runs):
        return False
    if first.ok:
        return True
    sizes = [row.absolute or 0 for row in runs]
    is_small = (_worst(runs).relative or 0) < LARGEST_CHANCE
    is_steady = max(sizes) <= WIDEST_CHANCE_SPREAD * min(sizes)
    return is_small and is_steady


def _section(backend: str, module: nn.Module, calls: Sequence[Call], device: torch.device, tolerance: float) -> Section:
    """Every run counts: a fault that shows only now and then, as a race does, is still a fault.

    One thing is forgiven. A ReLU's input within rounding of zero may fall on either side, which moves a gradient a
    little, with no fault anywhere. That repeats exactly with the same weights, and goes away when they are nudged.
    """
    comparison = _comparison(backend, module, device)
    limit = {"autocast": None, "autocast-ops": HALF_TOLERANCE}.get(backend, tolerance)
    floor = HALF_FLOOR if comparison.other.autocast else FLOAT_FLOOR
    verdicts: dict[str, Deviation] = {}
    settled: set[str] = set()  # rows whose mismatch nothing can excuse
    for attempt in range(ATTEMPTS):
        state = _nudged(module, attempt)
        expected = comparison.reference.results(state, calls)
        by_name = defaultdict(list)
        for _ in range(REPEATS):
            actual = comparison.other.results(state, calls)
            for row in deviations_of(expected, actual, limit, floor):
                by_name[row.name].append(row)
        for name, runs in by_name.items():
            row = _worst(runs)
            is_chance = _may_be_chance(runs)
            is_excused = is_chance and name in verdicts and verdicts[name].ok
            if name not in settled and not is_excused:
                verdicts[name] = row
            if not row.ok and not is_chance:
                settled.add(name)
        if all(row.ok or name in settled for name, row in verdicts.items()):
            break
    return Section(backend, comparison.title, limit, list(verdicts.values()), attempts=attempt + 1)


def _without_randomness(module: nn.Module) -> nn.Module:
    module = copy.deepcopy(module).cpu().float()
    for child in module.modules():
        if isinstance(
            child, nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d | nn.AlphaDropout | nn.FeatureAlphaDropout
        ):
            child.p = 0.0
    return module


def verify(
    module: nn.Module,
    *calls: Call | Tensor,
    backends: Sequence[str] | None = None,
    device: str | torch.device = "auto",
    tolerance: float = 1e-3,
) -> Report:
    """Compares every output and every parameter's gradient across back ends.

    Args:
        module: Any module. It is not changed, and its dropout is switched off.
        *calls: The arguments of each forward call. Compilers go wrong above all when a module is called twice in a
            step, so a single call is made twice.
        backends: Which of `BACKENDS` to run. The default is all.
        device: The GPU to compare with the CPU.
        tolerance: The relative difference that float32 may have.

    Returns:
        A section for each back end; `ok` says whether all agree.

    Examples:
        >>> verify(nn.Linear(3, 2), torch.ones(4, 3), backends=["torchscript"]).ok
        True
    """
    if unknown := [name for name in backends or () if name not in BACKENDS]:
        raise UsageError(f"There is no back end '{unknown[0]}'. Choose from {','.join(BACKENDS)}.")
    if not calls or not 0 <= tolerance < float("inf"):
        raise UsageError("verify needs the arguments of at least one call, and a tolerance of 0 or more.")
    arguments = [call if isinstance(call, tuple) else (call,) for call in calls]
    if len(arguments) == 1:
        arguments.append(arguments[0])
    module = _without_randomness(module)
    chosen = choose_device(device)
    sections = []
    for backend in backends or BACKENDS:
        try:
            with warnings.catch_warnings(), true_float32:
                warnings.simplefilter("ignore")
                section = _section(backend, module, arguments, chosen, tolerance)
        except _Unavailable as reason:
            section = Section(backend, backend, not_run=str(reason))
        except Exception as error:  # The report says so, and goes on.
            section = Section(backend, backend, not_run=_cause(error), failed=not is_compiler_error(error))
        sections.append(section)
    return Report(sections)
