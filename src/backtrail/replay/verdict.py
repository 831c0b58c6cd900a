"""Names the cause of a difference, as far as the experiment shows it."""

from collections.abc import Sequence
from typing import NamedTuple

from backtrail.render.formatting import listed, number
from backtrail.replay.fresh_values import repeats
from backtrail.replay.original import Original
from backtrail.replay.recording import READ_IT_LIVE, Experiment, Outcome, Recording
from backtrail.replay.results import AttemptResult, Cause, ReplayStep, Scored
from backtrail.replay.sandbox.refusals import advice
from backtrail.trace.records import SpanFields

_ALONE: dict[Cause, str] = {
    "model": "--model alone",
    "prompt": "--prompt alone",
    "data": "--live-reads alone",
    "code": "no option",
    "argument": "--from and --set alone",
}
_VARIES = "Judge a change by several tries: --times 5 with --model or --prompt."


class Verdict(NamedTuple):
    text: str
    causes: list[Cause]
    next: str | None


def what_varied(original: Original, experiment: Experiment, outcomes: Sequence[Outcome]) -> list[Cause]:
    """Return what differed from the recorded run, going by the spans and not by the options."""
    turns = [span for outcome in outcomes for span in outcome.spans if span.kind == "model"]
    known = {name for span in original.tree for name in (span.model, span.requested_model)} | {None}
    other_model = any(not known.issuperset((span.model, span.requested_model)) for span in turns)
    varied: list[Cause] = ["model"] if experiment.asks_model and other_model else []
    swapped = experiment.prompts and not all(outcome.unused_prompt for outcome in outcomes)
    if swapped or any(_has_other_prompt(original, outcome) for outcome in outcomes):
        varied.append("prompt")
    # A call with new arguments runs live, and one with a new reply does not.
    edits = {span in outcome.live for outcome in outcomes for span in outcome.edited}
    if False in edits or any(outcome.changed_data for outcome in outcomes):
        varied.append("data")
    return [*varied, "argument"] if True in edits else varied


def compare_scores(steps: Sequence[ReplayStep]) -> Scored | None:
    """Say which way the scores moved. A higher one is better, and one with `of` counts as a share."""
    moves = set()
    for score in (score for step in steps for score in step.scores):
        if (was := score.was) is not None:
            now = score.now
            old, new = (
                (was.value / was.of, now.value / now.of) if was.of and now.of else (was.value, now.value)
            )
            moves.add((new > old) - (new < old))
    if {1, -1} <= moves:
        return "mixed"
    return "better" if 1 in moves else "worse" if -1 in moves else "same" if moves else None


def code_differs(original: Original, recording: Recording, control: Outcome) -> bool:
    """Return whether today's code behaves differently when it gets only recorded replies."""
    if _was_hindered(control):
        return False
    return calls_differ(original, recording, control) or _ends_otherwise(original, recording, control)


def calls_differ(original: Original, recording: Recording, control: Outcome) -> bool:
    given = set(control.matches.values())
    return bool(
        control.divergence
        or (control.changed_requests and not _has_other_prompt(original, control))
        or any(not call.nested and place not in given for place, call in enumerate(recording.calls))
    )


def _ends_otherwise(original: Original, recording: Recording, outcome: Outcome) -> bool:
    recorded_output = original.whole(original.tree[0].output)
    return bool(
        outcome.stop != original.run.stop
        or (recorded_output and not repeats(outcome.output, recorded_output, recording, outcome.fresh))
        or _scores(original.tree) != _scores(outcome.spans)
    )


def decide(
    original: Original,
    experiment: Experiment,
    varied: list[Cause],
    outcomes: Sequence[Outcome],
    tries: Sequence[AttemptResult],
    shown: AttemptResult,
) -> Verdict:
    outcome = outcomes[tries.index(shown)]
    if outcome.lost:
        text = f"none: the request is not the recorded one. It could not keep {', '.join(outcome.lost)}."
        return Verdict(text, [], "Replay with the agent's code, which sends the whole request.")
    if shown.result == "same":
        return _no_change(original, experiment, varied)
    # The agent may have caught a refusal or printed a description, which is not the fault of its code.
    if _was_hindered(outcome) or ("code" in varied and outcome.refusals):
        return _undecided(outcome)
    if outcome.inexact and ("code" in varied or not varied):
        return _undecided(outcome)
    if varied == ["code"] and outcome.varies:
        text = "none: the calls are as recorded, and the result differs each time that the code runs."
        return Verdict(text, [], "Get its random or measured values from a tool, and record the run again.")
    effect = _effect(tries, shown)
    if len(varied) == 1 and outcome.edited and not outcome.changed_data:
        return _after_edit(original, varied, outcomes, outcome, effect)
    if len(varied) > 1:
        text = f"{' or '.join(varied)}: they changed together, and {effect}."
        return Verdict(
            text,
            varied,
            f"Change one at a time: replay with {', then '.join(map(_ALONE.__getitem__, varied))}.",
        )
    if varied == ["data"]:
        what = listed(sorted({call.partition("(")[0] for call in shown.changed_data}))
        following = None if experiment.asks_model else "Add --live-model to see the answer on today's data."
        return Verdict(
            f"data: the reply of {what} has changed since, and nothing else has.", varied, following
        )
    if varied == ["code"]:
        following = (
            "Replay at the run's own version: if that differs too, chance or outside state is at work."
        )
        return Verdict(f"code: given the recorded input and replies, {effect}.", varied, following)
    if not varied:
        return Verdict(f"model: it varies. Asked as before, {effect}.", ["model"], _VARIES)
    following = (
        _more_tries(tries) if experiment.asks_model else "Add --live-model to see what it does to the answer."
    )
    return Verdict(f"{varied[0]}: only the {varied[0]} changed, and {effect}.", varied, following)


