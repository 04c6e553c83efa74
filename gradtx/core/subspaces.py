"""What the engine must know to run stages on a projection of a parameter, whose shape is not the parameter's.

A rule with `basis="project"` offers the projected gradient, and an earlier one the projected parameter. The following
rules get those as their `grad` and `param`, up to one with `basis="restore"`. From there on the rules get the earlier
gradient again, and what the update had come to is an offer. A parameter is projected if the first stage has state for
it. The stages in between have a `shape_in_subspace`, for their state.
"""

PROJECTED_GRAD, PROJECTED_PARAM, PROJECTED_UPDATE = "projected_grad", "projected_param", "projected_update"
