"""Every patch that limber makes to PyTorch and to other libraries. Each leaves calls on CPU tensors as they were.

`patching.apply` checks a row before it changes anything. The table in docs/architecture.md is tested against this one.
"""

import ctypes
import pathlib
import platform
import re
from collections.abc import Callable
from types import GetSetDescriptorType
from typing import Any

import torch

from .patching import Expectation, Patch, absent, computes, is_a, optional, takes

# What takes more than a look at a signature to check


def _engine_takes_arguments_in_order(engine: Any) -> bool:
    """A C function tells a parameter's position only when it is given that argument twice."""
    names = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")

    def complaint(name: str) -> str:
        try:
            return str(engine.run_backward(*[0] * len(names), **{name: 0}))
        except (TypeError, RuntimeError, AttributeError) as error:
            return str(error)

    return all(f"position ({place})" in complaint(name) for place, name in enumerate(names, start=1))


#: The virtual methods of C++'s device guard, from the first to the last that `guard.py` replaces.
GUARD_METHODS = (
    *("type", "exchangeDevice", "getDevice", "setDevice", "uncheckedSetDevice"),
    *("getStream", "getDefaultStream", "getStreamFromGlobalPool", "getNewStream", "exchangeStream"),
)


def _guard_has_known_layout(guard: Any) -> bool:
    """The order of the methods comes from PyTorch's own header, unless the installation was stripped of that."""
    header = pathlib.Path(torch.__file__).parent / "include/c10/core/impl/DeviceGuardImplInterface.h"
    methods = re.findall(r"^  virtual .*?(\w+)\(", header.read_text(), re.M) if header.exists() else GUARD_METHODS
    is_in_order = tuple(methods[: len(GUARD_METHODS)]) == GUARD_METHODS
    return isinstance(guard, type) and is_in_order and platform.machine() in ("x86_64", "aarch64", "arm64")


def _hears_of_node_hooks(register: Callable[..., Any]) -> bool:
    """Whether C++ makes this call when a hook is put on a node."""
    if not takes("backward_hooks, hook")(register):
        return False
    with torch.inference_mode(False), torch.enable_grad():
        node: Any = torch.ones((), device="cpu", requires_grad=True).neg().grad_fn
    calls = []
    try:
        torch.autograd.Function._register_hook = lambda *args: calls.append(args) or register(*args)  # type: ignore[method-assign, func-returns-value]
        node.register_hook(print), node.register_prehook(print)
    finally:
        torch.autograd.Function._register_hook = staticmethod(register)  # type: ignore[method-assign]
    return len(calls) == 2


def type_pointer(instance: object) -> ctypes.c_void_p:
    """The field in which an object's header holds its type. It is the header's last."""
    return ctypes.c_void_p.from_address(id(instance) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p))


def _has_a_plain_metaclass(kind: Any) -> bool:
    return isinstance(kind, type) and type_pointer(kind).value == id(type(kind))


def _lists_devices(validate: Any) -> bool:
    """Whether a function has a set of devices among its constants, or else asks for this device's name itself."""
    if not takes("query, key, value")(validate):
        return False
    has_set = any(isinstance(constant, frozenset) and "cuda" in constant for constant in validate.__code__.co_consts)
    return has_set or "_get_privateuse1_backend_name" in validate.__code__.co_names


def _each(expectation: Expectation, *targets: str) -> dict[str, Expectation]:
    return dict.fromkeys(targets, expectation)


# The device

GUARD = Patch(
    "neither an exception nor a signal aborts the process inside C++'s device guard",
    {"torch._C:_acc.DeviceGuard": _guard_has_known_layout},
)
ACCELERATOR = Patch(
    "`torch.accelerator` works for a device that is written in Python",
    _each(
        callable,
        *("torch._C:_accelerator_setDeviceIndex", "torch._C:_accelerator_synchronizeDevice"),
        *("torch._C:_accelerator_getStream", "torch._C:_accelerator_setStream"),
        *("torch._C:_accelerator_getDeviceCapability", "torch._C:_accelerator_isAllocatorInitialized"),
        *("torch._C:_accelerator_getDeviceStats", "torch._C:_accelerator_getMemoryInfo"),
        *("torch._C:_accelerator_resetAccumulatedStats", "torch._C:_accelerator_resetPeakStats"),
        "torch._C:_accelerator_emptyCache",
    )
    | _each(optional(callable), "torch._C:_accelerator_emptyHostCache", "torch._C:_accelerator_getDefaultGenerator"),
)
DATA_PARALLEL = Patch(
    "`nn.DataParallel` just calls its module, and does not scatter with CUDA's functions",
    {"torch.nn.parallel.data_parallel:_get_available_device_type": takes("")},
    loss="nn.DataParallel raises",
)
GENERATOR = Patch(
    '`torch.Generator("limber")` gives a generator that is written in Python',
    {"torch:Generator": _has_a_plain_metaclass},
    loss='torch.Generator("limber") raises',
)

