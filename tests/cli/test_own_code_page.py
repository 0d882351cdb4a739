"""The worked examples of docs/your-own-code.md, as they are printed there, at a tiny size."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

from tests.support.fairseq_runs import TINY_MODEL

PAGE = Path(__file__).parents[2] / "docs" / "your-own-code.md"
SMALLER = f"""
lsaccel() {{
    if [ $1 = train ]; then command lsaccel "$@" {" ".join(map(str, TINY_MODEL))} --max-update 2 --num-workers 0
    else command lsaccel "${{@/16000/60}}"; fi
}}
"""


def test_both_examples_train_on_the_paths_that_the_page_names(corpus, tmp_path):
    text, rng = PAGE.read_text(encoding="utf-8"), random.Random(0)
    (criterion,), scripts = (re.findall(rf"```{kind}\n(.*?)```", text, re.DOTALL) for kind in ("python", "sh"))
    (tmp_path / "my_code").mkdir()
    (tmp_path / "my_code" / "__init__.py").write_text(criterion)
    (tmp_path / "data-bin").symlink_to(corpus)
    for name in (
        f"{split}.{pair}-en.{side}" for split in ("train", "valid") for pair in ("de", "fr") for side in (pair, "en")
    ):
        words = ["".join(rng.choices("abcdefgh", k=4)) for _ in range(30)]
        (tmp_path / name).write_text("".join(" ".join(rng.choices(words, k=4)) + "\n" for _ in range(40)))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    for script, said in zip(scripts, ("because Focal is a criterion", "run as one step"), strict=True):
        run = subprocess.run(
            ["bash", "-e"], input=SMALLER + script, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stderr[-3000:]
        assert said in run.stdout and "done training" in run.stdout
