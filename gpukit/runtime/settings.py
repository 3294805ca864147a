"""A Config that the user chose, as `KEY=VALUE` settings on top of the default."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from gpukit.errors import InputError, TooLargeError, UnsupportedError
from gpukit.layouts import Layouts
from gpukit.ops.knobs import Knobs, choices_text, value_text
from gpukit.ops.options import settings_text
from gpukit.ops.problem import AnyProblem, Config, require
from gpukit.runtime.jobs import Job, variant_named
from gpukit.targets import Target

Settings = dict[str, str]  # each value as it was typed

DEFAULT = "default"  # the word for no changes; even so, the tuning store is left out
VARIANT = "variant"
_MOST_TRIED = 16  # values of one key that are planned, to say which would do


def key_named(typed: str) -> str:
    return typed.strip().lower().replace("-", "_")


def parse_settings(op: type[AnyProblem], texts: Iterable[str]) -> dict[str, str]:
    """Each text has one setting or several, as `gpukit tune` lists them. A variant's name may stand alone."""
    settings = {}
    for text in texts:
        for word in text.split() or [""]:
            key, equals, value = word.partition("=")
            if key and value and "=" not in value:
                settings[key_named(key)] = value
            elif not equals and word.lower().replace("_", "-") in op.variants:
                settings[VARIANT] = word
            elif word.lower() != DEFAULT:
                raise InputError(
                    f"a setting is KEY=VALUE, '{DEFAULT}', or a variant ({', '.join(op.variants)}), not '{word}'"
                )
    if VARIANT in settings:
        settings[VARIANT] = variant_named(op, settings[VARIANT])
    return settings


def split_variant(variant: str | None, settings: Settings) -> tuple[str | None, Settings]:
    """The variant that the flag or the settings name, and the other settings."""
    named = settings.get(VARIANT)
    if named and variant and key_named(variant) != key_named(named):
        raise InputError(f"--variant asks for {variant}, and --set for {named}")
    return named or variant, {key: text for key, text in settings.items() if key != VARIANT}


def starting_job(problem: AnyProblem, target: Target, variant: str | None, layouts: Layouts | None = None) -> Job:
    """The unplanned job that settings change. A variant with no default at this size starts from a candidate."""
    try:
        return Job.unplanned(problem, target, variant, layouts)
    except UnsupportedError:
        for config in problem.candidates(layouts or problem.layouts(), target):
            if variant and config.variant == variant_named(type(problem), variant):
                return Job.unplanned(problem, target, config, layouts)
        raise


def knobs_of(job: Job) -> Knobs:
    return job.problem.knobs(job.layouts, job.target, job.config)


def settings_of(job: Job) -> dict[str, str]:
    """Every field of the job's Config that can be set."""
    return {key: value_text(knob.value_in(job.config)) for key, knob in knobs_of(job).by_key.items()}


def label_of(job: Job, usual_variant: str) -> str:
    """The settings that give this job's Config, where `usual_variant` is the default."""
    variant = job.config.variant
    default = settings_of(starting_job(job.problem, job.target, variant, job.layouts))
    words = [variant] if variant != usual_variant else []
    words += [f"{key}={text}" for key, text in settings_of(job).items() if text != default.get(key)]
    return " ".join(words) or DEFAULT


def with_settings(job: Job, settings: Settings) -> Job:
    """The job with these fields of its Config changed, and planned again.

    A key or a value that the variant never takes is an InputError. Values that do not suit one another, the operands
    or the target are an UnsupportedError, which a sweep skips.
    """
    changed = changed_config(job, settings)
    try:
        return checked(changed) if settings else _planned(changed)
    except UnsupportedError as error:
        if not settings:
            raise
        raise UnsupportedError(f"with {settings_text(settings)}, {error}{_advice(changed)}") from None


def changed_config(job: Job, settings: Settings) -> Job:
    """Like `with_settings`, but it checks each value only by itself, and plans nothing."""
    knobs = knobs_of(job)
    keys = {_key_of(job, knobs, typed): text for typed, text in settings.items()}
    applied = {}
    # A list goes last, since its length can depend on another field.
    for key in sorted(keys, key=lambda key: knobs.by_key[key].length > 0):
        knob = knobs_of(job).by_key.get(key, knobs.by_key[key])
        value = knob.parse(key, keys[key])
        job = replace(job, config=knob.turned(job.config, value))
        applied[key] = value_text(value)
    for key, knob in knobs_of(job).by_key.items():
        if knob.implied is not None and key not in keys:
            job = replace(job, config=knob.turned(job.config, knob.implied))
    return replace(job, set=applied)


def _key_of(job: Job, knobs: Knobs, typed: str) -> str:
    """A field is known by its key, and by its whole path."""
    for key, knob in knobs.by_key.items():
        if typed in (key, knob.path):
            return key
    valid = ", ".join([VARIANT, *knobs.by_key])
    raise InputError(f"{job.problem.op}'s {job.config.variant} variant has no setting '{typed}'; choose from {valid}")


def _planned(job: Job) -> Job:
    return replace(job, plan=job.problem.plan(job.layouts, job.target, job.config))


def checked(job: Job) -> Job:
    """The job with its plan, if the fields of its Config suit one another."""
    for need, is_met in knobs_of(job).needs.items():
        require(is_met, need)
    return _planned(job)


def _advice(job: Job) -> str:
    """The values that would do for the last key that has any, with the other fields as they are."""
    knobs = knobs_of(job).by_key
    for key in reversed([key for key in job.set or () if key in knobs]):
        knob = knobs[key]
        if not knob.length and len(knob.values) <= _MOST_TRIED:
            fitting = [value for value in knob.values if _fits(job, knob.turned(job.config, value))]
            if fitting:
                return f"; with the rest as it is, {key} can be {choices_text(fitting)}"
    return ""


def _fits(job: Job, config: Config) -> bool:
    with suppress(UnsupportedError, TooLargeError):
        checked(replace(job, config=config))
        return True
    return False
