"""The editor's own format, turned into the API format as the editor does it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..core import WeightloomError
from ..core.basics import limits
from ..core.basics.json_text import Json
from ..host.links import PRIMITIVES, Graph
from ..nodes import NODE_CLASS_MAPPINGS
from .api_format import GET

_MUTED, _BYPASSED = 2, 4
_SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS = "-10", "-20"
_SET = "SetNode"
_VIRTUAL = ("Reroute", "PrimitiveNode", "Note", "MarkdownNote", _SET)
_TYPE_CHARACTERS = 200
_NOTHING = object()  # no link, and no value but the widget's own


@dataclass
class _WorkLimit:
    """A limit on the work of converting, since subgraphs and reroutes let a small file ask for any amount."""

    where: object
    steps: int = 0

    def spend(self, steps: int) -> None:
        self.steps += steps
        limits.enforce(self.steps, limits.GRAPH_STEPS, "sockets and links to follow", self.where)


@dataclass
class _Scope:
    """The root graph, or one instance of a subgraph."""

    definition: Json
    work: _WorkLimit
    prefix: str = ""
    outer: "tuple[_Scope, Json] | None" = None  # and the instance's node there
    inner: "dict[str, _Scope]" = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.work.spend(sum(len(self.definition.get(part) or ()) for part in ("nodes", "links", "inputs")))
        self.nodes = {_id(node["id"]): node for node in self.definition["nodes"]}
        for node in self.nodes.values():
            self.work.spend(len(node.get("inputs") or ()) + len(node.get("widgets_values_named") or ()))
        names = ("id", "origin_id", "origin_slot", "target_id", "target_slot")
        links = (
            dict(zip(names, it, strict=False)) if isinstance(it, list) else it
            for it in self.definition.get("links") or ()
        )
        self.links = {link["id"]: link for link in links if link}

    @cached_property
    def output_links(self) -> dict[int, Json]:
        """The link that ends at each of the subgraph's outputs."""
        ends = [link for link in self.links.values() if _id(link["target_id"]) == _SUBGRAPH_OUTPUTS]
        return {_whole(link["target_slot"]): link for link in reversed(ends)}

    @cached_property
    def sets(self) -> dict[str, list[Json]]:
        """KJNodes' Set nodes, by their names. Muting one does not hide it from a Get."""
        found: dict[str, list[Json]] = {}
        for node in self.nodes.values():
            if node["type"] == _SET and (name := _name(node)):
                found.setdefault(name, []).append(node)
        return found

    @cached_property
    def proxied_values(self) -> dict[str, Json]:
        """The values of the widgets that an instance proxies, by inner node id. A subgraph's input has the id -1."""
        instance = self.outer[1] if self.outer else {}
        proxies = (instance.get("properties") or {}).get("proxyWidgets") or ()
        self.work.spend(len(proxies))
        values: dict[str, Json] = {_id(proxy[0]): {} for proxy in proxies}
        for proxy, value in zip(proxies, instance.get("widgets_values") or (), strict=False):
            if value is not None:
                values[_id(proxy[0])][proxy[1]] = value
        return values

    @cached_property
    def promoted_values(self) -> Json:
        """Widget values that a subgraph's instance holds for the nodes inside."""
        assert self.outer
        instance = self.outer[1]
        if self.proxied_values:
            return self.proxied_values.get("-1", {})
        linked = {it.get("link") for node in self.nodes.values() for it in node.get("inputs") or () if "widget" in it}
        self.work.spend(sum(len(it.get("linkIds") or ()) for it in self.definition["inputs"]))
        names = [it["name"] for it in self.definition["inputs"] if linked.intersection(it.get("linkIds") or ())]
        return dict(zip(names, instance.get("widgets_values") or (), strict=False))


def to_api_format(workflow: Json, where: object) -> Graph:
    try:
        subgraphs = {it["id"]: it for it in (workflow.get("definitions") or {}).get("subgraphs", ())}
        graph: Graph = {}
        for scope in _scopes(workflow, subgraphs, where):
            for node_id, node in scope.nodes.items():
                if not _is_active(node) or node["type"] in _VIRTUAL or node_id in scope.inner:
                    continue
                if node["type"] != GET:
                    graph[scope.prefix + node_id] = _converted(scope, node)
                elif len(sets := _sets_for(scope, node)) != 1:  # it stops the run only if it leads to an output
                    inputs = {"name": _name(node), "sets": len(sets)}
                    graph[scope.prefix + node_id] = {"class_type": GET, "inputs": inputs}
        return graph
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise WeightloomError(
            f"{where} is not a workflow as ComfyUI saves them ({type(error).__name__}: {str(error)[:80]}). "
            "Open it in ComfyUI and save it again."
        ) from None


