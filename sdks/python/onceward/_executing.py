"""What a step or an effect can tell while it executes."""

from ._context import InCall, current, in_agent
from ._costs import Dollars, Unpriced, amount, dollars, price
from ._errors import Invalid
from ._inner import spender
from ._options import text
from ._step import Builtin, step
from ._values import encode


def emit(value: object, /) -> None:
    """Adds a chunk to the run's stream, such as a token of a reply.

    Inside a step or an effect it does not wait for the disk. In the agent's own code it is a step, so that a replay
    does not emit it again.
    """
    where = current.get()
    if not isinstance(where, InCall):
        in_agent("emit")
        _emit(value)
    elif where.execution is not None:
        where.execution.emit(encode(where.drive.store, value, "the chunk"))


@step(name=Builtin("onceward.emit"))
def _emit(value: object) -> None:
    emit(value)


def spend(
    *,
    usd: Dollars | None = None,
    tokens: int | None = None,
    model: str | None = None,
    input_tokens: int = 0,
    output_tokens: int = 0,
    cache_read_tokens: int = 0,
    cache_write_tokens: int = 0,
    provider: str | None = None,
) -> None:
    """Says what this attempt of a step or an effect has really used, which takes the place of its declared `cost`.

    Give `usd` and `tokens`, or a `model` and its tokens, which are priced as by `price`. Several calls add up.
    """
    if (execution := spender()) is None:
        raise Invalid("spend() was called outside a step or an effect, where a replay would count it again")
    if tokens is None and (model is not None or input_tokens or output_tokens):
        tokens = amount("input_tokens", input_tokens) + amount("output_tokens", output_tokens)
    # The tokens count even if their price turns out not to be known.
    execution.spend(None, None if tokens is None else amount("tokens", tokens))
    if model is not None:
        counts = amount("input_tokens", input_tokens), amount("output_tokens", output_tokens)
        execution.note_model(text("a model's name", model), provider and text("provider", provider), *counts)
    if usd is None and model is not None:
        cached = {"cache_read_tokens": cache_read_tokens, "cache_write_tokens": cache_write_tokens}
        cached |= {"input_tokens": input_tokens, "output_tokens": output_tokens}
        try:
            usd = price(model, provider=provider, **cached).usd
        except Invalid as error:
            raise Unpriced(str(error)) from None
    execution.spend(None if usd is None else f"{dollars(usd):.12f}", None)
