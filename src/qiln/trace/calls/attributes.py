"""Reads and writes attributes by Python's rules. Those of outside objects are guarded."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from qiln.trace import core, values
from qiln.trace.calls import protocols
from qiln.trace.calls.foreign import adopt, birth_for_writing, is_key_known, part_of
from qiln.trace.calls.protocols import class_member, is_outside, special_method
from qiln.trace.calls.reach import Reach
from qiln.trace.control import each_kind, each_object, select, shared_class
from qiln.trace.core import Array, RunTime, current, is_user_class
from qiln.trace.outside import Outside, packed_attribute
from qiln.trace.values import DEAD, UNBOUND, BoundMethod, Choice, Object, Python, is_opaque


def _bound(member: Any, instance: Any, kind: type) -> Any:
    """What a class's member gives when it is read through an instance, or through None."""
    if isinstance(member, property) and instance is not None:
        return current().upcalls.call(member.fget, [instance], {})
    if isinstance(member, staticmethod | classmethod):
        function = member.__func__
        return MethodType(function, kind) if isinstance(member, classmethod) else function
    if isinstance(member, RunTime) or not hasattr(type(member), "__get__"):
        return member
    if is_user_class(type(member)) or not (callable(member) or isinstance(instance, tuple | None)):
        current().refuse(f"a {type(member).__name__} has no native form")
    return member.__get__(instance, kind)


def _own_attribute(value: Any, name: str) -> values.Place:
    """The attribute that is stored in the object itself, as a place that can be assigned to."""
    trace = current()
    if is_outside(value):
        return trace[Outside].attribute(value, name)

    def get() -> Any:
        if isinstance(getattr(type(value), name, None), MemberDescriptorType):
            return getattr(value, name, UNBOUND)
        return getattr(value, "__dict__", {}).get(name, UNBOUND)

    def put(new: Any) -> None:
        if new is UNBOUND:
            object.__delattr__(value, name)
        else:
            object.__setattr__(value, name, new)

    birth = values.birth_of(value) or trace.root
    return values.Member((id(value), name), f"{type(value).__name__}.{name}", birth, get, put)


def get_attribute(value: Any, name: str) -> Any:
    outside, kind = current()[Outside], type(value)
    if isinstance(value, core.Tracer):
        if isinstance(value, Array) and not hasattr(value.python_type, name):
            for library in values.array_libraries():
                if (lent := library.lend_attribute(value, name)) is not None:
                    return lent
        if (plugin := values.running_plugin()) and not hasattr(value.python_type, name):
            return plugin.get_attribute(value, name)
        return value.python_type if name == "__class__" else value.__getattr__(name)
    if isinstance(value, Object):
        return _attribute_in_python(value, name)
    is_text_method = isinstance(value, values.Text) and callable(getattr(str, name, None))
    if is_text_method and not is_key_known(value):
        return BoundMethod(value, name)
    if isinstance(value, ModuleType):
        hasattr(value, name)  # A module may add a name when it is first asked for.
        found = outside.global_name(vars(value), name, {}).get()
        return adopt(getattr(value, name)) if found is UNBOUND else found
    if isinstance(value, Choice):
        return _attribute_of_choice(value, name)
    if isinstance(value, protocols.Super):
        instance = None if isinstance(value.instance, type) else value.instance
        order = (value.instance if instance is None else protocols.class_of(instance)).__mro__
        found = outside.class_attribute(order[order.index(value.start) + 1 :], name)
        if found is UNBOUND:
            raise AttributeError(f"'super' object has no attribute '{name}'")
        return _bound(found, instance, order[0])
    if plugin := values.plugin_for(value):
        return plugin.get_attribute(value, name)
    if isinstance(value, type):
        return _attribute_of_class(value, name)
    if is_opaque(value):
        return _attribute_of_library(value, name)
    if values.is_passive(value):
        return part_of(value, adopt(getattr(value, name)))
    if isinstance(value, enum.Enum):
        outside.source_of(value, f"{kind.__name__}.{value._name_}")  # However it was looked up.
        if name in ("name", "value"):
            return outside.attribute(value, f"_{name}_").get()
    if is_user_class(kind):
        return kind if name == "__class__" else _attribute_of_instance(value, name)
    is_data = is_outside(value) and not callable(getattr(kind, name, None))
    found = outside.attribute(value, name).get() if is_data else UNBOUND
    return adopt(getattr(value, name)) if found is UNBOUND else found


