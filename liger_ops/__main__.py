"""`python -m liger_ops {info,demo,bench}`."""

import argparse
import sys
from collections.abc import Sequence

# No `import torch` here. Pickle would then name this module as the home of torch's memory formats,
# and Inductor's cache keys would differ from those of the benchmark's workers.
from liger_ops._cli import CommandError, accelerator, environment
from liger_ops.bench import cli as bench
from liger_ops.demo import cli as demo


def _info(args: argparse.Namespace) -> int:
    for name, value in environment(accelerator()).items():
        print(f"{name:<16}{value}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m liger_ops", description="Fused Triton kernels as torch.library custom ops."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # Every accepted abbreviation would have to keep working when flags are added.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    command("info", "Show versions, the device and what would run.").set_defaults(run=_info)
    demo.configure(command("demo", "Train a small compiled language model beside an eager twin."))
    bench.configure(command("bench", "Time the ops against their peers on this GPU."))

    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except CommandError as error:
        print(f"{parser.prog} {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
