"""The `bench` command: chooses cases, has them compiled and timed, and reports."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from liger_ops._cli import CommandError, environment, positive_int
from liger_ops.bench import (
    chart,
    experts,
    finetune,
    lora,
    steps,
    table,
    token_heads,
    trainers,
    varlen,
)
from liger_ops.bench.probe import CudaProbe, Probe, is_broken
from liger_ops.bench.progress import Progress, stopwatch
from liger_ops.bench.results import LIGER_KERNEL, OURS, Record, load, new_results, save
from liger_ops.bench.single_ops import peers
from liger_ops.bench.single_ops.measure import measure_case
from liger_ops.bench.single_ops.ops import OPS
from liger_ops.bench.single_ops.record import Case, Shape
from liger_ops.bench.single_ops.report import progress_line
from liger_ops.bench.single_ops.suites import DEFAULT_SUITES, SUITES
from liger_ops.bench.single_ops.trial import DTYPES
from liger_ops.bench.single_ops.warm import measure_in_workers

# These suites have no cases of single ops, and run only when they are asked for.
_STEPS, _FINETUNE, _TRAINERS = "steps", "finetune", "trainers"
# These yield their own cases, which the results hold under the suite's name.
_MEASURED_HERE: dict[str, Callable[[Probe, bool], Iterator[Record]]] = {
    "varlen": varlen.measure,
    "token-heads": token_heads.measure,
    "lora": lora.measure,
    "experts": experts.measure,
    _TRAINERS: lambda probe, _: trainers.measure(probe),  # It has no compiled peer.
}
_OTHER_SUITES = (_STEPS, _FINETUNE, *_MEASURED_HERE)


def _shape(text: str) -> Shape:
    sizes = text.split("x")
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected positive sizes as in 8192x4096, got {text!r}")
    return tuple(map(int, sizes))


def configure(parser: argparse.ArgumentParser) -> None:
    def add_choices(flag: str, choices: list[str], default: str) -> None:
        summary = f"any of {', '.join(choices)} (default: {default})"
        parser.add_argument(
            flag, nargs="+", action="extend", choices=choices, metavar="NAME", help=summary
        )

    add_choices("--suite", [*SUITES, *_OTHER_SUITES], " ".join(DEFAULT_SUITES))
    add_choices("--op", list(OPS), "all")
    parser.add_argument(
        "--shape",
        nargs="+",
        action="extend",
        type=_shape,
        help="time --op at these shapes, such as 8192x4096, instead of a suite's",
    )
    add_choices("--dtype", list(DTYPES), "each case's own, mostly bf16")
    add_choices("--impl", list(peers.IMPLEMENTATIONS), "all installed")
    models = dict.fromkeys([*steps.MODELS, *(each.model.name for each in finetune.WORKLOADS)])
    add_choices("--model", list(models), "all; for --suite steps or finetune")
    parser.add_argument(
        "--layers",
        type=positive_int,
        metavar="N",
        help="cut the models of --suite steps or finetune to N layers",
    )
    parser.add_argument(
        "--jobs", type=positive_int, metavar="N", help="compile in N processes before timing"
    )
    parser.add_argument(
        "--max-autotune",
        action="store_true",
        help="add a peer in Inductor's max-autotune mode to every suite; single ops always have it",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save results after every case")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw a PNG chart")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    parser.add_argument(
        "--load", type=Path, metavar="FILE", help="report saved results instead; needs no GPU"
    )
    parser.add_argument("--force", action="store_true", help="overwrite existing files")
    parser.set_defaults(run=run)


def _case_at(op: str, shape: Shape) -> Case:
    dims = OPS[op].dims
    if len(shape) != len(dims.split("x")):
        raise CommandError(f"{op} takes a shape {dims}, got {'x'.join(map(str, shape))}")
    if dims.endswith("HEAD_SIZE") and shape[-1] % 2:
        raise CommandError(f"{op} needs an even HEAD_SIZE, got {shape[-1]}")
    return Case(op, shape)


def _default_suites(ops: list[str] | None) -> list[str]:
    """The default suites, and those of any op that was asked for and is in none of them."""
    others = set(ops or ()) - {case.op for name in DEFAULT_SUITES for case in SUITES[name]}
    homes = [name for name, cases in SUITES.items() if others & {case.op for case in cases}]
    return [*DEFAULT_SUITES, *(name for name in homes if name != "sweep")]


def select_cases(args: argparse.Namespace) -> list[Case]:
    if args.shape:
        if not args.op or args.suite:
            raise CommandError("--shape needs --op, and takes the place of --suite")
        cases = [_case_at(op, shape) for op in args.op for shape in args.shape]
    else:
        suites = [suite for suite in args.suite or _default_suites(args.op) if suite in SUITES]
        if not suites:
            if args.op or args.dtype or args.impl:
                raise CommandError(
                    f"--op, --dtype and --impl do not apply to --suite {args.suite[0]}"
                )
            return []
        cases = [case for suite in suites for case in SUITES[suite]]
        cases = [case for case in cases if not args.op or case.op in args.op]
    if not cases:
        raise CommandError(f"those suites have no case of {', '.join(args.op)}")
    if args.dtype:
        cases = [replace(case, dtype=dtype) for case in cases for dtype in args.dtype]
    return list(dict.fromkeys(cases))


def _check_model_suites(args: argparse.Namespace) -> None:
    asked = [suite for suite in args.suite or () if suite in (_STEPS, _FINETUNE)]
    if not asked and (args.model or args.layers):
        raise CommandError("--model and --layers need --suite steps or finetune")
    built = [*asked, *(suite for suite in args.suite or () if suite == "experts")]
    if built and find_spec("transformers") is None:
        raise CommandError(f"--suite {built[0]} needs transformers (pip install transformers)")
    if _TRAINERS in (args.suite or ()) and find_spec("trl") is None:
        raise CommandError("--suite trainers needs TRL (pip install trl)")
    if "lora" in (args.suite or ()) and find_spec("peft") is None:
        raise CommandError("--suite lora needs peft (pip install peft)")
    if args.chart and args.suite and set(args.suite) <= {_STEPS, *_MEASURED_HERE}:
        raise CommandError(f"--chart draws single ops or finetune, not --suite {args.suite[0]}")
    if _STEPS in asked and (other := set(args.model or ()) - set(steps.MODELS)):
        raise CommandError(f"--suite steps has no model {min(other)}; only finetune has")


def _select_models(args: argparse.Namespace) -> list[steps.Model]:
    names = dict.fromkeys(args.model or steps.MODELS) if _STEPS in (args.suite or ()) else ()
    return [steps.MODELS[name].shrunk(args.layers) for name in names]


def _select_workloads(args: argparse.Namespace) -> list[finetune.Workload]:
    workloads = [
        replace(workload, model=workload.model.shrunk(args.layers))
        for workload in (finetune.WORKLOADS if _FINETUNE in (args.suite or ()) else ())
        if not args.model or workload.model.name in args.model
    ]
    if any(workload.lora for workload in workloads) and find_spec("peft") is None:
        print("peft is not installed (pip install peft), so LoRA is left out", file=sys.stderr)
        return [workload for workload in workloads if not workload.lora]
    return workloads


def _select_implementations(chosen: list[str] | None) -> list[str]:
    names = list(dict.fromkeys(chosen or peers.IMPLEMENTATIONS))
    if LIGER_KERNEL in names and find_spec("liger_kernel") is None:
        message = "liger-kernel is not installed (pip install liger-kernel)"
        if chosen:
            raise CommandError(message)
        print(f"{message}, so it is left out", file=sys.stderr)
        names.remove(LIGER_KERNEL)
    return names


def _check_outputs(args: argparse.Namespace) -> None:
    """Refuse an output file that cannot be written now, rather than after a long run."""
    paths = [path.resolve() for path in (args.json, args.chart, args.load) if path]
    if len(set(paths)) < len(paths):
        raise CommandError("--json, --chart and --load must name different files")
    for path in filter(None, (args.json, args.chart)):
        if path.exists() and not path.is_file():
            raise CommandError(f"{path} is not a regular file")
        if path.exists() and not args.force:
            raise CommandError(f"{path} exists; pass --force to overwrite it")
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise CommandError(f"{path.parent} is not a writable directory")
    if args.chart and args.chart.suffix.lower() != ".png":
        raise CommandError(f"--chart takes a .png file, got {args.chart}")
    if args.chart and find_spec("matplotlib") is None:
        raise CommandError("--chart needs matplotlib (pip install matplotlib)")


def open_probe() -> Probe:
    if not torch.cuda.is_available():
        raise CommandError("timing needs a CUDA GPU, and PyTorch sees none; --load works without")
    return CudaProbe()


def _benchmark(args: argparse.Namespace) -> tuple[Record, bool]:
    """The results, and whether the run finished with no failure of ours."""
    progress = stopwatch()
    cases = select_cases(args)
    _check_model_suites(args)
    models, workloads = _select_models(args), _select_workloads(args)
    probe = open_probe()
    implementations = _select_implementations(args.impl)
    results = new_results(environment(probe.device))
    succeeded = not cases or _time_cases(args, cases, implementations, probe, results, progress)
    for suite in _MEASURED_HERE:
        if suite in (args.suite or ()) and not is_broken(probe.device):
            succeeded &= _time_suite(suite, args, probe, results, progress)
    has_liger_kernel = LIGER_KERNEL in implementations
    settings = steps.Settings(device=str(probe.device))
    run_options = (args.jobs or 1, settings, args.json, results, progress)
    in_each_mode = steps.with_max_autotune if args.max_autotune else list
    torch.cuda.empty_cache()
    if models and not is_broken(probe.device):
        steps.run_tasks(in_each_mode(steps.default_tasks(models, has_liger_kernel)), *run_options)
        succeeded &= steps.report.succeeded(results[_STEPS])
    if workloads and not is_broken(probe.device):
        tasks = in_each_mode(finetune.default_tasks(workloads, has_liger_kernel))
        steps.run_tasks(tasks, *run_options, finetune.SUITE)
        succeeded &= finetune.report.succeeded(results[_FINETUNE])
    return results, succeeded


def _time_cases(
    args: argparse.Namespace,
    cases: list[Case],
    implementations: list[str],
    probe: Probe,
    results: Record,
    progress: Progress,
) -> bool:
    warnings.filterwarnings("ignore", message="Torchinductor does not support code generation")

    measured: Iterator[tuple[Record, bool]]
    if args.jobs:
        measured = measure_in_workers(cases, implementations, args.jobs, probe, progress)
    else:
        measured = ((measure_case(case, implementations, probe, {}), False) for case in cases)
    succeeded = True
    for index, (case, (record, is_cut_short)) in enumerate(zip(cases, measured, strict=True), 1):
        results["cases"].append(record)
        if args.json:
            save(results, args.json)
        progress(f"timed {index}/{len(cases)} {case}: {progress_line(record)}")
        succeeded &= not is_cut_short and "failed" not in record["implementations"].get(OURS, {})
        if is_broken(probe.device):
            progress("stopping: a kernel faulted the device; with --jobs such a kernel is skipped")
            return False
    return succeeded


def _time_suite(
    suite: str, args: argparse.Namespace, probe: Probe, results: Record, progress: Progress
) -> bool:
    succeeded = True
    for case in _MEASURED_HERE[suite](probe, args.max_autotune):
        results.setdefault(suite, []).append(case)
        if args.json:
            save(results, args.json)
        progress(f"timed {case['op']}: {case['case']}")
        succeeded &= "failed" not in case["implementations"][OURS]
    return succeeded


def run(args: argparse.Namespace) -> int:
    _check_outputs(args)
    if args.load:
        choices = ("suite", "op", "shape", "dtype", "impl", "model", "layers", "max-autotune")
        for flag in (*choices, "jobs", "json"):
            if getattr(args, flag.replace("-", "_")):
                raise CommandError(f"--load reports a whole saved run, so it takes no --{flag}")
        results, succeeded = load(args.load), True
    else:
        results, succeeded = _benchmark(args)
    print(table.render(results, args.markdown), flush=True)
    if args.chart:
        chart.draw(results, args.chart)
    return 0 if succeeded else 1
