"""Reading and replacing the activations of a PyTorch model, by hooks that end with the call."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.inputs.arguments import parameters_of
from rjax.models.names import OUTPUT, Address, address_of, shown
from rjax.models.replacements import checked_index, checked_part

_HEAD_COUNTS = "num_heads", "n_heads", "num_attention_heads", "n_head"


def is_torch(model: Any) -> bool:
    torch = sys.modules.get("torch")  # which no one has a model of, until it is loaded
    return torch is not None and isinstance(model, torch.nn.Module)


def to_numpy(tensor: Any) -> np.ndarray:
    """Half precision becomes float32."""
    is_half = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.detach().float() if is_half else tensor.detach()).cpu().numpy()


def first_tensor(value: Any) -> Any:
    """The logits of an output that has them, or else its first part."""
    while isinstance(value, tuple | list | Mapping) and len(value):
        parts = list(value.values()) if isinstance(value, Mapping) else value
        value = value.get("logits", parts[0]) if isinstance(value, Mapping) else parts[0]
    return value


class Head(NamedTuple):
    """One attention head's part of what enters the projection that follows all of them."""

    projection: Any
    number: int
    among: int

    def of(self, joined: Any) -> slice:
        width = joined.shape[-1] // self.among
        return slice(self.number * width, (self.number + 1) * width)


class Hooked:
    """A model, with what one run shows of it.

    Attributes:
        sites: By name, in the order that they finish, its submodules and its attention heads.
        calls: How often each of them runs.
    """

    def __init__(self, model: Any, inputs: tuple, options: Mapping, eval_mode: bool = True) -> None:
        self.model, self._eval_mode = model, eval_mode
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self.sites: dict[str, Any] = {}
        self.calls: collections.Counter[str] = collections.Counter()
        self._given = inputs, options

    def listed(self) -> "Hooked":
        """Run once, for `sites` and `calls`."""
        if self.sites:
            return self
        torch, order = sys.modules["torch"], []
        named = {module: name for name, module in self.model.named_modules() if name}
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for module in named:
                stack.enter_context(module.register_forward_hook(lambda m, *_: order.append(m)))
            self._call(*self._given)
        counts = collections.Counter(order)
        for module in counts:
            heads = self._heads(named[module], order)
            for name, site in (*heads.items(), (named[module], module)):
                self.sites[name], self.calls[name] = site, counts[module]
        return self

    def run(
        self, inputs: tuple, options: Mapping, layers: Sequence[str], replace: Mapping[str, Any]
    ) -> dict[str, Any]:
        """What `capture` gives."""
        addresses = {key: address_of(key) for key in (*layers, *replace)}
        for key in (key for key in replace if addresses[key].name is None):
            raise ValueError(f"{key!r} is what the model returns, which cannot be replaced")
        names = dict.fromkeys(a.name for a in addresses.values() if a.name is not None)
        seen: dict[str, list[Any]] = {name: [] for name in names}
        with contextlib.ExitStack() as stack:
            for name in names:
                own = {k: new for k, new in replace.items() if addresses[k].name == name}
                is_read = any(addresses[key].name == name for key in layers)
                visit = self._visitor(name, own, addresses, seen[name], is_read)
                stack.enter_context(_hooked(self._site(name), visit))
            output = self._call(inputs, options)
        for key, address in addresses.items():
            if address.name is not None and not seen[address.name]:
                raise ValueError(f"{key!r} was not reached: the model did not call it")
        return {key: _pick(key, addresses[key], output, seen) for key in layers}

    def finished_by(self, name: str) -> list[str]:
        """The modules that run once, and have their output before a change in this site is felt."""
        site, names = self.sites[name], list(self.sites)
        is_head = isinstance(site, Head)
        end = list(self.sites.values()).index(site.projection if is_head else site)
        once = (n for n in names[: end + (not is_head)] if self.calls[n] == 1)
        return [n for n in once if self.calls[name] == 1 and not isinstance(self.sites[n], Head)]

    @contextlib.contextmanager
    def replaying(self, outputs: Mapping[str, Any]) -> Iterator[None]:
        """These modules give a copy of an earlier output, and compute nothing."""
        with contextlib.ExitStack() as stack:
            for name, output in outputs.items():
                own = vars(self.sites[name])
                if "forward" in own:
                    stack.callback(own.update, forward=own["forward"])
                else:
                    stack.callback(own.pop, "forward")
                own["forward"] = lambda *_, kept=output, **__: copied(kept)
            yield

    def _site(self, name: str) -> Any:
        if name and name in self._modules:
            return self._modules[name]
        if name not in self.listed().sites:
            names = ", ".join([*map(shown, self.sites), OUTPUT])
            raise ValueError(f"the model has no activation {name!r}; it has {names}")
        return self.sites[name]

    def _visitor(
        self, name: str, replace: Mapping, addresses: Mapping[str, Address], seen: list, keep: bool
    ) -> Callable[[Any], Any]:
        by_call = any(addresses[key].path or isinstance(new, tuple) for key, new in replace.items())
        calls = self.listed().calls[name] if by_call else 1

        def visit(value: Any) -> Any:
            for key, new in replace.items():
                path = addresses[key].path
                if calls > 1 and path:
                    if checked_index(key, path[0], calls, "calls") != len(seen):
                        continue
                    path = path[1:]
                elif calls > 1 and isinstance(new, tuple):
                    if len(new) != calls:
                        raise ValueError(
                            f"replace[{key!r}] has {len(new)} entries for {calls} calls"
                        )
                    new = new[len(seen)]
                value = _replaced(key, value, path, new)
            # A copy, since a later step may work in place.
            seen.append(map_tensors(lambda tensor: tensor.clone(), value) if keep else None)
            return value

        return visit

    def _call(self, inputs: tuple, options: Mapping) -> Any:
        arguments = parameters_of(self.model.forward)
        if len(inputs) == 1 and isinstance(inputs[0], Mapping) and inputs[0].keys() & arguments:
            inputs, options = (), {**inputs[0], **options}  # as a tokenizer gives them
        like = next(self.model.parameters(), None)
        with _left_as_found(self.model, self._eval_mode):
            return self.model(
                *(_as_tensor(given, like) for given in inputs),
                **{name: _as_tensor(given, like) for name, given in options.items()},
            )

    def _heads(self, name: str, order: list[Any]) -> dict[str, Head]:
        """Those of an outermost attention module, found by its last matrix product."""
        parents = [self._modules[name.rsplit(".", n)[0]] for n in range(1, name.count(".") + 1)]
        module = self._modules[name]
        if not _is_attention(module) or any(map(_is_attention, parents)):
            return {}
        parts = set(module.modules())
        holders = [*module.modules(), *(getattr(m, "config", None) for m in (module, self.model))]
        counts = (getattr(holder, field, None) for holder in holders for field in _HEAD_COUNTS)
        count = next((each for each in counts if isinstance(each, int)), 0)
        products = [m for m in order if m in parts and np.ndim(getattr(m, "weight", 0)) == 2]
        return {f"{name}.heads.{i}": Head(products[-1], i, count) for i in range(count) if products}


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    from torch.utils._pytree import tree_map_only  # pyright: ignore[reportMissingImports]

    return tree_map_only(sys.modules["torch"].Tensor, function, value)


