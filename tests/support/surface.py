"""All that workflows and programs can depend on, as JSON."""

import inspect

from weightloom import core
from weightloom.cli.parser import build_parser
from weightloom.nodes import NODE_CLASS_MAPPINGS


def surface():
    return {"nodes": _nodes(), "commands": _commands(), "functions": _functions()}


def _nodes():
    def described(name, spec):
        kind = (
            {"type": spec.type}
            if isinstance(spec.type, str)
            else {"choices": [] if callable(spec.type) else list(spec.type)}
        )
        bounds = {bound: spec.options[bound] for bound in ("min", "max") if bound in spec.options}
        return {"name": name, **kind, "default": spec.default, "required": spec.is_required, **bounds}

    return {
        node_id: {
            "sockets": [described(*item) for item in node.INPUTS.items() if not item[1].is_widget],
            "widgets": [described(*item) for item in node.INPUTS.items() if item[1].is_widget],
            "outputs": [{"name": output.name, "type": output.type} for output in node.OUTPUTS],
        }
        for node_id, node in NODE_CLASS_MAPPINGS.items()
    }


def _commands():
    def described(action):
        default = action.default if isinstance(action.default, str | bool) else None
        return {
            "name": (action.option_strings or [action.dest])[0],
            "choices": list(action.choices or ()),
            "default": default,
            "required": action.required,
        }

    def commands(parser, before=""):
        for name, inner in parser._subparsers._group_actions[0].choices.items():
            yield from commands(inner, f"{name} ") if inner._subparsers else [(before + name, inner)]

    return {name: {"flags": [described(it) for it in parser._actions[1:]]} for name, parser in commands(build_parser())}


def _functions():
    def described(parameter):
        is_required = parameter.default is parameter.empty
        return {
            "name": parameter.name,
            "default": None if is_required else repr(parameter.default),
            "required": is_required,
        }

    def signature(member):
        parameters = [] if member is core.WeightloomError else inspect.signature(member).parameters.values()
        return {
            "positional": [described(it) for it in parameters if it.kind is not it.KEYWORD_ONLY],
            "flags": [described(it) for it in parameters if it.kind is it.KEYWORD_ONLY],
        }

    return {name: signature(getattr(core, name)) for name in core.__all__}