def _attribute_of_class(kind: type, name: str) -> Any:
    outside = current()[Outside]
    is_traced = is_user_class(kind) and not name.startswith("__")
    found = class_member(kind, name) if is_traced else UNBOUND
    if issubclass(kind, enum.Enum) and name in kind.__members__:
        return outside.admit(outside.source_of(kind[name], f"{kind.__name__}.{name}"))
    if found is UNBOUND:
        found = getattr(kind, name)
        if not values.is_code(found) and not core.is_constant(found):
            return outside.attribute(kind, name).get()  # Mutable data needs a guard.
    return _bound(found, None, kind) if is_user_class(kind) else found


def _attribute_of_instance(value: Any, name: str) -> Any:
    """Python's order: a data descriptor, the instance, the class, and then `__getattr__`."""
    kind = type(value)
    member = class_member(kind, name)
    is_hidden = _has_foreign_setter(kind) or _is_foreign_descriptor(member, value)
    if is_hidden or special_method(value, "__getattribute__"):
        return _attribute_in_python(value, name)
    is_slot = isinstance(member, MemberDescriptorType)
    may_be_stored = is_slot or not inspect.isdatadescriptor(member)
    if may_be_stored and (found := _stored_attribute(value, name, member)) is not UNBOUND:
        return found
    if member is not UNBOUND and not is_slot:
        return _bound(member, value, kind)
    if method := special_method(value, "__getattr__"):
        return method(name)
    if protocols.needs_python(value, "__getattr__"):
        return _attribute_in_python(value, name)
    raise AttributeError(f"'{kind.__name__}' object has no attribute '{name}'")


def _is_foreign_descriptor(member: Any, instance: Any) -> bool:
    """Whether reading it runs code that is not traced, as a `cached_property` does at first."""
    if not hasattr(type(member), "__get__") or isinstance(member, RunTime) or callable(member):
        return False
    plain = (property, staticmethod, classmethod, MemberDescriptorType)
    if isinstance(member, plain) or isinstance(instance, tuple):
        return False
    return getattr(member, "attrname", None) not in getattr(instance, "__dict__", ())


def _attribute_in_python(value: Any, name: str) -> Any:
    reach = current()[Reach]
    reach.name(name)
    if name == "__dict__" and not isinstance(value, Object):
        reach.give(value)
    return current()[Python].operate(f"the attribute {name}", getattr, [value, name])


def _inherits(kind: type, name: str) -> bool:
    """Whether the class has the usual form of this special method."""
    return any(getattr(kind, name) is getattr(base, name) for base in (object, SimpleNamespace))


def _is_stored(value: Any, name: str) -> bool:
    """Whether an attribute of a library's object is plain data, which no code computes."""
    member = inspect.getattr_static(type(value), name, UNBOUND)
    is_plain = _inherits(type(value), "__getattribute__")
    return is_plain and hasattr(value, "__dict__") and not hasattr(type(member), "__get__")


def _is_density(value: Any, name: str) -> bool:
    """Whether it is a pure method of a distribution, such as `scipy.stats.norm.pdf`."""
    return core.is_scipy_distribution(value) and core.is_numerical(getattr(value, name, None))


def _attribute_of_library(value: Any, name: str) -> Any:
    """Plain data is read and guarded as the call starts. For all else, Python does the read."""
    trace, outside = current(), current()[Outside]
    if _is_density(value, name):
        if is_outside(value):
            outside.pin(value)
        return getattr(value, name)
    is_data = _is_stored(value, name) and (
        name in vars(value) or (id(value), name) in outside.written
    )
    # A derivative or a circuit needs the type, so there a property is read as the call starts.
    is_data |= trace.needs_native and not callable(getattr(type(value), name, None))
    found = outside.attribute(value, name).get() if is_data else UNBOUND
    return _attribute_in_python(value, name) if found is UNBOUND else found


def get_method(value: Any, name: str) -> Any:
    """An attribute that is about to be called. If Python calls it, Python also looks it up."""
    if isinstance(value, Object):
        return BoundMethod(value, name)
    if isinstance(value, Array) and name in ("resize", "setflags"):
        current().give_up(f"ndarray.{name} changes more than an array's elements")
    if not isinstance(value, RunTime | ModuleType | type) and protocols.needs_python(value, name):
        member = inspect.getattr_static(value, name, None)
        is_method = inspect.isroutine(member) and name not in getattr(value, "__dict__", ())
        is_method &= not isinstance(member, staticmethod | classmethod) or is_opaque(value)
        if is_method and not _is_density(value, name):
            return BoundMethod(value, name)
    return get_attribute(value, name)


