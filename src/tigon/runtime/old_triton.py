"""Backports newer Triton syntax to Triton 3.2 and 3.3, on which Huawei's and Intel's packages are built."""

import ast
import sys
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.compiler.code_generator import CodeGenerator, ContainsReturnChecker


def backport_syntax() -> None:
    """Patches Triton's code generator, for the whole process."""
    make_range, assign, combine = tl.range.__init__, CodeGenerator.visit_Assign, CodeGenerator.visit_BoolOp
    broadcast = tl.semantic.broadcast_impl_shape

    def field(self: Any, name: str) -> Any:
        """Reads a field of a named tuple that is a `constexpr`."""
        if name not in getattr(vars(self).get("value"), "_fields", ()):
            raise AttributeError(name)
        return tl.constexpr(getattr(self.value, name))

    def unflattened_range(self: Any, *args: Any, flatten: bool = False, **options: Any) -> None:
        make_range(self, *args, **options)

    def combine_in_pairs(self: Any, node: Any) -> Any:
        first, *rest = node.values
        second = rest[0] if len(rest) == 1 else ast.copy_location(ast.BoolOp(node.op, rest), node)
        return combine(self, ast.BoolOp(node.op, [first, second]))

    def broadcast_from_fewer_axes(value: Any, shape: Any, builder: Any) -> Any:
        """Lets a mask have fewer axes than its pointers."""
        while value.type.is_block() and len(value.shape) < len(shape):
            value = tl.semantic.expand_dims(value, 0, builder)
        return broadcast(value, shape, builder)

    def assign_whole_tuples(self: Any, node: Any) -> None:
        """Unpatched, Triton would bind a name to only the first member of a tuple, or refuse it."""
        if isinstance(node, ast.Assign):
            bind(self, node.targets[0], self.visit(node.value))
        else:
            assign(self, node)

    def bind(self: Any, target: Any, value: Any) -> None:
        if isinstance(target, ast.Tuple):
            for part, member in zip(target.elts, value, strict=True):
                bind(self, part, member)
        elif isinstance(value, tuple):
            self.set_value(target.id, value)
        else:
            self.lscope["_value"] = value
            assign(self, ast.Assign([target], ast.copy_location(ast.Name("_value", ast.Load()), target)))
            del self.lscope["_value"]

    tl.target_info = SimpleNamespace(is_cuda=lambda: False, is_hip=lambda: False)  # portable code serves all
    # Triton looks a name up even in a branch that it does not compile.
    tl.extra.cuda = getattr(tl.extra, "cuda", SimpleNamespace())
    tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = None
    tl.constexpr.__getattr__, tl.range.__init__ = field, unflattened_range
    CodeGenerator.visit_BoolOp = combine_in_pairs
    for name, module in sys.modules.items():  # Ascend's has a second such module, over the first
        if name.startswith("triton") and vars(module).get("broadcast_impl_shape") is broadcast:
            vars(module)["broadcast_impl_shape"] = broadcast_from_fewer_axes
    if not hasattr(tl, "tuple"):
        CodeGenerator.visit_Assign = assign_whole_tuples
        # It takes a callee's `return` for the caller's, and then branches in a way that Ascend cannot lower.
        ContainsReturnChecker._visit_function = lambda self, function: False
