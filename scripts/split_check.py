"""Check every tiny family, format and split against transformers, with each rank a real process.

    python scripts/split_check.py [--only TEXT]

It needs the `dev` extra and no GPU, and takes about an hour of one core. The ranks run the
graphs in float32 and talk over gloo. It exits with 1 if any logit is off by more than 1e-4.
"""

import argparse
import contextlib
import io
import itertools
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from devtools import producers, split

TOKENS, TOLERANCE = producers.TOKENS[:53], 1e-4  # in chunks of 13, the last step decodes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="a part of `family format`")
    only, errors = parser.parse_args().only, []
    warnings.simplefilter("ignore")
    for name, format_ in itertools.product(split.CHANGES, split.RECIPES):
        if only not in f"{name} {format_}":
            continue
        with tempfile.TemporaryDirectory(prefix="trtq-") as scratch:
            folder, row = Path(scratch, "model"), []
            with contextlib.redirect_stdout(io.StringIO()):  # ModelOpt talks a lot
                expected = producers.logits(split.checkpoint(name, format_, folder), TOKENS)
            for tensor, pipeline in split.SPLITS:
                bundle = split.lowered(folder, Path(scratch, "bundle"), tensor, pipeline)
                with split.processes(bundle) as model:
                    errors.append(np.abs(model.logits(TOKENS, chunk=13) - expected).max())
                row.append(f"{tensor} by {pipeline}: {errors[-1]:.1e}")
        print(f"{name} {format_}: {', '.join(row)}", flush=True)
    if not errors:
        parser.error(f"no family or format has {only!r} in its name")
    print(f"{len(errors)} splits; the largest error is {np.max(errors):.1e}")
    return int(not np.max(errors) <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