def _scopes(workflow: Json, subgraphs: dict[str, Json], where: object) -> list[_Scope]:
    scopes, count = [_Scope(workflow, _WorkLimit(where))], 0
    for scope in scopes:
        count += len(scope.nodes) + len(scope.links) // 8
        limits.enforce(count, limits.GRAPH_NODES, "nodes", where)
        limits.enforce(scope.prefix.count(":"), limits.NESTING, "levels of subgraphs", where)
        for node_id, node in scope.nodes.items():
            if node["type"] in subgraphs and _is_active(node):
                prefix = _id(f"{scope.prefix}{node_id}:")
                scope.inner[node_id] = _Scope(subgraphs[node["type"]], scope.work, prefix, (scope, node))
                scopes.append(scope.inner[node_id])
                limits.enforce(count + len(scopes) * len(scopes[-1].nodes) // 2, 4 * limits.GRAPH_NODES, "nodes", where)
    return scopes


def _id(value: Any) -> str:
    if not isinstance(value, str | int | float) or len(str(value)) > limits.NODE_ID_LENGTH:
        raise ValueError("a node's id is no number or short text")
    return str(_whole(value) if isinstance(value, float) else value)


def _whole(value: Any) -> int:
    """A value as an int. Other programs write 2 as 2.0 or "2"."""
    if not float(value).is_integer():
        raise ValueError(f"{value} is no whole number")
    return int(float(value))


def _mode(node: Json) -> int:
    return _whole(node.get("mode") or 0)


def _is_active(node: Json) -> bool:
    return _mode(node) not in (_MUTED, _BYPASSED)


def _converted(scope: _Scope, node: Json) -> Json:
    inputs = _widget_values(node)
    inputs |= {name: it for name, it in scope.proxied_values.get(_id(node["id"]), {}).items() if name in inputs}
    for socket in node.get("inputs") or ():
        if (value := _follow(scope, socket)) is not _NOTHING:
            if not isinstance(socket["name"], str):
                raise ValueError(f"an input of node {node['id']} has a name that is not text")
            inputs[socket["name"]] = value
    meta = {"_meta": {"title": node["title"]}} if "title" in node else {}
    return {"class_type": node["type"], "inputs": inputs, **meta}


def _widget_values(node: Json) -> Json:
    """A node's widget values, read by position as the editor does: `widgets_values_named` may be stale."""
    if ours := NODE_CLASS_MAPPINGS.get(node["type"]):
        names = list(ours.widgets())
    else:
        names = ["value"] if node["type"] in PRIMITIVES else list(map(str, node.get("widgets_values_named") or ()))
    values = node.get("widgets_values")
    return dict(zip(names, values, strict=False)) if isinstance(values, list) else {}


def _follow(scope: _Scope, socket: Json) -> Any:
    """Follow an input through reroutes, bypassed nodes and subgraphs, to a link or a promoted widget's value."""
    kind, link, value = socket.get("type"), scope.links.get(socket.get("link")), _NOTHING
    for _ in range(limits.GRAPH_NODES):
        if link is None:
            return value
        scope.work.spend(1)
        origin, slot = _id(link["origin_id"]), _whole(link["origin_slot"])
        if origin == _SUBGRAPH_INPUTS and scope.outer:
            name = scope.definition["inputs"][slot]["name"]
            value = scope.promoted_values.get(name, value)
            scope, instance = scope.outer
            scope.work.spend(len(instance.get("inputs", ())))
            link_ids = (it.get("link") for it in instance.get("inputs", ()) if it["name"] == name)
            link = scope.links.get(next(link_ids, None))
            continue
        node = scope.nodes.get(origin)
        if node is None or _mode(node) == _MUTED:
            return value
        if node["type"] == "PrimitiveNode":  # the editor copies its value into the target before a run
            return next(iter(node.get("widgets_values") or ()), value)
        if node["type"] == GET and _is_active(node) and len(sets := _sets_for(scope, node)) == 1:
            scope, node = sets[0]
        if node["type"] in ("Reroute", _SET):
            link = scope.links.get(next(iter(node.get("inputs") or [{}])).get("link"))
        elif _mode(node) == _BYPASSED:
            scope.work.spend(len(node.get("inputs") or ()))
            link = scope.links.get(_bypass(node, slot, kind).get("link"))
        elif origin in scope.inner:
            scope = scope.inner[origin]
            link = scope.output_links.get(slot)
        else:
            return [scope.prefix + origin, slot]
    raise ValueError("its links form a loop")


def _name(set_or_get: Json) -> str:
    return str(next(iter(set_or_get.get("widgets_values") or ()), ""))


def _sets_for(scope: _Scope, get: Json) -> list[tuple[_Scope, Json]]:
    """A Get's Sets, as KJNodes finds them: the first of that name in its graph, or else all in the outer graphs."""
    name = _name(get)
    found = [(scope, it) for it in scope.sets.get(name, [])[:1]]
    if found:
        return found
    while scope.outer:
        scope = scope.outer[0]
        scope.work.spend(1)
        found += [(scope, it) for it in scope.sets.get(name, [])[:2]]
    return found


def _bypass(node: Json, slot: int, kind: Any) -> Json:
    """The input opposite the output if its type fits, or else the first that does."""
    sockets: list[Json] = node.get("inputs") or []
    wanted = _types(kind) | {"*"}
    fitting = (it for it in (*sockets[slot : slot + 1], *sockets) if kind == "*" or wanted & _types(it.get("type")))
    return next(fitting, {})


def _types(kind: Any) -> set[str]:
    """The types that a socket takes. Older drop-downs give their list of choices instead."""
    return set(kind[:_TYPE_CHARACTERS].split(",")) if isinstance(kind, str) else {"COMBO"}
