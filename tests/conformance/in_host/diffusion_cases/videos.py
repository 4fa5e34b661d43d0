"""Transformers that make video, and the image models of the same builds."""

from .case import NORM_SCALES, Case, fused, renamed

# fmt: off
WAN_1B = {"dim": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 30}
WAN_5B = {"dim": 3072, "ffn_dim": 14336, "num_heads": 24, "num_layers": 30}
WAN_14B = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40}
MUSIC_IN_PROJ = fused(r"^(music_encoder\..*\.self_attn)\.[qkv]_proj\.", r"\1.in_proj_")

TENCENT_NAMES = renamed(
    (r"_attn\.norm\.(q|k)(uery|ey)_norm", r"_attn_\1_norm"), (r"\.norm\.(q|k)(uery|ey)_norm", r".\1_norm"),
    (r"_attn\.(qkv|proj)\.", r"_attn_\1."), (r"(_mod|\.modulation)\.lin\.", r"\1.linear."),
    (r"mlp\.0\.", "mlp.fc1."), (r"mlp\.2\.", "mlp.fc2."),
    (r"c_embedder\.in_layer", "c_embedder.linear_1"), (r"c_embedder\.out_layer", "c_embedder.linear_2"),
    (r"(t_embedder|time_in|time_r_in|guidance_in)\.in_layer", r"\1.mlp.0"),
    (r"(t_embedder|time_in|time_r_in|guidance_in)\.out_layer", r"\1.mlp.2"),
)
LTX_23 = {
    "cross_attention_adaln": True, "apply_gated_attention": True, "caption_proj_before_connector": True,
    "connector_num_layers": 8, "connector_num_attention_heads": 32, "connector_apply_gated_attention": True,
    "audio_connector_attention_head_dim": 64,
}
COG_5B = {"num_attention_heads": 48, "num_layers": 42, "use_rotary_positional_embeddings": True}


def hunyuan(width, channels, patch, text, double, single):
    """`channels` has the numbers that go in and come out."""
    marks = {
        "txt_in.individual_token_refiner.blocks.0.norm1.weight": (), "txt_in.input_embedder.weight": (width, text),
        "img_in.proj.weight": (width, channels[0], *patch), "final_layer.linear.weight": (1,),
    }
    return {"marks": marks, "out_channels": channels[1], "depth": double, "depth_single_blocks": single}


def hunyuan_1(channels):
    return hunyuan(3072, (channels, 16), (1, 2, 2), 4096, 20, 40) | {"vec_in_dim": 768, "guidance_embed": True}


def hunyuan_15(channels):
    return hunyuan(2048, (channels, 32), (1, 1, 1), 3584, 54, 0) | {"byt5": True, "use_cond_type_embedding": True}


def cosmos(width):
    return {"blocks.block0.blocks.0.block.attn.to_q.0.weight": (width,), "x_embedder.proj.1.weight": (width, 68)}


def predict2(width, depth):
    marks = {"blocks.0.mlp.layer1.weight": (), "x_embedder.proj.1.weight": (width, 68)}
    return {"marks": marks, "num_blocks": depth}


