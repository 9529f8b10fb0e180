"""Finds the package's messages in its source, with the flags and keywords that they name."""

import ast
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import typer

import ebmjax as ebm
from ebmjax.cli import app
from ebmjax.cli.flags import as_flags
from ebmjax.keywords import Keyword

ROOT = Path(ebm.__file__).parent


def commands(group):
    """The group and all the commands under it."""
    return [group, *(command for child in getattr(group, "commands", {}).values() for command in commands(child))]


COMMANDS = commands(typer.main.get_command(app))
FLAGS = {flag for command in COMMANDS for option in command.params for flag in (*option.opts, *option.secondary_opts)}


class Message(NamedTuple):
    """The strings of one statement, and of the variables that it takes sentences or keywords from."""

    place: str
    text: str
    names_a_flag: bool


def flags_in(text):
    return re.findall(r"(?<![^\s(`])--[a-z][a-z0-9-]*[a-z0-9]", text)


def python_keywords(output):
    """Where the command's output spells one of its own flags as a keyword, without saying that it is Python's."""
    names = "|".join(flag[2:].replace("-", "_") for flag in FLAGS if flag.startswith("--"))
    sentences = [line for line in output.splitlines() if line.startswith(("Note:", "Error:"))]
    return re.findall(rf"(?<![\w-])(?:{names}|y|model_options)=(?!.*\(in Python\))", "\n".join(sentences))


def keyword_has_flag(call):
    """True if some command has a flag for this call of `Keyword`. A name that is computed is taken to have one."""
    if not isinstance(call.args[0], ast.Constant):
        return True
    name = call.args[0].value
    keyword = Keyword.call(name) if isinstance(call.func, ast.Attribute) else Keyword(name)
    return name == "model_options" or any(as_flags(keyword, command) for command in COMMANDS)


def parts(statement):
    """The nodes of a statement, without any docstring, the help of flags, or the statements within it."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return
    nodes = list(ast.iter_child_nodes(statement))
    while nodes:
        node = nodes.pop(0)
        is_help = isinstance(node, ast.Call) and re.search(
            r"(?i)option$|argument$|_flag$|typer$", ast.unparse(node.func)
        )
        if not is_help and not isinstance(node, ast.stmt):
            yield node
            nodes[:0] = ast.iter_child_nodes(node)


def in_file(path):
    statements = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.stmt)]
    by_line = {}
    last_assigned = {}
    used = set()
    for statement in sorted(statements, key=lambda statement: statement.lineno):
        nodes = list(parts(statement))
        text = " ".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
        calls = [(ast.unparse(node.func), node) for node in nodes if isinstance(node, ast.Call) and node.args]
        has_keyword = any(
            name == "na_hint" or (name in ("Keyword", "Keyword.call") and keyword_has_flag(call))
            for name, call in calls
        )
        is_sentence = any(isinstance(node, ast.Constant) and str(node.value).count(" ") > 3 for node in nodes)
        names_a_flag = has_keyword or (is_sentence and bool(flags_in(text)))
        if names_a_flag or is_sentence or any(name in ("Note", "Remedy") for name, _ in calls):
            for node in nodes:
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in last_assigned:
                    source = by_line[last_assigned[node.id]]
                    used.add(source)
                    text += " " + source.text
                    names_a_flag |= source.names_a_flag
            for node in nodes:
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    last_assigned[node.id] = statement.lineno
        by_line[statement.lineno] = Message(f"{path.relative_to(ROOT)}:{statement.lineno}", text, names_a_flag)
    return [message for message in by_line.values() if message not in used and " " in message.text]


@cache
def in_package():
    return [message for path in sorted(ROOT.rglob("*.py")) for message in in_file(path)]
