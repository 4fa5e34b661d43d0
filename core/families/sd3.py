from .family import Family, InComfy
from .stack_facts import StackFacts

_SD3 = Family(
    "sd3",
    "SD3",
    ("^joint_blocks.N.context_block",),
    stacks=(StackFacts("*", fixed="ComfyUI derives its depth from its width"),),
    checkpoint_prefixes={"vae": "first_stage_model."},
)
FAMILIES = (_SD3, _SD3.in_diffusers(InComfy.CONVERTS, "^pos_embed.proj", "^transformer_blocks.N.attn.add_q_proj"))