def copied(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


def _is_attention(module: Any) -> bool:
    return type(module).__name__.lower().endswith(("attention", "attn"))


def _hooked(site: Any, visit: Callable[[Any], Any]) -> Any:
    if not isinstance(site, Head):
        return site.register_forward_hook(lambda module, inputs, output: visit(output))

    def before(module: Any, inputs: tuple) -> tuple | None:
        own = inputs[0][..., (columns := site.of(inputs[0]))]
        if (new := visit(own)) is own:
            return None
        joined = inputs[0].clone()
        joined[..., columns] = new
        return joined, *inputs[1:]

    return site.projection.register_forward_pre_hook(before)


@contextlib.contextmanager
def _left_as_found(model: Any, eval_mode: bool) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    buffers = [] if eval_mode else [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        for module in modes if eval_mode else ():
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for buffer, before in buffers:
            buffer.data.copy_(before)


def _as_tensor(given: Any, like: Any) -> Any:
    """An array on the device of the tensor `like`, and in its precision if both are floats."""
    torch = sys.modules["torch"]
    if not isinstance(given, torch.Tensor):
        if not hasattr(given, "__array__") and not isinstance(given, list):
            return given
        if (array := np.array(given)).dtype.kind not in "biuf":
            return given
        given = torch.from_numpy(array.astype(np.int64) if array.dtype.kind in "iu" else array)
    if like is None:
        return given
    are_floats = given.is_floating_point() and like.is_floating_point()
    return given.to(like.device, like.dtype if are_floats else None)


def _replaced(key: str, value: Any, path: tuple[int, ...], new: Any) -> Any:
    if new is None:
        return value
    if path:
        index, parts = checked_part(key, path[0], value), list(value)
        parts[index] = _replaced(key, parts[index], path[1:], new)
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    new = new(value) if callable(new) else new
    if isinstance(value, tuple | list):
        if not isinstance(new, tuple | list):  # an array stands for the state, which comes first
            return _replaced(key, value, (0,), new)
        for index, part in enumerate(new):
            value = value if part is value[index] else _replaced(key, value, (index,), part)
        return value
    torch = sys.modules["torch"]
    if not isinstance(value, torch.Tensor):
        return new
    new = new if isinstance(new, torch.Tensor) else torch.from_numpy(np.array(new))
    try:
        return new.to(value).expand_as(value).clone()
    except RuntimeError as error:
        raise ValueError(
            f"{key} has shape {tuple(value.shape)}, but its replacement has {tuple(new.shape)}"
        ) from error


def _pick(key: str, address: Address, output: Any, seen: Mapping[str, list[Any]]) -> Any:
    calls = [output] if address.name is None else seen[address.name]
    value = calls[0] if len(calls) == 1 else tuple(calls)
    for index in address.path:
        value = tuple(value.values()) if isinstance(value, Mapping) else value
        value = value[checked_part(key, index, value)]
    return value