# Tensors, storages and sizes

DATA = Patch(
    "`.data =` and `Module.to` move a tensor and keep its identity, and `swap_tensors` swaps values",
    _each(is_a(GetSetDescriptorType), "torch:Tensor.data") | _each(callable, "torch._C:_swap_tensor_impl"),
)
SUBCLASSES = Patch(
    "parameters and other subclasses can be made of tensors on the device",
    {"torch:Tensor._make_subclass": callable, "torch.nn:Parameter.__new__": takes("cls, data, requires_grad")},
)
DISPATCH_RULES = Patch(
    "PyTorch does not look in Python for a rule for limber's class before every operator",
    {"torch._library.simple_registry:find_torch_dispatch_rule": takes("op, torch_dispatch_class")},
    loss="each operator takes a little longer",
)
STORAGES = Patch(
    "a storage, typed or not, can be made on the device and copied from it",
    _each(callable, "torch:UntypedStorage.__new__", "torch:UntypedStorage.copy_")
    | {"torch:TypedStorage._new_wrapped_storage": takes("self, untyped_storage")},
)
MEMORY = Patch(
    "no null pointer is handed out for a tensor on the device, and checkpoints do not take it for one without values",
    _each(callable, "torch:Tensor.data_ptr", "torch:Tensor.untyped_storage", "torch.utils.dlpack:to_dlpack")
    | _each(callable, "torch._C:_to_dlpack", "torch._C:_to_dlpack_versioned")
    | _each(optional(callable), "torch:Tensor.const_data_ptr", "torch._C:_has_storage_data"),
    is_imported_by_name=True,
)
SAVING = Patch(
    "a late error arrives before `torch.save` empties its file",
    {"torch.serialization:save": takes("obj, f, pickle_module, ...")},
    is_imported_by_name=True,
)
DISTRIBUTED_SAVING = Patch(
    "a late error arrives before a distributed checkpoint is overwritten",
    {"torch.distributed.checkpoint.state_dict_saver:_save_state_dict": takes("state_dict, ...")},
    after="torch.distributed.checkpoint.state_dict_saver",
)
LOADING = Patch(
    "a saved file loads onto the device, with its conjugate and negative views",
    {
        "torch.serialization:_maybe_decode_ascii": takes("bytes_str"),
        "torch._utils:_get_restore_location": takes("device"),
        "torch._utils:set_tensor_metadata": takes("tensor, metadata"),
    },
)
SPARSE_FILES = Patch(
    "a sparse tensor is saved as plain PyTorch data",
    {"torch:Tensor._reduce_ex_internal": takes("self, proto")},
)
JAGGED_ATTENTION = Patch(
    "attention over jagged tensors is one call",
    {
        "torch.nested._internal.ops:jagged_scaled_dot_product_attention": takes("query, key, value, attn_mask, ..."),
        "torch.nested._internal.sdpa:_autocast": takes("query, key, value, attn_mask"),
        "torch.nested._internal.sdpa:_validate_sdpa_input": takes("query, key, value, ..."),
    },
    loss="attention over jagged tensors is refused",
    after="torch.nested._internal.ops",
)
SIZES_AS_INTS = Patch(
    "an unread size can be hashed, formatted and pickled as an int can",
    _each(
        callable,
        *("torch:SymInt.__hash__", "torch:SymInt.__format__", "torch:SymInt.__reduce_ex__"),
        *("torch:SymFloat.__hash__", "torch:SymFloat.__format__", "torch:SymFloat.__reduce_ex__"),
    ),
)
SIZES_AS_OPERANDS = Patch(
    "a CPU tensor times an unread size gets the size, and not PyTorch's placeholder",
    {"torch:Tensor._wrapped_number": absent},
)

# Autograd

