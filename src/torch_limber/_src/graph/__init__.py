"""Nodes, storages, and reading and writing through views."""

from .failure import Failure
from .form import Form, dense_form, form_of
from .fragment import Builder, Fragment, Late, Number, Ref
from .tape import Storage, Tape, Value

__all__ = [
    "Builder",
    "Failure",
    "Form",
    "Fragment",
    "Late",
    "Number",
    "Ref",
    "Storage",
    "Tape",
    "Value",
    "dense_form",
    "form_of",
]
