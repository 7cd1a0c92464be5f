"""What the warnings say: the cause, and the way out."""

EQUALITY = (
    "a branch was taken because a differentiated value equals something. "
    "It holds at this point only, so its derivative need not be the function's.",
    "Use a formula that also holds nearby, such as a series, and do not skip work for an unchanged value. "
    "If the branch has the right derivative, test fad.stop_gradient of the value.",
)
ONLY_COMPARED = (
    "a differentiated value acts here only through comparisons, as in a bisection or in an iteration that had "
    "converged before its first step. No derivative passes through a comparison, so its effect is missed.",
    "Solve with fad.stop_gradient of the value and end with one Newton step on the value itself, "
    "or wrap the solver in fad.custom_root. If no derivative is meant, fad.stop_gradient says so.",
)
