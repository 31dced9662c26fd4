"""Ending a script's loops early, so that it still reaches what comes after them."""

import ast
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

# A loop ends after so many rounds in a row that took a step and made no new kind of call, and
# after one such round when it is entered again.
QUIET_ROUNDS = 2
T = TypeVar("T")


@dataclass
class Watch:
    # The steps taken and the kinds of call made so far.
    progress: Callable[[], tuple[int, int]]
    # The lines of the loops that were ended.
    ended: dict[int, None] = field(default_factory=dict)


# Empty in any process but the one that records, such as one that runs a part of the script live.
watches: list[Watch] = []


def rounds(items: Iterable[T], line: int) -> Iterator[T]:
    quiet = 0
    for item in items:
        if quiet and (quiet >= QUIET_ROUNDS or line in watches[0].ended):
            watches[0].ended[line] = None
            return
        before = watches[0].progress() if watches else (0, 0)
        yield item
        after = watches[0].progress() if watches else (0, 0)
        quiet = quiet + 1 if after[0] > before[0] and after[1] == before[1] else 0


def while_rounds(line: int) -> Iterator[None]:
    return rounds(itertools.repeat(None), line)


# What the rewritten script finds among its globals.
HELPERS = {"_opcov_rounds": rounds, "_opcov_while": while_rounds}


class Rewriter(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        # A model's own loops take no steps, and compilers are to see them as they are.
        return node if node.name == "forward" else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        node.iter = _call("_opcov_rounds", node.iter, ast.Constant(node.lineno))
        return self.generic_visit(node)

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        if node.orelse:
            return node
        leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        forever = _call("_opcov_while", ast.Constant(node.lineno))
        loop = ast.For(ast.Name("_opcov_round", ast.Store()), forever, [leave, *node.body], [])
        return ast.copy_location(loop, node)


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
