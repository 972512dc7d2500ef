"""The API reference is complete: every public name, its arguments, its example and its types."""

import annotationlib
import dataclasses
import enum
import inspect
import re
import typing
from functools import cached_property
from operator import attrgetter
from pathlib import Path

import griffe
import pytest
import yaml

import leafspot

ROOT = Path(__file__).parent.parent
NAMES = [name for name in leafspot.__all__ if name != "recipes"]
NAMES += [f"recipes.{name}" for name in leafspot.recipes.__all__]
PLUGINS = yaml.safe_load((ROOT / "mkdocs.yml").read_text("utf-8"))["plugins"]
INHERITED_MEMBERS = PLUGINS[-1]["mkdocstrings"]["handlers"]["python"]["options"][
    "inherited_members"
]
# leafspot constructs these, so their constructors are not public.
RETURNED_CLASSES = {"OnnxClassifier", "OnnxDetector", "Report"}


def get_object(name):
    return attrgetter(name)(leafspot)


def list_leafspot_classes(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("leafspot.")]


def is_record(cls):
    return (
        dataclasses.is_dataclass(cls)
        or typing.is_typeddict(cls)
        or typing.is_protocol(cls)
        or issubclass(cls, (tuple, enum.Enum, Exception))
    )


def list_sections(docstring, *kinds):
    sections = griffe.Docstring(docstring or "").parse("google", warnings=False)
    return [section.value for section in sections if section.kind in kinds]


def list_undocumented_parameters(function, *docstrings):
    documented = {
        name.strip("* ")
        for docstring in docstrings
        for items in list_sections(docstring, "parameters", "other parameters")
        for item in items
        for name in item.name.split(",")
    }
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    return [name for name in signature.parameters if name not in {"self", "cls", *documented}]


def list_members(cls):
    """Return the functions behind the methods and properties on the reference page, by name."""
    members = {}
    for base in reversed(list_leafspot_classes(cls)):
        for name, member in vars(base).items():
            getter = {property: "fget", cached_property: "func"}.get(type(member), "__func__")
            function = getattr(member, getter, member)
            is_listed = name[0] != "_" and (base is cls or name in INHERITED_MEMBERS)
            if is_listed and inspect.isfunction(function) and function.__doc__:
                members[name] = function
    return members


def iterate_classes(annotation):
    if isinstance(annotation, typing.TypeAliasType):
        yield from iterate_classes(annotation.__value__)
    elif isinstance(annotation, type):
        yield annotation
    elif origin := typing.get_origin(annotation):
        for argument in (origin, *typing.get_args(annotation)):
            yield from iterate_classes(argument)


def get_annotations(owner):
    return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)


def test_reference_lists_each_public_name_once():
    listed = re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(f"leafspot.{name}" for name in NAMES)


@pytest.mark.parametrize("name", [n for n in NAMES if not isinstance(get_object(n), type)])
def test_function_documents_arguments_return_value_and_example(name):
    function = get_object(name)
    assert list_undocumented_parameters(function, function.__doc__) == []
    assert get_annotations(function)["return"] is None or list_sections(function.__doc__, "returns")
    assert list_sections(function.__doc__, "examples"), 'needs an "Examples:" section'


@pytest.mark.parametrize("name", [n for n in NAMES if isinstance(get_object(n), type)])
def test_class_documents_arguments_and_example(name):
    cls = get_object(name)
    assert cls.__doc__ and not cls.__doc__.startswith(f"{cls.__name__}("), "needs a docstring"
    if is_record(cls) or name in RETURNED_CLASSES:
        return
    # Arguments that a subclass passes on are documented by its public base class.
    docstrings = [cls.__doc__] + [
        base.__doc__ for base in list_leafspot_classes(cls) if base.__name__ in NAMES
    ]
    if any("__init__" in vars(base) for base in list_leafspot_classes(cls)):
        assert list_undocumented_parameters(cls.__init__, *docstrings) == []
    if "__init__" in vars(cls) and not name.startswith("recipes."):
        docstrings = [cls.__doc__]
    assert any(list_sections(text, "examples") for text in docstrings), 'needs "Examples:"'


@pytest.mark.parametrize("name", NAMES)
def test_returned_types_and_attribute_types_are_public(name):
    public_object = get_object(name)
    functions, annotations = {name: public_object}, {}
    if isinstance(public_object, type):
        functions = list_members(public_object)
        for base in list_leafspot_classes(public_object):
            annotations |= get_annotations(base)
    annotations |= {key: get_annotations(value).get("return") for key, value in functions.items()}
    public_objects = list(map(get_object, NAMES))
    assert [
        f"{key}: {cls.__name__}"
        for key, annotation in annotations.items()
        for cls in iterate_classes(annotation)
        if key[0] != "_" and cls.__module__.startswith("leafspot.") and cls not in public_objects
    ] == []
