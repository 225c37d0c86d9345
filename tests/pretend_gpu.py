"""A pytest plugin, turned on by `--pretend-gpu`, that runs each test on a GPU which is not there.

The arithmetic is the CPU's. But memory that was sent to the GPU is labelled so, its tensors report `cuda:0`, and
what CUDA refuses of them raises `DeviceFault`. So does float64 there, which Apple's GPUs lack, if our code asks for it.
"""

import inspect

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda:0")
REPORTED = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
# These take tensors from two devices. The result is where the first one is.
CROSSING = {"__set__", "_has_compatible_shallow_copy_type", "copy_", "expand_as", "reshape_as", "view_as"}

_memory_of, _HostGenerator = torch._C.TensorBase.untyped_storage, torch.Generator


class DeviceFault(BaseException):
    """It is no `Exception`, so that no fallback of the code under test can swallow it."""


class Generator(_HostGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_gpu = _names_gpu(device)


def _names_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def _on_gpu(tensor):
    return hasattr(_memory_of(tensor), "on_gpu")


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)) and value and not isinstance(value[0], float):
            found += _tensors_in(value)
    return found


def _is_asked_by_us():
    """A library may keep float64 from Apple's GPUs by their name, which this one does not have."""
    frame = inspect.currentframe()
    while frame.f_globals["__name__"].startswith(("torch", __name__)):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith(("robust_rlhf", "tests"))


def _labelled(result):
    for tensor in _tensors_in([result]):
        if tensor.dtype is torch.float64 and _is_asked_by_us():
            raise DeviceFault("float64 on the GPU")
        if not tensor.is_meta:
            _memory_of(tensor).on_gpu = True
    return result


def _sent(tensor, to_gpu, dtype=None, copy=False):
    result = tensor.to(dtype=dtype or tensor.dtype, copy=copy or to_gpu != _on_gpu(tensor))
    return _labelled(result) if to_gpu else result


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        return _sent(tensor, _on_gpu(args[0]), args[0].dtype, copy)
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    return _sent(tensor, _on_gpu(tensor) if device is None else _names_gpu(device), dtype, copy)


MOVES = {
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cpu: lambda tensor: _sent(tensor, False),
    Tensor.cuda: lambda tensor, *args, **kwargs: _sent(tensor, True),
    Tensor.pin_memory: lambda tensor, *args: tensor,
}


def _where_it_runs(name, args, kwargs):
    """True for the GPU. A single number may be on the host, and so may an index."""
    tensors = _tensors_in((*args, *kwargs.values()) if kwargs else args)
    places = list(map(_on_gpu, tensors))
    if True not in places:
        return False
    if name in ("numpy", "__array__"):
        raise DeviceFault("numpy cannot read the GPU's memory")
    if False not in places or name in CROSSING:
        return places[0]
    if name in ("__getitem__", "__setitem__"):
        indices = _tensors_in(args[1:2])
        # To write into a slice is to copy, which may cross.
        scattered = _tensors_in(args[2:]) if indices or isinstance(args[1], list) else []
        must_agree = [tensors[0], *filter(_on_gpu, indices), *scattered]
        if all(_on_gpu(tensor) == places[0] for tensor in must_agree if tensor.ndim):
            return places[0]
    elif not any(tensor.ndim and not there for tensor, there in zip(tensors, places, strict=True)):
        return True
    raise DeviceFault(f"{name} was given tensors of two devices")


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__":
            if function in REPORTED and _on_gpu(args[0]):
                return REPORTED[function]
            # Autograd makes gradients out of our sight.
            value = function(*args)
            return _labelled(value) if isinstance(value, Tensor) and _on_gpu(args[0]) else value
        if function in MOVES:
            return MOVES[function](*args, **kwargs)
        if function in (torch.device, torch._C._nn._parse_to, Tensor.backward):
            return function(*args, **kwargs)
        if (device := kwargs.get("device")) is None:
            on_gpu = _where_it_runs(name, args, kwargs)
        elif on_gpu := _names_gpu(device):
            kwargs = kwargs | {"device": "cpu"}
        if (generator := kwargs.get("generator")) is not None and getattr(generator, "on_gpu", False) != on_gpu:
            raise DeviceFault(f"{name} was given a generator of the other device")
        result = function(*args, **kwargs)
        if function in (torch.as_tensor, torch.asarray):
            return _sent(result, on_gpu)
        return _labelled(result) if on_gpu else result


@pytest.fixture(autouse=True)
def pretend_gpu(monkeypatch):
    # accelerate and the Trainer take the device's name from here, and ask CUDA's driver for little else.
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(CUDA))
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    answers = {
        "torch.accelerator.is_available": True,
        "torch.cuda._exchange_device": 0,
        "torch.cuda._maybe_exchange_device": 0,
        "torch.cuda.get_device_name": "pretended",
        "torch.cuda.get_rng_state": None,
        "torch.cuda.is_current_stream_capturing": False,
        "torch.cuda.manual_seed": None,
        "torch.cuda.set_device": None,
        "torch.cuda.set_rng_state": None,
        "torch.cuda.synchronize": None,
        "torch.get_device_module": torch.cuda,
        "transformers.training_args.is_torch_bf16_gpu_available": True,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(name, lambda *args, answer=answer, **kwargs: answer)
    monkeypatch.setattr(torch, "Generator", Generator)
    with PretendGpu():
        yield
