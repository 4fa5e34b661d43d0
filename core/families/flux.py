from .family import BlockList, Family, InComfy
from .spellings import flux
from .stack_facts import StackFacts

_ENTRY = ("img_in.", "txt_in.", "time_in.", "vector_in.", "guidance_in.")
_LISTS = (
    BlockList(
        "CLIP, T5, IN, the double and single blocks, OUT", 57, ("clip", "t5", _ENTRY, slice(None), ("final_layer.",))
    ),
)
_FLUX = Family(
    "flux",
    "Flux",
    ("^double_blocks.N.img_attn", "^img_in"),
    spelling=flux.SPELLING,
    norm_leaf="scale",
    checkpoint_prefixes={
        "vae": "vae.",
        "clip": "text_encoders.clip_l.transformer.",
        "t5": "text_encoders.t5xxl.transformer.",
    },
    block_lists=_LISTS,
)
FAMILIES = (
    _FLUX,
    _FLUX.in_diffusers(
        InComfy.CONVERTS,
        "^x_embedder.weight",
        "^context_embedder",
        "^transformer_blocks.N.attn.add_q_proj",
        "^time_text_embed",
    ),
    Family("flux2", "Flux.2", ("^double_stream_modulation_img", "^img_in"), wins_over=("flux",), norm_leaf="scale"),
    Family(
        "chroma",
        "Chroma",
        ("^distilled_guidance_layer",),
        wins_over=("flux",),
        stacks=(StackFacts("*", fixed="its modulation comes from one network, addressed by block number"),),
        spared=("distilled_guidance_layer", "nerf_blocks"),
        norm_leaf="scale",
        block_lists=_LISTS,
    ),
)