CASES = {
    "wan21_t2v_1b": Case("WAN21_T2V", **WAN_1B),
    "wan21_t2v_14b": Case("WAN21_T2V", **WAN_14B),
    "wan21_i2v": Case("WAN21_I2V", **WAN_14B),
    "wan21_first_last": Case("WAN21_I2V", **WAN_14B, flf_pos_embed_token_number=514),
    "wan21_fun_control": Case("WAN21_FunControl2V", **WAN_1B, in_dim_ref_conv=16),
    "wan21_camera": Case("WAN21_Camera", **WAN_1B),
    "wan21_vace_1b": Case("WAN21_Vace", **WAN_1B, vace_layers=15, vace_in_dim=96),
    "wan21_vace_14b": Case("WAN21_Vace", **WAN_14B, vace_layers=8, vace_in_dim=96),
    "wan21_humo": Case("WAN21_HuMo", **WAN_14B, in_dim=36),
    "wan21_scail": Case("WAN21_SCAIL", **WAN_14B),
    "wan21_scail2": Case("WAN21_SCAIL2", **WAN_14B),
    "wan21_causal": Case("WAN21_CausalAR_T2V", **WAN_1B, header={"causal_ar": True}),
    "wan21_flow_rvs": Case("WAN21_FlowRVS", **WAN_1B, header={"model_type": "flow_rvs"}),
    "wan22_i2v": Case("WAN21_T2V", **WAN_14B, in_dim=36),
    "wan22_5b": Case("WAN22_T2V", **WAN_5B, in_dim=48),
    "wan22_camera": Case("WAN22_Camera", **WAN_14B),
    "wan22_s2v": Case("WAN22_S2V", **WAN_14B),
    "wan22_animate": Case("WAN22_Animate", **WAN_14B, in_dim=36),
    "wan22_dancer": Case("WAN22_WanDancer", MUSIC_IN_PROJ, **WAN_14B, in_dim_ref_conv=16),
    "wan_animate2": Case("WAN_Animate2", header={"model_type": "animate2"}),

    "hunyuan_video": Case("HunyuanVideo", NORM_SCALES, **hunyuan_1(16)),
    "hunyuan_video_tencent": Case("HunyuanVideo", TENCENT_NAMES, **hunyuan_1(16)),
    "hunyuan_video_i2v": Case("HunyuanVideoI2V", NORM_SCALES, **hunyuan_1(33)),
    "hunyuan_video_skyreels": Case("HunyuanVideoSkyreelsI2V", TENCENT_NAMES, **hunyuan_1(32)),
    "hunyuan_video_15": Case("HunyuanVideo15", TENCENT_NAMES, **hunyuan_15(65)),
    "hunyuan_video_15_sr": Case("HunyuanVideo15_SR_Distilled", TENCENT_NAMES, **hunyuan_15(98), meanflow=True),
    "hunyuan_image_21": Case("HunyuanImage21", TENCENT_NAMES, **hunyuan(3584, (64, 64), (1, 1), 3584, 20, 40),
        byt5=True),
    "hunyuan_image_21_refiner": Case("HunyuanImage21Refiner", TENCENT_NAMES,
        **hunyuan(3328, (128, 64), (1, 1, 1), 3584, 20, 40), guidance_embed=True),

    "ltxv_2b": Case("LTXV"),
    "ltxv_13b": Case("LTXV", header={"num_layers": 48, "attention_head_dim": 128, "cross_attention_dim": 4096}),
    "ltx2": Case("LTXAV", header={"num_layers": 48}),
    "ltx23": Case("LTXAV", header={"num_layers": 48} | LTX_23),
    "minimax_h3": Case("MiniMaxH3"),
    "minimax_h3_curve": Case("MiniMaxH3", adaln_curve_grid=1025, time_embed_dim=8),
    "mochi": Case("GenmoMochi", marks={"t5_yproj.weight": ()}),

    "cosmos1_7b": Case("CosmosT2V", marks=cosmos(4096)),
    "cosmos1_14b": Case("CosmosT2V", marks=cosmos(5120)),
    "cosmos1_7b_i2v": Case("CosmosI2V", marks=cosmos(4096)),
    "cosmos_predict2_2b": Case("CosmosT2IPredict2", **predict2(2048, 28)),
    "cosmos_predict2_14b_i2v": Case("CosmosI2VPredict2", **predict2(5120, 36)),
    "anima": Case("Anima", **predict2(2048, 28)),

    "cogvideox_2b": Case("CogVideoX_T2V"),
    "cogvideox_5b_i2v": Case("CogVideoX_I2V", **COG_5B, use_learned_positional_embeddings=True),
    "cogvideox_15_i2v": Case("CogVideoX_I2V", **COG_5B, patch_size_t=2, ofs_embed_dim=512),
    "cogvideox_inpaint": Case("CogVideoX_Inpaint", **COG_5B),
    "kandinsky5_lite": Case("Kandinsky5"),
    "kandinsky5_pro": Case("Kandinsky5", model_dim=4096, ff_dim=16384, time_dim=1024, axes_dims=(32, 48, 48),
        num_text_blocks=4, num_visual_blocks=60),
    "kandinsky5_image": Case("Kandinsky5Image", ff_dim=10240, axes_dims=(32, 48, 48), num_visual_blocks=50),

    "seedvr2_3b": Case("SeedVR2", marks={"blocks.31.mlp.all.proj_in_gate.weight": ()}),
    "seedvr2_7b": Case("SeedVR2", marks={"blocks.35.mlp.vid.proj_out.weight": (3072,)}),
    "seedvr2_7b_shared": Case("SeedVR2", marks={"blocks.35.mlp.all.proj_in_gate.weight": ()}),
}
# fmt: on
