"""A symbol means something only on its own tape. These put a form or a number in the words of another."""

from ..graph import Form, Storage, Tape
from ..sizes import Real, Size, SizeNode


def known(form: Form, tape: Tape) -> Form:
    """A form of this tape's, with all that it has learned put in."""
    if not (form.symbolic and tape.facts):
        return form
    return tape.memo.get((form,)) or tape.memo.setdefault((form,), form.substituted(tape.facts))


def base_form(storage: Storage, tape: Tape) -> Form:
    value = storage.value
    if value.form.symbolic and value.tape is not tape:
        if value.tape is not None:
            value.tape.runner.await_sizes(value.tape)
        value = storage.value
        if value.error is not None:
            raise value.error.again()
    return known(value.form, tape)


def number_in(node: SizeNode, tape: Tape) -> Size | float | Real:
    scope = node.scope
    if scope is not None and scope is not tape:
        assert isinstance(scope, Tape)
        scope.runner.await_sizes(scope)
        return node.read()
    return node.expr if scope else node.read()
