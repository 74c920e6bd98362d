"""The passes, in the order in which they run."""

from ep_cuda.graph.ir.editor import Editor
from ep_cuda.graph.ir.facts import Origin
from ep_cuda.graph.passes.fusion.attention import fuse_attention
from ep_cuda.graph.passes.fusion.attention_output import (
    fuse_attention_cast,
    fuse_attention_quantiser,
    fuse_attention_transpose,
)
from ep_cuda.graph.passes.fusion.epilogue_views import move_regions_before_views
from ep_cuda.graph.passes.fusion.epilogues import fuse_epilogues
from ep_cuda.graph.passes.fusion.gated_mlp import fuse_gated_mlps
from ep_cuda.graph.passes.fusion.gathers import fuse_gathers
from ep_cuda.graph.passes.fusion.groups import fuse_row_reductions, merge_regions
from ep_cuda.graph.passes.fusion.qkv_merge import merge_qkv
from ep_cuda.graph.passes.fusion.regions import fuse_regions
from ep_cuda.graph.passes.fusion.rotary import fuse_rope, fuse_rope_casts
from ep_cuda.graph.passes.fusion.sibling_gathers import merge_sibling_gathers
from ep_cuda.graph.passes.fusion.squeeze_excite import fuse_squeeze_excite
from ep_cuda.graph.passes.layout.concat_parts import place_concat_parts
from ep_cuda.graph.passes.layout.expert_tiles import tile_expert_weights
from ep_cuda.graph.passes.layout.image_layouts import choose_image_layouts
from ep_cuda.graph.passes.layout.packed_tables import pack_tables, tile_weights
from ep_cuda.graph.passes.layout.packed_weights import keep_weights_packed
from ep_cuda.graph.passes.layout.stems import fuse_stems
from ep_cuda.graph.passes.layout.weight_layouts import lay_out_weights
from ep_cuda.graph.passes.quantization.blocks import round_blocks_as_rows
from ep_cuda.graph.passes.quantization.elementwise import quantisers_to_regions, skip_own_roundings
from ep_cuda.graph.passes.quantization.folded_scales import fold_scales
from ep_cuda.graph.passes.quantization.lookups import look_up_levels
from ep_cuda.graph.passes.quantization.placement import (
    choose_signs,
    hoist_quantisers,
    hoist_stranded_dequantisers,
    sink_dequantisers,
    sink_quantisers_of_attention,
)
from ep_cuda.graph.passes.quantization.products import multiply_levels, multiply_weight_levels
from ep_cuda.graph.passes.quantization.qlinear import split_qlinear
from ep_cuda.graph.passes.quantization.zero_points import drop_zero_points, fold_zero_points
from ep_cuda.graph.passes.rewriting import Pass
from ep_cuda.graph.passes.simplify.batch_normalization import batch_normalization_to_region
from ep_cuda.graph.passes.simplify.common_subexpressions import drop_identities, share_common_subexpressions
from ep_cuda.graph.passes.simplify.concats import simplify_concats
from ep_cuda.graph.passes.simplify.einsum_matmul import einsum_to_matmul
from ep_cuda.graph.passes.simplify.expands import skip_expands
from ep_cuda.graph.passes.simplify.gelus import fuse_gelus
from ep_cuda.graph.passes.simplify.group_normalization import restore_group_normalization
from ep_cuda.graph.passes.simplify.log_sum_exp import fuse_log_sum_exp
from ep_cuda.graph.passes.simplify.pads import drop_empty_pads, fold_computed_pads, fold_pads
from ep_cuda.graph.passes.simplify.upsampling import fuse_upsampling
from ep_cuda.graph.passes.simplify.views import canonicalise_views

_QUANTISED_OPS = "QuantizeLinear", "DequantizeLinear", "QLinearMatMul", "QLinearConv"
_QUANTISING: tuple[Pass, ...] = (
    share_common_subexpressions,
    einsum_to_matmul,
    split_qlinear,
    choose_signs,
    sink_dequantisers,
    hoist_quantisers,
    multiply_weight_levels,
)
_FUSING: tuple[Pass, ...] = (
    share_common_subexpressions,
    einsum_to_matmul,
    restore_group_normalization,
    drop_empty_pads,
    fold_pads,
    canonicalise_views,
    simplify_concats,
    batch_normalization_to_region,
    fuse_log_sum_exp,
    fuse_gelus,
    fuse_attention,
    multiply_levels,
    sink_quantisers_of_attention,
    hoist_stranded_dequantisers,
    canonicalise_views,  # those that attention put around itself
    fuse_attention_cast,
    fuse_rope_casts,
    skip_expands,
    fuse_squeeze_excite,
    fuse_upsampling,
    round_blocks_as_rows,
    look_up_levels,
    skip_own_roundings,
    quantisers_to_regions,
    drop_zero_points,
    fuse_stems,
    choose_image_layouts,
    fold_computed_pads,
    merge_sibling_gathers,
    fuse_regions,  # the passes above see the model's elementwise ops, and those below see regions
    fuse_rope,
    fuse_gated_mlps,
    merge_qkv,
    move_regions_before_views,
    fold_zero_points,
    fold_scales,
    fuse_epilogues,
    fuse_row_reductions,
    merge_regions,
    fuse_gathers,
    fuse_attention_quantiser,
    fuse_attention_transpose,
    place_concat_parts,
)
_ALWAYS: tuple[Pass, ...] = (pack_tables, tile_weights, tile_expert_weights, lay_out_weights)


def _quantises_activations(editor: Editor) -> bool:
    results = (task.node.outputs[0] for task in editor if editor.is_op(task, *_QUANTISED_OPS))
    return any(editor.facts[value].origin is Origin.DATA for value in results)


def run_passes_before_folding(editor: Editor, fuse: bool) -> None:
    """Constant folding would expand the weights that these keep in 8 bits, or packed."""
    quantising = _QUANTISING if fuse and _quantises_activations(editor) else ()
    for change in (drop_identities, *quantising, keep_weights_packed):
        change(editor)
        editor.tidy()


def run_passes(editor: Editor, fuse: bool) -> None:
    for change in (*_FUSING, *_ALWAYS) if fuse else _ALWAYS:
        change(editor)
        editor.tidy()