def _after_edit(
    original: Original, varied: list[Cause], outcomes: Sequence[Outcome], shown: Outcome, effect: str
) -> Verdict:
    """Judge `--set` or `--reply` by how the run ends, since the changed call itself always differs."""
    tool = next(span.name for span in shown.spans if span.id in shown.edited)
    change = f"with another {'reply from' if varied == ['data'] else 'argument for'} {tool}"
    recording = original.recording()
    others = [
        each
        for each in outcomes
        if not _was_hindered(each)
        and (
            each.divergence
            or _ends_otherwise(original, recording, each)
            or _writes(original.tree) != _writes(each.spans)
        )
    ]
    if not others:
        return Verdict(
            f"none: {change}, the run ends as it did.", [], "Try another value, or an earlier span."
        )
    if shown.divergence:
        effect = "the agent makes a call that has no recorded reply"
    elif _scores(original.tree) == _scores(shown.spans):
        effect = "the run ends differently"
        effect += f" ({len(others)} of {len(outcomes)} tries)" if len(outcomes) > 1 else ""
    following = "--from with no change and --times 5 shows how much the model varies by itself."
    return Verdict(f"{varied[0]}: {change}, {effect}.", varied, following)


def _writes(spans: Sequence[SpanFields]) -> list[str]:
    return sorted(span.name for span in spans if span.kind == "tool" and span.effect != "read")


def _no_change(original: Original, experiment: Experiment, varied: list[Cause]) -> Verdict:
    untried = [] if experiment.asks_model else ["--model or --prompt"]
    untried += [] if experiment.live_reads else ["--live-reads"]
    following = (
        f"If the run was wrong, try {', or '.join(untried)}, or " if untried else "If the run was wrong, "
    )
    text = "the change made no difference" if varied else "the run repeats as recorded"
    following += "fix a suspect that `backtrail show` names and replay."
    if experiment.live_reads and original.continues_conversation():
        following += " What earlier requests read was not read again. `backtrail bisect` tries that too."
    return Verdict(f"none: {text}.", [], following)


def _was_hindered(outcome: Outcome) -> bool:
    """Return whether the replay itself may be why the agent behaved differently."""
    if outcome.divergence:
        return outcome.divergence.why != "unanswered"
    failure = outcome.spans[0].error
    return bool(failure and (outcome.refusals or outcome.notes or outcome.live_model_failure))


def _undecided(outcome: Outcome) -> Verdict:
    divergence, following = outcome.divergence, None
    if divergence and divergence.why == "not_kept":
        following = READ_IT_LIVE
    elif divergence and divergence.why == "timeout":
        following = "Give it longer with --timeout."
    elif outcome.live_model_failure:
        following = "The live model call failed. Check --model, --base-url and the API key."
    elif outcome.refusals:
        following = advice(outcome.spans[0].error)
    elif outcome.inexact:
        following = outcome.inexact
    return Verdict("none: the replay could not repeat the run's conditions.", [], following)


def _effect(tries: Sequence[AttemptResult], shown: AttemptResult) -> str:
    scores = (score for step in shown.steps for score in step.scores)
    moved = next((score for score in scores if score.was and score.was.value != score.now.value), None)
    if moved and moved.was:
        way = "rose" if moved.now.value > moved.was.value else "fell"
        effect = f"{moved.name} {way} from {number(moved.was.value)} to {number(moved.now.value)}"
    else:
        step = next((step for step in shown.steps if step.result in ("different", "diverged")), None)
        effect = (
            f"the run differs from step {step.number} on"
            if step and step.number
            else "the run ends differently"
        )
    differing = sum(each.result != "same" for each in tries)
    return effect if len(tries) == 1 else f"{effect} ({differing} of {len(tries)} tries differ)"


def _more_tries(tries: Sequence[AttemptResult]) -> str:
    if len(tries) == 1:
        return "One try can be chance: add --times 5."
    return "--live-model --times 5, with no other option, shows how much the run varies by itself."


def _has_other_prompt(original: Original, outcome: Outcome) -> bool:
    recorded = {(span.prompt, span.prompt_version) for span in original.tree}
    names = {name for name, _ in recorded if name}
    return any(
        span.prompt in names and (span.prompt, span.prompt_version) not in recorded for span in outcome.spans
    )


def _scores(spans: Sequence[SpanFields]) -> list[float]:
    scored = (span.scores for span in spans if span.scores and span.kind in ("run", "step"))
    return sorted(score.value for scores in scored for score in scores.values())
