"""A layer's additions to the residual stream, inside the kernels of the norms that read the stream.

The layer's own forward first runs on a symbol, with its parts standing still. A symbol can only be given to a part
or added to another, so a forward that ends without an error has shown all that it does, and that is then computed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from snugtune.models.passes.attention_block import AttentionBlock
from snugtune.models.passes.elementwise import RmsNorm
from snugtune.models.passes.feed_forward import FeedForward
from snugtune.models.runtime import Runtime
from snugtune.ops.kernels.kernel import KERNELS


@dataclass(eq=False, slots=True)
class _Symbol:
    """The layer's input, a part's result, or with two inputs the sum of a stream and a branch."""

    _inputs: tuple["_Symbol", ...] = ()
    _part: nn.Module | None = None
    _call: Any = None
    # How many steps lead to it.
    _depth: int = 0
    # By what has yet to be computed. The value is dropped after the last.
    _uses: int = 0
    _value: Any = None

    def __add__(self, other: Any) -> "_Symbol":
        if not isinstance(other, _Symbol):
            return NotImplemented
        return _after(*sorted((self, other), key=lambda each: each._depth))

    def __iadd__(self, other: Any) -> "_Symbol":
        raise TypeError("another name may see a sum that is made in place")


def _after(*inputs: _Symbol, part: nn.Module | None = None, call: Any = None) -> _Symbol:
    for each in inputs:
        each._uses += 1
    return _Symbol(inputs, part, call, inputs[-1]._depth + 1)


class ResidualLayer:
    def __init__(self, own: Callable[..., Any], parts: dict[nn.Module, Any], runtime: Runtime) -> None:
        """`parts` has each of the layer's children, with its formula."""
        self._own, self._parts, self._runtime = own, parts, runtime
        # False once the forward has done anything else to a symbol. The layer then keeps its own additions.
        self.applies = True

    @staticmethod
    def suits(parts: dict[nn.Module, Any]) -> bool:
        return set(map(type, parts.values())) == {RmsNorm, AttentionBlock, FeedForward}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        norms = (part for part, formula in self._parts.items() if isinstance(formula, RmsNorm))
        if KERNELS.is_on and self.applies and not any(each.weight.requires_grad for each in norms):
            at = 0 if args else "hidden_states"
            hidden = _Symbol(_value=args[0] if args else kwargs["hidden_states"])
            if result := self._followed(_with_hidden(self._own, at, args, kwargs), hidden):
                return self._take(result)
            self.applies = False
        return self._own(*args, **kwargs)

    def _followed(self, forward: Callable[[Any], Any], hidden: _Symbol) -> _Symbol | None:
        forwards = {part: vars(part)["forward"] for part in self._parts}
        try:
            for part in forwards:
                vars(part)["forward"] = partial(self._note, part)
            result = forward(hidden)
        # Whatever torch or the model raises on meeting a symbol.
        except Exception:
            return None
        finally:
            for part, own in forwards.items():
                vars(part)["forward"] = own
        return result if isinstance(result, _Symbol) else None

    def _note(self, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        given = dict[int | str, Any](enumerate(args)) | kwargs
        (at,) = (place for place, value in given.items() if isinstance(value, _Symbol))
        result = _after(given[at], part=part, call=_with_hidden(part, at, args, kwargs))
        formula = self._parts[part]
        return (result, *[None] * (formula.results - 1)) if isinstance(formula, AttentionBlock) else result

    def _take(self, symbol: _Symbol) -> Tensor:
        value = self._compute(symbol) if symbol._value is None else symbol._value
        symbol._uses -= 1
        symbol._value = value if symbol._uses > 0 else None
        return value

    def _compute(self, symbol: _Symbol) -> Tensor:
        if symbol._part is None:
            return Tensor.add(*self._terms(symbol))
        (source,), formula = symbol._inputs, self._parts[symbol._part]
        if not isinstance(formula, RmsNorm) or source._uses == 1:
            result = symbol._call(self._take(source))
            return result[0] if isinstance(formula, AttentionBlock) else result
        if source._value is None and source._part is None:
            stream, branch = self._terms(source)
            source._uses -= 1
        else:
            stream, branch = self._take(source), None
        if branch is not None and (branch.shape, branch.dtype) != (stream.shape, stream.dtype):
            stream, branch = stream + branch, None
        weight_D = formula.weight_of(symbol._part)
        y, source._value = formula.of_stream(stream, branch, weight_D, self._runtime, stream.dtype)
        return y

    def _terms(self, total: _Symbol) -> tuple[Tensor, Tensor]:
        """The branch is computed first, since a norm in it gives the stream anew."""
        branch = self._take(total._inputs[1])
        return self._take(total._inputs[0]), branch


def _with_hidden(
    function: Callable[..., Any], at: int | str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[Any], Any]:
    if isinstance(at, int):
        return lambda hidden: function(*args[:at], hidden, *args[at + 1 :], **kwargs)
    return lambda hidden: function(*args, **kwargs | {at: hidden})
