"""The gate's decision, and the sentence that explains it."""

from embedgauge.wire.comparison import Compatibility, Gate, GateOutcome, ScoreChange

FEWEST_ROWS_TO_PASS = 30


def decide(
    gate: Gate,
    change: ScoreChange,
    *,
    scored_rows: int,
    collapsed: bool,
    compatible: bool | None,
    compatibility: Compatibility,
) -> tuple[GateOutcome, str]:
    if collapsed:  # Some scores, the triplet losses for one, look their best then.
        return "fail", "The candidate has collapsed: its vectors no longer tell the rows apart."
    outcome, finding = _judge_score(gate, change, scored_rows)
    if not gate.require_compatible or compatible or outcome == "fail":
        return outcome, f"{finding}."
    if compatible is None:
        return "inconclusive", f"Compatibility is required but unknown: {compatibility.reason}."
    cause = compatibility.reason or (
        f"map_at_r falls from {compatibility.current_queries:.4g} "
        f"to {compatibility.candidate_queries:.4g}"
    )
    return "fail", f"The candidate's queries do not work against the current vectors: {cause}."


def _judge_score(gate: Gate, change: ScoreChange, scored_rows: int) -> tuple[GateOutcome, str]:
    if change.difference is None:
        return "inconclusive", f"{gate.score} is undefined: {change.reason}"
    moved = f"{gate.score} went from {change.current:.4g} to {change.candidate:.4g}"
    if change.low is None or change.high is None:
        return "inconclusive", f"{moved}, but {change.reason}"
    moved += (
        f" ({change.difference:+.3g}; {gate.confidence * 100:g}% interval "
        f"{change.low:+.3g} to {change.high:+.3g})"
    )
    # The least and the most harm that the interval admits.
    kind, least, most = {
        "higher": ("drop", -change.high, -change.low),
        "lower": ("rise", change.low, change.high),
        "neither": ("change", max(change.low, -change.high), max(change.high, -change.low)),
    }[change.better]
    harm = f"a {kind} of more than {gate.tolerance:g}"
    if least > gate.tolerance:
        return "fail", f"{moved}, which shows {harm}"
    if most > gate.tolerance:
        return "inconclusive", f"{moved}, which neither shows nor rules out {harm}; add rows"
    if scored_rows < FEWEST_ROWS_TO_PASS:
        return "inconclusive", (
            f"{moved}, but it covers {scored_rows} rows and a pass needs {FEWEST_ROWS_TO_PASS}"
        )
    return "pass", f"{moved}, which rules out {harm}"
