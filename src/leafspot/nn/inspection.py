"""Whether a network's Python code may be recorded once, and then skipped."""

from collections.abc import Iterable

from torch import nn

_LIBRARIES = ("leafspot.", "timm.", "torch.nn.", "torchvision.")


def are_library_modules(modules: Iterable[nn.Module]) -> bool:
    """Return whether all `modules` are from known libraries, with no hooks or patched `forward`.

    A user's code may count calls, or branch on Python values, which a recording would freeze.
    """
    return all(
        type(module).__module__.startswith(_LIBRARIES)
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and module._compiled_call_impl is None
        and "forward" not in vars(module)
        for module in modules
    )
