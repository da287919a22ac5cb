#!/usr/bin/env python3
"""Try each text architecture of mobius against transformers: `architectures.py [TYPE...]`.

Each gets a tiny random checkpoint, and then one for each setting of its config, changed alone. Any
that converts must match. With `--write`, the table of what is taken is set aside, and made anew
from what matched. It needs the `checkpoint` extra, onnxruntime and a system that can fork.
"""

import argparse
import asyncio
import itertools
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
sys.path.insert(0, str(Path(__file__).parents[2]))

import mobius
import transformers

from convert_large import ModelError
from convert_large.pipeline import Pipeline
from convert_large.stages import Checkpoint, Clip, Split, Writer
from convert_large.stages.loader.checkpoint import architectures, graphs
from convert_large.stages.loader.checkpoint.builder import build
from tests.checkpoints import tiny

TOLERANCE, FORMS = 1e-3, ("fused", "standard")
MATCHES, REFUSED, WRONG, UNTRIED = "matches", "refused", "wrong", "no tiny model"
LONG = {"factor": 128.0, "original_max_position_embeddings": 8}
ROPES = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LONG},
    {"rope_type": "yarn", "truncate": False, "attention_factor": 1.1, **LONG},
    {"rope_type": "longrope", "short_factor": [1.5] * 32, "long_factor": [3.0] * 32, **LONG},
    {"rope_theta": 50.0},
    {"partial_rotary_factor": 0.5},
    {"partial_rotary_factor": 1.0},
]
NO_EFFECT = (
    "drop", "init", "_id", "output_", "return_", "use_cache", "chunk_size_feed", "loss", "jitter",
    "summary_", "is_encoder_decoder", "pretraining_tp", "logits_to_keep", "vocab",
)  # fmt: skip
IF_UNSET = {"window": tiny.WINDOW, "cap": 2.0, "clip": 0.5, "scal": 0.5, "multiplier": 0.5}


def is_encoder(kind):
    entry = mobius.registry.get_registration(kind)
    task = entry.task or getattr(entry.module_class, "default_task", "text-generation")
    return {"feature-extraction": True}.get(task, False if "text-generation" in task else None)


def variations(kind, base):
    """Yield each setting's name, its value, another one, and the settings that give that."""
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(base)))
    for name, value in config.to_dict().items():
        if any(word in name for word in NO_EFFECT) or name == "model_type":
            continue
        if isinstance(value, bool):
            others = [not value]
        elif isinstance(value, float):
            others = [0.05 if "eps" in name else value / 2 or 0.5]
        elif isinstance(value, str):
            others = sorted({"gelu", "gelu_new", "relu", "silu"} - {value}) * ("act" in name)
        elif name in ("head_dim", "num_key_value_heads", "num_experts_per_tok"):
            others = [{"head_dim": 32, "num_key_value_heads": 4}.get(name, 1)]
        elif isinstance(value, int):
            others = [None] if "window" in name else [] if name in tiny.SIZED else [value // 2 or 2]
        else:
            others = [v for word, v in IF_UNSET.items() if word in name and value is None][:1]
        for other in others:
            more = {"sliding_window": tiny.WINDOW} if name == "use_sliding_window" else {}
            kept = {k: v for k, v in base.items() if k != "layer_types" or "window" not in name}
            yield name, value, other, kept | more | {name: other}
    rope = getattr(config, "rope_parameters", None) or {}
    layers = [name for name, some in rope.items() if isinstance(some, dict)]
    for layer, change in itertools.product(layers or [None], ROPES if rope else ()):
        key, other = next(iter(change.items()))
        settings = {"rope_parameters": rope | ({layer: rope[layer] | change} if layer else change)}
        if "original_max_position_embeddings" in config.to_dict() and "factor" in change:
            settings["original_max_position_embeddings"] = 8
        name = ".".join(filter(None, ["rope_parameters", layer, key]))
        yield name, build.setting(config, name), other, base | settings


def attempt(kind, settings, forms):
    """Return the outcome for each form of graph, and a word on it."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            model = tiny.save(kind, Path(scratch, "in"), settings, encoder=is_encoder(kind))
            truth = tiny.expected(model, tiny.tokens())
            assert tiny.error(truth, truth) == 0
        except Exception as error:
            return dict.fromkeys(forms, (UNTRIED, repr(error)))
        return {form: judge(Path(scratch), form, truth) for form in forms}


def judge(folder, form, truth):
    try:
        source = Checkpoint(folder / "in", standard=form == "standard")
        report = asyncio.run(Pipeline(source, Clip(), Split(), Writer(folder / form)).run())
    except ModelError as error:
        return REFUSED, str(error).partition(": ")[2]
    try:
        error = tiny.error(truth, tiny.run(report.model, tiny.tokens()))
    except Exception as failure:
        return WRONG, repr(failure)
    return MATCHES if error < TOLERANCE else WRONG, f"{error:.2g}"


def survey(kind):
    """Return the outcome, how many of each its variations had, and its part of the table."""
    try:
        base = tiny.settings_for(kind)
    except Exception as error:
        return kind, UNTRIED, repr(error), Counter(), {}
    first, counts = attempt(kind, base, FORMS), Counter()
    forms = [form for form in FORMS if first[form][0] == MATCHES]
    good, bad = ({form: defaultdict(list) for form in forms} for _ in range(2))
    for name, value, other, settings in variations(kind, base) if forms else ():
        for form, (result, _) in attempt(kind, settings, forms).items():
            counts[result] += 1
            good[form][name] += [value] + [other] * (result == MATCHES)
            bad[form][name] += [other] * (result == WRONG)
    safe = {f: {n: list(dict.fromkeys(good[f][n])) for n in bad[f] if bad[f][n]} for f in forms}
    # A value that was both right and wrong depends on others, so that form is not taken at all.
    safe = {f: s for f, s in safe.items() if not any(v in s[n] for n in s for v in bad[f][n])}
    counts[WRONG] += sum(result == WRONG for result, _ in first.values()) * bool(forms)
    return kind, *first[(forms or FORMS)[0]], counts, safe


def prepare(writes, cache):
    """Build each graph in this process, which spares seconds of imports."""
    os.environ["XDG_CACHE_HOME"] = cache
    warnings.simplefilter("ignore")
    logging.disable()
    transformers.logging.disable_progress_bar()
    graphs.run_builder = build.answer
    if writes:
        architectures.known = lambda: {
            kind: {form: {} for form in FORMS} for kind in mobius.registry.architectures()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="TYPE")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    kinds = args.kinds or [k for k in mobius.registry.architectures() if is_encoder(k) is not None]
    table, outcomes, varied = (
        dict(architectures.known()) if args.kinds else {},
        Counter(),
        Counter(),
    )
    with tempfile.TemporaryDirectory() as cache:
        pool = multiprocessing.get_context("fork").Pool(None, prepare, (args.write, cache), 1)
        for kind, outcome, why, counts, safe in pool.imap_unordered(survey, kinds):
            print(kind, outcome, why[:150].replace("\n", " "), dict(counts), safe or "", flush=True)
            outcomes[outcome] += 1
            varied += counts
            table = {k: v for k, v in table.items() if k != kind} | ({kind: safe} if safe else {})
    print(f"Architectures: {dict(outcomes)}\nTheir variations: {dict(varied)}")
    if args.write:
        lines = (f"  {json.dumps(kind)}: {json.dumps(table[kind])}" for kind in sorted(table))
        architectures.TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    elif outcomes[WRONG] or varied[WRONG]:
        raise SystemExit("Some converted models are wrong.")


if __name__ == "__main__":
    main()
