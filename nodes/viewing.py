from .. import core, host
from ..core.basics.wording import counted, size_text
from ..host import candidates
from ..host.recipes.formula import describe_recipe
from ..host.recipes.parents import describe_parents
from ..host.recipes.recipe import read_recipe
from . import schema
from .node import Node, Result
from .schema import STATE_DICT, Output


class Inspect(Node):
    TITLE = "Inspect"
    DESCRIPTION = "Shows the family, components, stacks, parameters, dtypes, metadata and tensors. It reads no weights."
    OUTPUT_NODE = True
    INPUTS = {
        "state_dict": schema.state_dict("The model to describe."),
        "keys": schema.keys("The tensors to list; empty lists all."),
    }
    OUTPUTS = (Output("state_dict", STATE_DICT, "The input, unchanged."), Output("text", "STRING", "The description."))

    def run(self, state_dict: core.StateDict, keys: str) -> Result:
        report = core.inspect(state_dict, keys)
        try:
            recipe = read_recipe(state_dict.metadata, state_dict.name) or {}
        except core.WeightloomError as error:
            report.warn(str(error))
        else:
            report.rows[1:1] = [*describe_recipe(recipe.get("nodes")), *describe_parents(recipe)]
        report.insert(1, host.current().verdict(state_dict))
        return report, (state_dict, str(report))


class Compare(Node):
    TITLE = "Compare"
    DESCRIPTION = (
        "Measures how far B is from A: overall, by block, by layer kind and for the worst tensors. It shows "
        "whether a merge did anything, and what fp8 cost."
    )
    OUTPUT_NODE = True
    INPUTS = {
        "state_dict_a": schema.state_dict("The reference. Errors are relative to its size."),
        "state_dict_b": schema.state_dict("The model to measure."),
        "keys": schema.keys("The tensors to compare; empty means all."),
    }
    OUTPUTS = (Output("state_dict", STATE_DICT, "A, unchanged."), Output("text", "STRING", "The comparison."))

    def run(self, state_dict_a: core.StateDict, state_dict_b: core.StateDict, keys: str) -> Result:
        with host.current().progress(self.label) as progress:
            report = core.compare(state_dict_a, state_dict_b, keys, label=self.label, progress=progress).report
        return report, (state_dict_a, str(report))

    def plan(self, state_dict_a: core.StateDict, **_: object) -> Result:
        return core.Report([("Skipped", "comparing reads the weights")]), (state_dict_a, "")


class FindIngredients(Node):
    TITLE = "Find Ingredients"
    DESCRIPTION = (
        "Looks through your other models for those that this one is a merge or a copy of, and gives their shares. "
        "It reads under 2% of each."
    )
    OUTPUT_NODE = True
    INPUTS = {
        "state_dict": schema.state_dict("The model to explain."),
        "among": schema.text("Folders or models to look through, one a line. Empty means all.", multiline=True),
    }
    OUTPUTS = (
        Output("state_dict", STATE_DICT, "The input, unchanged."),
        Output("text", "STRING", "The findings, as JSON."),
    )

    def run(self, state_dict: core.StateDict, among: str) -> Result:
        host.session().watch.include(self.TITLE, among, candidates.state_of)
        with host.current().progress(self.label) as progress:
            found = candidates.search(state_dict, candidates.listed(among), progress)
        return found.report, (state_dict, found.as_json())

    def plan(self, state_dict: core.StateDict, among: str) -> Result:
        return core.Report([("Would look at", counted(len(candidates.listed(among)), "model"))]), (state_dict, "")

    @classmethod
    def IS_CHANGED(cls, **_: object) -> str:
        return host.session().watch.changes(cls.TITLE)


class Hold(Node):
    TITLE = "Hold"
    DESCRIPTION = (
        "Computes the model once and keeps it in RAM, so that the nodes after it can run again without redoing "
        "those before. Merged values stay fp32, at 4 bytes each, unless a Cast comes first."
    )
    INPUTS = {"state_dict": schema.state_dict("The model to compute and keep.")}
    OUTPUTS = (Output("state_dict", STATE_DICT, "The same values, in RAM."),)

    def run(self, state_dict: core.StateDict) -> core.StateDict:
        if (ram := host.current().total_ram()) and _held_bytes(state_dict) > ram:
            raise core.WeightloomError(
                f"Holding {state_dict.name} takes {size_text(_held_bytes(state_dict))} of RAM, and this computer has "
                f"{size_text(ram)}, with its swap file. Put Cast or Quantize before Hold, or leave Hold out."
            )
        with host.current().progress(self.label) as progress:
            return core.hold(state_dict, progress=progress)

    def plan(self, state_dict: core.StateDict) -> Result:
        return core.Report([("Would hold", f"{size_text(_held_bytes(state_dict))} in RAM")]), (state_dict,)


def _held_bytes(state_dict: core.StateDict) -> int:
    return sum(step.nbytes for tensor in state_dict.tensors.values() for step in tensor.data_steps.values())
