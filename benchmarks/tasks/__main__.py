"""Our lm-eval model beside lm-eval's own `hf` model: the same requests, in float32, in one run.

python -m benchmarks.tasks [--model SOURCE] [--batch_size N]

Times are processor seconds.
"""

import argparse
import time

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from eval.harness import EngineLM
from eval.text import BUILT_IN
from runtime import defaults
from runtime.engines.runnable import Runnable
from runtime.system import heap

CONTEXT = 512


def requests():
    passages = [passage for passage in BUILT_IN.read_text().split("\n\n") if len(passage) > 300][:8]
    arguments = {
        "loglikelihood": [(passage[:200], passage[200:260]) for passage in passages],
        "loglikelihood_rolling": [(passage,) for passage in passages],
        "generate_until": [(passage[:200], {"until": ["\n\n"], "max_gen_toks": 16}) for passage in passages],
    }
    return {kind: [Instance(kind, {}, item, 0) for item in items] for kind, items in arguments.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=defaults.MODEL)
    parser.add_argument("--batch_size", type=int, default=defaults.TASK_BATCH)
    args = parser.parse_args()
    heap.tune_allocators()
    source = Runnable(args.model, CONTEXT)
    ours = EngineLM(source.start(), source.tokenizer, CONTEXT, args.batch_size)
    theirs = HFLM(args.model, device="cpu", dtype="float32", max_length=CONTEXT, batch_size=args.batch_size)
    for kind, batch in requests().items():
        seconds = []
        for model in (ours, theirs):
            began = time.process_time()
            getattr(model, kind)(batch, disable_tqdm=True)
            seconds.append(time.process_time() - began)
        print(f"{kind}: {seconds[1] / seconds[0]:.2f} times as fast ({seconds[0]:.1f} s against {seconds[1]:.1f} s)")


if __name__ == "__main__":
    main()
