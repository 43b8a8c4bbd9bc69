"""Edits a method's syntax tree and builds a new function from it.

The new function has the stock one's globals, decorators, signature, file and line numbers. Whatever
the edits call reaches it through its closure, so the model's module is not touched.
"""

import ast
import inspect
import pickle
import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from itertools import pairwise
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .bindings import nested_code


class SourceUnavailableError(Exception):
    """The method cannot be edited. The message completes "its forward ..." in the report."""


def walk(root: ast.AST) -> list[Any]:
    """The same nodes as `ast.walk`, in the same order, but faster."""
    nodes = [root]
    for node in nodes:
        for field in node._fields:
            value = getattr(node, field, None)
            if isinstance(value, ast.AST):
                nodes.append(value)
            elif isinstance(value, list):
                nodes += [item for item in value if isinstance(item, ast.AST)]
    return nodes


def load(name: str) -> ast.Name:
    """An expression that reads the variable."""
    return ast.Name(name, ast.Load())


def assigned_name(statement: ast.AST) -> str | None:
    """`name`, for a statement `name = ...`."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _named(nodes: list[Any], name: str, context: type[ast.expr_context]) -> list[ast.Name]:
    return [
        n for n in nodes if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, context)
    ]


def mentions(
    root: ast.AST, name: str, context: type[ast.expr_context] = ast.expr_context
) -> list[ast.Name]:
    """The uses of a variable under a node. `ast.Load` selects reads, and `ast.Store` writes."""
    return _named(walk(root), name, context)


def _compile(tree: ast.FunctionDef, free: Iterable[str], like: CodeType) -> CodeType:
    """Compiles the function inside another one, so that the `free` names become its closure."""
    outer: Any = ast.parse(f"def outer({', '.join(free)}): pass")
    outer.body[0].body = [tree]
    code = compile(ast.fix_missing_locations(outer), like.co_filename, "exec", dont_inherit=True)
    for name in ("outer", tree.name):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code


def _fingerprint(code: CodeType) -> tuple[Any, ...]:
    """Enough of a code object to notice that its source file has changed since the import."""
    numbers = {c for c in code.co_consts if isinstance(c, (int, float))}
    return set(code.co_names), set(code.co_varnames), set(code.co_freevars), numbers


@cache
def _pickled_tree(function: FunctionType) -> bytes:
    """The syntax tree as a pickle, which is many times faster to load than a tree is to copy."""
    try:
        lines, first = inspect.getsourcelines(function)
        tree = ast.parse(textwrap.dedent("".join(lines))).body[0]
    except (OSError, SyntaxError) as error:
        raise SourceUnavailableError("has no source to read") from error
    if not isinstance(tree, ast.FunctionDef) or not tree.args.args:
        raise SourceUnavailableError("is not a plain method")
    ast.increment_lineno(tree, first - 1)
    # Decorators and defaults are taken from the live function instead.
    tree.decorator_list, tree.returns, tree.args.defaults = [], None, []
    tree.args.kw_defaults = [None] * len(tree.args.kwonlyargs)
    for node in ast.walk(tree.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    code = function.__code__
    if _fingerprint(_compile(tree, code.co_freevars, code)) != _fingerprint(code):
        raise SourceUnavailableError("differs from its source")
    return pickle.dumps(tree)


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False


def _decorated_chain(function: Any) -> list[FunctionType]:
    """The functions from the outermost decorator's wrapper down to the method itself."""
    chain = [function]
    while isinstance(chain[-1], FunctionType) and hasattr(chain[-1], "__wrapped__"):
        inner = chain[-1].__wrapped__
        if not any(_holds(cell, inner) for cell in chain[-1].__closure__ or ()):
            raise SourceUnavailableError("has a decorator that cannot be applied again")
        chain.append(inner)
    if not isinstance(chain[-1], FunctionType):
        raise SourceUnavailableError("is not a plain method")
    return chain


def _copy(function: FunctionType, code: CodeType, closure: Iterable[CellType]) -> FunctionType:
    new = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(closure))
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__"):
        setattr(new, name, getattr(function, name))
    new.__kwdefaults__ = function.__kwdefaults__
    vars(new).update(vars(function))
    return new


