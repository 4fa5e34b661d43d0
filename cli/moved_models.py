"""Running a recipe or a workflow where its models have other names."""

from ..core import WeightloomError
from ..core.basics.wording import counted
from ..core.engine import Progress
from ..graphs.api_format import output_nodes
from ..graphs.files import Workflow
from ..host import catalogue
from ..host.links import Graph, ancestry
from ..host.recipes.recipe import RECIPE
from ..host.recipes.record import Record, discrepancies, mended_texts
from .command_graph import note


def use_recorded_models(workflow: Workflow, as_saved: Graph, progress: Progress) -> None:
    """Point the graph at the models that were renamed. Warn of those that differ, and stop if any are missing."""
    graph, is_recipe = workflow.graph, workflow.recipe is not None
    record = Record(workflow.recipe or (workflow.drawing or {}).get(RECIPE), progress)
    needed = {it: graph[it] for it in ancestry(graph, output_nodes(graph))}
    found = list(discrepancies(record, as_saved, needed, is_recipe))
    for it in {(it.mention.typed, it.recorded_as): it for it in found}.values():
        if it.found:
            cause = "is not here" if it.is_missing else "differs from the recorded file"
            note(f"{it.mention.typed} {cause}. {it.found} has that file's tensors, and is used.")
        elif not it.is_missing:
            note(it.warning("this recipe" if is_recipe else "this workflow"))
    for (node_id, name), text in mended_texts(graph, found).items():
        graph[node_id]["inputs"][name] = text
    missing = {it.mention.typed: it.mention for it in found if it.is_missing and not it.found}
    if len(missing) > 1:  # a lone one gets its node's own message
        names = " ".join(f"{name} (node {it.reader}).{catalogue.hint_for(name)}" for name, it in missing.items())
        raise WeightloomError(
            f"{counted(len(missing), 'model')} are not in the model folders: {names} Put them there, name other "
            "folders with --models, or pick other files with --set."
        )