ENGINE = Patch(
    "backward runs on the calling thread, and so records on that thread's tape",
    {"torch.autograd:Variable._execution_engine": _engine_takes_arguments_in_order},
)
NODE_HOOKS = Patch(
    "a trace sets `.grad` itself only where no hook is watching",
    {"torch.autograd:Function._register_hook": _hears_of_node_hooks},
    loss="a compiled function's backward pass takes longer",
)
COMPILED_AUTOGRAD = Patch(
    "a backward pass that repeats is replayed; the switch is on for one walk, and is yours once you turn it on",
    _each(
        callable,
        *("torch._C:_dynamo.compiled_autograd.set_autograd_compiler", "torch._C:_dynamo.compiled_autograd.clear_cache"),
        "torch._dynamo.compiled_autograd:ops.add",
    )
    | {"torch._dynamo.compiled_autograd:compiled_autograd_enabled": is_a(bool)},
    loss="backward passes are not replayed, and take longer",
    after="torch._dynamo.compiled_autograd",
)
PAUSES = Patch(
    "a replayed backward pass calls hooks and custom functions as the engine would",
    {
        "torch.utils.hooks:RemovableHandle.__init__": takes("self, hooks_dict, ..."),
        "torch.utils.hooks:RemovableHandle.remove": takes("self"),
        "torch.autograd.function:FunctionCtx.set_materialize_grads": takes("self, value"),
    }
    | _each(callable, "torch._C:_will_engine_execute_node"),
    loss="backward passes with hooks or custom functions are not replayed",
)
CHECKPOINTS = Patch(
    "a checkpoint's recomputation is a cut",
    {
        "torch.utils.checkpoint:_recomputation_hook.__enter__": takes("self"),
        "torch.utils.checkpoint:CheckpointFunction.backward": takes("ctx, args"),
    },
    loss="activation checkpointing may save no memory",
)

# Optimizers

FOREACH = Patch(
    "optimizers and gradient clipping pass whole lists",
    {
        "torch.optim.optimizer:_foreach_supported_types": is_a(list),
        "torch.utils._foreach_utils:_foreach_supported_types": is_a(list),
    },
    loss="optimizers and gradient clipping take longer",
)
ADAM = Patch(
    "Adam's update is one call for a group of parameters",
    {"torch.optim.adam:_multi_tensor_adam": computes(0x06ADD0C4)},
    loss="Adam's update takes longer",
)
ADAM_STATE = Patch(
    "Adam's zeros are made apart from its first update, which then compiles once",
    {
        "torch.optim:Adam._init_group": takes(
            "self, group, params_with_grad, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps"
        )
    },
    loss="Adam's update compiles twice",
)
SGD = Patch(
    "SGD's update is one call for a group of parameters",
    {"torch.optim.sgd:_multi_tensor_sgd": computes(0x2991A39D)},
    loss="SGD's update takes longer",
)
UPDATES = Patch(
    "the update of any other optimizer that reads no value is replayed",
    {
        f"torch.optim.{name}:_multi_tensor_{name}": takes("params, grads, ...")
        for name in ("adadelta", "adagrad", "adamax", "nadam", "radam", "rmsprop", "rprop")
    }
    | {"torch.optim._muon:_single_tensor_muon": takes("params, grads, ...")},
    loss="their updates take longer",
)
REPEATS = Patch(
    "an optimizer that lists a parameter twice updates it twice in turn, as on the CPU",
    {
        f"torch.optim.{name}:_default_to_fused_or_foreach": takes("params, ...")
        for name in ("adadelta", "adagrad", "adam", "adamax", "asgd", "nadam", "radam", "rmsprop", "rprop", "sgd")
    },
)
TOTAL_NORM = Patch(
    "the norm in gradient clipping is one call",
    {"torch.nn.utils.clip_grad:_get_total_norm": takes("tensors, norm_type, error_if_nonfinite, foreach, ...")},
    loss="gradient clipping takes longer",
)
STEP = Patch(
    "a signal in an optimizer's step does not leave grad mode off",
    {"torch.optim:Optimizer.profile_hook_step": takes("func")},
)
SCALER = Patch(
    "a roll-back reaches what a `GradScaler` keeps on the host",
    {
        "torch.amp:GradScaler.step": takes("self, optimizer, ..."),
        "torch.amp:GradScaler.unscale_": takes("self, optimizer"),
    },
)

# PyTorch's compilers

