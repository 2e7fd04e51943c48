"""Routes the calls of one object's method through a wrapper, and undoes that."""

import copy
import types
from collections.abc import Callable
from typing import Any, Self


class Patch:
    """A stand-in for `owner.name`, set as an instance attribute. Subclasses define `__call__`.

    Patches of one method come off in any order. `remove` may be repeated, which is how a removal that
    Ctrl-C cut short is finished. A copy or a pickle of the owner has the plain method.
    """

    is_on = False
    """False once removed. Someone may still hold the stand-in, which must then only call `inner`."""
    _is_buried = False
    replaced: Callable[..., Any] | None = None

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self._name = owner, name
        self.inner: Callable[..., Any] = getattr(owner, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)

    def install(self) -> None:
        attributes = self.owner.__dict__
        current = attributes.get(self._name)
        if current is None or not (self._is_buried or self in _stack(current)):
            self.replaced, self.inner = current, getattr(self.owner, self._name)
            # The stand-in is a bound method. For a callable object, torch.compile would compile each of
            # several identical blocks anew.
            attributes[self._name] = self.__call__
        self.is_on = True

    def remove(self) -> None:
        was_on, self.is_on = self.is_on, False
        attributes = self.owner.__dict__
        top = attributes.get(self._name)
        if top is None:
            self._is_buried = False
        elif getattr(top, "__self__", None) is not self:
            for above in _stack(top):
                if getattr(above.replaced, "__self__", None) is self:
                    above.inner, above.replaced = self.inner, self.replaced
                    return
            # Another library has wrapped the stand-in. Wrapping that in turn would call in a circle.
            self._is_buried = was_on or self._is_buried
        elif self.replaced is None:
            del attributes[self._name]
        else:
            attributes[self._name] = self.replaced

    def is_outermost(self) -> bool:
        """Whether the method is as this patch has left it, on or off."""
        top = self.owner.__dict__.get(self._name)
        return getattr(top, "__self__", None) is self if self.is_on else top is None

    def beneath(self) -> list["Patch"]:
        """The patches of the same method that were on before this one."""
        return _stack(self.replaced)

    def __enter__(self) -> Self:
        self.install()
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = object.__new__(type(self))
        clone.inner = clone.replaced = copy.deepcopy(self._plain_method(), memo)
        return clone

    def __reduce__(self) -> tuple:
        """The stand-in unpickles as the plain method, so the file loads without this library."""
        return types.SimpleNamespace, (), {"__call__": self._plain_method()}

    def _plain_method(self) -> Callable[..., Any]:
        return self.replaced or types.MethodType(getattr(type(self.owner), self._name), self.owner)


class _Wrapped(Patch):
    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        super().__init__(owner, name)
        self._wrapper = wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.inner, *args, **kwargs) if self.is_on else self.inner(*args, **kwargs)


def patched(owner: object, name: str, wrapper: Callable[..., Any]) -> Patch:
    """A context in which `owner.name(...)` runs `wrapper(method, ...)`."""
    return _Wrapped(owner, name, wrapper)


def is_replaced(owner: object, name: str) -> bool:
    """Whether anything but a `Patch` stands in for the class's method."""
    method = vars(owner).get(name)
    patches = _stack(method)
    method = patches[-1].replaced if patches else method
    plain = getattr(type(owner), name, None)
    return method is not None and getattr(method, "__func__", None) is not plain


def _stack(method: object) -> list[Patch]:
    """The patches that a call of `method` passes through, outermost first."""
    patches = []
    while isinstance(patch := getattr(method, "__self__", None), Patch):
        patches.append(patch)
        method = patch.replaced
    return patches
