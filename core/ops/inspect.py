from collections import Counter

from ..basics.report import Report
from ..basics.wording import counted, ranges_text, size_text, some
from ..model.lora_outline import outline_of
from ..model.selector import select_keys
from ..model.state_dict import StateDict
from ..model.summary import summary
from .loras.describe import describe_lora


def inspect(state_dict: StateDict, keys: str = "") -> Report:
    """Describe a state dict from its headers. `keys` narrows the list of tensors."""
    tensors = state_dict.tensors
    report = Report([("Name", state_dict.name)])
    report.extend(summary(state_dict))
    if state_dict.anatomy.of_kind("lora"):
        describe_lora(state_dict, report)
        outline = outline_of(state_dict)
        for stack in dict.fromkeys(block.stack for block in outline.anatomy.blocks):
            if changed := [block for block, keys in stack.blocks.items() if outline.lora_keys.keys() & keys]:
                report.add("Stack", f"{stack.bare_name}: {counted(len(changed), 'block')} ({ranges_text(changed)})")
    else:
        for stack in state_dict.anatomy.stacks:
            report.add("Stack", f"{stack.name}: {counted(stack.depth, 'block')} ({ranges_text(stack.blocks)})")
    sizes: Counter[str] = Counter()
    counts = Counter(tensor.encoding for tensor in tensors.values())
    for tensor in tensors.values():
        sizes[tensor.encoding] += tensor.nbytes
    for encoding, nbytes in sizes.most_common():
        report.add("Stored as", f"{encoding}: {size_text(nbytes)} in {counted(counts[encoding], 'tensor')}")
    report.view["metadata"] = sorted(state_dict.metadata.items())
    for name, value in report.view["metadata"]:
        is_graph = name in ("prompt", "workflow", "weightloom")  # no text for people; the editor shows these too
        text = f"a graph, {size_text(len(value))}" if is_graph else " ".join(value.split())
        report.add("Metadata", f"{name} = {text}")
    if state_dict.side_files:
        report.add("Side files", some(state_dict.side_files, 8))

    listed = select_keys(state_dict, keys)
    if keys.strip():
        report.add("Selected", f"{counted(len(listed), 'tensor')}, {size_text(sum(tensors[k].nbytes for k in listed))}")
    width = min(max(map(len, listed)), 80)
    report.detail = [f"{key:<{width}}  {tensors[key].encoding}  {tensors[key].shape_text}" for key in listed]
    report.view["tensors"] = [[k, tensors[k].encoding, tensors[k].shape_text, tensors[k].nbytes] for k in listed]
    parts: Counter[tuple[str, str]] = Counter()
    for key, tensor in tensors.items():
        parts[state_dict.anatomy.component_of[key].kind, tensor.encoding] += tensor.nbytes
    report.view["sizes"] = [[kind, encoding, nbytes] for (kind, encoding), nbytes in sorted(parts.items())]
    return report
