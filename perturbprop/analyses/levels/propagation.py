"""`propagation`: one pair's change at every layer and token."""

import numpy as np

from perturbprop.analyses.levels.geometry import Residuals
from perturbprop.analyses.levels.options import GeometryOptions
from perturbprop.analyses.levels.result import PropagationMap
from perturbprop.analyses.row_blocks import RowBlocks, broadcast
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.maths.metrics import cosine
from perturbprop.options import takes


@takes(GeometryOptions)
def propagation(model: ModelLike, pair: Pair, *, drop_dimensions: int = 5) -> PropagationMap:
    """Measures where one pair's change enters, and how far it spreads.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pair: One pair, such as `pairs[0]`.

    Returns:
        The cosine between the two sides' states at every layer and aligned token.

    Example:
        >>> pp.propagation(model, pairs[0]).plot()
    """
    options = GeometryOptions.from_call(locals())
    model = as_model(model)
    model.check(pair, single=True)
    clean_positions, perturbed_positions = pair.alignment.T
    with model.session() as engine:
        residuals = Residuals(engine, pair.protocol, options.drop_dimensions)
        clean, perturbed = engine.run(pair.tokens, residuals.names)
        mask = residuals.dimension_mask(pair, clean)
        clean_states = residuals.states(clean, clean_positions) * mask
        cosines = cosine(clean_states, residuals.states(perturbed, perturbed_positions) * mask)
        floor = cosine(clean_states, residuals.unrelated_states(perturbed_positions) * mask)
    rows = broadcast(
        sample=pair.sample,
        layer=np.arange(len(cosines))[:, None],
        position=clean_positions,
        perturbed_position=perturbed_positions,
        clean_token=pair.span_labels(Side.CLEAN),
        perturbed_token=pair.span_labels(Side.PERTURBED),
        distance=pair.edit_distance,
        cosine=cosines,
        cosine_floor=floor,
        change=1 - cosines,
    )
    return PropagationMap(RowBlocks([rows]).to_frame(model=model.name), model.describe(engine))