DYNAMO = Patch(
    "`torch.compile` captures the device's tensors, and hands their graphs to limber",
    {
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__": takes("self, frame, cache_entry, frame_state"),
        "torch._dynamo.variables.builder:VariableBuilder._wrap": takes("self, value"),
        "torch._dynamo.variables.builder:infer_subclass_type": takes("value"),
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler": takes("self, gm, example_inputs"),
        "torch._dynamo.trace_rules:add": takes("import_name"),
        "torch._subclasses:FakeTensorMode.avoid_device_init": is_a(property),
    },
    after="torch._dynamo",
)
DYNAMO_RULES = Patch(
    "Dynamo follows limber's hook on modules' buffers",
    {"torch._dynamo.trace_rules:manual_torch_name_rule_map": is_a(dict)},
    loss="torch.compile breaks its graph wherever a module assigns a buffer",
    after="torch._dynamo",
)
MAKE_FX = Patch(
    "`make_fx`, and so `torch.func.linearize`, records the operators that take a tensor which it was not given",
    {"torch.fx.experimental.proxy_tensor:HANDLED_TYPES": is_a(tuple)},
    after="torch.fx.experimental.proxy_tensor",
)
HIGHER_ORDER = Patch(
    "control flow and flex attention run as plain Python above autograd",
    {"torch._ops:HigherOrderOperator.dispatch": takes("self, dispatch_key, args, kwargs")},
    loss="torch.cond, its kin and flex attention raise",
)
FLEX_DEVICES = Patch(
    "flex attention accepts the device",
    {"torch.nn.attention.flex_attention:_validate_device": _lists_devices},
    loss="flex attention may refuse the device",
    after="torch.nn.attention.flex_attention",
)
TORCHSCRIPT = Patch(
    "TorchScript's C++ meets no symbolic size, loads by way of the CPU, and learns of parameters that have moved",
    _each(
        optional(callable),
        *("torch._C:_create_function_from_trace", "torch._C:_create_function_from_trace_with_dict"),
        *(
            "torch._C:ScriptModule._create_method_from_trace",
            "torch._C:ScriptModule._create_method_from_trace_with_dict",
        ),
        *("torch._C:ScriptModule.save", "torch._C:ScriptModule.save_to_buffer"),
        *("torch._C:ScriptFunction.save", "torch._C:ScriptFunction.save_to_buffer"),
        *("torch._C:ScriptFunction.__call__", "torch._C:ScriptMethod.__call__"),
    )
    | {
        "torch.jit:load": optional(takes("f, map_location, ...")),
        "torch.jit:ScriptModule._apply": optional(takes("self, fn, ...")),
    },
)

# Python, and other libraries

UNRAISABLE = Patch(
    "what a signal's handler raises inside a finalizer, or inside JAX's callback for the collector, is not lost",
    {"sys:unraisablehook": callable},
)
SAFETENSORS = Patch(
    "safetensors loads onto the device",
    {"safetensors.torch:safe_open": callable},
    loss='safetensors refuses device="limber"',
    after="safetensors.torch",
)
TRAINER = Patch(
    "Transformers' `Trainer` and Accelerate agree on a device, and allow bfloat16 on it",
    {
        "transformers.training_args:TrainingArguments.__post_init__": takes("self"),
        "transformers.training_args:is_torch_bf16_gpu_available": optional(callable),
    },
    loss="Trainer may put its model and its batches on different devices",
    after="transformers.training_args",
)
TRANSFORMERS_KERNELS = Patch(
    "a Transformers model on the device looks for no kernels from the hub, which has none for it",
    {"transformers.integrations.hub_kernels:_kernels_kernelize": optional(callable)},
    loss="Transformers may need use_kernels=False",
    after="transformers.integrations.hub_kernels",
)
TRANSFORMERS_CAPTURE = Patch(
    "a Transformers model reads no mask under `to_jax`",
    {"transformers.utils.import_utils:is_cuda_stream_capturing": optional(callable)},
    loss="to_jax may refuse a Transformers model that is given a mask",
    after="transformers.utils.import_utils",
)
LIGHTNING_MEMORY = Patch(
    "Lightning's search for a batch size knows limber's out-of-memory error",
    {"lightning.pytorch.utilities.memory:is_cuda_out_of_memory": takes("exception")},
    loss="Lightning's search for a batch size stops at the first that is too large",
    after="lightning.pytorch.utilities.memory",
)
