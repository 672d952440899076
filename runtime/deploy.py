"""Run a bundle on an Android phone over adb, and compare its answer with the eager model's."""

import argparse
import json
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runtime import bundle
from runtime.cli import terminal
from runtime.phone import fit
from runtime.phone.plan import Plan, make_plan
from runtime.system.errors import HalfbyteError

ENDS = {"stop": "a stop token", "limit": "--max_new_tokens", "context": "a full context"}


def parser() -> terminal.Parser:
    parser = terminal.Parser("runtime.deploy", __doc__)
    parser.add_argument("bundle", metavar="BUNDLE", type=Path)
    parser.add_argument("--qnn-libs", type=Path, metavar="PATH", help="a QNN SDK folder, or a qnn-runtime .aar")
    runner = Path("build/android/halfbyte_runner")
    parser.add_argument("--runner", type=Path, default=runner, metavar="PATH", help="default: %(default)s")
    parser.add_argument("--prompt", default="The capital of France is", help="default: %(default)r")
    parser.add_argument("--chat", action="store_true", help="put the prompt in the model's chat template")
    parser.add_argument(
        "--max_new_tokens", type=terminal.positive, default=64, metavar="N", help="default: %(default)s"
    )
    parser.add_argument("-s", "--serial", help="which phone, as `adb devices` lists it")
    parser.add_argument("--soc_model", metavar="SOC", help="the phone's SoC, if it does not report one")
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and run none")
    return parser


def command(args: argparse.Namespace) -> None:
    plan = make_plan(args.bundle, args.runner, args.qnn_libs, args.serial)
    if not args.dry_run:
        plan.check_phone(args.soc_model)

    from runtime.decoding.conversation import Conversation
    from runtime.engines.runnable import Runnable
    from runtime.phone.agreement import compare

    model = Runnable(str(args.bundle / bundle.QUANTIZED), plan.manifest.context)
    prompt = Conversation(model.tokenizer, model.context, args.chat).prompt(args.prompt)
    if args.dry_run:
        terminal.show("\n".join(script(plan, prompt, args.max_new_tokens)))
        return

    result = run_on_phone(plan, prompt, args.max_new_tokens)
    terminal.show("\n".join([model.tokenizer.decode(result["tokens"]), *speeds(result)]))
    with model.start() as eager:
        agreement = compare(eager, prompt, result["tokens"])
    print(
        f"agreement  {agreement.matches} of {agreement.tokens} tokens are the eager model's choice; "
        f"{agreement.shortfall:.3f} nats per token lost"
    )
    agreement.require()


def script(plan: Plan, prompt: Sequence[int], limit: int) -> list[str]:
    expected = {fit.SOC: plan.soc, fit.ABI: plan.abi}
    lines = [f"{shlex.join(plan.adb.getprop(name))}  # must print {value}" for name, value in expected.items() if value]
    scratch, commands = Path("qnn-libs"), []
    if plan.libraries and plan.libraries.is_archive:
        archive = str(plan.libraries.source.absolute())
        commands.append(["unzip", "-o", archive, *plan.libraries.members, "-d", str(scratch.absolute())])
    return [*lines, *map(shlex.join, [*commands, *plan.install(scratch), plan.generate(prompt, limit)])]


def run_on_phone(plan: Plan, prompt: Sequence[int], limit: int) -> dict[str, Any]:
    """The runner's JSON object."""
    from runtime.system.progress import stage

    with stage("Pushing"), tempfile.TemporaryDirectory(prefix="halfbyte-deploy-") as scratch:
        if plan.libraries:
            plan.libraries.unpack(Path(scratch))
        for step in plan.install(Path(scratch)):
            plan.adb.run(step)
    with stage("Running on the phone"):
        output = plan.adb.run(plan.generate(prompt, limit))
    try:
        return json.loads(output.rpartition("\n")[2])
    except json.JSONDecodeError as error:
        raise HalfbyteError(f"{plan.runner} printed no result. Is it halfbyte_runner? Run with -v.") from error


def speeds(result: dict[str, Any]) -> list[str]:
    read, steps = len(result["prompt"]), len(result["tokens"]) - 1  # prefill gives the first token
    rate = f", {steps / result['decode_s']:.1f} tokens/s" if steps else ""
    return [
        f"load       {result['load_s']:.2f} s",
        f"prefill    {read} tokens, {read / result['prefill_s']:.1f} tokens/s",
        f"decode     {steps} tokens{rate}; ended by {ENDS[result['end']]}",
    ]


def main(argv: Sequence[str] | None = None) -> int:
    return terminal.run(parser(), command, argv)


if __name__ == "__main__":
    sys.exit(main())