def _attribute_of_choice(choice: Choice, name: str) -> Any:
    if (kind := shared_class(choice)) is None:
        return each_kind(choice, lambda each: get_attribute(each, name))
    member = class_member(kind, name)
    items = [item for item in choice.items if item is not DEAD]
    # A method or a property that all the options share is traced once, on the choice itself.
    if isinstance(member, property) or (
        isinstance(member, FunctionType | protocols.Inlined)
        and all(_stored_attribute(item, name, member) is UNBOUND for item in items)
    ):
        return _bound(member, choice, kind)
    if (array := packed_attribute(choice.index, choice.items, name)) is not None:
        return array
    if member is UNBOUND and any(_stored_attribute(i, name, member) is UNBOUND for i in items):
        return each_object(choice, lambda each: get_attribute(each, name))
    return select(choice.index, [i if i is DEAD else get_attribute(i, name) for i in choice.items])


def _stored_attribute(value: Any, name: str, member: Any) -> Any:
    """What the instance itself holds under the name, or else `UNBOUND`."""
    outside = current()[Outside]
    held = isinstance(member, MemberDescriptorType) or name in getattr(value, "__dict__", ())
    if held or not is_outside(value) or (id(value), name) in outside.written:
        return _own_attribute(value, name).get()
    may_be_hidden = not callable(member) and not name.startswith("__")
    if may_be_hidden and isinstance(outside.attribute(value, name), values.Volatile):
        return _attribute_in_python(value, name)
    # A later call's object could hold it, and that would hide the class's member.
    outside.guard_absent(value, name)
    return UNBOUND


def set_attribute(value: Any, name: str, new: Any) -> None:
    trace, kind = current(), type(value)
    if isinstance(value, enum.Enum):
        trace[Outside].source_of(value, f"{kind.__name__}.{value._name_}")
    if isinstance(value, ModuleType):
        trace[Outside].assign(trace[Outside].global_name(vars(value), name, {}), new)
    elif isinstance(value, Choice):
        each_object(value, lambda each: set_attribute(each, name, new))
    elif isinstance(value, Object | type) or _is_set_in_python(value, name):
        trace[Reach].variables.add((id(value), name))
        trace[Python].operate(f"setting .{name}", setattr, [value, name, new], result=None)
    elif isinstance(value, Array) and name in ("real", "imag") and value.dtype.kind == "c":
        getattr(value, name)[...] = new
    elif isinstance(value, RunTime):
        trace.give_up(f"setting .{name} on an array or a number has no native form")
    elif plugin := values.plugin_for(value):
        plugin.set_attribute(value, name, new)
    elif method := special_method(value, "__setattr__"):
        method(name, new)
    elif isinstance(member := class_member(kind, name), property):
        if member.fset is None:
            raise AttributeError(f"property '{name}' of '{kind.__name__}' object has no setter")
        trace.upcalls.call(member.fset, [value, new], {})
    else:
        frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
        if frozen or not (hasattr(value, "__dict__") or isinstance(member, MemberDescriptorType)):
            raise AttributeError(f"cannot assign to '{name}' of a '{kind.__name__}' object")
        assign_plainly(value, name, new)


def assign_plainly(value: Any, name: str, new: Any) -> None:
    """What `object.__setattr__` does."""
    trace = current()
    if not is_outside(value):
        birth_for_writing(value)
        trace[values.Lifetimes].hold(trace, trace.root, (id(value), name), new)
    trace[Outside].assign(_own_attribute(value, name), new)


def _is_set_in_python(value: Any, name: str) -> bool:
    """Whether the assignment may run code that is not traced."""
    kind = type(value)
    if values.is_passive(value):
        return True
    if is_opaque(value):
        return not (_inherits(kind, "__setattr__") and _is_stored(value, name))
    if not is_user_class(kind) or values.plugin_for(value) or special_method(value, "__setattr__"):
        return False
    member = class_member(kind, name)
    is_plain = isinstance(member, property | MemberDescriptorType | RunTime)
    has_setter = hasattr(type(member), "__set__") and not is_plain
    return has_setter or _has_foreign_setter(kind)


def _has_foreign_setter(kind: type) -> bool:
    """Whether a library decides where attributes are kept, as `threading.local` does."""
    setter = next(vars(base)["__setattr__"] for base in kind.__mro__ if "__setattr__" in vars(base))
    is_usual = any(setter is base.__setattr__ for base in (object, SimpleNamespace, BaseException))
    return not (is_usual or protocols.is_known_method(setter))
