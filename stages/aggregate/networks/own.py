"""A user's aggregator: building it, and trying it against the contract on tiny bags."""

import ast
import inspect
from collections.abc import Mapping
from contextlib import suppress
from inspect import Parameter
from typing import Any, NoReturn

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.user_code import UserCode, blaming_user_code

TRIAL_TILES = (23, 7)
LITERALS = {"true": True, "false": False, "none": None}


def class_and_options(code: UserCode, settings: NetworkSettings) -> tuple[type[nn.Module], dict[str, Any]]:
    """Return the user's class, and the options that it takes. A recipe may hold others, of built-in aggregators."""
    kind = _load_class(code)
    named = _named_parameters(kind)
    takes_any = inspect.getfullargspec(kind.__init__).varkw is not None
    options = {}
    for name, value in settings.options().items():
        if name in named or takes_any:
            options[name] = _typed(name, value, named.get(name))
        elif name not in NetworkSettings.model_fields:
            raise UsageError(
                f"There is no setting {name!r}, and {code} has no such option. It has: {listing([*named]) or 'none'}."
            )
    try:
        inspect.signature(kind.__init__).bind(None, 1, **options)
    except TypeError as error:
        _broken(code, f"it is built as {kind.__name__}(in_dim), plus options from --set: {error}")
    return kind, options


def try_contract(code: UserCode, settings: NetworkSettings, in_dim: int, with_cells: bool) -> list[str]:
    """Refuse a class that breaks the contract. Return the options that were set and that it does not take.

    Args:
        in_dim: The width of the features that it will get.
        with_cells: Whether the bags will have coordinates.
    """
    kind, options = class_and_options(code, settings)
    if hasattr(kind, "with_logits"):
        _broken(code, "with_logits is for built-in aggregators: return an extra loss as a third result instead")
    with torch.random.fork_rng(devices=[]), blaming_user_code(f"Trying {code} on a tiny bag"):
        torch.manual_seed(0)
        pool = kind(in_dim, **options)
        rebuilt = kind(in_dim, **options)
        width = getattr(pool, "width", None)
        if not isinstance(width, int) or width < 1:
            _broken(code, "it needs an attribute `width`, the length of its embedding")
        for tiles in TRIAL_TILES:
            cells = torch.stack([torch.arange(tiles) % 5, torch.arange(tiles) // 5], 1) if with_cells else None
            features = torch.randn(tiles, in_dim)
            embedding = _checked(code, pool.train()(features.clone(), cells), width, tiles)
        _check_gradient(code, pool, embedding)
        rebuilt.load_state_dict(pool.state_dict())
        found = []
        for module in (pool, rebuilt):
            torch.manual_seed(1)
            found.append(_checked(code, module.eval()(features.clone(), cells), width, tiles))
    if not torch.allclose(found[0], found[1], atol=1e-5):
        _broken(code, "it gives other results once saved and loaded. Keep its tensors in parameters or register_buffer")
    return sorted(settings.options().keys() - options.keys())


def _load_class(code: UserCode) -> type[nn.Module]:
    kind = code.load()
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        _broken(code, "it must be a subclass of torch.nn.Module")
    return kind


def _named_parameters(kind: type[nn.Module]) -> dict[str, Parameter]:
    """Return the constructor's parameters after `self` and `in_dim`, less *args and **kwargs."""
    parameters = list(inspect.signature(kind.__init__).parameters.values())[2:]
    collecting = (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
    return {parameter.name: parameter for parameter in parameters if parameter.kind not in collecting}


def _checked(code: UserCode, result: Any, width: int, tiles: int) -> Tensor:
    """Check the shapes and values of one result, and return its embedding."""
    if not isinstance(result, tuple | list) or len(result) not in (2, 3):
        _broken(code, "forward(features, cells) must return (embedding, attention)")
    shapes: Mapping[str, tuple[int, ...]] = {"embedding": (width,), "attention": (tiles,), "extra loss": ()}
    for (what, shape), value in zip(shapes.items(), result, strict=False):
        if value is None and not shape:
            continue
        if not isinstance(value, Tensor) or value.shape != shape or value.dtype != torch.float32:
            found = f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            _broken(
                code,
                f"with width {width} and {tiles} tiles, its {what} must be float32 of shape {list(shape)}, not {found}",
            )
        if not value.isfinite().all():
            _broken(code, f"its {what} holds NaN or infinity")
    return result[0]


def _check_gradient(code: UserCode, pool: nn.Module, embedding: Tensor) -> None:
    weights = [weight for weight in pool.parameters() if weight.requires_grad]
    if not weights:
        return
    if embedding.requires_grad:
        (embedding * torch.randn_like(embedding)).sum().backward()
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    if not any(gradient.any() for gradient in gradients):
        _broken(code, "no gradient reaches its parameters from the embedding. Look for detach, no_grad or numpy")
    if not all(gradient.isfinite().all() for gradient in gradients):
        _broken(code, "its gradient holds NaN or infinity")


def _typed(name: str, value: Any, parameter: Parameter | None) -> Any:
    """Read the text that `--set` gives: as text if the parameter wants that, and else as a Python literal."""
    if not isinstance(value, str):
        return value
    stated: Any = None
    if parameter:
        stated = type(parameter.default) if parameter.annotation is Parameter.empty else parameter.annotation
    if stated is str:
        return value
    with suppress(ValueError, SyntaxError):
        value = LITERALS[value.lower()] if value.lower() in LITERALS else ast.literal_eval(value)
    if not isinstance(value, str) or stated not in (int, float, bool):
        return value
    try:
        return TypeAdapter(stated).validate_python(value)
    except ValidationError as error:
        raise UsageError(f"--set {name}={value}: {error.errors()[0]['msg']}.") from None


def _broken(code: UserCode, rule: str) -> NoReturn:
    raise UsageError(f"{code} breaks the aggregator contract: {rule}. docs/own-models.md has an example.")