class Method:
    """One module's own copy of a method's syntax tree.

    Rules search the tree many times, so the list of its nodes is kept between edits. Change the
    tree only through this class's methods, which drop that list.
    """

    def __init__(self, function: Any, module: nn.Module) -> None:
        self._chain = _decorated_chain(function)
        self.function, self.module = self._chain[-1], module
        self.tree: ast.FunctionDef = pickle.loads(_pickled_tree(self.function))
        self.self_name = self.tree.args.args[0].arg
        self.parameters = {arg.arg for arg in (*self.tree.args.args, *self.tree.args.kwonlyargs)}
        self.kwargs_name = self.tree.args.kwarg and self.tree.args.kwarg.arg
        # The values that the edits refer to, by the name of their closure variable.
        self._bound: dict[str, Hashable] = {}
        self._added_parameters: list[str] = []
        self._walked: list[Any] | None = None

    @property
    def edited(self) -> bool:
        return bool(self._bound)

    @property
    def decorators(self) -> list[FunctionType]:
        return self._chain[:-1]

    @property
    def names(self) -> set[str]:
        """The globals and attributes that the stock code names, in its lambdas too."""
        return {name for code in nested_code(self.function.__code__) for name in code.co_names}

    def key(self) -> Hashable:
        """Equal for two copies of one method if they were edited in the same way."""
        return ast.dump(self.tree), tuple(self._bound.values())

    def resolve(self, node: ast.expr) -> Any:
        """The value of a dotted name that starts at `self` or at a global; else None."""
        if isinstance(node, ast.Attribute):
            owner = self.resolve(node.value)
            if isinstance(owner, nn.Module) and is_parametrized(owner, node.attr):
                # Reading it would take a step of a spectral norm. No rule matches this stand-in.
                return torch.empty(())
            return None if owner is None else getattr(owner, node.attr, None)
        if not isinstance(node, ast.Name):
            return None
        if node.id == self.self_name:
            return self.module
        code = self.function.__code__
        is_global = node.id not in (*code.co_varnames, *code.co_freevars, *code.co_cellvars)
        return self.function.__globals__.get(node.id) if is_global else None

    def constant(self, value: Hashable) -> ast.Name:
        """An expression whose value is this object, which is put in the function's closure."""
        name = f"_liger_{len(self._bound)}"
        self._bound[name] = value
        return load(name)

    def constant_of(self, node: ast.expr) -> Any:
        """The object that `constant` made this expression for; else None."""
        return self._bound.get(node.id) if isinstance(node, ast.Name) else None

    def call(
        self, helper: Callable[..., Any], *args: ast.expr, keywords: Iterable[ast.keyword] = ()
    ) -> ast.Call:
        return ast.Call(self.constant(helper), list(args), list(keywords))

    def replace(self, old: ast.AST, new: ast.AST) -> None:
        """Puts `new` in the place of `old`, which it may contain."""
        for parent in self._all_nodes():
            for field in parent._fields:
                value = getattr(parent, field, None)
                if value is old:
                    setattr(parent, field, ast.copy_location(new, old))
                elif isinstance(value, list) and old in value:
                    value[value.index(old)] = ast.copy_location(new, old)
        self._walked = None

    def insert(self, index: int, source: str) -> None:
        """Puts a statement at that place in the body, with the line number of its neighbour."""
        body = self.tree.body
        line = body[min(index, len(body) - 1)].lineno
        body.insert(index, ast.increment_lineno(ast.parse(source).body[0], line - 1))
        self._walked = None

    def insert_before(self, statement: ast.stmt, new: ast.stmt) -> None:
        block = next(block for block in self.blocks() if statement in block)
        block.insert(block.index(statement), ast.copy_location(new, statement))
        self._walked = None

    def add_keyword(self, call: ast.Call, keyword: ast.keyword) -> None:
        call.keywords.append(keyword)
        self._walked = None

    def add_parameter(self, name: str) -> None:
        """Gives the method a keyword-only parameter whose default is None."""
        self.tree.args.kwonlyargs.append(ast.arg(name))
        self.tree.args.kw_defaults.append(None)
        self._added_parameters.append(name)
        self._walked = None

    def _all_nodes(self) -> list[Any]:
        if self._walked is None:
            self._walked = walk(self.tree)
        return self._walked

    def nodes(self, kind: type[Any]) -> list[Any]:
        return [node for node in self._all_nodes() if isinstance(node, kind)]

    def mentions(
        self, name: str, context: type[ast.expr_context] = ast.expr_context
    ) -> list[ast.Name]:
        """The uses of a variable in the whole method."""
        return _named(self._all_nodes(), name, context)

    def values_assigned_to(self, name: str) -> list[ast.expr]:
        """The right-hand side of each statement `name = ...`."""
        return [s.value for s in self.nodes(ast.Assign) if assigned_name(s) == name]

    def blocks(self) -> Iterator[list[ast.stmt]]:
        """Every list of statements."""
        for node in self._all_nodes():
            for field in ("body", "orelse"):
                if isinstance(block := getattr(node, field, None), list):
                    yield block

    def build(self) -> FunctionType:
        """Compiles the edited tree, and puts copies of the stock decorators' wrappers round it."""
        stock = self.function.__code__
        cells = dict(zip(stock.co_freevars, self.function.__closure__ or (), strict=True))
        cells |= {name: CellType(value) for name, value in self._bound.items()}
        code = _compile(self.tree, cells, stock)
        built = _copy(self.function, code, (cells[name] for name in code.co_freevars))
        added = dict.fromkeys(self._added_parameters)
        built.__kwdefaults__ = {**(built.__kwdefaults__ or {}), **added} or None
        for wrapper, inner in reversed(list(pairwise(self._chain))):
            closure = [
                CellType(built) if _holds(c, inner) else c for c in wrapper.__closure__ or ()
            ]
            built, wrapped = _copy(wrapper, wrapper.__code__, closure), built
            vars(built)["__wrapped__"] = wrapped
        return built
