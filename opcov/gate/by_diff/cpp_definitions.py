"""A C++ file as its definitions and their tokens. Comments and layout count for nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

_PARSER = Parser(Language(tree_sitter_cpp.language()))
# Nodes that only hold others.
_SCOPES = (
    *("translation_unit", "namespace_definition", "declaration_list", "linkage_specification"),
    *("preproc_if", "preproc_ifdef", "preproc_else", "preproc_elif", "ERROR"),
)
_TYPES = ("class_specifier", "struct_specifier", "enum_specifier", "union_specifier")
_NAMES = ("identifier", "qualified_identifier", "type_identifier", "operator_name")


@dataclass(frozen=True)
class Definition:
    file: str
    first: int
    last: int
    # The class that it belongs to, if any, and its own name.
    owner: str
    name: str
    words: tuple[str, ...]


def parse(file: str, content: bytes) -> tuple[list[Definition], list[str]]:
    """What stands outside any class and has a body or a value, and the tokens of all the rest."""
    definitions, rest = [], list[str]()
    for node in _top_level(_PARSER.parse(content).root_node):
        if (named := _name_of(node)) is None:
            rest += _tokens(node)
            continue
        *owners, name = "".join(_tokens(named)).split("::")
        first, last = node.start_point.row + 1, node.end_point.row + 1
        owner, words = owners[-1] if owners else "", tuple(_tokens(node))
        definitions.append(Definition(file, first, last, owner, name, words))
    return definitions, rest


def _top_level(node: Node) -> Iterator[Node]:
    if node.type in _SCOPES and node.children:
        for child in node.children:
            yield from _top_level(child)
    else:
        yield node


def _name_of(node: Node) -> Node | None:
    if node.type == "template_declaration":
        return _name_of(node.named_children[-1])
    if node.type in _TYPES:
        return node.child_by_field_name("name") if node.child_by_field_name("body") else None
    inner = node.child_by_field_name("declarator")
    if inner is None or (node.type != "function_definition" and inner.type != "init_declarator"):
        return None
    while inner.type not in _NAMES and inner.named_children:
        inner = inner.child_by_field_name("declarator") or inner.named_children[0]
    return inner


def _tokens(node: Node) -> Iterator[str]:
    pending = [node]
    while pending:
        each = pending.pop()
        pending += reversed(each.children)
        if not each.children and each.type != "comment":
            # The body of a macro is one token.
            yield from (each.text or b"").decode(errors="replace").split()
